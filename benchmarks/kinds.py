"""Kinds of call other than the plain one. Each function here makes one, and says whether its result was right."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Samples, Session, expect, repeat, timed

SMALL_TENSOR = np.arange(16, dtype=np.float32)
OBSERVATION: dict[str, Any] = {
    "images": {camera: np.full((224, 224, 3), 7, np.uint8) for camera in ("head", "left", "right")},
    "state": np.arange(14.0),
    "prompt": "fold the towel",
}


@dataclass(frozen=True)
class Kind:
    """Seconds for each of the `items` in a call."""

    name: str
    call: Callable[[Any, int], bool]
    calls: int = 200
    items: int = 1

    def turn(self, session: Session) -> Samples:
        def once() -> float:
            seconds, is_right = timed(self.call, session.client, self.items)
            expect(is_right, f"{self.name} gave a wrong result")
            return seconds / self.items

        return {self.name: repeat(once, self.calls)}


def generator(client: Any, items: int) -> bool:
    return list(client.call("count_to", items)) == list(range(items))


def stream(client: Any, items: int) -> bool:
    return bool(client.call("total", iter(range(items))) == items * (items - 1) // 2)


def callback(client: Any, items: int) -> bool:
    return bool(client.call("call_back", lambda number: number, items) == items * (items - 1) // 2)


def mapped(client: Any, items: int) -> bool:
    return list(client.add.map(range(items), range(items))) == list(range(0, 2 * items, 2))


def async_def(client: Any, items: int) -> bool:
    return bool(client.call("add_async", 1, 2) == 3)


def submitted(client: Any, items: int) -> bool:
    return bool(client.add.submit(1, 2).result() == 3)


def in_worker(client: Any, items: int) -> bool:
    return bool(client.call("echo_in_worker", 3) == 3)


def ref(client: Any, items: int) -> bool:
    stored = client.put(SMALL_TENSOR)
    fetched = stored.fetch()
    stored.release()
    return bool(fetched.tobytes() == SMALL_TENSOR.tobytes())


def robot_step(client: Any, items: int) -> bool:
    return np.array_equal(client.infer(OBSERVATION)["actions"][-1], OBSERVATION["state"])


def keyed(client: Any, items: int) -> bool:
    return bool(client.add.options(key=secrets.token_hex(8))(1, 2) == 3)


def spawned(client: Any, items: int) -> bool:
    return bool(client.add.spawn(1, 2).result() == 3)
