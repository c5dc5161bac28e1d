"""Ownership of a ref on the client, and how refs and callbacks enter and leave values."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from packcall import _resources
from packcall._calls.core import ClientCore
from packcall._cluster.lease import RPC_SECONDS
from packcall._cluster.replica import Replica
from packcall._errors import BadArgument, DeadlineExceeded, LimitExceeded, StaleRef
from packcall._io.keeper_work import on_keeper
from packcall._io.waiter import Mailbox, Waiter, deadline_after
from packcall._values.decode import Importer, ValueLimits
from packcall._values.encode import Exporter
from packcall._values.problems import ValueProblem, type_name
from packcall.v1 import value_pb2


class _Whereabouts(NamedTuple):
    """What another process needs in order to use a ref."""

    id: str
    replica: str
    address: str
    authority: str | None
    route: str


class Handle:
    """The one owner of a ref's id. Dropping it releases the ref. Its copy in another process only borrows that."""

    __slots__ = ("_session", "core", "id", "is_released", "line", "line_session", "replica")

    def __init__(self, core: ClientCore, replica: Replica, ref_id: str, is_borrowed: bool = False) -> None:
        self.core = core
        self.replica = replica
        self.id = ref_id
        self._session = None if is_borrowed else core.session
        # The calls that wait to be sent to its object, in order.
        self.line: collections.deque[Mailbox] | None = None
        self.line_session: object = None
        self.is_released = False
        if not is_borrowed:
            replica.lease.note_ref()

    @property
    def is_held(self) -> bool:
        """Whether it is for this process to release."""
        return not self.is_released and self._session is self.core.session

    def locate(self, core: ClientCore) -> tuple[Replica, str]:
        """Its replica, as this client knows that, and the id to send there."""
        if self._session is core.session:
            return self.replica, self.id
        if core.config.family != self.core.config.family:
            raise ValueProblem("a ref that is another client's", error_class=StaleRef)
        place = self._whereabouts()
        return _find_replica(core, place), place.id

    async def release(self, waiter: Waiter) -> None:
        if not self.is_held:
            self.is_released = True
            return
        replica, session = self.replica, self.core.session
        seconds = min(session.timeout or RPC_SECONDS, RPC_SECONDS)
        try:
            self.is_released = True
            if not session.cluster.is_closed:
                release = functools.partial(replica.lease.release, replica.ask, [self.id], [], seconds)
                await on_keeper(release, waiter, deadline_after(seconds))
        except BaseException as error:
            self._release_later()
            if not isinstance(error, DeadlineExceeded):
                raise

    def drop(self) -> None:
        """Release it in the background."""
        self.is_released = True
        self._release_later()

    def _release_later(self) -> None:
        if self._session is self.core.session:
            self.replica.lease.drop(self.id)
            self.core.session.maintain_soon()

    def _whereabouts(self) -> _Whereabouts:
        replica = self.replica
        ref_id = self.id if self._session is None else f"{replica.lease.id}/{self.id}"
        return _Whereabouts(ref_id, replica.id, replica.endpoint.address, replica.endpoint.authority, replica.route)

    def __del__(self) -> None:
        if not getattr(self, "is_released", True) and not sys.is_finalizing():
            self._release_later()

    def __deepcopy__(self, memo: object) -> Handle:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ref belongs to its client, and cannot be pickled, except by multiprocessing")


def _find_replica(core: ClientCore, place: _Whereabouts) -> Replica:
    cluster = core.session.cluster
    return cluster.replica_named(place.replica, cluster.directory.endpoint(place.address, place.authority), place.route)


def _borrow(core: ClientCore, place: _Whereabouts, is_released: bool) -> Handle:
    handle = Handle(core, _find_replica(core, place), place.id, is_borrowed=True)
    handle.is_released = is_released
    return handle


# Only for a process that is running now: in a file, it would be a secret that soon means nothing.
ForkingPickler.register(Handle, lambda handle: (_borrow, (handle.core, handle._whereabouts(), handle.is_released)))


