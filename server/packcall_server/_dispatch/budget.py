"""The memory that calls' arguments and the copies of their results may take, claimed before it is taken."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from packcall._errors import LimitExceeded, Unavailable, refused
from packcall._protocol import names
from packcall_server._settings import Settings

# The most that gRPC was seen to buffer for a stream that is receiving.
_STREAM_BUFFER_BYTES = 16 << 20
_UNCOUNTED_BYTES = 1 << 20


class Budget:
    def __init__(self, settings: Settings) -> None:
        self.used = 0
        self._per_call = settings.max_call_bytes
        self._total = settings.max_inflight_bytes
        self._lock = threading.Lock()


class Claim:
    """One payload's share of a budget. Once it is closed, it still refuses what would not fit, but holds nothing."""

    __slots__ = ("_budget", "_buffers", "_is_closed", "_size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = self._buffers = 0
        self._is_closed = False

    def add(self, size: int, *, streamed: int = 0) -> None:
        """Claim `size` more bytes, and room for gRPC's buffers while `streamed` of them arrive."""
        budget, wanted = self._budget, self._size + size
        if wanted > budget._per_call or wanted > budget._total:
            is_per_call = wanted > budget._per_call
            limit = (
                f"--max-call-bytes ({budget._per_call})" if is_per_call else f"--max-inflight-bytes ({budget._total})"
            )
            raise LimitExceeded(f"the arguments take {wanted} bytes or more, past {limit}")
        # A call that fits the budget alone is never refused for its own buffers.
        buffers = streamed and min(streamed, _STREAM_BUFFER_BYTES, budget._total - wanted)
        with budget._lock:
            if budget.used + size + buffers > budget._total:
                why = f"the server is busy: {size} more bytes pass --max-inflight-bytes ({budget._total}); try again"
                raise refused(Unavailable(why), names.BUSY)
            if not self._is_closed:
                budget.used += size + buffers
                self._size += size
                self._buffers += buffers

    @contextlib.contextmanager
    def copy_of_result(self, size: int, *, is_made: bool = False) -> Iterator[None]:
        """Count it during the block. One that is small, or is made already and alone, is never refused."""
        budget = self._budget
        share = 0 if size <= _UNCOUNTED_BYTES else min(size, budget._total - self._size) if is_made else size
        with budget._lock:
            if budget.used + share > budget._total:
                limit = f"--max-inflight-bytes ({budget._total})"
                raise LimitExceeded(f"a reply of {size} bytes does not fit {limit} beside the calls that are open")
            budget.used += share
        try:
            yield
        finally:
            with budget._lock:
                budget.used -= share

    def end_streaming(self) -> None:
        with self._budget._lock:
            self._budget.used -= self._buffers
            self._buffers = 0

    def close(self) -> None:
        with self._budget._lock:
            self._budget.used -= self._size + self._buffers
            self._size = self._buffers = 0
            self._is_closed = True
