"""A client's lease on one server, and telling the server what it may free.

Callers and finalizers only append and assign here, so there is no lock. `maintain` runs on the keeper.
"""

from __future__ import annotations

import asyncio
import collections
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from packcall._errors import PackcallError, StaleRef
from packcall._io.keeper import KEEPER
from packcall.v1 import service_pb2 as pb

T = TypeVar("T")
# (method, request, response class, timeout)
Ask = Callable[[str, Any, Any, float], Awaitable[Any]]

RPC_SECONDS = 10.0
DEFAULT_SECONDS = 60.0
# After a release in the background, the next waits this many times as long as that one took, up to a limit.
_PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS = 4, 20.0
_REFS_PER_RELEASE = 20_000
_REMEMBERED_ABANDONED_CALLS = 10_000
_REMEMBERED_DROPPED_REFS = 1000


class Lease:
    """The server opens a lease with its first ref."""

    def __init__(self, replica_id: str) -> None:
        self.id = secrets.token_urlsafe(16)
        self.seconds = DEFAULT_SECONDS
        self.renewed_at = 0.0
        # These are released anyway, but perhaps not before the next call needs their room.
        self.just_dropped: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_DROPPED_REFS)
        self._replica_id = replica_id
        # A new object for each ref that comes, and the one that was latest when the server said that it had none.
        self.latest_ref: object = None
        self.latest_when_closed: object = None
        self._abandoned_until = 0.0
        self._releasing: asyncio.Task[None] | None = None
        self._released: collections.deque[str] = collections.deque()
        self._abandoned: collections.deque[pb.AbandonedCall] = collections.deque(maxlen=_REMEMBERED_ABANDONED_CALLS)

    @property
    def is_open(self) -> bool:
        return self.latest_ref is not self.latest_when_closed

    @property
    def may_hold_refs(self) -> bool:
        """An abandoned call may have opened it with refs that never came, and those last a lease's time."""
        return self.is_open or time.monotonic() < self._abandoned_until

    def note_ref(self) -> None:
        self.latest_ref = object()

    def drop(self, ref: str) -> None:
        self._released.append(ref)
        self.just_dropped.append(ref)

    def take_just_dropped(self) -> list[str]:
        return _take(self.just_dropped, _REMEMBERED_DROPPED_REFS)

    def abandon(self, number: int, payloads_received: int) -> None:
        self._abandoned_until = time.monotonic() + self.seconds
        self._abandoned.append(pb.AbandonedCall(number=number, payloads_received=payloads_received))

    def maintain(self, ask: Ask) -> bool:
        """Start a release if one is due, and return whether none is left to do.

        It is not waited for, so a dead server delays no other. A server takes up only a few RPCs in each turn of its
        loop, so one that is behind is sent fewer and larger releases, or they would crowd out every other.
        """
        if self._releasing is not None and not self._releasing.done():
            return False
        refs, abandoned = _take(self._released, _REFS_PER_RELEASE), _take(self._abandoned, _REMEMBERED_ABANDONED_CALLS)
        if (refs or abandoned) and self.may_hold_refs:
            self._releasing = KEEPER.spawn(self._release_and_pause(ask, refs, abandoned))
        return not (refs or abandoned)

    async def release(self, ask: Ask, refs: list[str], abandoned: list[pb.AbandonedCall], timeout: float) -> None:
        request = pb.ReleaseRequest(lease=self.id, refs=refs, abandoned=abandoned, replica=self._replica_id)
        try:
            await ask("Release", request, pb.ReleaseResponse, timeout)
        except StaleRef:
            return  # Its server is gone.
        except PackcallError:
            self._released += refs
            self._abandoned += abandoned

    async def _release_and_pause(self, ask: Ask, refs: list[str], abandoned: list[pb.AbandonedCall]) -> None:
        began_at = time.monotonic()
        await self.release(ask, refs, abandoned, RPC_SECONDS)
        await asyncio.sleep(min(_PAUSE_FACTOR * (time.monotonic() - began_at), _LONGEST_PAUSE_SECONDS))

    async def close(self, ask: Ask, timeout: float) -> None:
        request = pb.CloseLeaseRequest(lease=self.id, replica=self._replica_id)
        try:
            await ask("CloseLease", request, pb.CloseLeaseResponse, timeout)
        except PackcallError:
            return  # It expires by itself.


def _take(items: collections.deque[T], most: int) -> list[T]:
    taken: list[T] = []
    try:
        while items and len(taken) < most:
            taken.append(items.popleft())
    except IndexError:  # Another thread took the last.
        pass
    return taken
