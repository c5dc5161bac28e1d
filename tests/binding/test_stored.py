"""What a call writes to a stored value stands, or the call fails, whatever copy an annotation made."""

import collections
import enum
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pytest
from numpy.typing import NDArray

from packcall import RemoteError


class Color(enum.Enum):
    RED = "red"


class Totals(TypedDict):
    loss: float


@dataclass
class State:
    loss: float
    history: list[float]


@dataclass
class Checked:
    loss: float

    def __post_init__(self):
        self.loss = abs(self.loss)


class Pair(NamedTuple):
    names: list[Path]
    count: float


@pytest.fixture
def after(app, client):
    """The stored value after a function with this annotation has been given it."""

    def call(annotation, value, write, **options):
        def f(x: annotation):
            write(x)

        app.function("f", override=True, **options)(f)
        ref = client.put(value)
        client.call("f", ref)
        return ref.fetch()

    return call


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize(
    ("annotation", "stored", "write", "expected"),
    [
        (dict[str, float], {"a": 0, "b": 1}, lambda x: x.update(a=2.5, c=1.5), {"a": 2.5, "b": 1, "c": 1.5}),
        (dict[Color, float], {"red": 0}, lambda x: x.update({Color.RED: 2.5}), {"red": 2.5}),
        (dict[str, float] | None, {"a": 0, "b": 1}, lambda x: x.pop("a"), {"b": 1}),
        (Totals, {"loss": 0}, lambda x: x.update(loss=0.5), {"loss": 0.5}),
        (collections.OrderedDict, {"a": 0, "b": 1}, lambda x: x.move_to_end("a"), {"b": 1, "a": 0}),
        (list[float], [2, 1], list.sort, [1, 2]),
        (collections.deque, [1], lambda x: x.appendleft(0), [0, 1]),
        (list[list[float]], [[1], [2]], lambda x: (x[1].append(0.5), x.reverse()), [[2, 0.5], [1]]),
        (Pair, (["a"], 1), lambda x: x.names.append("b"), (["a", "b"], 1)),
        (State, State(0, [1]), lambda x: (setattr(x, "loss", 0.5), x.history.clear()), {"loss": 0.5, "history": []}),
        (Checked, {"loss": -1}, lambda x: x.loss, {"loss": -1}),
        (np.ndarray, [1, 2], np.sum, [1, 2]),
    ],
)
def test_a_write_stands_and_a_read_changes_nothing(after, annotation, stored, write, expected, batch):
    assert repr(after(annotation, stored, write, batch=batch)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "stored", "write"),
    [
        (np.ndarray, [1, 2], lambda x: x.fill(0)),
        (dict[str, np.ndarray], {"a": [1]}, lambda x: x["a"].fill(0)),
        (list[int], (1, 2), list.clear),
        (set[int], [1], set.clear),
        (bytearray, b"a", bytearray.clear),
        (Checked, {"loss": -1}, lambda x: setattr(x, "loss", 2)),
    ],
)
def test_a_write_that_cannot_stand_fails_the_call(after, annotation, stored, write):
    with pytest.raises(RemoteError, match=r"f wrote to the .* of a stored value, which is unchanged, at args\[0\]"):
        after(annotation, stored, write)


@pytest.mark.parametrize("annotated", [True, False])
def test_tensors_are_written_in_place_and_replaced(after, torch, annotated):
    def write(weights):
        weights["a"] += 1
        weights["b"] = torch.full((1,), 5.0)

    annotation, tensors = (dict[str, torch.Tensor], "numpy") if annotated else (Any, "torch")
    stored = after(annotation, {"a": np.zeros(1), "b": np.zeros(1)}, write, tensors=tensors)
    assert (stored["a"].tolist(), stored["b"].tolist()) == ([1], [5])


def test_a_tensor_that_an_earlier_call_stored_is_not_cast_in_silence(app, client):
    @app.function
    def fill(weights: dict[str, NDArray[np.float64]]):
        weights["late"].fill(1)

    app.function("add")(lambda weights: weights.update(late=np.zeros(1, np.float32)))
    ref = client.put({})
    client.call("add", ref)
    with pytest.raises(RemoteError, match=r'at args\[0\]\["late"\]'):
        client.call("fill", ref)


def test_writes_stand_from_a_generator_and_before_an_error(app, client):
    @app.function
    async def count(holder: dict[str, list[float]]):
        holder["log"].append(1.5)
        yield
        holder["log"].append(2.5)

    @app.function
    def fail(log: list[float]):
        log.append(3.5)
        raise KeyError("late")

    ref = client.put([0])
    list(client.call("count", {"log": ref}))
    with pytest.raises(KeyError):
        client.call("fail", log=ref)
    assert ref.fetch() == [0, 1.5, 2.5, 3.5]


def test_concurrent_writes_all_stand_unless_they_are_to_one_place(app, client):
    both = threading.Barrier(2, timeout=30)

    @app.function
    def add(totals: dict[str, float], log: list[float], key: str):
        both.wait()
        totals[key] += 1
        log.append(0.5)

    totals, log = client.put({"a": 0, "b": 0, "c": 0}), client.put([0])
    assert [each.exception() for each in [client.function("add").submit(totals, log, key) for key in "ab"]] == [
        None
    ] * 2
    assert log.fetch() == [0, 0.5, 0.5]
    errors = [each.exception() for each in [client.function("add").submit(totals, log, key) for key in "cc"]]
    assert ["another call changed meanwhile" in str(error) for error in errors if error] == [True]
    assert totals.fetch() == {"a": 1, "b": 1, "c": 1}