class Referring:
    """What a user holds a ref by."""

    _handle: Handle


class ByName:
    """What a user passes a named value by."""

    def _as_argument(self) -> value_pb2.NamedVersion:
        raise NotImplementedError


class ArgumentExporter(Exporter):
    """Gathers one call's refs, which decide its replica, and its callbacks."""

    sends_arguments = True
    owner: Replica | None = None
    # Iterators may be added only while this is set, which is while the call's own arguments are read.
    sources: list[Iterator[Any] | AsyncIterator[Any]] | None = None
    # Held so that none is released while the call is on its way.
    handles: list[Handle] | tuple[()] = ()
    callbacks: list[Callable[..., Any]] | tuple[()] = ()
    floors: dict[str, int] | None = None

    def __init__(self, core: ClientCore) -> None:
        self._core = core

    def use(self, handle: Handle) -> str:
        if handle.is_released:
            raise ValueProblem("a ref that was released", error_class=StaleRef)
        replica, ref_id = handle.locate(self._core)
        if self._core.session.cluster.is_closed:
            raise ValueProblem("a ref whose client is closed", error_class=StaleRef)
        if self.owner is not None and self.owner is not replica:
            if self.owner.down_since is not None or replica.down_since is not None:
                raise ValueProblem("refs from two replicas, of which one is gone,", error_class=StaleRef)
            raise ValueProblem("refs from two replicas in one call", "fetch one, and pass its value", BadArgument)
        self.owner = replica
        self.handles = self.handles or []
        self.handles.append(handle)
        return ref_id

    def export_owned(self, value: object, message: value_pb2.Value) -> bool:
        if isinstance(value, ByName):
            named = message.ref.named
            named.CopyFrom(value._as_argument())
            self.floors = self.floors or {}
            self.floors[named.name] = named.floor = max(named.floor, self._core.named.floor(named.name))
            return True
        if isinstance(value, Referring):
            message.ref.id = self.use(value._handle)
        return isinstance(value, Referring)

    def may_own(self, value: object) -> bool:
        return isinstance(value, ByName | Referring)

    def export_stream(self, value: Iterator[Any] | AsyncIterator[Any], message: value_pb2.Value) -> bool:
        if self.sources is None:
            why = "only a call's own arguments may be streams, and not those of a job, a key, map or timer; send a list"
            raise ValueProblem(f"cannot send the iterator {type_name(value)}", why)
        if any(value is other for other in self.sources):
            raise ValueProblem("cannot send one iterator twice", "its items can go to only one parameter")
        self.sources.append(value)
        self.callbacks = list(self.callbacks)  # Its items may add to them.
        message.stream.id = len(self.sources)
        return True

    def forget_streams(self) -> None:
        if self.sources:
            self.sources.clear()

    def for_item(self) -> ArgumentExporter:
        """One that holds only the refs of a stream's next item."""
        other = ArgumentExporter(self._core)
        other.owner, other.callbacks = self.owner, self.callbacks
        return other

    def export_callable(self, value: Callable[..., Any], message: value_pb2.Value) -> bool:
        if isinstance(self.callbacks, tuple):
            self.callbacks = []
        self.callbacks.append(value)
        message.callback.id = len(self.callbacks)
        return True


class ResultImporter(Importer):
    """Reads one payload from a server that may be broken, so it too has limits."""

    limits = ValueLimits(max_values=max(ValueLimits().max_values, _resources.memory_bytes() // 256))

    def __init__(self, core: ClientCore, replica: Replica) -> None:
        self._core = core
        self._replica = replica
        self._reserved = 0
        self.wants_torch = core.session.wants_torch

    def import_ref(self, ref: value_pb2.Ref) -> Any:
        return self._core.wrap_ref(self._core, self._replica, ref)

    def reserve(self, size: int) -> None:
        self._reserved += size
        if self._reserved > _resources.memory_bytes() // 2:
            raise ValueProblem("values that would take over half of this client's memory", error_class=LimitExceeded)
