"""The end of what a job prints and logs."""

from __future__ import annotations

import concurrent.futures
import threading

_MOST_CHARACTERS = 64 << 10
_SENT: concurrent.futures.Future[None] = concurrent.futures.Future()
_SENT.set_result(None)


class Tail:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._text = ""
        self._total = 0

    def add(self, is_error: bool, text: str) -> concurrent.futures.Future[None]:
        with self._lock:
            self._text = (self._text + text)[-_MOST_CHARACTERS:]
            self._total += len(text)
        return _SENT

    def read(self) -> tuple[str, int]:
        """The text, and how many characters there have been in all."""
        with self._lock:
            return self._text, self._total
