"""Log records from the server's loop, handled on another thread: a handler is the user's code, and may be slow."""

from __future__ import annotations

import logging
import threading
import time

from packcall_server._runners.pool import ThreadPool

# How long the loop may wait for handlers, in all, in each period.
_PATIENCE_SECONDS, _PERIOD_SECONDS = 0.25, 60.0
_MOST_WAITING = 1000
_CLOSE_SECONDS = 2.0


class LogRelay:
    """While the handlers are quick it waits for them, so that a failure is in the log before its caller hears of it."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._thread = ThreadPool(1, "packcall-log", is_pinned=True)
        self._last = threading.Event()
        self._last.set()
        self._patience = self._period_ends = 0.0
        self._dropped = 0

    def handle(self, record: logging.LogRecord) -> None:
        if len(self._thread.backlog) >= _MOST_WAITING:
            self._dropped += 1
            return
        dropped, self._dropped = self._dropped, 0
        handled = self._last = threading.Event()

        async def job() -> None:
            try:
                if dropped:
                    self._logger.warning("%d records were dropped, since the log could not keep up", dropped)
                self._logger.handle(record)
            finally:
                handled.set()

        try:
            self._thread.submit(job)
        except RuntimeError:  # No thread to be had.
            self._dropped += dropped + 1
            return handled.set()
        now = time.monotonic()
        if now > self._period_ends:
            self._patience, self._period_ends = _PATIENCE_SECONDS, now + _PERIOD_SECONDS
        if self._patience > 0:
            handled.wait(self._patience)
            self._patience -= time.monotonic() - now

    def close(self) -> None:
        self._last.wait(_CLOSE_SECONDS)
        self._thread.close()
