"""Echoes of values that are not one tensor."""

import dataclasses
import datetime
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from benchmarks.workloads import Samples, Session, expect, repeat, timed


class Detection(TypedDict):
    id: int
    score: float
    label: str
    box: list[float]


@dataclass
class DetectionClass:
    id: int
    score: float
    label: str
    box: list[float]


def token_ids(count: int) -> list[list[int]]:
    return [[random.randrange(50_000) for _ in range(random.randrange(20, 500))] for _ in range(count)]


def records(count: int) -> list[Detection]:
    return [
        Detection(id=row, score=random.random(), label=f"class {row % 80}", box=[random.random() for _ in range(4)])
        for row in range(count)
    ]


def instances(count: int) -> list[DetectionClass]:
    return [DetectionClass(**record) for record in records(count)]


def pairs(count: int) -> list[tuple[int, float]]:
    return [(row, random.random()) for row in range(count)]


def counts(count: int) -> dict[str, int]:
    return {f"word{row}": random.randrange(1000) for row in range(count)}


def gaps(count: int) -> list[float | None]:
    return [None if random.random() < 0.2 else random.random() for _ in range(count)]


def steps(count: int) -> list[dict[str, Any]]:
    return [{"state": np.full(17, row, np.float32), "reward": random.random(), "done": False} for row in range(count)]


def events(count: int) -> list[dict[str, Any]]:
    start = datetime.datetime(2030, 1, 1)
    return [{"at": start + datetime.timedelta(seconds=row), "value": random.random()} for row in range(count)]


def chat(count: int) -> list[dict[str, Any]]:
    def content(row: int) -> object:
        text = "naïve café " * random.randrange(40)
        return text if row % 3 else [{"type": "text", "text": text}, {"type": "tool", "arguments": {"row": row}}]

    return [{"role": "user", "content": content(row)} for row in range(count)]


def ints(count: int) -> list[int]:
    return list(range(count))


def tensor(size: int) -> Any:
    return np.arange(size // 8, dtype=np.float64)


def image(size: int) -> Any:
    from PIL import Image

    return Image.new("RGB", (4096, size // 3 // 4096), "red")


def table(size: int) -> Any:
    import pyarrow

    return pyarrow.table({"a": tensor(size)})


def frame(size: int) -> Any:
    import pandas

    return pandas.DataFrame(tensor(size).reshape(8, -1).T)


def is_same(got: Any, sent: Any) -> bool:
    if isinstance(sent, np.ndarray):
        return np.array_equal(got, sent)
    if isinstance(sent, list) and isinstance(sent[0], dict) and "state" in sent[0]:
        return len(got) == len(sent) and all(map(is_same, got, sent))
    if isinstance(sent, dict) and "state" in sent:
        return list(got) == list(sent) and all(map(is_same, got.values(), sent.values()))
    if isinstance(sent, list) and dataclasses.is_dataclass(sent[0]) and isinstance(got[0], dict):
        return bool(got == list(map(vars, sent)))
    return bool(sent.equals(got) if hasattr(sent, "equals") else got == sent)


@dataclass(frozen=True)
class EchoValue:
    """An echo of `make(size)`, through the function of that name."""

    name: str
    make: Callable[[int], object]
    size: int
    calls: int = 5
    function: str = "echo"

    def turn(self, session: Session) -> Samples:
        random.seed(0)
        value = self.make(self.size)

        def once() -> float:
            seconds, result = timed(session.client.call, self.function, value)
            expect(is_same(result, value), "the value differs")
            return seconds

        return {self.name: repeat(once, self.calls)}
