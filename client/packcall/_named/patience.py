"""How long a publish, a fetch or a watch goes on trying after a cut."""

from __future__ import annotations

import math
import time

from packcall._errors import DeadlineExceeded, OutcomeUnknown, PackcallError, Unavailable, copy_error
from packcall._io.waiter import Waiter, pause

PASSING = (Unavailable, OutcomeUnknown)
# With no timeout, or when others are waiting for the outcome.
SECONDS_WITHOUT_PROGRESS = 20.0
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5


class Patience:
    def __init__(self, waiter: Waiter, deadline: float | None) -> None:
        # As for any call, a server that cannot be reached to begin with is an error at once.
        self.has_begun = False
        self._waiter = waiter
        self._deadline = deadline
        self._failing_since: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS

    def progressed(self) -> None:
        self._failing_since, self._pause = None, _FIRST_PAUSE_SECONDS

    async def pause(self, error: PackcallError, *, is_brief: bool = False) -> None:
        """Return when it is time to try again, or raise."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        is_spent = (is_brief or self._deadline is None) and now - self._failing_since > SECONDS_WITHOUT_PROGRESS
        if is_spent or (isinstance(error, Unavailable) and not self.has_begun):
            raise copy_error(error)
        left = math.inf if self._deadline is None else self._deadline - now
        await pause(self._waiter, min(self._pause, left))
        if left <= self._pause:
            raise DeadlineExceeded(f"the timeout passed; the last try failed with: {error}")
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
