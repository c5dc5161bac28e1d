"""What the server holds in place of the things that live in a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from packcall._calls.handles import Handle, Referring
from packcall.v1 import value_pb2 as pb
from packcall_server._runners.gates import Gate
from packcall_server._runners.runner import Placement
from packcall_server._workers.process import WorkerProcess


class WorkerHandle(Referring):
    """An object, function or native value in a worker."""

    def __init__(self, handle: Handle, ref: pb.Ref, process: WorkerProcess, turn: Gate, placement: Placement) -> None:
        self._handle = handle
        self.kind = ref.kind
        self.type_name = ref.type_name
        self.methods = tuple(ref.methods)
        self.process = process
        # A worker runs one call at a time, so all that it holds shares one turn.
        self.turn = turn
        self.placement = placement

    def release(self) -> None:
        """The worker then runs the object's own `close`."""
        self._handle.is_released = True
        self._handle._release_later()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this {vars(self).get('type_name')} lives in a worker process, where alone it can be used"
        )


@dataclass(frozen=True)
class WorkerFunction:
    """What a ProcessRunner calls: a function by its name, a handle's method, or with no name the handle itself."""

    name: str
    handle: WorkerHandle | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name} lives in a worker process, where alone it can be called")
