"""Waiting for a server that is not ready: by `connect(wait=)`, or briefly for one that is behind on a name."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from packcall._cluster.session import Session
from packcall._errors import DeadlineExceeded, PackcallError, Unavailable
from packcall._io.keeper_work import on_keeper
from packcall._io.waiter import T, Waiter, Work, pause, seconds_until
from packcall._protocol import names

_POLL_SECONDS = 0.05
# A replica that refuses a call for being behind then reads its store at once.
_CATCHING_UP_SECONDS = 2.0


async def wait_for_server(
    session: Session, refusal: PackcallError, since: float, waiter: Waiter, deadline: float | None
) -> bool:
    """Return whether to try again, after a pause. `since` is by `perf_counter`. A busy server is ready."""
    wait = session.config.wait
    if not wait and refusal.reason == names.BEHIND and (deadline or math.inf) - time.monotonic() > 4 * _POLL_SECONDS:
        wait = _CATCHING_UP_SECONDS
    if not wait or not isinstance(refusal, Unavailable) or refusal.reason in names.OVERLOADED:
        return False
    if time.perf_counter() - since >= wait:
        return False
    await pause(waiter, min(_POLL_SECONDS, math.inf if deadline is None else seconds_until(deadline) or 0.0))
    if seconds_until(deadline) == 0:
        raise DeadlineExceeded(f"the call did not finish within its timeout, which it spent waiting: {refusal}")
    return True


async def on_keeper_when_ready(
    session: Session, start: Callable[[], Work[T]], waiter: Waiter, deadline: float | None
) -> T:
    """For work that is safe to repeat."""
    since = time.perf_counter()
    while True:
        session.check_usable()
        try:
            return await on_keeper(start, waiter, deadline)
        except Unavailable as error:
            if not await wait_for_server(session, error, since, waiter, deadline):
                raise
