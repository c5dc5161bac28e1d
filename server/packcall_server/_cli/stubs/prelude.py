"""A server's functions, with their types. Written by `packcall stubs`: run that again rather than edit."""

from __future__ import annotations

import abc as _abc
import asyncio as _asyncio
import concurrent.futures as _futures
import typing as _t

import numpy as _np
import typing_extensions as _tx

import packcall as _packcall

if _t.TYPE_CHECKING:
    from packcall._remote.function import CallOptions as _CallOptions

_P = _t.ParamSpec("_P")
_R = _t.TypeVar("_R")
_X = _t.TypeVar("_X")
_Y = _t.TypeVar("_Y")
_T = _t.TypeVar("_T", covariant=True)
_A = _t.TypeVar("_A", contravariant=True)
_B = _t.TypeVar("_B", contravariant=True)

# A default that only the server knows.
_default: _t.Any = ...


class _Array(_t.Protocol):
    def __array__(self) -> _t.Any: ...


class _DLPack(_t.Protocol):
    def __dlpack_device__(self) -> _t.Any: ...


class _Dataclass(_t.Protocol):
    __dataclass_fields__: _t.ClassVar[dict[str, _t.Any]]


class _Model(_t.Protocol):
    def model_dump(self) -> _t.Any: ...


class _Frame(_t.Protocol):
    @property
    def columns(self) -> _t.Any: ...


class _Named(_t.Protocol):
    def fetch(self) -> _t.Any: ...


_Bool: _t.TypeAlias = bool | _np.bool_
_Int: _t.TypeAlias = "int | _np.integer[_t.Any]"
_Float: _t.TypeAlias = "float | _np.floating[_t.Any] | _Int"
_Stored: _t.TypeAlias = _packcall.Ref | _Named
_Tensor: _t.TypeAlias = "_Array | _DLPack | list[_t.Any] | tuple[_t.Any, ...] | _packcall.Jpeg | _Stored"
_Table: _t.TypeAlias = "_Frame | _t.Mapping[str, _t.Any] | list[_t.Any]"
_Instance: _t.TypeAlias = _Dataclass | _Model


class _Stream(_t.Protocol[_T]):
    def __iter__(self) -> _tx.Self: ...
    def __next__(self) -> _T: ...
    def __enter__(self) -> _tx.Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def close(self) -> None: ...


class _AsyncStream(_t.Protocol[_T]):
    def __aiter__(self) -> _tx.Self: ...
    async def __anext__(self) -> _T: ...
    async def __aenter__(self) -> _tx.Self: ...
    async def __aexit__(self, *exception: object) -> None: ...
    async def aclose(self) -> None: ...


class _Job(_t.Protocol[_T]):
    @property
    def id(self) -> str: ...
    def result(self, timeout: float | None = None) -> _T: ...
    def status(self) -> _t.Any: ...
    def watch(self) -> _t.Iterator[dict[str, _t.Any]]: ...
    def logs(self) -> str: ...
    def cancel(self) -> bool: ...


class _AsyncJob(_t.Protocol[_T]):
    @property
    def id(self) -> str: ...
    async def result(self, timeout: float | None = None) -> _T: ...
    async def status(self) -> _t.Any: ...
    def watch(self) -> _t.AsyncIterator[dict[str, _t.Any]]: ...
    async def logs(self) -> str: ...
    async def cancel(self) -> bool: ...


class _Pending(_t.Coroutine[_t.Any, _t.Any, _T]):
    """A call's coroutine. `async for` and `async with` work on it directly."""

    @_abc.abstractmethod
    def __aiter__(self) -> _T: ...
    @_abc.abstractmethod
    async def __aenter__(self) -> _T: ...
    @_abc.abstractmethod
    async def __aexit__(self, *exception: object) -> None: ...


class _Takes1(_t.Protocol[_A]):
    def __call__(self, a: _A, /) -> _t.Any: ...


class _Takes2(_t.Protocol[_A, _B]):
    def __call__(self, a: _A, b: _B, /) -> _t.Any: ...


