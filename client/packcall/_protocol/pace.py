"""The least rate that a transfer must keep up."""

from __future__ import annotations

from packcall._protocol.framing import MAX_FRAME_BYTES

_GRACE_SECONDS = 3.0


class Pace:
    """Each byte buys time at that rate, but no more is banked than the next frame could need."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._transfer: int | None = None
        self._missing = 0
        self._due = 0.0

    def keeps_up(self, now: float, transfer: int, missing: int) -> bool:
        """`transfer` tells one from the next, and `missing` is how many of its bytes have yet to move."""
        most = now + _GRACE_SECONDS + min(missing, MAX_FRAME_BYTES) / self._rate
        is_new = transfer != self._transfer or not 0 < missing <= self._missing
        self._due = most if is_new else min(most, self._due + (self._missing - missing) / self._rate)
        self._transfer, self._missing = transfer, missing
        return now <= self._due
