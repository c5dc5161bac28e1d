"""The worker processes of one function, class, library or model. Each runs one call at a time."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from packcall._calls.core import ClientCore
from packcall._calls.handles import Handle
from packcall._cluster.replica import Replica
from packcall._errors import BadArgument, Cancelled, StaleRef, Unavailable, copy_error
from packcall._remote.wrapping import wrap_ref
from packcall._values.manifest import Version
from packcall.v1 import value_pb2 as pb
from packcall_server._context import CallContext
from packcall_server._registry.hooks import Hooks
from packcall_server._runners.gates import Gate
from packcall_server._runners.pool import stepping_aside
from packcall_server._runners.runner import Placement
from packcall_server._workers.handles import WorkerHandle
from packcall_server._workers.launch import Launcher
from packcall_server._workers.patience import Patience
from packcall_server._workers.process import WorkerProcess
from packcall_server._workers.recipes import Recipe


class LoadedVersion(NamedTuple):
    """What the server's own hooks have loaded of a named value."""

    version: Version
    # Those of RUN_PUBLISH.
    arguments: Callable[[], tuple[Any, ...]]


@dataclass(eq=False)
class WorkerSlot:
    """A place for a worker, which outlasts the processes that fill it."""

    process: WorkerProcess | None = None
    is_busy: bool = False
    turn: Gate = field(default_factory=lambda: Gate(1))
    handles: weakref.WeakSet[WorkerHandle] = field(default_factory=weakref.WeakSet)


class WorkerPool:
    def __init__(self, recipe: Recipe, launcher: Launcher, size: int, started: int, spreads_objects: bool) -> None:
        """The first `started` workers start now, and the rest when calls need them."""
        self.placement: Callable[[], Placement | None] = lambda: None
        # Those that its workers run too.
        self.hooks = Hooks()
        self.loaded_versions: Callable[[], list[LoadedVersion]] = list
        self.patience = Patience()
        self._recipe = recipe
        self._launcher = launcher
        self._spreads_objects = spreads_objects
        self._changed = threading.Condition()
        self._is_closed = False
        self._seats = [WorkerSlot() for _ in range(size)]
        with self._changed:
            for seat in self._seats[:started]:
                self._fill(seat)

    def wait_until_started(self) -> None:
        with self._changed:
            processes = [seat.process for seat in self._seats if seat.process]
            self._changed.wait_for(lambda: all(process.client or process.fate for process in processes))
        for process in processes:
            if process.client is None:
                raise Unavailable(f"a worker process could not start: {process.fate}")

    def take(self, call: CallContext, handles: list[WorkerHandle]) -> tuple[WorkerSlot, WorkerProcess]:
        """Wait for a worker that is free and ready: the one that holds `handles`, if there are any."""
        withdraw = call._when_cancelled(self._announce)
        try:
            with stepping_aside(), self._changed:
                while (seat := self._choose(handles)) is None:
                    self._wait(call)
                seat.is_busy = True
                try:
                    return seat, self._ready_process(seat, call)
                except BaseException:
                    self.give_back(seat)
                    raise
        finally:
            withdraw()

    def give_back(self, seat: WorkerSlot) -> None:
        seat.is_busy = False
        self._announce()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for seat in self._seats:
                if seat.process is not None:
                    seat.process.stop()
            self._changed.notify_all()

    def join(self) -> None:
        for seat in self._seats:
            if seat.process is not None:
                seat.process.wait_for_death()

    def _choose(self, handles: list[WorkerHandle]) -> WorkerSlot | None:
        seats = self._seats
        for handle in handles:
            if handle.process.fate:
                raise StaleRef(f"this {handle.type_name} is gone: its worker process {handle.process.fate}")
            seats = [seat for seat in seats if seat.process is handle.process]
            if not seats:
                raise BadArgument(f"this {handle.type_name} lives in another worker process than the call would run in")
        return min((seat for seat in seats if not seat.is_busy), key=self._cost, default=None)

    def _cost(self, seat: WorkerSlot) -> tuple[int, bool, bool]:
        is_ready = seat.process is not None and seat.process.client is not None and not seat.process.fate
        return len(seat.handles) if self._spreads_objects else 0, not is_ready, seat.process is None

    def _ready_process(self, seat: WorkerSlot, call: CallContext) -> WorkerProcess:
        process = self._fill(seat) if seat.process is None or seat.process.fate else seat.process
        while process.client is None:
            if process.fate:
                raise Unavailable(f"a worker process could not start: {process.fate}")
            self._wait(call)
        return process

    def _wait(self, call: CallContext) -> None:
        if call._error is not None or self._is_closed:
            raise copy_error(call._error or Cancelled("the worker processes have stopped"))
        self._changed.wait()

    def _fill(self, seat: WorkerSlot) -> WorkerProcess:
        if self._is_closed:
            raise Unavailable("the worker processes have stopped")
        seat.handles.clear()
        seat.process = WorkerProcess(
            self._recipe, self._launcher, partial(self._on_change, seat), partial(self._wrap, seat)
        )
        return seat.process

    def _on_change(self, seat: WorkerSlot, process: WorkerProcess) -> None:
        with self._changed:
            # One that never started is not replaced until a call needs it, so a broken import cannot spin.
            if process.fate and process.client is not None and seat.process is process and not self._is_closed:
                self._fill(seat)
            self._changed.notify_all()

    def _wrap(self, seat: WorkerSlot, process: WorkerProcess, core: ClientCore, replica: Replica, ref: pb.Ref) -> Any:
        placement = self.placement()
        if ref.kind == pb.REF_KIND_TENSOR or placement is None:
            return wrap_ref(core, replica, ref)
        handle = WorkerHandle(Handle(core, replica, ref.id), ref, process, seat.turn, placement)
        seat.handles.add(handle)
        return handle

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
