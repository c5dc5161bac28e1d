"""Ownership of a ref on the client, and how refs and callbacks enter and leave values."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from packcall import _resources
from packcall._calls.core import ClientCore, Waiter
from packcall._cluster.lease import RPC_SECONDS
from packcall._cluster.replica import Replica
from packcall._errors import BadArgument, LimitExceeded, PackcallError, StaleRef
from packcall._io.waiter import deadline_after
from packcall._values.decode import Importer, ValueLimits
from packcall._values.encode import Exporter
from packcall._values.problems import ValueProblem
from packcall.v1 import service_pb2, value_pb2


class Handle:
    """The one owner of a ref's id. Dropping it releases the ref."""

    __slots__ = ("core", "id", "is_released", "replica")

    def __init__(self, core: ClientCore, replica: Replica, ref_id: str) -> None:
        self.core = core
        self.replica = replica
        self.id = ref_id
        self.is_released = False
        replica.lease.note_ref()

    async def release(self, waiter: Waiter) -> None:
        if self.is_released:
            return
        self.is_released = True
        replica, session = self.replica, self.core.session
        request = service_pb2.ReleaseRequest(lease=replica.lease.id, refs=[self.id])
        deadline = deadline_after(min(session.timeout or RPC_SECONDS, RPC_SECONDS))
        try:
            session.check_usable()
            await replica.endpoint.unary(
                "Release", request, service_pb2.ReleaseResponse, replica.route, waiter.next_event, deadline
            )
        except BaseException as error:
            self._release_later()
            if not isinstance(error, PackcallError):
                raise

    def _release_later(self) -> None:
        self.replica.lease.just_dropped.append(self.id)
        self.core.session.later(functools.partial(self.replica.lease.release, self.id))

    def __del__(self) -> None:
        if not self.is_released and not sys.is_finalizing():
            self._release_later()

    def __deepcopy__(self, memo: object) -> Handle:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ref belongs to its client, and cannot be pickled")


class Referring:
    """What a user holds a ref by."""

    _handle: Handle


class ArgumentExporter(Exporter):
    """Gathers one call's refs, which decide its replica, and its callbacks."""

    def __init__(self, core: ClientCore) -> None:
        self._core = core
        self.owner: Replica | None = None
        # Held so that none is released while the call is on its way.
        self.handles: list[Handle] = []
        self.callbacks: list[Callable[..., Any]] = []

    def use(self, handle: Handle) -> str:
        if handle.is_released:
            raise ValueProblem("a ref that was released", error_class=StaleRef)
        if handle.core is not self._core:
            raise ValueProblem("a ref that is another client's", error_class=StaleRef)
        if self._core.session.cluster.is_closed:
            raise ValueProblem("a ref whose client is closed", error_class=StaleRef)
        if self.owner is not None and self.owner is not handle.replica:
            if self.owner.down_since is not None or handle.replica.down_since is not None:
                raise ValueProblem("refs from two replicas, of which one is gone,", error_class=StaleRef)
            raise ValueProblem("refs from two replicas in one call", "fetch one, and pass its value", BadArgument)
        self.owner = handle.replica
        self.handles.append(handle)
        return handle.id

    def export_owned(self, value: object, message: value_pb2.Value) -> bool:
        if isinstance(value, Referring):
            message.ref.id = self.use(value._handle)
        return isinstance(value, Referring)

    def export_callable(self, value: Callable[..., Any], message: value_pb2.Value) -> bool:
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
