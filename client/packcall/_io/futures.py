"""The future that the blocking client's `submit` returns."""

from __future__ import annotations

import _thread
import asyncio
import concurrent.futures
import contextvars
import functools
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from packcall._errors import PackcallError
from packcall._io import forks
from packcall._io.keeper import SUBMITTED
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Submission, only_waiting

_LINGER_SECONDS = 0.2


class _Condition(_thread.RLock):  # type: ignore[misc]
    """threading.Condition takes its lock in Python code. An interrupt there would stop the loop of every future."""

    def notify_all(self) -> None:
        """Nobody waits here."""


class CallbackThread:
    """Runs one client's done-callbacks in order, where they can hold up no future."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[Any], object], CallFuture]] = queue.SimpleQueue()
        self._is_running = threading.Lock()

    def run(self, callback: Callable[[Any], object], future: CallFuture) -> None:
        if not SUBMITTED.is_here():
            callback(future)
            return
        self._work.put((callback, future))
        if self._is_running.acquire(blocking=False):
            threading.Thread(target=self._serve, name="packcall-done", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                callback, future = self._work.get(timeout=_LINGER_SECONDS)
            except queue.Empty:
                self._is_running.release()
                if self._work.empty() or not self._is_running.acquire(blocking=False):
                    return
                continue
            try:
                callback(future)
            except BaseException:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)
            del callback, future


class CallFuture(concurrent.futures.Future[Any]):
    def __init__(self, submission: Submission, callbacks: CallbackThread) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._condition = _Condition()  # type: ignore[assignment]
        self._submission: Submission | None = submission
        self._task: asyncio.Task[Any] | None = None
        self._is_cancelling = False
        self._sleepers: list[queue.SimpleQueue[None]] = []
        super().add_done_callback(CallFuture._wake_sleepers)  # type: ignore[arg-type]

    def start(self, driver: LoopDriver) -> None:
        _unfinished.add(self)
        SUBMITTED.later(contextvars.copy_context().run, self._begin, driver)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(functools.partial(self._callbacks.run, fn))

    def cancel(self) -> bool:
        """The call stops using the caller's memory before anyone can see that the future is done."""
        if (submission := self._submission) is not None:
            self._is_cancelling = True
            SUBMITTED.later(self._cancel_task)
            submission.stop()
        return super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        try:
            self._sleep(timeout)
            return super().result()
        finally:
            del self  # The error's traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._sleep(timeout)
        return super().exception()

    def _sleep(self, timeout: float | None) -> None:
        if self.done():
            return
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleepers.append(alarm)
        try:
            submission = self._submission
            if not self.done():
                with submission.while_awaited(timeout is None) if submission else nullcontext(), only_waiting():
                    del submission  # It holds the call's arguments.
                    alarm.get(True, None if timeout is None else min(max(0.0, timeout), threading.TIMEOUT_MAX))
        except queue.Empty:
            raise concurrent.futures.TimeoutError from None
        finally:
            self._sleepers.remove(alarm)

    def _wake_sleepers(self) -> None:
        for alarm in self._sleepers.copy():
            alarm.put(None)

    def _fail_in_child(self) -> None:
        """Its callbacks and its waiters are the parent's, and one of those may have held its lock."""
        forks.abandon(vars(self).copy())
        concurrent.futures.Future.__init__(self)
        self._submission = None
        self.set_exception(PackcallError(forks.BEGUN_IN_PARENT))

    # The rest runs on the background loop.

    def _begin(self, driver: LoopDriver) -> None:
        assert self._submission is not None
        self._task = SUBMITTED.spawn(driver.run_for_a_future(self._submission))
        self._task.add_done_callback(self._conclude)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _conclude(self, task: asyncio.Task[Any]) -> None:
        submission, self._submission, self._task = self._submission, None, None
        error = None if task.cancelled() else task.exception()
        if submission is not None and (task.cancelled() or self._is_cancelling):
            submission.stop()
            super().cancel()
        del submission
        if not self.set_running_or_notify_cancel():
            self._wake_sleepers()
        elif error is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())
        _unfinished.discard(self)


_unfinished: set[CallFuture] = set()


@forks.in_child
def _fail_inherited() -> None:
    while _unfinished:
        if (future := _unfinished.pop())._state not in ("FINISHED", "CANCELLED_AND_NOTIFIED"):
            future._fail_in_child()
