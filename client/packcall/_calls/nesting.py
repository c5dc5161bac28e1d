"""A call that is made inside a served function ends with that function's own."""

from __future__ import annotations

from collections.abc import Callable

from packcall._errors import Cancelled, DeadlineExceeded, PackcallError
from packcall._io.waiter import EnclosingCall, timed_out


def join(outer: EnclosingCall, stop: Callable[[PackcallError], None], blocks: bool) -> Callable[[], None]:
    """Return what undoes this. A call that `blocks` gives up its thread's place as it waits; any other is counted."""

    def stop_with_it() -> None:
        has_timed_out = isinstance(outer.error, DeadlineExceeded)
        stop(timed_out() if has_timed_out else Cancelled("the call that made this one was cancelled"))

    withdraw = outer.when_cancelled(stop_with_it)
    if blocks:
        return withdraw

    def leave() -> None:
        withdraw()
        outer.count_nested(-1)

    outer.count_nested(1)
    return leave
