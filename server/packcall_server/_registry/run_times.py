"""When a call that waits can no longer finish in its time, judged by its function's last runs.

Without this, an overloaded queue serves each call just too late, and the server works for nobody.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from packcall._errors import DeadlineExceeded, refused
from packcall._protocol import names
from packcall_server._context import CallState

NOTICEABLE_SECONDS = 0.002
_SLACK = 1.25
# For the network, whose time the caller's clock counts and ours does not.
_TRAVEL_SHARE, _MOST_TRAVEL_SECONDS = 0.1, 0.1


class Needed(NamedTuple):
    """The seconds that a waiting call must have left, to be worth starting."""

    # With nobody behind it, a try costs nothing, so it goes by the quickest run.
    alone: float
    # With others behind it, the place should go to one that is sure to be in time.
    crowded: float


def time_needed(run_seconds: Iterable[float], timeout: float) -> Needed:
    runs = sorted(run_seconds)
    if not runs:
        return Needed(0.0, 0.0)
    # A timeout that no run would have met says that this call is unlike them, or that they were warming up.
    alone = runs[0] if runs[0] < timeout else 0.0
    safe = _SLACK * runs[len(runs) * 3 // 4] + min(_TRAVEL_SHARE * timeout, _MOST_TRAVEL_SECONDS)
    return Needed(alone, max(alone, min(safe, timeout / 2)))


class RunTimes(collections.deque[float]):
    """How long a function's last calls took."""

    _dropped_at = -math.inf

    def __init__(self) -> None:
        super().__init__(maxlen=32)

    def is_too_late(self, call: CallState, timeout: float, last_in_line: CallState | None) -> bool:
        """`last_in_line` is None if the call holds nobody up."""
        left, needed = call.time_left or 0.0, time_needed(self, timeout)
        is_late = left <= (needed.crowded if last_in_line else needed.alone) and bool(self)
        # Once a line drops calls, some must go anyway. Keeping it short leaves the rest time for a slow network.
        if last_in_line and not is_late and time.monotonic() - self._dropped_at <= timeout:
            is_late = left <= timeout / 2 + NOTICEABLE_SECONDS and (last_in_line.time_left or 0) > left + timeout / 4
        if is_late:
            self._dropped_at = time.monotonic()
        return is_late


def too_late() -> DeadlineExceeded:
    why = "the server is overloaded, and dropped the call, which had waited too long to finish within its timeout"
    return refused(DeadlineExceeded(f"{why}; the function did not run"), names.TOO_LATE)
