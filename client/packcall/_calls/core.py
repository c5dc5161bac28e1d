"""What every call is made with: a session, and a driver that knows how to wait."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from packcall._cluster.replica import Replica
from packcall._cluster.session import Session
from packcall._io.waiter import Mailbox
from packcall.v1.value_pb2 import Ref

T = TypeVar("T")
Work = Coroutine[Any, Any, T]

# While a callback runs, the token of the call that is waiting for it.
waiting_call: contextvars.ContextVar[str] = contextvars.ContextVar("packcall_waiting_call", default="")


class Waiter(Protocol):
    """Where a call's coroutine runs: on the caller's thread, or on an event loop."""

    async def next_event(self, mailbox: Mailbox, deadline: float | None) -> Any:
        """If there is none by `deadline`, raise DeadlineExceeded."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Do something that may take long."""

    def spawn(self, work: Work[None]) -> Callable[[], object] | None:
        """Run `work` beside the call if possible, and return what cancels it."""

    async def invoke(self, callback: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any: ...


class Feed(Protocol):
    """The source of an iterator's items."""

    async def more(self) -> list[Any]:
        """Return the next items, or none at the end."""

    def interrupt(self) -> None:
        """Make a `more` that is waiting raise. This alone is safe while one is."""

    def close(self) -> None: ...


class Driver(Waiter, Protocol):
    """How the user gets a coroutine's outcome."""

    def run(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> Any: ...

    def submit(self, start: Callable[[Waiter], Work[Any]], deadline: float | None) -> Any: ...

    def iterate(self, feed: Feed, core: ClientCore) -> Any: ...


class ClientCore:
    """A client and all of its functions, refs and iterators hold this. When the last goes, the session closes."""

    def __init__(self, session: Session, driver: Driver, wrap_ref: Callable[[ClientCore, Replica, Ref], Any]) -> None:
        self.session = session
        self.driver = driver
        self.wrap_ref = wrap_ref
        weakref.finalize(self, session.later, session.close).atexit = False
