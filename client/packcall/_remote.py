"""The things on a server that a client holds: functions, refs and objects.

One set of classes serves both clients. With the asyncio client, whatever talks to the server returns an awaitable.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import inspect
import statistics
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, TypedDict

from typing_extensions import Self, Unpack

from packcall._calls import queries
from packcall._calls.call import Target
from packcall._calls.caller import Caller, Waiter
from packcall._calls.handles import Handle, Referring
from packcall._calls.invoke import invoke
from packcall._calls.mapping import MapFeed
from packcall._calls.options import CallStats, Options, Progress
from packcall._drivers.blocking import BlockingDriver, finish_cancelling, run_now
from packcall._drivers.loop import LoopDriver
from packcall._errors import PackcallError
from packcall._transport.replica import Replica
from packcall._transport.waiting import deadline_after
from packcall._values import dtypes
from packcall._values.engine import Engine
from packcall._wire import names
from packcall.v1 import value_pb2 as pb

_BLOCKING = BlockingDriver()
_ON_A_LOOP = LoopDriver()


class CallOptions(TypedDict, total=False):
    timeout: float | None
    progress: Progress
    out: Any
    keep: bool
    on_stats: Callable[[CallStats], object] | None


@dataclasses.dataclass(frozen=True)
class Timing:
    """The seconds that each timed run took on the server, and their summary."""

    results: tuple[float, ...] = dataclasses.field(repr=False)
    mean: float
    median: float
    min: float
    max: float
    std: float


class _RemoteDoc:
    """Gives a Function the remote docstring, and leaves its class its own."""

    def __init__(self, class_doc: str) -> None:
        self._class_doc = class_doc

    def __get__(self, function: Function | None, owner: type) -> str | None:
        try:
            return self._class_doc if function is None else function._describe().doc or None
        except PackcallError:
            return None


class Function:
    __doc__ = _RemoteDoc("A function on a server. Every keyword of a call belongs to it.")

    def __init__(self, caller: Caller, target: Target, options: Options) -> None:
        if not isinstance(target.name, str):
            raise TypeError(f"a function is named by a str, not {type(target.name).__name__}")
        self._caller = caller
        self._target = target
        self._options = options
        self._info: queries.FunctionInfo | None = None
        self.__name__ = self.__qualname__ = target.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        deadline = deadline_after(self._options.timeout)
        start = partial(invoke, self._caller, self._target, self._options, args, kwargs, deadline)
        return self._caller.driver.run(start, deadline)

    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start the call and return its future, or with asyncio its task. It borrows the arguments until it is done."""
        self._caller.session.refuse_if_forked()
        deadline = deadline_after(self._options.timeout)
        start = partial(invoke, self._caller, self._target, self._options, args, kwargs, deadline)
        future = self._caller.driver.submit(start, deadline)
        if self._options.out is not None and isinstance(future, concurrent.futures.Future):
            future.add_done_callback(finish_cancelling)
        return future

    def map(self, first: Iterable[Any], /, *others: Iterable[Any]) -> Any:
        """Like the builtin, lazy and in order, but it reads a bounded way ahead and runs calls side by side."""
        feed = MapFeed(self._caller, self._target, self._options, zip(first, *others, strict=False))
        return self._caller.driver.iterate(feed, self._caller)

    def options(self, **options: Unpack[CallOptions]) -> Function:
        """Return a copy that calls with these options."""
        if unknown := options.keys() - CallOptions.__optional_keys__:
            raise TypeError(f"no option named {min(unknown)!r}; there are {', '.join(CallOptions.__annotations__)}")
        copy = Function(self._caller, self._target, dataclasses.replace(self._options, **options))
        copy._info = self._info
        return copy

    def timer(self, repeat: int = 10) -> Callable[..., Any]:
        """Return a function that sends its arguments once, runs this one `repeat` times, and returns a Timing."""
        if not 0 < repeat <= 1_000_000:
            raise ValueError(f"repeat must be from 1 to 1,000,000, not {repeat}")
        options = dataclasses.replace(self._options, time_repeat=repeat, keep=False, out=None)

        def timed(*args: Any, **kwargs: Any) -> Any:
            deadline = deadline_after(options.timeout)

            async def start(waiter: Waiter) -> Timing:
                runs = await invoke(self._caller, self._target, options, args, kwargs, deadline, waiter)
                mean, median = statistics.fmean(runs), statistics.median(runs)
                return Timing(tuple(runs), mean, median, min(runs), max(runs), statistics.pstdev(runs))

            return self._caller.driver.run(start, deadline)

        return timed

    @property
    def __signature__(self) -> inspect.Signature:
        return self._describe().signature

    def __await__(self) -> Generator[Any, None, Self]:
        """Fetch the signature and docstring now, so that reading them will not block an event loop."""
        self._info = yield from queries.describe(self._caller, self._target, _ON_A_LOOP).__await__()
        return self

    def _describe(self) -> queries.FunctionInfo:
        if self._info is None:
            self._info = run_now(queries.describe(self._caller, self._target, _BLOCKING))
        return self._info

    def __repr__(self) -> str:
        return f"<packcall.Function {self._target.name!r}>"


