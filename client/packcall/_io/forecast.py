"""Guesses that something will be over sooner than a thread could sleep and be woken for it."""

from __future__ import annotations

from packcall import _resources

# How long an end polls for its peer's next message, when that is expected so soon. After that, it sleeps.
# It must outlast a small call on a slow core with both ends asleep, or polling would never begin there.
POLLING_SECONDS = 600e-6

_POINTS_NEEDED, _MOST_POINTS, _COST_OF_A_MISS = 16, 32, 4


class Forecast:
    """A quick time earns a point. A slow one costs several, and more the slower it was."""

    __slots__ = ("_points", "_quick_seconds", "is_quick")

    def __init__(self, quick_seconds: float) -> None:
        self.is_quick = False
        self._quick_seconds = quick_seconds
        self._points = 0.0

    def note(self, seconds: float) -> None:
        if seconds >= self._quick_seconds:
            self._points = max(0.0, self._points - _COST_OF_A_MISS * seconds / self._quick_seconds)
        elif self._points < _MOST_POINTS:
            self._points += 1
        self.is_quick = self._points >= _POINTS_NEEDED


def forecast_of_waits() -> Forecast:
    """With one core, polling would only keep the peer from running, so no wait counts as quick."""
    return Forecast(POLLING_SECONDS if _resources.cpu_count() > 1 else 1e-9)
