"""What the operations on a name need of its servers: a client's replicas, or a served function's own."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from packcall._calls.seen_versions import SeenVersions
from packcall._errors import PackcallError, PartlyDone, Unavailable, copy_error
from packcall._io.loop import spawn
from packcall._io.waiter import Start, Waiter, Work, deadline_after
from packcall._named.batches import side_by_side
from packcall._values.manifest import Version

# How long replicas that answer wait for those that do not.
_COURTESY_SECONDS = 2.0
_FAREWELL_SECONDS = 5.0

# Each server's address, with its answer or its error. Behind a proxy, several have one address.
Outcomes = list[tuple[str, Any]]


class OneServer(abc.ABC):
    """As one operation reaches it."""

    bytes_sent = 0
    # One call is on the wire while the server works on the other.
    most_in_flight = 2

    def __init__(self, waiter: Waiter, deadline: float | None, address: str) -> None:
        self.waiter = waiter
        self.deadline = deadline
        self.address = address

    @abc.abstractmethod
    async def call(self, function: str, *args: Any) -> Any: ...

    def leave(self, function: str, *args: Any) -> asyncio.Task[None]:
        """The last call, which only frees the server's memory sooner. It never fails, and has a time of its own."""

        async def call() -> None:
            with contextlib.suppress(PackcallError):
                await self.call(function, *args)

        self.deadline = deadline_after(_FAREWELL_SECONDS)
        return spawn(call())


class Servers(abc.ABC):
    seen: SeenVersions
    timeout: float | None = None
    wants_torch = False

    @abc.abstractmethod
    def run(self, start: Start, deadline: float | None) -> Any:
        """Return the outcome or, with asyncio, an awaitable."""

    @abc.abstractmethod
    async def all(self, waiter: Waiter, deadline: float | None) -> list[OneServer]:
        """In the order of their addresses, those that do not answer included."""

    @abc.abstractmethod
    async def ask_any(self, waiter: Waiter, deadline: float | None, function: str, *args: Any) -> Any: ...

    @abc.abstractmethod
    def watch(self, name: str, timeout: float | None) -> Any: ...


def courtesy_seconds(deadline: float | None) -> float:
    return _COURTESY_SECONDS if deadline is None else min(_COURTESY_SECONDS, (deadline - time.monotonic()) / 4)


async def on_each(servers: list[OneServer], work: Callable[[OneServer], Work[Any]]) -> Outcomes:
    async def outcome(server: OneServer) -> tuple[str, Any]:
        try:
            return server.address, await work(server)
        except PackcallError as error:
            return server.address, copy_error(error)

    return await side_by_side(map(outcome, servers))


def raise_failures(what: str, version: Version | None, outcomes: Outcomes) -> None:
    """`what` says what holds on those that did not fail."""
    failed = {address: outcome for address, outcome in outcomes if isinstance(outcome, PackcallError)}
    done = [address for address, outcome in outcomes if not isinstance(outcome, PackcallError)]
    if failed and not done:
        # What a server said tells more than a failure to reach one.
        raise copy_error(min(failed.values(), key=lambda error: isinstance(error, Unavailable)))
    if failed:
        reasons = "; ".join(f"{address} ({type(error).__name__}: {error})" for address, error in failed.items())
        partly = PartlyDone(f"{what} on {', '.join(done)}, but not on {reasons}")
        partly.version, partly.done, partly.failed = version, done, failed
        raise copy_error(partly)


def version_in(name: str, fields: dict[str, Any]) -> Version:
    tags = tuple(fields.get("tags", ()))
    return Version(name, fields["number"], fields["digest"], fields["size"], fields["time"], tags=tags)
