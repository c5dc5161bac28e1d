"""Refs and their leases. Safe from any thread. Ids are secrets, so no message here contains one."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packcall._errors import LimitExceeded, StaleRef
from packcall.v1 import value_pb2 as pb
from packcall_server._refs.disposal import Disposer
from packcall_server._refs.memory import Blocks, Ledger
from packcall_server._refs.objects import HeldObject, Objects
from packcall_server._registry.served import Routine
from packcall_server._runners.runner import Placement
from packcall_server._settings import Settings

STALE = "a ref that was released, expired, is another client's or predates a restart"


@dataclass(eq=False)
class Entry:
    value: Any
    kind: pb.RefKind
    blocks: Blocks = field(default_factory=dict)
    # Each was held for this entry. For an object or a function, the first is the one whose turn a call takes.
    objects: list[HeldObject] = field(default_factory=list)
    tensor_ids: list[int] = field(default_factory=list)
    # How a function runs.
    routine: Routine | None = None
    placement: Placement | None = None
    # The number of the call that sent it, and which of that call's payloads.
    origin: tuple[int, int] | None = None
    # Whether letting go of the value may run users' code. That of an object is left to its HeldObject.
    needs_disposal: bool = False
    disposer: Disposer | None = None

    def __del__(self) -> None:
        if self.needs_disposal and self.disposer is not None:
            self.disposer.dispose([vars(self).pop("value")])


@dataclass
class _Lease:
    entries: dict[str, Entry] = field(default_factory=dict)
    silent_seconds: float = 0.0


class RefTable:
    def __init__(self, settings: Settings, on_unheld: Callable[[HeldObject], None]) -> None:
        self.disposer = Disposer()
        self.objects = Objects(on_unheld, self.disposer)
        self.ref_count = 0
        self._ledger = Ledger()
        self._settings = settings
        self._lock = threading.Lock()
        self._reserved = 0
        # The collector may come to take it, on a thread that holds either lock.
        self._reserving = threading.RLock()
        self._leases: dict[str, _Lease] = {}

    @property
    def stored_bytes(self) -> int:
        return self._ledger.total + self._reserved

    @property
    def lease_count(self) -> int:
        return len(self._leases)

    def check_room(self, size: int) -> None:
        limits = self._settings
        if max(self.ref_count, len(self._leases) - limits.max_refs) >= limits.max_refs:
            raise LimitExceeded(f"the server holds {self.ref_count} refs, its --max-refs; release some")
        self._check_bytes(size)

    def reserve(self, size: int) -> None:
        """Count what is stored behind no ref."""
        with self._lock, self._reserving:
            self._check_bytes(size)
            self._reserved += size

    def unreserve(self, size: int) -> None:
        with self._reserving:
            self._reserved -= size

    def _check_bytes(self, size: int) -> None:
        limits = self._settings
        if self.stored_bytes + size > limits.max_stored_bytes:
            raise LimitExceeded(
                f"storing {size} bytes beside the {self.stored_bytes} held would pass "
                f"--max-stored-bytes ({limits.max_stored_bytes}); release some refs"
            )

    def add(self, lease_id: str, entry: Entry) -> str:
        """Return the entry's new ref, opening the lease if need be. The entry's objects are let go on refusal."""
        ref = secrets.token_urlsafe(16)
        entry.disposer = self.disposer
        try:
            with self._lock:
                self.check_room(self._ledger.growth(entry.blocks))
                lease = self._leases.get(lease_id) or self._leases.setdefault(lease_id, _Lease())
                lease.entries[ref] = entry
                lease.silent_seconds = 0
                self.ref_count += 1
                self._ledger.add(entry.blocks)
        except LimitExceeded:
            self._let_go([entry])
            raise
        return ref

    def borrow(self, lease_id: str, ref: str, borrowed: list[HeldObject]) -> Entry | None:
        """Find an entry, and keep its objects open until `give_back(borrowed)`. LEASE/ID names another's."""
        if "/" in ref:
            lease_id, _, ref = ref.rpartition("/")
        with self._lock:
            lease = self._leases.get(lease_id)
            entry = lease.entries.get(ref) if lease else None
            borrowed += map(self.objects.hold, entry.objects if entry else ())
        return entry

    def give_back(self, borrowed: list[HeldObject]) -> None:
        while borrowed:
            self.objects.let_go(borrowed.pop())

    def renew(self, lease_id: str) -> None:
        lease = self._leases.get(lease_id)
        if lease is None:
            raise StaleRef("the lease is not open: it expired, was closed or predates a restart")
        lease.silent_seconds = 0

    def release(self, lease_id: str, refs: Iterable[str]) -> None:
        with self._lock:
            entries = self._leases.get(lease_id, _Lease()).entries
            freed = self._uncount([entries.pop(ref) for ref in refs if ref in entries])
        self._let_go(freed)

    def release_undelivered(self, lease_id: str, payloads_received: Mapping[int, int]) -> None:
        with self._lock:
            lost = [
                ref
                for ref, entry in self._leases.get(lease_id, _Lease()).entries.items()
                if entry.origin and entry.origin[1] >= payloads_received.get(entry.origin[0], 1 << 64)
            ]
        self.release(lease_id, lost)

    def close_lease(self, lease_id: str) -> None:
        with self._lock:
            freed = self._uncount(list(self._leases.pop(lease_id, _Lease()).entries.values()))
        self._let_go(freed)

    def close_all(self) -> None:
        for lease_id in list(self._leases):
            self.close_lease(lease_id)

    def age(self, seconds: float, in_use: set[str]) -> None:
        """Leases age by ticks, not by the clock, so a server that was stalled does not blame its clients."""
        for lease_id, lease in list(self._leases.items()):
            lease.silent_seconds = 0 if lease_id in in_use else lease.silent_seconds + seconds
            if lease.silent_seconds >= self._settings.lease_seconds:
                self.close_lease(lease_id)
        self.objects.forget_closed()

    def _uncount(self, entries: list[Entry]) -> list[Entry]:
        self.ref_count -= len(entries)
        for entry in entries:
            self._ledger.remove(entry.blocks)
        return entries

    def _let_go(self, entries: list[Entry]) -> None:
        for entry in entries:
            for held in entry.objects:
                self.objects.let_go(held)
