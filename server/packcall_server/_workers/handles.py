"""What the server holds in place of a thing that lives in a worker."""

from __future__ import annotations

from packcall._calls.handles import Handle, Referring
from packcall.v1 import value_pb2 as pb
from packcall_server._refs.remote import RemoteValue
from packcall_server._runners.queue import Gate
from packcall_server._runners.runner import Placement
from packcall_server._workers.process import WorkerProcess


class WorkerHandle(RemoteValue, Referring):
    """A worker runs one call at a time, so all that it holds shares one turn."""

    def __init__(self, handle: Handle, ref: pb.Ref, process: WorkerProcess, turn: Gate, placement: Placement) -> None:
        super().__init__(ref, turn, placement)
        self._handle = handle
        self.process = process

    def release(self) -> None:
        self._handle.drop()
