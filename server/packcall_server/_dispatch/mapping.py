"""The results of a `map` frame's calls: when they are sent, and when the frame ends early."""

from __future__ import annotations

import threading
import time

from packcall._protocol import names
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Signal

_FLUSH_SECONDS = 0.05
_RETRY_SECONDS = 0.002
# With less than this share of the timeout left, the rest of a frame is left for the client to send again.
_LEAST_TIME_LEFT = 0.9
# A frame's results need no credit, so only this bounds what the client must hold. It has eight frames in flight.
_MOST_BYTES = 8 << 20


class MapResults:
    """The function's thread holds `lock` while it adds a result, and until it has decided whether to go on."""

    def __init__(self, call: Call) -> None:
        self.lock = threading.Lock()
        self.exporter = call.new_exporter()
        self.reply = call.conversation.new_reply(self.exporter)
        self.unsent = 0
        self._call = call
        self._conversation = call.conversation
        self._flushed_at = time.perf_counter()
        self._bytes_sent = 0
        self._is_cut = self._is_over = False
        if (timeout := call.request.timeout) is not None and names.CUT_SHORT in call.request.features:
            self._conversation.call_later(min(_FLUSH_SECONDS, timeout * (1 - _LEAST_TIME_LEFT)), self._cut_short)

    def must_stop(self) -> bool:
        timeout = self._call.request.timeout
        is_late = timeout is not None and (self._call.time_left or 0) < timeout * _LEAST_TIME_LEFT
        return is_late or self._is_cut or self._bytes_sent + self.reply.body_size > _MOST_BYTES

    def must_flush(self) -> bool:
        """A result that borrows memory must be gone before the function runs again."""
        return self.reply.body_size > 0 or time.perf_counter() - self._flushed_at > _FLUSH_SECONDS

    def flush(self, cut_short: bool = False) -> Signal | None:
        self._bytes_sent += self.reply.body_size
        sent = self._conversation.send_items(self.reply, self.exporter, cut_short)
        self.exporter = self._call.new_exporter()
        self.reply = self._conversation.new_reply(self.exporter)
        self.unsent, self._flushed_at = 0, time.perf_counter()
        return sent

    def close(self) -> None:
        with self.lock:
            self._is_over = True

    def _cut_short(self) -> None:
        """On the server's loop. One call is slow, and the results before it must not share its timeout."""
        if not self.lock.acquire(blocking=False):
            return self._conversation.call_later(_RETRY_SECONDS, self._cut_short)
        try:
            if not (self._is_over or self._call.cancelled or self.reply.body_size):
                self._is_cut = True
                self.flush(cut_short=True)
        finally:
            self.lock.release()
