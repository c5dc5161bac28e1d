"""The one thing that blocking and asyncio code do differently: wait.

Client logic is written once, as coroutines that await nothing but a `Waiter`. The blocking one never suspends, so such
a coroutine runs to its end in one step on the caller's thread.
"""

from __future__ import annotations

import contextvars
import queue
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from packcall._errors import DeadlineExceeded, PackcallError

if TYPE_CHECKING:
    from packcall._io.socket_link import SocketLink

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

# While a callback runs, the token of the call that is waiting for it.
waiting_call: contextvars.ContextVar[str] = contextvars.ContextVar("packcall_waiting_call", default="")


class EnclosingCall(Protocol):
    """The served call that a client is used inside. A call that is made there belongs to it."""

    deadline: float | None
    error: PackcallError | None
    is_over: bool

    def when_cancelled(self, action: Callable[[], object]) -> Callable[[], None]: ...
    def stepping_aside(self) -> AbstractContextManager[None]: ...
    def count_nested(self, change: int) -> None: ...
    def chain(self, blocks: bool) -> str: ...


enclosing_call: contextvars.ContextVar[EnclosingCall] = contextvars.ContextVar("packcall_running_call")

_LONGEST_TIMEOUT = 1e8
_NOTHING_TO_DO = nullcontext()


class Mailbox:
    """Events from any thread, for one reader. It has no lock, so an interrupt cannot leave one held."""

    # Set by a reader that cannot block.
    wake: Callable[[], object] | None = None
    # The lane that its events come by, which its reader pumps while it waits.
    lane: SocketLink | None = None

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def put(self, event: Any) -> None:
        self.events.put(event)
        if (wake := self.wake) is not None:
            wake()


class Waiter(Protocol):
    """Where a call's coroutine runs: on the caller's thread, or on an event loop."""

    async def next_event(self, mailbox: Mailbox, deadline: float | None) -> Any:
        """If there is none by `deadline`, raise DeadlineExceeded."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Do something that may take long."""

    def spawn(self, work: Work[None]) -> Callable[[], object] | None:
        """Run `work` beside the call if possible, and return what cancels it."""

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any: ...


Start = Callable[[Waiter], Work[Any]]


class Feed(Protocol):
    """The source of an iterator's items."""

    async def more(self) -> list[Any]:
        """Return the next items, or none at the end."""

    def interrupt(self) -> None:
        """Make a `more` that is waiting raise. This alone is safe while one is."""

    def close(self) -> None: ...


class Submission(Protocol):
    """A call whose arguments have been read, and that has yet to be sent."""

    deadline: float | None

    def while_awaited(self, to_its_end: bool) -> AbstractContextManager[None]:
        """A thread does nothing but wait for it, which its server must know to see a deadlock."""

    async def wait_for_turn(self, waiter: Waiter) -> None: ...

    async def run(self, waiter: Waiter) -> Any: ...

    def stop(self) -> None:
        """From any thread. Once this has returned, nothing is read from its arguments or written to its `out`."""


class Driver(Waiter, Protocol):
    """How the user gets a coroutine's outcome."""

    def run(self, start: Start, deadline: float | None) -> Any: ...

    def submit(self, submission: Submission) -> Any: ...

    def iterate(self, feed: Feed) -> Any: ...


def only_waiting() -> AbstractContextManager[None]:
    """Inside a served function, this lets another call have the thread's place."""
    outer = enclosing_call.get(None)
    return _NOTHING_TO_DO if outer is None else outer.stepping_aside()


async def pause(waiter: Waiter, seconds: float) -> None:
    try:
        await waiter.next_event(Mailbox(), time.monotonic() + seconds)
    except DeadlineExceeded:
        return


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None or timeout > _LONGEST_TIMEOUT else time.monotonic() + timeout


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())


def timed_out() -> DeadlineExceeded:
    return DeadlineExceeded("the call did not finish within its timeout")
