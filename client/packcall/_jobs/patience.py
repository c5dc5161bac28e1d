"""How long a client keeps trying to get back to a job."""

from __future__ import annotations

import math
import time

from packcall._cluster.session import Session
from packcall._io.waiter import Waiter, pause, seconds_until

_SECONDS = 20.0
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.005, 0.5


class Patience:
    def __init__(self, session: Session) -> None:
        self._seconds = max(_SECONDS, session.config.wait or 0.0)
        self._pause = _FIRST_PAUSE_SECONDS
        self.renew()

    def renew(self) -> None:
        self._until = time.monotonic() + self._seconds

    async def wait(self, waiter: Waiter, deadline: float | None) -> bool:
        """Return whether to try again, after a pause."""
        if time.monotonic() >= self._until:
            return False
        await pause(waiter, min(self._pause, math.inf if deadline is None else seconds_until(deadline) or 0.0))
        self._pause = min(2 * self._pause, _LAST_PAUSE_SECONDS)
        return True