_Each: _t.TypeAlias = _t.Iterable[_t.Any]
_Source: _t.TypeAlias = _t.Iterable[_R] | _t.AsyncIterable[_R]
_AnySource: _t.TypeAlias = _Source[_t.Any]


class _Function(_t.Protocol[_P, _R]):
    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...
    def submit(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _futures.Future[_R]: ...
    def spawn(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _Job[_R]: ...
    def timer(self, repeat: int = 10) -> _t.Callable[_P, _packcall.Timing]: ...

    @_t.overload
    def options(self, *, keep: _t.Literal[True], **others: _t.Any) -> _Function[_P, _packcall.Ref]: ...
    @_t.overload
    def options(self, **options: _tx.Unpack[_CallOptions]) -> _Function[_P, _R]: ...

    @_t.overload
    def map(self: _Takes1[_X], a: _t.Iterable[_X], /) -> _Stream[_R]: ...
    @_t.overload
    def map(self: _Takes2[_X, _Y], a: _t.Iterable[_X], b: _t.Iterable[_Y], /) -> _Stream[_R]: ...
    @_t.overload
    def map(self, a: _Each, b: _Each, c: _Each, /, *more: _Each) -> _Stream[_R]: ...


class _AsyncFunction(_t.Protocol[_P, _T]):
    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _Pending[_T]: ...
    def submit(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _asyncio.Task[_T]: ...
    def spawn(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _t.Coroutine[_t.Any, _t.Any, _AsyncJob[_T]]: ...
    def timer(self, repeat: int = 10) -> _t.Callable[_P, _Pending[_packcall.Timing]]: ...

    @_t.overload
    def options(self, *, keep: _t.Literal[True], **others: _t.Any) -> _AsyncFunction[_P, _packcall.Ref]: ...
    @_t.overload
    def options(self, **options: _tx.Unpack[_CallOptions]) -> _AsyncFunction[_P, _T]: ...

    @_t.overload
    def map(self: _Takes1[_X], a: _Source[_X], /) -> _AsyncStream[_T]: ...
    @_t.overload
    def map(self: _Takes2[_X, _Y], a: _Source[_X], b: _Source[_Y], /) -> _AsyncStream[_T]: ...
    @_t.overload
    def map(self, a: _AnySource, b: _AnySource, c: _AnySource, /, *more: _AnySource) -> _AsyncStream[_T]: ...


class _Member(_t.Generic[_T]):
    """Stands where a signature was declared, and gives the client's own Function."""

    def __init__(self, name: str, declaration: _t.Any) -> None:
        self._name = name
        self._declaration = declaration

    def __get__(self, namespace: _t.Any, owner: object = None) -> _T:
        return _t.cast(_T, self._declaration if namespace is None else namespace._client.function(self._name))


def _function(name: str) -> _t.Callable[[_t.Callable[_t.Concatenate[_t.Any, _P], _R]], _Member[_Function[_P, _R]]]:
    return lambda declaration: _Member(name, declaration)


def _async_function(
    name: str,
) -> _t.Callable[[_t.Callable[_t.Concatenate[_t.Any, _P], _R]], _Member[_AsyncFunction[_P, _R]]]:
    return lambda declaration: _Member(name, declaration)


class _Namespace:
    def __init__(self, client: _packcall.Client) -> None:
        self._client = client


class _AsyncNamespace:
    def __init__(self, client: _packcall.aio.Client) -> None:
        self._client = client


class _Object:
    """Only a type. What a call returns is a packcall.Proxy."""

    if _t.TYPE_CHECKING:

        def close(self) -> None: ...
        def __enter__(self) -> _tx.Self: ...
        def __exit__(self, *exception: object) -> None: ...


class _AsyncObject:
    if _t.TYPE_CHECKING:

        async def close(self) -> None: ...
        async def __aenter__(self) -> _tx.Self: ...
        async def __aexit__(self, *exception: object) -> None: ...
