"""A client's lease on one server: renewing it, and telling the server what it may free."""

from __future__ import annotations

import collections
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from packcall._errors import PackcallError, StaleRef
from packcall.v1 import service_pb2 as pb

# (method, request, response class, timeout, on_done)
StartUnary = Callable[[str, Any, Any, float, Callable[[Any], None]], None]

_REFS_PER_RELEASE = 20_000
_REMEMBERED_ABANDONED_CALLS = 10_000
_REMEMBERED_DROPPED_REFS = 1000
RPC_SECONDS = 10.0


class Lease:
    """The server opens a lease with its first ref, so it is renewed only once a ref has come."""

    def __init__(self, seconds: float) -> None:
        self.id = secrets.token_urlsafe(16)
        self.seconds = seconds
        self.is_open = False
        self.renewed_at = 0.0
        # A finalizer appends here. These are released anyway, but perhaps not before the next call needs their room.
        self.just_dropped: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_DROPPED_REFS)
        self._refs_seen = 0
        self._abandoned_until = 0.0
        self._next_renewal = 0.0
        self._lock = threading.Lock()
        self._released: list[str] = []
        self._abandoned: collections.deque[pb.AbandonedCall] = collections.deque(maxlen=_REMEMBERED_ABANDONED_CALLS)

    @property
    def may_hold_refs(self) -> bool:
        """An abandoned call may have opened it with refs that never came, and those last a lease's time."""
        return self.is_open or time.monotonic() < self._abandoned_until

    def note_ref(self) -> None:
        with self._lock:
            self._refs_seen += 1
            self.is_open = True

    def release(self, ref: str) -> None:
        with self._lock:
            self._released.append(ref)

    def take_just_dropped(self) -> list[str]:
        with self._lock:
            return [self.just_dropped.popleft() for _ in range(len(self.just_dropped))]

    def abandon(self, number: int, payloads_received: int) -> None:
        with self._lock:
            self._abandoned.append(pb.AbandonedCall(number=number, payloads_received=payloads_received))
            self._abandoned_until = time.monotonic() + self.seconds

    def maintain(self, start_unary: StartUnary) -> None:
        """Start whatever RPCs are due. None is waited for, so a dead server delays no other."""
        if not self.may_hold_refs:
            return
        now = time.monotonic()
        if self.is_open and now >= self._next_renewal:
            self._next_renewal = now + self.seconds / 4
            refs_seen = self._refs_seen
            request = pb.RenewLeaseRequest(lease=self.id)
            start_unary(
                "RenewLease", request, pb.RenewLeaseResponse, RPC_SECONDS, lambda o: self._renewed(o, refs_seen)
            )
        with self._lock:
            refs, self._released = self._released[:_REFS_PER_RELEASE], self._released[_REFS_PER_RELEASE:]
            abandoned = list(self._abandoned)
            self._abandoned.clear()
        if refs or abandoned:
            release = pb.ReleaseRequest(lease=self.id, refs=refs, abandoned=abandoned)
            start_unary("Release", release, pb.ReleaseResponse, RPC_SECONDS, lambda o: self._settled(o, release))

    def _renewed(self, outcome: object, refs_seen: int) -> None:
        with self._lock:
            if isinstance(outcome, StaleRef) and refs_seen == self._refs_seen:
                self.is_open = False
                self._released.clear()
            elif isinstance(outcome, PackcallError):
                self._next_renewal = 0.0
            else:
                self.renewed_at = time.monotonic()

    def _settled(self, outcome: object, request: pb.ReleaseRequest) -> None:
        if isinstance(outcome, PackcallError):
            with self._lock:
                self._released += request.refs
                self._abandoned += request.abandoned
