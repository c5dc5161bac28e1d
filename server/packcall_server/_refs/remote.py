"""What the server holds in place of the things that live in another process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from packcall.v1 import value_pb2 as pb
from packcall_server._runners.queue import Gate
from packcall_server._runners.runner import Placement


class RemoteValue:
    """An object, function or native value."""

    def __init__(self, ref: pb.Ref, turn: Gate, placement: Placement) -> None:
        self.kind = ref.kind
        self.type_name = ref.type_name
        self.methods = tuple(ref.methods)
        self.turn = turn
        self.placement = placement

    def release(self) -> None:
        """Its process then runs the object's own `close`."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this {vars(self).get('type_name')} lives in a worker process, where alone it can be used"
        )


@dataclass(frozen=True)
class RemoteFunction:
    """A function by its name, a value's method, or with no name the value itself. Only a remote runner can call it."""

    name: str
    handle: RemoteValue | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name} lives in a worker process, where alone it can be called")
