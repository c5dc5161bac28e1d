"""An object that stays on a server."""

from __future__ import annotations

from typing import Any

from packcall._calls.call import Target
from packcall._calls.handles import Handle
from packcall._calls.options import Options
from packcall._remote.function import Function
from packcall._remote.ref import RefOwner, release
from packcall.v1 import value_pb2 as pb


class Proxy(RefOwner):
    """An object that stays on the server. Every public attribute is one of its methods; `close` releases it."""

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        vars(self).update(_handle=handle, _type_name=message.type_name, _methods=tuple(message.methods))

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, and only a remote object's public methods are reachable")
        state = vars(self)
        if name not in state["_methods"]:
            raise AttributeError(f"{state['_type_name']} has no method {name!r}; it has {', '.join(dir(self))}")
        return Function(self._handle.core, Target(name, self._handle), Options(self._handle.core.session.timeout))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r} on a remote object; give its class a method that does")

    def __dir__(self) -> list[str]:
        return [*vars(self)["_methods"], "close"]

    def close(self) -> Any:
        """Release this ref. The object's own `close` runs when its last ref goes."""
        return release(self)

    def __repr__(self) -> str:
        return f"<packcall.Proxy {vars(self)['_type_name']}{', released' if self._handle.is_released else ''}>"
