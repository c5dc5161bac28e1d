"""A pool of threads with a fixed number of places. A thread gives its place up while it waits, and then asks again.

ThreadPoolExecutor cannot do that, and with it a few callbacks that call the server again would deadlock.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from packcall._errors import capture
from packcall._io.blocking import run_now
from packcall_server._runners.contexts import keep_thread_state
from packcall_server._runners.crowding import enrolled
from packcall_server._runners.runner import Job, T

logger = logging.getLogger("packcall.calls")

# A thread keeps its place through a brief wait for its client, but once in each slice it lets the line move.
_BRIEF_SECONDS = 0.02
_SLICE_SECONDS = 1.0
# A thread that wants its place back may hold a lock for which all the others wait. If none of them has moved for this
# long, it goes on without a place. Each further one waits four times as long.
_STANDSTILL_SECONDS = 3.0


# Runs its argument on some thread, without waiting for it. That returns once the pool is closed.
StartThread = Callable[[Callable[[], None]], None]


@dataclass(frozen=True)
class _Loan:
    work: Callable[[PoolThread], None]


class PoolThread:
    __slots__ = ("has_place", "inbox", "is_excused", "job", "pool", "slice_ends")

    def __init__(self, pool: ThreadPool) -> None:
        self.pool = pool
        # Brings its next job, or its place back. None ends it.
        self.inbox: queue.SimpleQueue[Job | _Loan | None] = queue.SimpleQueue()
        self.job: Job | None = None
        self.has_place = True
        self.is_excused = False
        self.slice_ends = 0.0


class _ThisThread(threading.local):
    # Set on the threads that may give their place up.
    thread: PoolThread | None = None


_this = _ThisThread()


class ThreadPool:
    """Each job starts with no context variable set. A pinned pool's threads never give their place up."""

    def __init__(
        self, size: int, name: str, *, is_pinned: bool = False, start_thread: StartThread | None = None
    ) -> None:
        self.is_pinned = is_pinned
        # The line for places: jobs that have not begun, and threads that want to go on.
        self.backlog: collections.deque[Job | PoolThread] = collections.deque()
        self._size = size
        self._name = name
        self._start_thread = start_thread or (
            lambda work: threading.Thread(target=work, name=name, daemon=True).start()
        )
        self._lock = threading.Lock()
        self._busy = 0
        self._threads: set[PoolThread] = set()
        self._idle: list[PoolThread] = []
        self._moved_at = 0.0
        self._is_closed = False

    def is_full(self) -> bool:
        return self._busy >= self._size

    def is_stuck(self, is_deserted: Callable[[Job], bool]) -> bool:
        """Whether every place is taken by such a job."""
        with self._lock:
            jobs = [thread.job for thread in self._threads if thread.has_place]
        return sum(job is not None and is_deserted(job) for job in jobs) >= self._size

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._busy < self._size:
                (self._idle.pop() if self._idle else self._new_thread()).inbox.put(job)
                self._busy += 1
            else:
                self.backlog.append(job)

    def lend_thread(self, work: Callable[[PoolThread], None]) -> bool:
        """Have the thread that would get the next job do this, with no place. Return whether there was one."""
        with self._lock, contextlib.suppress(RuntimeError):
            (self._idle.pop() if self._idle else self._new_thread()).inbox.put(_Loan(work))
            return True
        return False

    def take_place(self) -> bool:
        """For a job that then goes to `run_in_place` or to `pass_place_to`.

        A pool of one gives none. With its thread lent it would start a second, and users count on there being one.
        """
        with self._lock:
            is_free = self._size > 1 and self._busy < self._size
            self._busy += is_free
        return is_free

    def run_in_place(self, thread: PoolThread) -> None:
        """On a thread that is lent: run its `job`, and give the place back."""
        self._run(thread, contextvars.Context())
        with self._lock:
            self._busy -= 1
            if self.backlog:
                self._move_line()

    def pass_place_to(self, job: Job) -> None:
        with self._lock:
            self.backlog.appendleft(job)
            self._busy -= 1
            self._move_line()

    def withdraw(self, job: Job) -> bool:
        with self._lock, contextlib.suppress(ValueError):
            self.backlog.remove(job)
            return True
        return False

    def promote(self, job: Job, may_pass: Callable[[object], bool]) -> None:
        """Move a job that waits to before the first that it may pass."""
        with self._lock, contextlib.suppress(ValueError):
            place = self.backlog.index(job)
            del self.backlog[place]
            ahead = itertools.islice(self.backlog, place)
            self.backlog.insert(next((n for n, other in enumerate(ahead) if may_pass(other)), place), job)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().inbox.put(None)

    def _new_thread(self) -> PoolThread:
        thread = PoolThread(self)
        self._start_thread(functools.partial(self._work, thread))
        self._threads.add(thread)
        return thread

    def _work(self, thread: PoolThread) -> None:
        _this.thread = None if self.is_pinned else thread
        with enrolled(lambda: thread.job):
            self._run_jobs(thread)
        with self._lock:
            self._threads.discard(thread)

    def _run(self, thread: PoolThread, context: contextvars.Context) -> None:
        assert thread.job is not None
        try:
            context.run(run_now, thread.job())
        except BaseException as error:
            logger.error("a job on %s failed:\n%s", self._name, capture(error).traceback)
        thread.job, thread.is_excused, thread.slice_ends = None, False, 0.0

    def _do_loan(self, thread: PoolThread, loan: _Loan) -> None:
        try:
            loan.work(thread)
        except BaseException as error:  # Users' code can leave a trace function behind, or aim an exception here.
            logger.error("%s was interrupted between jobs:\n%s", self._name, capture(error).traceback)

    def _run_jobs(self, thread: PoolThread) -> None:
        thread_state = contextvars.Context()
        next_job, lock, idle = thread.inbox.get, self._lock, self._idle
        while (job := next_job()) is not None:
            had_place = not isinstance(job, _Loan)
            if isinstance(job, _Loan):
                self._do_loan(thread, job)
            else:
                thread.job, context = job, thread_state.copy()
                self._run(thread, context)
                if self.is_pinned and len(context) > 1:
                    keep_thread_state(context, thread_state)
                del context
            del job
            with lock:
                idle.append(thread)
                self._busy -= had_place
                if self.backlog:
                    self._move_line()
                if (self._is_closed or len(idle) > self._size) and idle and idle[-1] is thread:
                    idle.pop()
                    return

    def _move_line(self) -> None:
        while self.backlog and self._busy < self._size:
            first = self.backlog[0]
            if isinstance(first, PoolThread):
                first.inbox.put(first.job)
            else:
                try:
                    (self._idle.pop() if self._idle else self._new_thread()).inbox.put(first)
                except RuntimeError:  # The system has no thread to give. The job gets the next that is done.
                    return
            self.backlog.popleft()
            self._busy += 1
            self._moved_at = time.monotonic()

    @contextlib.contextmanager
    def _lend_place(self, thread: PoolThread, *, returns_first: bool) -> Iterator[None]:
        with self._lock:
            thread.has_place = False
            self._busy -= 1
            self._move_line()
        try:
            yield
        finally:
            self._take_place_back(thread, returns_first)
            thread.has_place, thread.slice_ends = True, 0.0

    def _take_place_back(self, thread: PoolThread, is_first: bool) -> None:
        with self._lock:
            if self._busy < self._size or thread.is_excused:
                self._busy += 1
                return
            self.backlog.appendleft(thread) if is_first else self.backlog.append(thread)
        asked_at = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                thread.inbox.get(timeout=_STANDSTILL_SECONDS / 3)
                return
            with self._lock:
                patience = _STANDSTILL_SECONDS * 4 ** sum(other.is_excused for other in self._threads)
                if time.monotonic() - max(asked_at, self._moved_at) >= patience and thread in self.backlog:
                    self.backlog.remove(thread)
                    self._busy += 1
                    thread.is_excused = True
                    return


def stepping_aside() -> contextlib.AbstractContextManager[None]:
    """While this thread only waits, let another take its place in its pool. Hold no lock as the block ends."""
    thread = _this.thread
    if thread is None or thread.job is None or not thread.has_place:
        return contextlib.nullcontext()
    return thread.pool._lend_place(thread, returns_first=True)


def wait_for_client(future: concurrent.futures.Future[T]) -> T:
    """Wait for what a generator or a callback needs, which may come at once or never, and any number of times."""
    thread = _this.thread
    if thread is None or not thread.has_place:
        return future.result()
    now = time.monotonic()
    thread.slice_ends = thread.slice_ends or now + _SLICE_SECONDS
    if now < thread.slice_ends:
        try:
            return future.result(_BRIEF_SECONDS)
        except concurrent.futures.TimeoutError:
            pass
    with thread.pool._lend_place(thread, returns_first=False):
        return future.result()
