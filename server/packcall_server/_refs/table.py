"""Refs and their leases, which each caller has apart. Safe from any thread. No message has an id, which is a secret."""

from __future__ import annotations

import collections
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packcall._errors import LimitExceeded, StaleRef
from packcall.v1 import value_pb2 as pb
from packcall_server._access.identity import ANYONE, Identity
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
    # The functions that it came from. To call it takes the right to call those.
    makers: frozenset[str] = frozenset()
    # Whether letting go of the value may run users' code. That of an object is left to its HeldObject.
    needs_disposal: bool = False
    disposer: Disposer | None = None

    def __del__(self) -> None:
        if self.needs_disposal and self.disposer is not None:
            self.disposer.dispose([vars(self).pop("value")])


# The caller's name, and the id that its client chose.
LeaseKey = tuple[str | None, str]


@dataclass
class Lease:
    entries: dict[str, Entry] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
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
        self._leases: dict[LeaseKey, Lease] = {}
        self._ledgers_by_caller: dict[str, Ledger] = collections.defaultdict(Ledger)
        self._reserved_by_caller: collections.Counter[str | None] = collections.Counter()

    @property
    def stored_bytes(self) -> int:
        return self._ledger.total + self._reserved

    @property
    def lease_count(self) -> int:
        return len(self._leases)

    def leases(self) -> dict[LeaseKey, Lease]:
        return self._leases.copy()

    def lease_of(self, caller: Identity, lease_id: str) -> Lease | None:
        return self._leases.get((caller.name, lease_id))

    def check_room(self, size: int) -> None:
        limits = self._settings
        if max(self.ref_count, len(self._leases) - limits.max_refs) >= limits.max_refs:
            raise LimitExceeded(f"the server holds {self.ref_count} refs, its --max-refs; release some")
        self._check_bytes(size)

    def check_quota(self, caller: Identity, size: int) -> None:
        if caller.name is not None and (most := caller.rights.max_stored_bytes) is not None:
            held = self._ledgers_by_caller[caller.name].total + self._reserved_by_caller[caller.name]
            if held + size > most:
                raise LimitExceeded(
                    f"storing {size} bytes beside the {held} that {caller.name} holds would pass its "
                    f"max_stored_bytes ({most}); release some refs"
                )

    def reserve(self, size: int, caller: Identity = ANYONE) -> None:
        """Count what is stored behind no ref."""
        with self._lock, self._reserving:
            self.check_quota(caller, size)
            self._check_bytes(size)
            self._reserved += size
            self._reserved_by_caller[caller.name] += size

    def unreserve(self, size: int, caller: Identity = ANYONE) -> None:
        with self._reserving:
            self._reserved -= size
            self._reserved_by_caller[caller.name] -= size

    def _check_bytes(self, size: int) -> None:
        limits = self._settings
        if self.stored_bytes + size > limits.max_stored_bytes:
            raise LimitExceeded(
                f"storing {size} bytes beside the {self.stored_bytes} held would pass "
                f"--max-stored-bytes ({limits.max_stored_bytes}); release some refs"
            )

    def add(self, caller: Identity, lease_id: str, entry: Entry) -> str:
        """Return the entry's new ref, opening the lease if need be. The entry's objects are let go on refusal."""
        ref = secrets.token_urlsafe(16)
        entry.disposer = self.disposer
        try:
            with self._lock:
                if caller.name is not None:
                    self.check_quota(caller, self._ledgers_by_caller[caller.name].growth(entry.blocks))
                self.check_room(self._ledger.growth(entry.blocks))
                key = caller.name, lease_id
                lease = self._leases.get(key) or self._leases.setdefault(key, Lease())
                lease.entries[ref] = entry
                lease.silent_seconds = 0
                self.ref_count += 1
                for ledger in self._ledgers_of(key, lease):
                    ledger.add(entry.blocks)
        except LimitExceeded:
            self._let_go([entry])
            raise
        return ref

    def borrow(self, caller: Identity, lease_id: str, ref: str, borrowed: list[HeldObject]) -> Entry | None:
        """Find an entry, and keep its objects open until `give_back(borrowed)`. LEASE/ID is in another lease."""
        if "/" in ref:
            lease_id, _, ref = ref.rpartition("/")
        with self._lock:
            lease = self._leases.get((caller.name, lease_id))
            entry = lease.entries.get(ref) if lease else None
            borrowed += map(self.objects.hold, entry.objects if entry else ())
        return entry

    def give_back(self, borrowed: list[HeldObject]) -> None:
        while borrowed:
            self.objects.let_go(borrowed.pop())

    def renew(self, caller: Identity, lease_id: str) -> None:
        if (lease := self.lease_of(caller, lease_id)) is None:
            raise StaleRef("the lease is not open: it expired, was closed or predates a restart")
        lease.silent_seconds = 0

    def release(self, caller: Identity, lease_id: str, refs: Iterable[str]) -> None:
        key = caller.name, lease_id
        with self._lock:
            lease = self._leases.get(key) or Lease()
            freed = self._uncount(key, lease, [lease.entries.pop(ref) for ref in refs if ref in lease.entries])
        self._let_go(freed)

    def release_undelivered(self, caller: Identity, lease_id: str, payloads_received: Mapping[int, int]) -> None:
        with self._lock:
            lost = [
                ref
                for ref, entry in self._leases.get((caller.name, lease_id), Lease()).entries.items()
                if entry.origin and entry.origin[1] >= payloads_received.get(entry.origin[0], 1 << 64)
            ]
        self.release(caller, lease_id, lost)

    def close_lease(self, caller: Identity, lease_id: str) -> None:
        self._close((caller.name, lease_id))

    def close_all(self) -> None:
        for key in list(self._leases):
            self._close(key)

    def age(self, seconds: float, in_use: set[LeaseKey]) -> None:
        """Leases age by ticks, not by the clock, so a server that was stalled does not blame its clients."""
        for key, lease in list(self._leases.items()):
            lease.silent_seconds = 0 if key in in_use else lease.silent_seconds + seconds
            if lease.silent_seconds >= self._settings.lease_seconds:
                self._close(key)
        self.objects.forget_closed()

    def _close(self, key: LeaseKey) -> None:
        with self._lock:
            lease = self._leases.pop(key, Lease())
            freed = self._uncount(key, lease, list(lease.entries.values()))
        self._let_go(freed)

    def _ledgers_of(self, key: LeaseKey, lease: Lease) -> list[Ledger]:
        return [self._ledger, lease.ledger, *([] if key[0] is None else [self._ledgers_by_caller[key[0]]])]

    def _uncount(self, key: LeaseKey, lease: Lease, entries: list[Entry]) -> list[Entry]:
        self.ref_count -= len(entries)
        for ledger in self._ledgers_of(key, lease):
            for entry in entries:
                ledger.remove(entry.blocks)
        return entries

    def _let_go(self, entries: list[Entry]) -> None:
        for entry in entries:
            for held in entry.objects:
                self.objects.let_go(held)
