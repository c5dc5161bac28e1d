"""Calls on an asyncio event loop."""

from __future__ import annotations

import asyncio
import collections
import functools
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any

from packcall._errors import DeadlineExceeded, PackcallError, capture
from packcall._io.items import Items
from packcall._io.waiter import Feed, Mailbox, Start, Submission, T, Work, seconds_until, timed_out, waiting_call

# Each call in flight has a link of its own, and tasks are cheap enough to make far too many of those.
MOST_CALLS_IN_FLIGHT = 128

_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody need hold, as its loop does so only weakly."""
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


async def next_event(mailbox: Mailbox, deadline: float | None) -> Any:
    if not mailbox.events.empty():
        return mailbox.events.get()
    loop, lane = asyncio.get_running_loop(), mailbox.lane
    arrival = loop.create_future()
    seconds = seconds_until(deadline)
    timer = None if seconds is None else loop.call_later(seconds, settle, arrival)
    try:
        if lane is not None:
            lane.watch_from(loop)
        mailbox.wake = functools.partial(_wake, loop, threading.get_ident(), arrival)
        if mailbox.events.empty():
            await arrival
    finally:
        mailbox.wake = None
        if timer is not None:
            timer.cancel()
    if not mailbox.events.empty():
        return mailbox.events.get()
    if seconds_until(deadline) == 0:
        raise timed_out()
    return await next_event(mailbox, deadline)  # The loop's clock is coarser than ours.


def _wake(loop: asyncio.AbstractEventLoop, thread: int, arrival: asyncio.Future[None]) -> None:
    if threading.get_ident() == thread and asyncio._get_running_loop() is loop:
        settle(arrival)
    else:
        call_soon(loop, settle, arrival)


class _Places:
    """asyncio's own semaphore needs `wait_for` to time out, and that can swallow a cancellation."""

    def __init__(self) -> None:
        self.free = MOST_CALLS_IN_FLIGHT
        self._waiting: collections.OrderedDict[Mailbox, None] = collections.OrderedDict()

    async def wait(self, deadline: float | None) -> None:
        turn = Mailbox()
        self._waiting[turn] = None
        try:
            await next_event(turn, deadline)
        except BaseException:
            if turn in self._waiting:
                del self._waiting[turn]
            else:
                self.leave()
            raise

    def leave(self) -> None:
        if self._waiting:
            self._waiting.popitem(last=False)[0].put(None)
        else:
            self.free += 1


class LoopDriver:
    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Places] = weakref.WeakKeyDictionary()

    next_event = staticmethod(next_event)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def spawn(self, work: Work[None]) -> Callable[[], object]:
        task = asyncio.ensure_future(work)
        return functools.partial(call_soon, task.get_loop(), task.cancel)

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = call_back(callback, args, kwargs)
        return await result if inspect.isawaitable(result) else result

    def run(self, start: Start, deadline: float | None) -> PendingCall[Any]:
        return PendingCall(self._admit(start, deadline))

    def submit(self, submission: Submission) -> asyncio.Task[Any]:
        try:
            task = asyncio.get_running_loop().create_task(self.run_for_a_future(submission))
        except BaseException:
            submission.stop()
            raise
        # A task that is cancelled before its first step runs none of its code.
        task.add_done_callback(lambda task: submission.stop() if task.cancelled() else None)
        return task

    def iterate(self, feed: Feed) -> AsyncItems:
        return AsyncItems(feed)

    async def run_for_a_future(self, submission: Submission) -> Any:
        """A future keeps its error, and our frames in the traceback would keep the call's arguments with it."""
        try:
            await submission.wait_for_turn(self)
            return await self._admit(submission.run, submission.deadline)
        except (PackcallError, asyncio.CancelledError) as error:
            submission.stop()
            del submission
            error.__context__ = None
            raise error.with_traceback(None) from None

    async def _admit(self, start: Start, deadline: float | None) -> Any:
        # A callback's call must not wait for a place that its own caller holds.
        if waiting_call.get():
            return await start(self)
        loop = asyncio.get_running_loop()
        places = self._places.get(loop) or self._places.setdefault(loop, _Places())
        if places.free:
            places.free -= 1
        else:
            try:
                await places.wait(deadline)
            except DeadlineExceeded:
                return await start(self)  # It fails at once, as a call does that is out of time.
        try:
            return await start(self)
        finally:
            places.leave()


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
    try:
        loop.call_soon_threadsafe(*callback)
    except RuntimeError:  # The loop has closed, so nobody is waiting.
        return
