"""Calls on the calling thread. `submit` hands its calls to one event loop in the background."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any

from packcall._errors import capture
from packcall._io.futures import CallbackThread, CallFuture
from packcall._io.items import Items
from packcall._io.loop import LoopDriver, call_back
from packcall._io.waiter import Feed, Mailbox, Start, Submission, T, Work, only_waiting, seconds_until, timed_out


def run_now(work: Work[T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("a blocking call tried to wait on an event loop")


class BlockingDriver:
    def __init__(self) -> None:
        self._background = _BackgroundDriver()
        self._callbacks = CallbackThread()

    async def next_event(self, mailbox: Mailbox, deadline: float | None) -> Any:
        if not mailbox.events.empty():
            return mailbox.events.get()
        with only_waiting():
            if (lane := mailbox.lane) is not None:
                lane.block_until_event(mailbox, deadline)
            try:
                return mailbox.events.get(True, None if deadline is None else seconds_until(deadline))
            except queue.Empty:
                raise timed_out() from None

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def spawn(self, work: Work[None]) -> None:
        run_now(work)

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return _call_to_the_end(callback, args, kwargs)

    def run(self, start: Start, deadline: float | None) -> Any:
        return run_now(start(self))

    def submit(self, submission: Submission) -> CallFuture:
        future = CallFuture(submission, self._callbacks)
        try:
            future.start(self._background)
        except BaseException:
            future.cancel()
            raise
        return future

    def iterate(self, feed: Feed) -> BlockingItems:
        return BlockingItems(feed)


class BlockingItems(Items):
    def __iter__(self) -> BlockingItems:
        return self

    def __next__(self) -> Any:
        if not self._ready:
            run_now(self._refill())
            if not self._ready:
                raise StopIteration
        return self._ready.popleft()

    def __enter__(self) -> BlockingItems:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _BackgroundDriver(LoopDriver):
    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A blocking client's callback or observer may block, and call again, so each gets a thread."""
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()
        # Not in the future, which the error's traceback will hold.
        errors: list[Exception] = []

        def work() -> None:
            try:
                outcome.set_result(_call_to_the_end(callback, args, kwargs))
            except BaseException as error:
                errors.append(error if isinstance(error, Exception) else capture(error))
                outcome.set_result(None)

        threading.Thread(
            target=contextvars.copy_context().run, args=[work], name="packcall-callback", daemon=True
        ).start()
        result = await asyncio.wrap_future(outcome)
        if errors:
            raise errors.pop()
        return result


def _call_to_the_end(callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    result = call_back(callback, args, kwargs)
    if not inspect.iscoroutine(result):
        return result
    if asyncio._get_running_loop() is None:
        return asyncio.run(result)
    # This thread's loop, a notebook's perhaps, stands still until the call returns.
    with concurrent.futures.ThreadPoolExecutor(1, "packcall-callback") as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, result).result()


# For what must block whichever client it is of.
BLOCKING = BlockingDriver()
