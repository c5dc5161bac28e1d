import dataclasses
import datetime
import enum
from collections.abc import Iterator
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from packcall_server import Registry

app = Registry()


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


@dataclasses.dataclass
class Tree:
    size: float
    mode: Mode = Mode.FAST
    children: list["Tree"] = dataclasses.field(default_factory=list)


class Options(TypedDict, total=False):
    side: Literal["left", "right"]


@app.function
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Or "one" to a number.
    """
    return a + b


@app.function("math.scale")
def scale(x: NDArray[np.float32], *, factor: float = 2) -> NDArray[np.float32]:
    return x * factor


app.function("math")(lambda: "a function, and a prefix too")


@app.function("list")
def lengths(texts: list[str], weights: dict[str, float] | None = None) -> list[int]:
    return [len(text) for text in texts]


@app.function
def grow(trees: list[Tree], options: Options = {}) -> Tree:  # noqa: B006
    return Tree(sum(tree.size for tree in trees), children=trees)


@app.function
def days(start: datetime.date, count: int) -> Iterator[datetime.date]:
    yield from (start + datetime.timedelta(each) for each in range(count))


@app.object(expose=("count", "__len__", "__iter__"))
class Counter:
    """Counts."""

    def __init__(self, start: int = 0):
        self._count = start

    @property
    def count(self) -> int:
        return self._count

    def increment(self, by: int = 1) -> int:
        self._count += by
        return self._count

    def __call__(self, text: str) -> str:
        return text * self._count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._count))


@app.function
def read(counter: Counter) -> int:
    return counter.count
