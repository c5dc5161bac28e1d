"""What lets one test drive the blocking and the asyncio client: it awaits whatever is awaitable."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Coroutine

import packcall
from packcall_server import current_call

PATIENCE = 30


async def got(outcome):
    """The result of a call."""
    return await outcome if isinstance(outcome, Coroutine) else outcome


async def finished(future):
    """The result of `submit`."""
    return await asyncio.wrap_future(future)


async def step(iterator):
    """The next item, or None at the end."""
    return await anext(iterator, None) if hasattr(iterator, "__anext__") else next(iterator, None)


async def listed(iterator):
    return [item async for item in iterator] if hasattr(iterator, "__anext__") else list(iterator)


def in_background(iterator):
    """A task that waits for the next item, without blocking the test."""
    is_async = hasattr(iterator, "__anext__")
    return asyncio.ensure_future(step(iterator) if is_async else asyncio.to_thread(next, iterator, None))


@contextlib.asynccontextmanager
async def using(outcome):
    """`with` or `async with`, whichever the client's users write."""
    if not hasattr(outcome, "__enter__"):
        async with outcome as entered:
            yield entered
    else:
        with outcome as entered:
            yield entered


def as_callback(client, function):
    """An `async def` that awaits only calls, as the kind of callback that suits the client."""
    if isinstance(client, packcall.aio.Client):
        return function

    def plain(*args, **kwargs):
        try:
            function(*args, **kwargs).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("the blocking client waited on an event loop")

    return plain


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {PATIENCE} s"
        await asyncio.sleep(0.003)
    return value


async def on_link(client, link):
    """Return the client once its calls take this link."""
    stats, deadline = [], time.monotonic() + PATIENCE
    while not stats or stats[-1].transport != link:
        assert time.monotonic() < deadline, f"its calls still go by {stats[-1].transport}"
        await got(client.function("packcall.fetch").options(on_stats=stats.append)(None))
    return client


class Latch:
    """Holds served functions until the test opens it, or their calls are cancelled."""

    def __init__(self):
        self.arrived = []
        self.cancelled = []
        self._open = threading.Event()

    def hold(self, label=None):
        self.arrived.append(label)
        while not self._open.wait(0.003):
            if current_call().cancelled:
                self.cancelled.append(label)
                return

    def hold_regardless(self, label=None):
        self.arrived.append(label)
        self._open.wait(PATIENCE * 2)

    def open(self):
        self._open.set()

    async def reached(self, count=1):
        await until(lambda: len(self.arrived) >= count)