class _Owner(Referring):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run_now(self._handle.release(_BLOCKING))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._handle.release(self._handle.caller.driver)


class Ref(_Owner):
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
        return builtin(self._handle.caller, names.FETCH, timeout, progress, out)(self)

    def release(self) -> Any:
        """Free the value. Releasing twice is harmless."""
        return release(self)

    def __repr__(self) -> str:
        what = self._type_name if self.shape is None else f"{self.dtype}{list(self.shape)} on {self.engine}"
        return f"<packcall.Ref {what}{', released' if self._handle.is_released else ''}>"


class FunctionRef(Ref, Function):
    __doc__ = _RemoteDoc("A function that a call returned.")

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        Ref.__init__(self, handle, message)
        Function.__init__(self, handle.caller, Target("", handle), Options(handle.caller.session.timeout))
        self.__name__ = self.__qualname__ = message.type_name


class Proxy(_Owner):
    """An object that stays on the server. Every public attribute is one of its methods; `close` releases it."""

    def __init__(self, handle: Handle, message: pb.Ref) -> None:
        vars(self).update(_handle=handle, _type_name=message.type_name, _methods=tuple(message.methods))

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, and only a remote object's public methods are reachable")
        state = vars(self)
        if name not in state["_methods"]:
            raise AttributeError(f"{state['_type_name']} has no method {name!r}; it has {', '.join(dir(self))}")
        return Function(self._handle.caller, Target(name, self._handle), Options(self._handle.caller.session.timeout))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r} on a remote object; give its class a method that does")

    def __dir__(self) -> list[str]:
        return [*vars(self)["_methods"], "close"]

    def close(self) -> Any:
        """Release this ref. The object's own `close` runs when its last ref goes."""
        return release(self)

    def __repr__(self) -> str:
        return f"<packcall.Proxy {vars(self)['_type_name']}{', released' if self._handle.is_released else ''}>"


def release(ref: Ref | Proxy) -> Any:
    """Release a ref or an object. Releasing twice is harmless. With the asyncio client, await this."""
    if not isinstance(ref, Referring):
        raise TypeError(f"release takes a ref or a remote object, not {type(ref).__name__}")
    return ref._handle.caller.driver.run(ref._handle.release, None)


def wrap_ref(caller: Caller, replica: Replica, message: pb.Ref) -> Ref | Proxy:
    classes = {pb.REF_KIND_OBJECT: Proxy, pb.REF_KIND_FUNCTION: FunctionRef}
    wrapper: Callable[[Handle, pb.Ref], Ref | Proxy] = classes.get(message.kind, Ref)  # type: ignore[assignment]
    return wrapper(Handle(caller, replica, message.id), message)


def builtin(caller: Caller, name: str, timeout: float | None, progress: Progress, out: Any = None) -> Function:
    return Function(
        caller, Target(name), Options(caller.session.timeout if timeout is None else timeout, progress, out)
    )
