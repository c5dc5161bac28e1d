"""Drive two simulated robots at once, each by its own Policy on the server of app.py."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import packcall

SIZE = 224
BLOCKS = {"red": (0.2, 0.8), "green": (0.8, 0.7), "blue": (0.7, 0.2)}
TASKS = {"arm-1": "red", "arm-2": "blue"}
DEADLINE_SECONDS = 0.2
MOST_STEPS = 200
TABLE = np.random.default_rng(0).integers(0, 50, (SIZE // 4, SIZE // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def photograph(gripper: np.ndarray, noise: np.random.Generator) -> np.ndarray:
    """The table from above. The arm hides a block that it is near."""
    frame = TABLE + np.uint8(noise.integers(0, 10))  # The light flickers.
    for channel, place in enumerate(BLOCKS.values()):
        if np.linalg.norm(gripper - place) > 0.15:
            row, column = (round(coordinate * SIZE) for coordinate in place)
            frame[row - 6 : row + 6, column - 6 : column + 6, channel] = 255
    return frame


def drive(client: packcall.Client, robot: str, colour: str) -> str:
    noise = np.random.default_rng(0)
    gripper, move = np.full(2, 0.5, np.float32), np.zeros(2, np.float32)
    missed = 0
    with client.call("Policy", robot) as policy:
        step = policy.step.options(timeout=DEADLINE_SECONDS)
        for _ in range(MOST_STEPS):
            frames = {camera: photograph(gripper, noise) for camera in ("left", "right", "overhead")}
            try:
                move = step(frames, np.concatenate([gripper, move]), f"Pick up the {colour} block")
            except packcall.DeadlineExceeded:
                # A late action is worse than none: stand still, and ask again with new frames.
                missed, move = missed + 1, np.zeros_like(move)
            gripper += move
            if np.linalg.norm(gripper - BLOCKS[colour]) < 0.01:
                return f"{robot} reached the {colour} block in {policy.steps()} steps; {missed} missed the deadline"
    raise SystemExit(f"{robot} did not reach the {colour} block; {missed} steps missed the deadline")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    try:
        with packcall.connect(parser.parse_args().server) as client, ThreadPoolExecutor() as robots:
            for report in robots.map(lambda task: drive(client, *task), TASKS.items()):
                print(report)
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


if __name__ == "__main__":
    main()
