"""An object that stays on a server."""

from __future__ import annotations

from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

from packcall._calls.call import Target
from packcall._calls.handles import Handle
from packcall._calls.options import Options
from packcall._remote.function import Function
from packcall._remote.ref import RefOwner, release
from packcall.v1 import value_pb2 as pb

# The method "size.get" reads the attribute `size`.
_GET = ".get"


class _SpecialMethod:
    """Python looks these up on the class. Each is a Function, so `proxy.__call__.submit(x)` works too."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, proxy: Proxy | None, owner: type) -> Any:
        if proxy is None:
            return self
        if self._name in vars(proxy)["_methods"]:
            return _method(proxy, self._name)
        error = _not_exposed(proxy, self._name)

        def refuse(*args: Any) -> None:
            raise TypeError(error)

        return refuse


class Proxy(RefOwner):
    """An object that stays on the server. It has that object's public methods, and what its class exposes.

    `close` releases it.
    """

    __len__: Any = _SpecialMethod()
    __getitem__: Any = _SpecialMethod()

    def __new__(cls, handle: Handle | None = None, message: pb.Ref | None = None) -> Proxy:
        return super().__new__(CallableProxy if message and "__call__" in message.methods else cls)

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        vars(self).update(_handle=handle, _type_name=message.type_name, _methods=tuple(message.methods))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, and only a remote object's public methods are reachable")
        methods = vars(self)["_methods"]
        if name in methods:
            return _method(self, name)
        if name + _GET in methods:
            return _method(self, name + _GET)()
        raise AttributeError(
            f"{vars(self)['_type_name']} has no method {name!r}; it has {', '.join(dir(self))}. "
            f"The server can open an attribute with expose=({name!r},)"
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r} on a remote object; give its class a method that does")

    def __dir__(self) -> list[str]:
        return [*(name.removesuffix(_GET) for name in vars(self)["_methods"] if not name.startswith("_")), "close"]

    def __bool__(self) -> bool:
        return True

    # Both start the call only at the first item: `list` asks for the length in between, which needs the object's turn.
    def __iter__(self) -> Iterator[Any]:
        start = _iteration(self)

        def items() -> Iterator[Any]:
            remote = start()
            if isinstance(remote, Coroutine):
                remote.close()
                raise TypeError("with the asyncio client, read a remote object with `async for`")
            yield from remote

        return items()

    def __aiter__(self) -> AsyncIterator[Any]:
        start = _iteration(self)

        async def items() -> AsyncIterator[Any]:
            remote = await start()
            try:
                async for item in remote:
                    yield item
            finally:
                await remote.aclose()

        return items()

    def close(self) -> Any:
        """Release this ref. The object's own `close` runs when its last ref goes."""
        return release(self)

    def __repr__(self) -> str:
        return f"<packcall.Proxy {vars(self)['_type_name']}{', released' if self._handle.is_released else ''}>"


class CallableProxy(Proxy):
    __call__: Any = _SpecialMethod()


def _method(proxy: Proxy, name: str) -> Function:
    return Function(proxy._handle.core, Target(name, proxy._handle), Options(proxy._handle.core.session.timeout))


def _iteration(proxy: Proxy) -> Function:
    if "__iter__" not in vars(proxy)["_methods"]:
        raise TypeError(_not_exposed(proxy, "__iter__"))
    return _method(proxy, "__iter__")


def _not_exposed(proxy: Proxy, name: str) -> str:
    return f"this {vars(proxy)['_type_name']} is remote, and has no {name} unless it is served with expose=({name!r},)"
