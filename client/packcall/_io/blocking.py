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

from packcall._calls.core import ClientCore, Feed, T, Waiter, Work
from packcall._errors import capture
from packcall._io.items import Items
from packcall._io.loop import LoopDriver, call_back
from packcall._io.waiter import Mailbox, seconds_until, timed_out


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

    async def next_event(self, mailbox: Mailbox, deadline: float | None) -> Any:
        try:
            return mailbox.events.get(timeout=seconds_until(deadline))
        except queue.Empty:
            raise timed_out() from None

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def spawn(self, work: Work[None]) -> None:
        run_now(work)

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        return _call_to_the_end(callback, args, kwargs)

    def run(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> Any:
        return run_now(start(self))

    def submit(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._background.run_for_a_future(start, deadline), _background_loop())

    def iterate(self, feed: Feed, core: ClientCore) -> BlockingItems:
        return BlockingItems(feed, core)


def finish_cancelling(future: concurrent.futures.Future[Any]) -> None:
    """A future is done as soon as it is cancelled. Hold `cancel` until the call has stopped writing, too."""
    if future.cancelled() and asyncio._get_running_loop() is not _background_loop():
        # This is queued behind the task's cancellation, and takes more turns of the loop than that does.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _background_loop()).result()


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
        """A blocking client's callback may block, and call again, so each gets a thread."""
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


_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()


def _background_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="packcall-submit", daemon=True).start()
        return _loop
