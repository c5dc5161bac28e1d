"""When a call that waits can no longer finish in its time, judged by its function's last runs.

Without this, an overloaded queue serves each call just too late, and the server works for nobody.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from packcall._errors import DeadlineExceeded, refused
from packcall._protocol import names
from packcall_server._context import CallContext

_NOTICEABLE_SECONDS = 0.002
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


def is_too_late(call: CallContext, run_seconds: Iterable[float], *, is_crowded: bool) -> bool:
    timeout, left = call._timeout, call.time_left
    if timeout is None or left is None:
        return False
    needed = time_needed(run_seconds, timeout)
    return left < (needed.crowded if is_crowded else needed.alone)


def check_in_time(call: CallContext, run_seconds: Iterable[float], waited: float) -> None:
    """Where there is no telling whether others wait too."""
    if waited > _NOTICEABLE_SECONDS and is_too_late(call, run_seconds, is_crowded=True):
        raise too_late()


class Overload:
    """Once a queue drops calls, some must go anyway. Keeping it short leaves the rest time for a slow network."""

    def __init__(self) -> None:
        self._dropped_at = -math.inf

    def note_drop(self) -> None:
        self._dropped_at = time.monotonic()

    def is_better_dropped(self, call: CallContext, last_in_line: CallContext) -> bool:
        timeout, left = call._timeout, call.time_left
        if timeout is None or left is None or time.monotonic() - self._dropped_at > timeout:
            return False
        return left <= timeout / 2 + _NOTICEABLE_SECONDS and (last_in_line.time_left or 0) > left + timeout / 4


def too_late() -> DeadlineExceeded:
    why = "the server is overloaded, and dropped the call, which had waited too long to finish within its timeout"
    return refused(DeadlineExceeded(f"{why}; the function did not run"), names.TOO_LATE)
