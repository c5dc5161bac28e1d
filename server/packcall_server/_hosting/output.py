"""What one call prints and logs, on its way to a caller that has asked for it."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

# In characters. A piece counts as at least `_PIECE`, which bounds their number too.
_BURST = 256 << 10
_PER_SECOND = 64 << 10
_PIECE = 32
_LONGEST_LINE = 16 << 10
_MOST_UNSENT = 1 << 20
_LAST_LINES = 10
_SECONDS_TO_SEND = 0.05

# Takes whether it is for standard error, and the text. Resolves once that has left the process.
Send = Callable[[bool, str], concurrent.futures.Future[Any]]


class CallOutput:
    """Any thread may write. A caller that does not read never holds the function up."""

    # Off in a worker whose server keeps them from callers, though not from its own log.
    has_tracebacks = True

    def __init__(self, send: Send, *, has_tracebacks: bool, is_on: bool) -> None:
        self.has_tracebacks &= has_tracebacks
        self._send = send
        self._is_on = is_on
        self._lock = threading.RLock()
        self._is_closed = False
        self._unfinished = {False: "", True: ""}
        self._allowance, self._counted_at = float(_BURST), time.monotonic()
        self._unsent: collections.deque[tuple[concurrent.futures.Future[Any], int]] = collections.deque()
        self._unsent_size = 0
        # In a flood: the newest lines, which often say why it ended, and how many came before them.
        self._held: collections.deque[tuple[bool, str]] = collections.deque()
        self._dropped = 0

    def write(self, is_error: bool, text: str) -> None:
        with self._lock:
            *lines, self._unfinished[is_error] = (self._unfinished[is_error] + text).split("\n")
            for line in lines:
                self._emit(is_error, line + "\n")
            if len(self._unfinished[is_error]) > _LONGEST_LINE:
                self.flush(is_error)

    def flush(self, is_error: bool) -> None:
        with self._lock:
            text, self._unfinished[is_error] = self._unfinished[is_error], ""
            if text:
                self._emit(is_error, text)

    def relay(self, is_error: bool, text: str) -> None:
        """A worker process has counted this already."""
        with self._lock:
            if self._has_room():
                self._end_flood()
                self._hand_over(is_error, text)
            else:
                self._hold(is_error, text)

    def close(self) -> None:
        with self._lock:
            for is_error in self._unfinished:
                self.flush(is_error)
            self._end_flood()
            if not self._is_on:
                self._send(True, "[this server has --no-call-logs]\n")
            self._is_closed = True

    def _emit(self, is_error: bool, text: str) -> None:
        if len(text) > _LONGEST_LINE:
            ending = "\n" if text.endswith("\n") else ""
            text = f"{text[:_LONGEST_LINE]} [packcall dropped {len(text) - _LONGEST_LINE} more characters]{ending}"
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._counted_at) * _PER_SECOND)
        self._counted_at = now
        if self._allowance < (_PER_SECOND if self._held else 0) or not self._has_room():
            return self._hold(is_error, text)
        self._end_flood()
        self._hand_over(is_error, text)
        if len(self._unsent) == 1:
            # The function's next step may crash its process, or hold the GIL.
            with contextlib.suppress(concurrent.futures.TimeoutError):
                self._unsent[0][0].result(_SECONDS_TO_SEND)

    def _hold(self, is_error: bool, text: str) -> None:
        self._held.append((is_error, text))
        if len(self._held) > _LAST_LINES:
            self._held.popleft()
            self._dropped += 1

    def _end_flood(self) -> None:
        if self._dropped:
            self._hand_over(True, f"[packcall dropped {self._dropped} lines here; the server's output has them]\n")
            self._dropped = 0
        while self._held:
            self._hand_over(*self._held.popleft())

    def _has_room(self) -> bool:
        while self._unsent and self._unsent[0][0].done():
            self._unsent_size -= self._unsent.popleft()[1]
        return self._unsent_size < _MOST_UNSENT

    def _hand_over(self, is_error: bool, text: str) -> None:
        if self._is_closed or not self._is_on:
            return
        size = max(len(text), _PIECE)
        self._allowance -= size
        self._unsent_size += size
        self._unsent.append((self._send(is_error, text.encode(errors="backslashreplace").decode()), size))
