"""Values and functions that stay on a server."""

from __future__ import annotations

import functools
from typing import Any

from typing_extensions import Self

from packcall._calls.call import Call, Target, cancelled
from packcall._calls.handles import Handle, Referring
from packcall._calls.invoke import conduct
from packcall._calls.options import Options, Progress
from packcall._errors import PackcallError
from packcall._io.blocking import BLOCKING, BlockingDriver, run_now
from packcall._io.waiter import Waiter, deadline_after
from packcall._protocol import names
from packcall._remote.function import Function, RemoteDoc, builtin
from packcall._values import dtypes
from packcall._values.engine import Engine
from packcall.v1 import value_pb2 as pb

_PLAIN = Options()
_LINK_SECONDS = 0.5


class RefOwner(Referring):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_now(_release(self._handle, BLOCKING))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _release(self._handle, self._handle.core.driver)


class Ref(RefOwner):
    """A value that stays on the server. It passes wherever the value would.

    A tensor's ref has its `shape`, `dtype` and `engine`; for any other value they are None.
    """

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        self._handle = handle
        self._type_name = message.type_name
        is_tensor = message.kind == pb.REF_KIND_TENSOR
        self.shape: tuple[int, ...] | None = tuple(message.shape) if is_tensor else None
        self.dtype: dtypes.DType | None = dtypes.read_dtype(message.dtype) if is_tensor else None
        self.engine: Engine | None = Engine(message.engine.kind, message.engine.index) if is_tensor else None

    def fetch(self, *, out: Any = None, timeout: float | None = None, progress: Progress = None) -> Any:
        """Return a copy of the value as it is now."""
        return builtin(self._handle.core, names.FETCH, timeout, progress, out)(self)

    def release(self) -> Any:
        """Free the value. Releasing twice is harmless."""
        return release(self)

    def __repr__(self) -> str:
        what = self._type_name if self.shape is None else f"{self.dtype}{list(self.shape)} on {self.engine}"
        return f"<packcall.Ref {what}{', released' if self._handle.is_released else ''}>"


class FunctionRef(Ref, Function):
    __doc__ = RemoteDoc("A function that a call returned.")

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        Ref.__init__(self, handle, message)
        Function.__init__(self, handle.core, Target("", handle), Options(handle.core.session.timeout))
        self.__name__ = self.__qualname__ = message.type_name


def release(ref: RefOwner) -> Any:
    """Release a ref or an object. Releasing twice is harmless. With the asyncio client, await this."""
    if not isinstance(ref, Referring):
        raise TypeError(f"release takes a ref or a remote object, not {type(ref).__name__}")
    return ref._handle.core.driver.run(functools.partial(_release, ref._handle), None)


async def _release(handle: Handle, waiter: Waiter) -> None:
    """An open link is several times quicker than the RPC, which is left for when that fails."""
    if handle.is_held and isinstance(waiter, BlockingDriver):
        target = Target(names.RELEASE, replica=handle.replica)
        call = Call(handle.core, waiter, target, _PLAIN, deadline_after(_LINK_SECONDS))
        try:
            call.header.release.append(handle.id)
            if call.result_at_once() or (call.is_sent and await conduct(call, handle.core) is None):
                handle.is_released = True
                return
        except PackcallError:
            pass
        except BaseException as error:
            call.close(error)
            handle.drop()
            raise
        call.close(cancelled())
    await handle.release(waiter)
