"""Calls on an asyncio event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from packcall._calls.core import ClientCore, Feed, T, Waiter, Work, waiting_call
from packcall._errors import PackcallError, capture
from packcall._io.items import Items
from packcall._io.waiter import Mailbox, seconds_until, timed_out

# Each call in flight has a stream and two threads, and tasks are cheap enough to make far too many of those.
_MOST_CALLS_IN_FLIGHT = 128


class LoopDriver:
    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]
        self._places = weakref.WeakKeyDictionary()

    async def next_event(self, mailbox: Mailbox, deadline: float | None) -> Any:
        loop = asyncio.get_running_loop()
        while True:
            arrival = loop.create_future()
            mailbox.wake = functools.partial(call_soon, loop, settle, arrival)
            if not mailbox.events.empty():
                mailbox.wake = None
                return mailbox.events.get()
            seconds = seconds_until(deadline)
            if seconds == 0:
                raise timed_out()
            timer = None if seconds is None else loop.call_later(seconds, settle, arrival)
            try:
                await arrival
            finally:
                if timer is not None:
                    timer.cancel()

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def spawn(self, work: Work[None]) -> Callable[[], object]:
        task = asyncio.ensure_future(work)
        return functools.partial(call_soon, task.get_loop(), task.cancel)

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = call_back(callback, args, kwargs)
        return await result if inspect.isawaitable(result) else result

    def run(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> PendingCall[Any]:
        return PendingCall(self._admit(start, deadline))

    def submit(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> asyncio.Task[Any]:
        return asyncio.create_task(self.run_for_a_future(start, deadline))

    def iterate(self, feed: Feed, core: ClientCore) -> AsyncItems:
        return AsyncItems(feed, core)

    async def run_for_a_future(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> Any:
        """A future keeps its error, and our frames in the traceback would keep the call's arguments with it."""
        try:
            return await self._admit(start, deadline)
        except (PackcallError, asyncio.CancelledError) as error:
            del start
            error.__context__ = None
            raise error.with_traceback(None) from None

    async def _admit(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> Any:
        # A callback's call must not wait for a place that its own caller holds.
        if waiting_call.get():
            return await start(self)
        loop = asyncio.get_running_loop()
        places = self._places.get(loop) or self._places.setdefault(loop, asyncio.Semaphore(_MOST_CALLS_IN_FLIGHT))
        try:
            await (asyncio.wait_for(places.acquire(), seconds_until(deadline)) if places.locked() else places.acquire())
        except asyncio.TimeoutError:
            raise timed_out() from None
        try:
            return await start(self)
        finally:
            places.release()


class PendingCall(Coroutine[Any, Any, T]):
    """A call's coroutine. `async for` and `async with` work on it directly, as well as on its result."""

    def __init__(self, work: Work[T]) -> None:
        self._work = work
        self._result: Any = None

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._work.throw(*exception)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._work.__await__()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if self._result is None:
            items: Any = await self._work
            self._result = aiter(items)
        return await anext(self._result)

    async def aclose(self) -> None:
        await self._result.aclose() if self._result is not None else self._work.close()

    async def __aenter__(self) -> T:
        self._result = await self._work
        entered: T = await self._result.__aenter__()
        return entered

    async def __aexit__(self, *exception: object) -> None:
        await self._result.__aexit__(*exception)


class AsyncItems(Items):
    def __aiter__(self) -> AsyncItems:
        return self

    async def __anext__(self) -> Any:
        if not self._ready:
            await self._refill()
            if not self._ready:
                raise StopAsyncIteration
        return self._ready.popleft()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> AsyncItems:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def call_back(callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return callback(*args, **kwargs)
    except StopIteration as error:  # Passing through a coroutine would turn it into a RuntimeError.
        raise capture(error) from None


def settle(arrival: asyncio.Future[None]) -> None:
    if not arrival.done():
        arrival.set_result(None)


def call_soon(loop: asyncio.AbstractEventLoop, *callback: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(*callback)
