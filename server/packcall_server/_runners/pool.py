"""Threads that are kept for reuse. The one that was idle last goes first, since users keep models in thread-locals."""

from __future__ import annotations

import collections
import contextvars
import functools
import logging
import queue
import threading
from collections.abc import Callable

from packcall._errors import capture
from packcall_server._runners.contexts import keep_thread_state

logger = logging.getLogger("packcall.calls")

Work = Callable[[], object]
# Runs its argument on some thread, without waiting for it. That returns once the pool is closed.
StartThread = Callable[[Callable[[], None]], None]
# Brings a thread its next work. None ends it.
_Inbox = queue.SimpleQueue[Work | None]

_MOST_GIVEN_UP = 16


class _ThisThread(threading.local):
    # While it runs work, and has yet to be counted as free.
    inbox: _Inbox | None = None


_this = _ThisThread()


class ThreadPool:
    """Work starts with no context variable set, but that a pinned pool keeps what libraries call a thread's settings.

    With `is_elastic`, no work waits, and `size` bounds only the idle threads.
    """

    def __init__(
        self,
        size: int,
        name: str,
        *,
        is_pinned: bool = False,
        is_elastic: bool = False,
        start_thread: StartThread | None = None,
    ) -> None:
        self.is_pinned = is_pinned
        self.backlog: collections.deque[Work] = collections.deque()
        self._size = size
        self._name = name
        self._is_elastic = is_elastic
        self._start_thread = start_thread or (
            lambda work: threading.Thread(target=work, name=name, daemon=True).start()
        )
        self._lock = threading.Lock()
        self._busy: set[_Inbox] = set()
        self._idle: list[_Inbox] = []
        self._given_up: set[_Inbox] = set()
        self._is_closed = False

    def submit(self, work: Work) -> None:
        """Raise RuntimeError if the system has no thread to give."""
        with self._lock:
            if self._is_elastic or len(self._busy) < self._size:
                self._start(work)
            else:
                self.backlog.append(work)

    def finishing(self) -> None:
        """The calling thread's work is all but done. Whatever its last act sets off may have this very thread."""
        inbox, _this.inbox = _this.inbox, None
        if inbox is None:
            return
        with self._lock:
            if self.backlog and inbox in self._busy:
                return inbox.put(self.backlog.popleft())
            if inbox in self._given_up or self._is_closed or len(self._idle) >= self._size:
                inbox.put(None)
            else:
                self._idle.append(inbox)
            self._busy.discard(inbox)
            self._given_up.discard(inbox)

    def replacer(self) -> Callable[[], bool]:
        """Return what puts another thread in the place of the calling one if that hangs, unless too many have."""
        assert _this.inbox is not None
        return functools.partial(self._replace, _this.inbox)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _replace(self, inbox: _Inbox) -> bool:
        with self._lock:
            if inbox not in self._busy or len(self._given_up) >= _MOST_GIVEN_UP:
                return False
            self._busy.remove(inbox)
            self._given_up.add(inbox)
            if self.backlog:
                self._start(self.backlog.popleft())
        return True

    def _start(self, work: Work) -> None:
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = _Inbox()
            self._start_thread(functools.partial(self._serve, inbox))
        self._busy.add(inbox)
        inbox.put(work)

    def _serve(self, inbox: _Inbox) -> None:
        thread_state = contextvars.Context()
        while (work := inbox.get()) is not None:
            _this.inbox, context = inbox, thread_state.copy()
            try:
                context.run(work)
            except BaseException as error:
                logger.error("work on %s failed:\n%s", self._name, capture(error).traceback)
            if self.is_pinned and len(context) > 1:
                keep_thread_state(context, thread_state)
            del work, context
            self.finishing()
