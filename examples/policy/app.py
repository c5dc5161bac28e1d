"""A stateful policy, one object for each robot. Serve with `packcall serve examples/policy/app.py`.

The controller is small enough to need no weights: it steers to the colour that the prompt names. A learned policy
would load its weights in an init hook and keep its recurrent state where this one keeps its last sighting.
"""

import logging
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from packcall_server import Registry

Frame = NDArray[np.uint8]

FRAME_SHAPE = (224, 224, 3)
CHANNELS = {"red": 0, "green": 1, "blue": 2}
TOP_SPEED = 0.1

app = Registry()
logger = logging.getLogger("policy")


class Cameras(TypedDict):
    left: Frame
    right: Frame
    overhead: Frame


@app.object
class Policy:
    """Moves one robot's gripper over a table whose corners are (0, 0) and (1, 1)."""

    def __init__(self, robot: str) -> None:
        self._robot = robot
        self._sightings: dict[str, np.ndarray] = {}
        self._velocity = np.zeros(2, np.float32)
        self._steps = 0

    def step(self, frames: Cameras, state: NDArray[np.float32], prompt: str) -> NDArray[np.float32]:
        """Return how far to move next. `state` begins with the gripper's position."""
        colour = next((word for word in prompt.lower().split() if word in CHANNELS), None)
        if colour is None:
            raise ValueError(f"the prompt must name one of {', '.join(CHANNELS)}")
        seen = [place for frame in frames.values() if (place := _locate(frame, CHANNELS[colour])) is not None]
        if seen:
            self._sightings[colour] = np.mean(seen, axis=0)
        # While the arm hides the block from every camera, the last sighting stands.
        offset = self._sightings.get(colour, state[:2]) - state[:2]
        wanted = np.clip(offset / 2, -TOP_SPEED, TOP_SPEED)
        self._velocity = (0.25 * self._velocity + 0.75 * wanted).astype(np.float32)
        self._steps += 1
        return self._velocity

    def steps(self) -> int:
        return self._steps

    def close(self) -> None:
        logger.info("%r left after %d steps", self._robot, self._steps)


def _locate(frame: Frame, channel: int) -> np.ndarray | None:
    if frame.shape != FRAME_SHAPE:
        raise ValueError(f"a frame must have the shape {FRAME_SHAPE}, not {frame.shape}")
    pixels = np.argwhere(frame[:, :, channel] > 200)
    return (pixels.mean(axis=0) + 0.5) / FRAME_SHAPE[0] if len(pixels) else None
