"""A function on a server, and the ways to call it."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import inspect
import statistics
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypedDict

from typing_extensions import Self, Unpack

from packcall._calls import queries
from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.invoke import SubmittedCall, conduct, invoke
from packcall._calls.live_mapping import AnyIterable, new_feed
from packcall._calls.logs import Logs
from packcall._calls.options import CallStats, Options, Progress
from packcall._calls.reading import open_readings
from packcall._errors import FunctionNotFound, PackcallError
from packcall._io.blocking import BLOCKING, BlockingItems, run_now
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Waiter, deadline_after, enclosing_call
from packcall._remote.job import Job

_ON_A_LOOP = LoopDriver()


class CallOptions(TypedDict, total=False):
    timeout: float | None
    progress: Progress
    out: Any
    keep: bool
    logs: Logs
    on_stats: Callable[[CallStats], object] | None
    on_report: Callable[[dict[str, Any]], object] | None
    idempotent: bool
    key: str | None
    latest: bool
    metadata: Mapping[str, str] | None


@dataclasses.dataclass(frozen=True)
class Timing:
    """The seconds that each timed run took on the server, and their summary."""

    results: tuple[float, ...] = dataclasses.field(repr=False)
    mean: float
    median: float
    min: float
    max: float
    std: float


class RemoteDoc:
    """Gives a Function the remote docstring, and leaves its class its own."""

    def __init__(self, class_doc: str) -> None:
        self._class_doc = class_doc

    def __get__(self, function: Function | None, owner: type) -> str | None:
        try:
            return self._class_doc if function is None else function._describe().doc or None
        except PackcallError:
            return None


class Function:
    __doc__ = RemoteDoc("A function on a server. Every keyword of a call belongs to it.")

    def __init__(self, core: ClientCore, target: Target, options: Options) -> None:
        if not isinstance(target.name, str):
            raise TypeError(f"a function is named by a str, not {type(target.name).__name__}")
        self._core = core
        self._target = target
        self._options = options
        self._info: queries.FunctionInfo | None = None
        self.__name__ = self.__qualname__ = target.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        core, target, options = self._core, self._target, self._options
        deadline = None if options.timeout is None else deadline_after(options.timeout)
        is_in_line = open_readings or (target.handle is not None and target.handle.line)
        if not (core.is_blocking and options.is_plain) or is_in_line or enclosing_call.get(None):
            return core.driver.run(partial(invoke, core, target, options, args, kwargs, deadline), deadline)
        call = Call(core, core.driver, target, options, deadline)
        try:
            call.add_arguments(args, kwargs)
            result = call.result_at_once()
            return result[0] if result else run_now(conduct(call, core))
        except BaseException as error:
            call.close(error)
            raise

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start the call and return its future, or with asyncio its task. It borrows large tensors until it is done."""
        call = SubmittedCall(self._core, deadline_after(self._options.timeout))
        try:
            call.prepare(self._target, self._options, args, kwargs)
            future: Future[Any] = self._core.driver.submit(call)
            return future
        except BaseException:
            call.stop()
            raise

    def spawn(self, /, *args: Any, **kwargs: Any) -> Job:
        """Return a Job once the server has the arguments. It goes on whatever becomes of this client."""
        options = dataclasses.replace(self._options, key=self._options.key or "", spawn=True)
        deadline = deadline_after(options.timeout)

        async def start(waiter: Waiter) -> Job:
            return Job(self._core, await invoke(self._core, self._target, options, args, kwargs, deadline, waiter))

        job: Job = self._core.driver.run(start, deadline)
        return job

    def map(self, first: AnyIterable, /, *others: AnyIterable) -> BlockingItems:
        """Like the builtin, lazy and in order, but it reads a bounded way ahead and runs calls side by side."""
        if self._options.key is not None:
            raise ValueError("key= stands for one call, so it does not go with map")
        feed = new_feed(self._core, self._target, self._options, [first, *others])
        results: BlockingItems = self._core.driver.iterate(feed)
        return results

    def options(self, **options: Unpack[CallOptions]) -> Function:
        """Return a copy that calls with these options."""
        if unknown := options.keys() - CallOptions.__optional_keys__:
            raise TypeError(f"no option named {min(unknown)!r}; there are {', '.join(CallOptions.__annotations__)}")
        has_own_timeout = self._options.has_own_timeout or "timeout" in options
        changed = dataclasses.replace(self._options, **options, has_own_timeout=has_own_timeout)
        copy = Function(self._core, self._target, changed)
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
                runs = await invoke(self._core, self._target, options, args, kwargs, deadline, waiter)
                mean, median = statistics.fmean(runs), statistics.median(runs)
                return Timing(tuple(runs), mean, median, min(runs), max(runs), statistics.pstdev(runs))

            return self._core.driver.run(start, deadline)

        return timed

    @property
    def __signature__(self) -> inspect.Signature:
        return self._describe().signature

    def __await__(self) -> Generator[Any, None, Self]:
        """Fetch the signature and docstring now, so that reading them will not block an event loop."""
        self._info = yield from queries.describe(self._core, self._target, _ON_A_LOOP).__await__()
        return self

    def _describe(self) -> queries.FunctionInfo:
        """Asks each time, since a server may be reloaded. The last answer serves an event loop, and an outage."""
        if self._info is None or asyncio._get_running_loop() is None:
            try:
                self._info = run_now(queries.describe(self._core, self._target, BLOCKING))
            except PackcallError as error:
                if self._info is None or isinstance(error, FunctionNotFound):
                    raise
        return self._info

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_info": None}

    def __repr__(self) -> str:
        return f"<packcall.Function {self._target.name!r}>"


def builtin(core: ClientCore, name: str, timeout: float | None, progress: Progress, out: Any = None) -> Function:
    timeout = core.session.timeout if timeout is None else timeout
    options = _plain_options(timeout) if progress is None and out is None else Options(timeout, progress, out)
    return Function(core, Target(name), options)


_plain_options = functools.lru_cache(maxsize=16)(Options)
