"""The one thing that blocking and asyncio code do differently: wait.

Client logic is written once, as coroutines that await nothing but a `Wait`. The blocking one never suspends, so such
a coroutine runs to its end in one step on the caller's thread.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Awaitable, Callable
from typing import Any

from packcall._errors import DeadlineExceeded


class Mailbox:
    """Events from any thread, for one reader. A reader that cannot block sets `wake`."""

    __slots__ = ("events", "wake")

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.wake: Callable[[], object] | None = None

    def put(self, event: Any) -> None:
        self.events.put(event)
        if (wake := self.wake) is not None:
            wake()


# Returns the next event, or raises DeadlineExceeded if there is none by the deadline.
Wait = Callable[[Mailbox, float | None], Awaitable[Any]]

_LONGEST_TIMEOUT = 1e8


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None or timeout > _LONGEST_TIMEOUT else time.monotonic() + timeout


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("the call did not finish within its timeout")
