"""How long a publish, a fetch or a watch goes on trying after a cut."""

from __future__ import annotations

from packcall._errors import DeadlineExceeded, OutcomeUnknown, PackcallError, Unavailable, copy_error
from packcall._io.backoff import Backoff
from packcall._io.waiter import Waiter, pause, seconds_until

PASSING = (Unavailable, OutcomeUnknown)
# With no timeout, or when others are waiting for the outcome.
SECONDS_WITHOUT_PROGRESS = 20.0


class Retries:
    def __init__(self, waiter: Waiter, deadline: float | None) -> None:
        # As for any call, a server that cannot be reached to begin with is an error at once.
        self.has_begun = False
        self._waiter = waiter
        self._deadline = deadline
        self._backoff = Backoff(0.02, 0.5, SECONDS_WITHOUT_PROGRESS)

    def progressed(self) -> None:
        self._backoff.reset()

    async def pause(self, error: PackcallError, *, is_brief: bool = False) -> None:
        """Return when it is time to try again, or raise."""
        left = seconds_until(self._deadline)
        is_spent = (is_brief or left is None) and self._backoff.is_spent
        if is_spent or (isinstance(error, Unavailable) and not self.has_begun):
            raise copy_error(error)
        seconds = self._backoff.next_seconds()
        await pause(self._waiter, seconds if left is None else min(seconds, left))
        if left is not None and left <= seconds:
            raise DeadlineExceeded(f"the timeout passed; the last try failed with: {error}")
