"""One function and one generator, served in each place where a function can run."""

import asyncio
import time

import numpy as np

from packcall_server import Registry, current_call

app = Registry()


def work(x: np.ndarray, extra=None, seconds: float = 0.0) -> np.ndarray:
    print("working")
    current_call().report(rows=len(x))
    until = time.monotonic() + seconds
    while time.monotonic() < until and not current_call().cancelled:
        time.sleep(0.002)
    if callable(extra):
        extra = extra()
    return x + (sum(extra) if hasattr(extra, "__next__") else 0 if extra is None else extra["w"])


async def work_async(x: np.ndarray, extra=None, seconds: float = 0.0) -> np.ndarray:
    await asyncio.sleep(seconds)
    if callable(extra):
        extra = await extra()
    if hasattr(extra, "__anext__"):
        extra = iter([each async for each in extra])
    return work(x, extra)


def count(most):
    yield from range(most)


async def count_async(most):
    for number in range(most):
        yield number


PLACES = {
    "pool": {"concurrency": 2},
    "pinned": {"concurrency": 1},
    "async": {"concurrency": 2},
    "batch": {"batch": 1, "rows": "x"},
    "worker": {"process": True, "concurrency": 1},
}
# Unlike `queued_calls`, it leaves out those that are still on their way to a line.
app.function("in_line")(lambda: len(current_call()._state.admission.queue.waiting))
for place, policy in PLACES.items():
    app.function(f"work.{place}", **policy)(work_async if place == "async" else work)
    if place != "batch":
        app.function(f"count.{place}", **policy)(count_async if place == "async" else count)
