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
from packcall._errors import BadArgument, Cancelled, StaleRef, Unavailable, copy_error, refused
from packcall._protocol import names
from packcall._remote.wrapping import wrap_ref
from packcall._values.manifest import Version
from packcall.v1 import value_pb2 as pb
from packcall_server._context import CallState
from packcall_server._registry.hooks import Hooks
from packcall_server._runners.queue import Entrant, Gate
from packcall_server._runners.runner import Placement
from packcall_server._workers.handles import WorkerHandle
from packcall_server._workers.kill_delays import KillDelays
from packcall_server._workers.launch import Launcher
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
    taken_by: CallState | None = None
    turn: Gate = field(default_factory=lambda: Gate(1))
    handles: weakref.WeakSet[WorkerHandle] = field(default_factory=weakref.WeakSet)


class WorkerPool:
    def __init__(self, recipe: Recipe, launcher: Launcher, size: int, started: int, spreads_objects: bool) -> None:
        """The first `started` workers start now, and the rest when calls need them."""
        self.placement: Callable[[], Placement | None] = lambda: None
        # Those that its workers run too.
        self.hooks = Hooks()
        self.loaded_versions: Callable[[], list[LoadedVersion]] = list
        self.kill_delays = KillDelays()
        self._recipe = recipe
        self._launcher = launcher
        self._spreads_objects = spreads_objects
        self._changed = threading.Condition()
        self._is_closed = False
        self._slots = [WorkerSlot() for _ in range(size)]
        with self._changed:
            for slot in self._slots[:started]:
                self._fill(slot)

    def wait_until_started(self) -> None:
        with self._changed:
            processes = [slot.process for slot in self._slots if slot.process]
            self._changed.wait_for(lambda: all(process.client or process.fate for process in processes))
        for process in processes:
            if process.client is None:
                raise Unavailable(f"a worker process could not start: {process.fate}")

    def take(self, call: CallState, handles: list[WorkerHandle]) -> tuple[WorkerSlot, WorkerProcess]:
        """Wait for a worker that is free and ready: the one that holds `handles`, if there are any."""
        with self._changed:
            slot = self._choose(call, handles)
            if slot is not None and (process := slot.process) and process.client is not None and not process.fate:
                slot.taken_by = call
                return slot, process
        withdraw = call.when_cancelled(self._announce)
        try:
            with call.stepping_aside(), self._changed:
                while (slot := self._choose(call, handles)) is None:
                    self._wait(call)
                slot.taken_by = call
                try:
                    return slot, self._ready_process(slot, call)
                except BaseException:
                    self.give_back(slot)
                    raise
        finally:
            withdraw()

    def give_back(self, slot: WorkerSlot) -> None:
        slot.taken_by = None
        self._announce()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for slot in self._slots:
                if slot.process is not None:
                    slot.process.stop()
            self._changed.notify_all()

    def join(self) -> None:
        for slot in self._slots:
            if slot.process is not None:
                slot.process.wait_for_death()

    def _choose(self, call: CallState, handles: list[WorkerHandle]) -> WorkerSlot | None:
        slots = self._slots
        for handle in handles:
            if handle.process.fate:
                raise StaleRef(f"this {handle.type_name} is gone: its worker process {handle.process.fate}")
            slots = [slot for slot in slots if slot.process is handle.process]
            if not slots:
                raise BadArgument(f"this {handle.type_name} lives in another worker process than the call would run in")
        if isinstance(call, Entrant) and all(slot.taken_by in call.callers for slot in slots):
            why = "its worker process is busy with a call that is waiting for this very callback or call"
            raise refused(BadArgument(f"{call.label} would deadlock: {why}"), names.DEADLOCK)
        return min((slot for slot in slots if slot.taken_by is None), key=self._cost, default=None)

    def _cost(self, slot: WorkerSlot) -> tuple[int, bool, bool]:
        is_ready = slot.process is not None and slot.process.client is not None and not slot.process.fate
        return len(slot.handles) if self._spreads_objects else 0, not is_ready, slot.process is None

    def _ready_process(self, slot: WorkerSlot, call: CallState) -> WorkerProcess:
        process = self._fill(slot) if slot.process is None or slot.process.fate else slot.process
        while process.client is None:
            if process.fate:
                raise Unavailable(f"a worker process could not start: {process.fate}")
            self._wait(call)
        return process

    def _wait(self, call: CallState) -> None:
        if call.error is not None or self._is_closed:
            raise copy_error(call.error or Cancelled("the worker processes have stopped"))
        self._changed.wait()

    def _fill(self, slot: WorkerSlot) -> WorkerProcess:
        if self._is_closed:
            raise Unavailable("the worker processes have stopped")
        slot.handles.clear()
        slot.process = WorkerProcess(
            self._recipe, self._launcher, partial(self._on_change, slot), partial(self._wrap, slot)
        )
        return slot.process

    def _on_change(self, slot: WorkerSlot, process: WorkerProcess) -> None:
        with self._changed:
            # One that never started is not replaced until a call needs it, so a broken import cannot spin.
            if process.fate and process.client is not None and slot.process is process and not self._is_closed:
                self._fill(slot)
            self._changed.notify_all()

    def _wrap(self, slot: WorkerSlot, process: WorkerProcess, core: ClientCore, replica: Replica, ref: pb.Ref) -> Any:
        placement = self.placement()
        if ref.kind == pb.REF_KIND_TENSOR or placement is None:
            return wrap_ref(core, replica, ref)
        handle = WorkerHandle(Handle(core, replica, ref.id), ref, process, slot.turn, placement)
        slot.handles.add(handle)
        return handle

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
