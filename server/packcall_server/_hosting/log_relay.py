"""Log records handled on a thread of their own: a handler is the user's code, and may be slow."""

from __future__ import annotations

import logging
import queue
import threading
import time

# How long senders may wait for handlers, in all, in each period.
_WAIT_SECONDS, _PERIOD_SECONDS = 0.25, 60.0
_MOST_WAITING = 1000
_CLOSE_SECONDS = 2.0


class LogRelay:
    """While the handlers are quick it waits for them, so that a failure is in the log before its caller hears of it.

    Any thread may use it.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._records: queue.SimpleQueue[tuple[logging.LogRecord, threading.Event] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._seconds_left = self._period_ends = 0.0
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="packcall-log", daemon=True)
        self._thread.start()

    def handle(self, record: logging.LogRecord) -> None:
        handled, now = threading.Event(), time.monotonic()
        with self._lock:
            if self._records.qsize() >= _MOST_WAITING:
                self._dropped += 1
                return
            self._records.put((record, handled))
            if now > self._period_ends:
                self._seconds_left, self._period_ends = _WAIT_SECONDS, now + _PERIOD_SECONDS
        if (seconds := self._seconds_left) > 0:
            handled.wait(seconds)
            with self._lock:
                self._seconds_left -= time.monotonic() - now

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        for record, handled in iter(self._records.get, None):
            with self._lock:
                dropped, self._dropped = self._dropped, 0
            try:
                if dropped:
                    self._logger.warning("%d records were dropped, since the log could not keep up", dropped)
                self._logger.handle(record)
            except Exception:  # A filter's.
                logging.Handler().handleError(record)
            handled.set()
