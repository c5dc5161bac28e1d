"""How long a function gets to return once its caller is gone, before it is killed with its worker's objects."""

from __future__ import annotations

_SECONDS_PAST_DEADLINE = 0.5
_SECONDS_PAST_CANCELLATION = 3.0
_MOST_SECONDS = 120.0


class KillDelays:
    """A function's first call in a worker may compile, or make a context. If every first call were killed for passing
    the timeout, no worker would ever be warm."""

    def __init__(self) -> None:
        self._for_first_call: dict[str, float] = {}

    def seconds(self, function: str, *, is_first: bool, timed_out: bool) -> float:
        usual = _SECONDS_PAST_DEADLINE if timed_out else _SECONDS_PAST_CANCELLATION
        return max(usual, self._for_first_call.get(function, 0)) if is_first else usual

    def note_first_call(self, function: str, seconds: float) -> None:
        """It took so long, or it was killed after so much patience."""
        self._for_first_call[function] = min(2 * seconds, _MOST_SECONDS)
