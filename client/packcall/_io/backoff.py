"""The pauses between tries of something that may work later."""

from __future__ import annotations

import math
import time

from packcall._io.waiter import Waiter, pause


class Backoff:
    """Each pause is twice the last, up to `longest`. It gives up `give_up_after` seconds from its first."""

    def __init__(self, first: float, longest: float, give_up_after: float = math.inf) -> None:
        self._first, self._longest, self._give_up_after = first, longest, give_up_after
        self.reset()

    def reset(self) -> None:
        self._seconds = self._first
        self._failing_since: float | None = None

    @property
    def is_spent(self) -> bool:
        return self._failing_since is not None and time.monotonic() - self._failing_since >= self._give_up_after

    def next_seconds(self) -> float:
        self._failing_since = self._failing_since or time.monotonic()
        seconds, self._seconds = self._seconds, min(2 * self._seconds, self._longest)
        return seconds

    async def wait(self, waiter: Waiter, deadline: float | None) -> bool:
        """Return whether to try again, after a pause that ends by `deadline`."""
        if self.is_spent:
            return False
        await pause(waiter, min(self.next_seconds(), math.inf if deadline is None else deadline - time.monotonic()))
        return True
