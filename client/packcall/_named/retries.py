"""How long a publish, a fetch or a watch goes on trying after a cut."""

from __future__ import annotations

from collections.abc import Callable

from packcall._errors import DeadlineExceeded, OutcomeUnknown, Unavailable
from packcall._io.backoff import Backoff
from packcall._io.waiter import T, Waiter, Work, pause, seconds_until

PASSING = (Unavailable, OutcomeUnknown)
SECONDS_WITHOUT_PROGRESS = 20.0


class Retries:
    def __init__(self, waiter: Waiter, deadline: float | None, *, has_begun: bool = False) -> None:
        # As for any call, a server that cannot be reached to begin with is an error at once.
        self.has_begun = has_begun
        # Whether it gives up for want of progress: with no timeout, or when others are waiting for the outcome.
        self.is_brief = deadline is None
        self._waiter = waiter
        self._deadline = deadline
        self._backoff = Backoff(0.02, 0.5, SECONDS_WITHOUT_PROGRESS)

    def progressed(self) -> None:
        self._backoff.reset()

    async def run(self, attempt: Callable[[], Work[T]]) -> T:
        while True:
            try:
                return await attempt()
            except PASSING as error:
                is_spent = self.is_brief and self._backoff.is_spent
                if is_spent or (isinstance(error, Unavailable) and not self.has_begun):
                    raise
                why = str(error)
            seconds, left = self._backoff.next_seconds(), seconds_until(self._deadline)
            await pause(self._waiter, seconds if left is None else min(seconds, left))
            if left is not None and left <= seconds:
                raise DeadlineExceeded(f"the timeout passed; the last try failed with: {why}")
