"""Runs the server's loop, and between its turns the calls that are expected to be quick.

Waking another thread for a call, and the loop again for its result, takes longer than such a call does. So the loop is
a role, which goes with a baton. Its thread puts that down to run a call, and if it stays away, a standby picks it up.
"""

from __future__ import annotations

import asyncio
import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from packcall._io.forecast import POLLING_SECONDS, forecast_of_waits
from packcall._io.loop import call_soon
from packcall_server._runners.pool import PoolThread, ThreadPool
from packcall_server._runners.runner import Job

# The loop stands still for about the sum of these, which is what pure Python on another thread would cost it.
_WATCH_SECONDS, _PATIENCE_SECONDS = 0.004, 0.001
_STANDBY_SECONDS = 2.0


class _Errand(threading.local):
    # While this thread runs a job between the loop's turns: what the job has for the loop to do.
    posts: list[tuple[Any, ...]] | None = None


class Baton:
    """But for `post` and `close`, its methods are for the thread that holds it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: ThreadPool) -> None:
        self.pool = pool
        self._loop = loop
        self._baton = threading.Lock()
        # Each has a place in the pool.
        self._jobs: collections.deque[Job] = collections.deque()
        self._put_down_at = 0.0
        self._pauses = forecast_of_waits()
        self._is_stopping = False
        self._standby: threading.Thread | None = None
        self._is_ending = False
        self._last_holder: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._errand = _Errand()
        self._baton.acquire()
        _new_thread(self._hold).start()

    def take_job(self, job: Job) -> bool:
        """Return whether it will run this once the loop's turn is over."""
        if self._is_ending or not ((self._standby is not None or self._start_standby()) and self.pool.take_place()):
            return False
        self._stop_loop()
        self._jobs.append(job)
        return True

    def post(self, *callback: Any) -> None:
        """Have the loop call this. It is for a job's last act, since it may wait for the job's end."""
        if (posts := self._errand.posts) is None:
            call_soon(self._loop, *callback)
        else:
            posts.append(callback)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._end)
        self._has_ended.wait()
        if self._last_holder is not None:
            self._last_holder.join()

    def _hold(self) -> None:
        with self.pool.guest() as thread:
            try:
                while not self._is_ending:
                    self._run_loop()
                    while self._jobs:
                        if not self._run_job(thread):
                            return
            except BaseException:
                self._has_ended.set()
                raise
        self._close_loop()

    def _run_loop(self) -> None:
        """Until it has a job, or ends. A loop that is stopped before it is run takes one turn, and does not sleep."""
        began_at = time.monotonic()
        while not (self._jobs or self._is_ending):
            self._is_stopping = False
            if self._pauses.is_quick and time.monotonic() - began_at < POLLING_SECONDS:
                self._stop_loop()
            self._loop.run_forever()
        self._pauses.note(time.monotonic() - began_at)

    def _stop_loop(self) -> None:
        if not self._is_stopping:  # A second stop would end the next run too.
            self._is_stopping = True
            self._loop.stop()

    def _run_job(self, thread: PoolThread) -> bool:
        """Return whether this thread has the baton again."""
        posts = self._errand.posts = []
        thread.job, self._put_down_at = self._jobs.popleft(), time.monotonic()
        self._baton.release()
        self.pool.run_as_guest(thread)
        self._errand.posts = None
        is_held = self._baton.acquire(False)
        for callback in posts:
            self._loop.call_soon(*callback) if is_held else call_soon(self._loop, *callback)
        return is_held

    def _start_standby(self) -> bool:
        self._standby = standby = _new_thread(self._stand_by)
        try:
            standby.start()
        except RuntimeError:  # The system has no thread to give.
            self._standby = None
            return False
        self._loop.call_later(_STANDBY_SECONDS, self._dismiss_if_idle, standby)
        return True

    def _dismiss_if_idle(self, standby: threading.Thread) -> None:
        if self._standby is not standby:
            return
        if self._jobs or time.monotonic() - self._put_down_at < _STANDBY_SECONDS:
            self._loop.call_later(_STANDBY_SECONDS, self._dismiss_if_idle, standby)
        else:
            self._standby = None

    def _stand_by(self) -> None:
        while self._standby is threading.current_thread():
            time.sleep(_WATCH_SECONDS)
            if time.monotonic() - self._put_down_at > _PATIENCE_SECONDS and self._baton.acquire(False):
                if self._standby is threading.current_thread():
                    self._standby = None
                while self._jobs:
                    self.pool.pass_place_to(self._jobs.pop())
                return self._hold()

    def _end(self) -> None:
        self._is_ending = True
        self._stop_loop()

    def _close_loop(self) -> None:
        standby, self._standby, self._last_holder = self._standby, None, threading.current_thread()
        try:
            if standby is not None:
                standby.join()
            leftovers = asyncio.all_tasks(self._loop)
            for task in leftovers:
                task.cancel()
            if leftovers:
                self._loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
            self._loop.close()
        finally:
            self._has_ended.set()


def _new_thread(work: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=work, name="packcall-server", daemon=True)
