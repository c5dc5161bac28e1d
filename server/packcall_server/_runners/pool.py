"""A pool of threads in which one that waits for a client does not count.

ThreadPoolExecutor cannot do that, and with it a few callbacks that call the server again would deadlock.
"""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
from collections.abc import Iterator

from packcall._io.blocking import run_now
from packcall_server._runners.runner import Job

_this_thread = threading.local()


class ThreadPool:
    def __init__(self, size: int, name: str, *, is_pinned: bool = False) -> None:
        self._size = size
        self._name = name
        self._is_pinned = is_pinned
        self._lock = threading.Lock()
        self._busy = 0
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._is_closed = False
        self.backlog: collections.deque[Job] = collections.deque()

    def is_full(self) -> bool:
        return self._busy >= self._size

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._busy < self._size:
                self._hand_out(job)
            else:
                self.backlog.append(job)

    def withdraw(self, job: Job) -> bool:
        with self._lock, contextlib.suppress(ValueError):
            self.backlog.remove(job)
            return True
        return False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _hand_out(self, job: Job) -> None:
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=[inbox], name=self._name, daemon=True).start()
        self._busy += 1
        inbox.put(job)

    def _work(self, inbox: queue.SimpleQueue[Job | None]) -> None:
        _this_thread.pool = None if self._is_pinned else self
        while (job := inbox.get()) is not None:
            run_now(job())
            del job
            with self._lock:
                if self.backlog and self._busy <= self._size:
                    inbox.put(self.backlog.popleft())
                    continue
                self._busy -= 1
                if self._is_closed or len(self._idle) >= self._size:
                    return
                self._idle.append(inbox)

    @contextlib.contextmanager
    def _lend_place(self) -> Iterator[None]:
        with self._lock:
            self._busy -= 1
            if self.backlog and self._busy < self._size:
                self._hand_out(self.backlog.popleft())
        try:
            yield
        finally:
            with self._lock:
                self._busy += 1


def stepping_aside() -> contextlib.AbstractContextManager[None]:
    """While this thread only waits, let another take its place in its pool."""
    pool: ThreadPool | None = getattr(_this_thread, "pool", None)
    return contextlib.nullcontext() if pool is None else pool._lend_place()
