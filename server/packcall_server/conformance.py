"""Functions to test a client against: `packcall serve packcall_server.conformance`.

A function that takes a `tag` counts as active under it while it runs or lives. Ask `active(tag)` to see that
a cancellation, a closed iterator or a released object has reached the server.
"""

import collections
import contextlib
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt

from packcall_server import Registry, current_call

app = Registry()

_active: collections.Counter[str] = collections.Counter()
_tallies: collections.Counter[str] = collections.Counter()
_active_lock = threading.Lock()


class ConformanceError(ValueError):
    """Its `kind` differs from its `builtin`."""


@contextlib.contextmanager
def _counted(tag: str) -> Iterator[None]:
    with _active_lock:
        _active.update([tag])
    try:
        yield
    finally:
        with _active_lock:
            _active[tag] -= 1
            if not _active[tag]:
                del _active[tag]


@app.function
def active(tag: str) -> int:
    """How many calls, generators and Counters with this tag are alive."""
    return _active[tag]


@app.function
def add(a: int, b: int = 1) -> int:
    """Add two integers."""
    return a + b


@app.function
def echo(value: Any) -> Any:
    """Return the value."""
    return value


@app.function
def total(numbers: Iterable[int]) -> int:
    """Add up a stream, or a list."""
    return sum(numbers)


@app.function
def echo_each(values: Iterator[Any], tag: str = "") -> Iterator[Any]:
    """Yield each item of a stream as it comes."""
    with _counted(tag):
        yield from values


@app.function
def report(steps: int, seconds: float = 0.0) -> int:
    """Report each step from 1, as `step`, and sleep after it."""
    for step in range(1, steps + 1):
        current_call().report(step=step)
        time.sleep(seconds)
    return steps


@app.function(ahead=0)
def on_demand(name: str) -> Iterator[int]:
    """Yield 1, 2, 3 and so on, each only when it is asked for. `active(name)` is how many it has made."""
    with contextlib.ExitStack() as made:
        for number in itertools.count(1):
            made.enter_context(_counted(name))
            yield number


@app.function
def arguments(*args: Any, **kwargs: Any) -> Any:
    """Return the tuple of the positional arguments and the dict of the others, in a list."""
    return [args, kwargs]


@app.function
def describe(value: Any) -> str:
    """Return Python's repr of the value, to check a client's encoder apart from its decoder."""
    return repr(value)


@app.function
def scale(x: npt.NDArray[Any], factor: float = 2.0) -> npt.NDArray[Any]:
    """Multiply a tensor by a number."""
    return np.asarray(x * factor)


@app.function
def arange(size: int, dtype: str = "float32") -> npt.NDArray[Any]:
    """Return the tensor 0, 1, ... size - 1, cast to the dtype."""
    return np.arange(size).astype(dtype)


@app.function
def sha256(x: npt.NDArray[Any]) -> str:
    """Hash a number tensor's elements, row-major and little-endian."""
    return hashlib.sha256(x.tobytes()).hexdigest()


@app.function
def fill(out: npt.NDArray[Any], value: float) -> None:
    """Set every element. Given a ref, this changes the stored tensor."""
    out.fill(value)


@app.function
def fail(message: str = "as asked", repeat: int = 1) -> None:
    """Raise a ConformanceError, which is a ValueError. A message of megabytes arrives as `full_text`."""
    raise ConformanceError(message * repeat)


@app.function
def unsendable() -> Any:
    """Return what cannot be delivered."""
    return {"inside": object()}


@app.function
def sleep(seconds: float, tag: str = "") -> None:
    """Send nothing but heartbeats until the time has passed or the call is cancelled."""
    end = time.monotonic() + seconds
    with _counted(tag):
        while time.monotonic() < end and not current_call().cancelled:
            time.sleep(0.01)


@app.function
def tally(tag: str, seconds: float = 0) -> int:
    """Sleep, and return how often this has run with the tag, which a key or a job must make once."""
    with _active_lock:
        _tallies[tag] += 1
    sleep(seconds, tag)
    return _tallies[tag]


@app.function
def time_left() -> float | None:
    """Return the seconds left of the call's timeout, or none if it has none."""
    return current_call().time_left


@app.function
def metadata() -> dict[str, str]:
    """Return the call's metadata."""
    return dict(current_call().metadata)


@app.function
def count(stop: int, tag: str = "", then_fail: bool = False) -> Iterator[int]:
    """Yield 0, 1, ... stop - 1."""
    with _counted(tag):
        yield from range(stop)
        if then_fail:
            raise ConformanceError(f"after {stop} items")


@app.function
def apply(callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a callback or a function ref, and return its result or raise its error."""
    return callback(*args, **kwargs)


@app.function
def apply_each(callback: Callable[..., Any], values: list[Any]) -> Iterator[Any]:
    """Yield the callback's result for each value."""
    for value in values:
        yield callback(value)


@app.function
def apply_together(callback: Callable[..., Any], values: list[Any]) -> list[Any]:
    """Return the callback's result for each value, with up to eight callbacks open at once."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(callback, values))


@app.function
def adder(amount: int) -> Callable[[int], int]:
    """Return a function ref that adds the amount."""
    return lambda number: number + amount


@app.object
class Counter:
    """An object that stays on the server."""

    def __init__(self, start: int = 0, tag: str = "") -> None:
        self._value = start
        self._lifetime = contextlib.ExitStack()
        self._lifetime.enter_context(_counted(tag))

    def increment(self, by: int = 1) -> int:
        """Add to the count, and return it."""
        self._value += by
        return self._value

    def visit(self, callback: Callable[..., Any]) -> Any:
        """Pass the count to a callback. If that calls this Counter and names its `caller`, it is refused."""
        return callback(self._value)

    def close(self) -> None:
        self._lifetime.close()


@app.function
def counters(stop: int, tag: str = "") -> Iterator[Counter]:
    """Yield new Counters. Those that a client never reads are freed by its AbandonedCall."""
    for start in range(stop):
        yield Counter(start, tag)
