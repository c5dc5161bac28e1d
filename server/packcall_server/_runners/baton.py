"""Runs the server's loop, on its own thread or on one of the pool's.

Waking a thread for a call, and the loop again for its result, takes longer than a quick call does. So the loop is a
role, which goes with a baton. It is lent to the pool thread that such a call would go to anyway, and that runs the loop
between calls. It puts the baton down for each, and if it stays away, the loop's own thread picks it up again.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import queue
import threading
import time
from typing import Any

from packcall._io.forecast import POLLING_SECONDS, forecast_of_waits
from packcall._io.loop import call_soon
from packcall_server._runners.pool import PoolThread, ThreadPool
from packcall_server._runners.runner import Job

# The loop stands still for about the sum of these, which is what pure Python on another thread would cost it.
_WATCH_SECONDS, _PATIENCE_SECONDS = 0.004, 0.001
_IDLE_SECONDS = 2.0


class _Errand(threading.local):
    # While this thread runs a job between the loop's turns: what the job has for the loop to do.
    posts: list[tuple[Any, ...]] | None = None


class Baton:
    """But for `post` and `close`, its methods are for the thread that holds it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: ThreadPool) -> None:
        self.pool = pool
        self._loop = loop
        self._baton = threading.Lock()
        # Rung when the baton has been put down for good.
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # Each has a place in the pool, and says whether it is expected to be quick.
        self._jobs: collections.deque[tuple[Job, bool]] = collections.deque()
        self._put_down_at = 0.0
        self._pauses = forecast_of_waits()
        self._errand = _Errand()
        self.is_lent = self._is_recalled = self._is_stopping = self._is_ending = False
        self._baton.acquire()
        self._own_thread = threading.Thread(target=self._own, name="packcall-server", daemon=True)
        self._own_thread.start()

    def take_job(self, job: Job, is_quick: bool) -> bool:
        """Return whether it will see to this once the loop's turn is over.

        A borrower takes a slow job too, so that a lone caller's calls all stay on one thread.
        """
        if not ((is_quick or (self.is_lent and not self._jobs)) and not self._is_ending and self.pool.take_place()):
            return False
        self._jobs.append((job, is_quick))
        self._stop_loop()
        return True

    def post(self, *callback: Any) -> None:
        """Have the loop call this. It is for a job's last act, since it may wait for the job's end."""
        if (posts := self._errand.posts) is None:
            call_soon(self._loop, *callback)
        else:
            posts.append(callback)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._end)
        self._own_thread.join()

    def _own(self) -> None:
        while not self._is_ending:
            self._run_loop()
            if self._jobs:
                self._lend()
        leftovers = asyncio.all_tasks(self._loop)
        for task in leftovers:
            task.cancel()
        if leftovers:
            self._loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
        self._loop.close()

    def _lend(self) -> None:
        """Return once this thread has the baton again."""
        self.is_lent, self._put_down_at = True, time.monotonic()
        if self.pool.lend_thread(self._borrow):
            while not (self._is_deserted() and self._baton.acquire(False)):
                if time.monotonic() - self._put_down_at > _IDLE_SECONDS:
                    call_soon(self._loop, self._recall)
        self.is_lent = self._is_recalled = False
        while self._jobs:
            self.pool.pass_place_to(self._jobs.pop()[0])

    def _is_deserted(self) -> bool:
        with contextlib.suppress(queue.Empty):
            return self._bell.get(timeout=_WATCH_SECONDS)
        return time.monotonic() - self._put_down_at > _PATIENCE_SECONDS

    def _borrow(self, thread: PoolThread) -> None:
        is_held = True
        try:
            while is_held and (self._jobs or not (self._is_ending or self._is_recalled)):
                if not self._jobs:
                    self._run_loop()
                    continue
                thread.job, is_quick = self._jobs.popleft()
                posts = self._errand.posts = []
                is_held, self._put_down_at = False, time.monotonic()
                self._baton.release()
                if not is_quick:
                    self._bell.put(True)
                self.pool.run_in_place(thread)
                is_held = is_quick and self._baton.acquire(False)
                while posts:
                    self._loop.call_soon(*posts.pop(0)) if is_held else call_soon(self._loop, *posts.pop(0))
        finally:
            self._errand.posts = None
            if is_held:
                self._baton.release()
                self._bell.put(True)

    def _run_loop(self) -> None:
        """Until there is something else to do. A loop that is stopped before it is run takes one turn, sleepless."""
        began_at = time.monotonic()
        while not (self._jobs or self._is_ending or self._is_recalled):
            self._is_stopping = False
            if self.is_lent and self._pauses.is_quick and time.monotonic() - began_at < POLLING_SECONDS:
                self._stop_loop()
            self._loop.run_forever()
        self._pauses.note(time.monotonic() - began_at)

    def _stop_loop(self) -> None:
        if not self._is_stopping:  # A second stop would end the next run too.
            self._is_stopping = True
            self._loop.stop()

    def _recall(self) -> None:
        if self.is_lent:
            self._is_recalled = True
            self._stop_loop()

    def _end(self) -> None:
        self._is_ending = True
        self._stop_loop()
