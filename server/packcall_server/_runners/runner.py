"""What every runner does."""

from __future__ import annotations

import abc
import concurrent.futures
import functools
import sys
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from packcall._errors import capture
from packcall_server._context import CallContext, CarriedError
from packcall_server._registry.served import Routine
from packcall_server._runners.forked import end_child
from packcall_server._runners.gates import Gate

T = TypeVar("T")

# A coroutine that awaits only its runner's methods. On a thread those block instead of suspending.
Job = Callable[[], Coroutine[Any, Any, None]]


class Runner(abc.ABC):
    # Whether its functions are in another process, which then checks their signatures.
    is_remote = False
    # Whether all of its jobs run on one thread.
    is_pinned = False

    @abc.abstractmethod
    def start(self, job: Job) -> None: ...

    def start_from_loop(self, job: Job, is_quick: bool) -> None:
        """The same, on the server's loop. A quick job is expected to take less time than waking a thread does."""
        self.start(job)

    @abc.abstractmethod
    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        """Wait, without keeping other calls from running."""

    async def wait_for_client(self, future: concurrent.futures.Future[T]) -> T:
        """The same, for what a call may wait for any number of times."""
        return await self.wait(future)

    @property
    def on_loop(self) -> Runner:
        """The runner in whose tasks `resolve` awaits."""
        return self

    @abc.abstractmethod
    async def resolve(self, awaitable: Awaitable[T], call: CallContext | None) -> T:
        """Await user code, which is cancelled with `call`."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Do something that may take long."""
        return work()

    async def invoke(
        self, call: CallContext, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if call._is_in_forked_child:
                end_child(error)
            if isinstance(error, StopIteration):  # Leaving a coroutine would turn it into a RuntimeError.
                raise CarriedError(capture(error)) from None
            raise
        if call._is_in_forked_child:
            end_child(None)
        return await self.resolve(result, call) if isinstance(result, types.CoroutineType) else result

    async def measure(
        self,
        call: CallContext,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        repeat: int,
        discard: Callable[[Any], None],
    ) -> list[float]:
        """Time `repeat` runs, after one that warms caches and lazy compilation."""
        seconds: list[float] = []
        while len(seconds) <= repeat and not call.cancelled:
            started = time.perf_counter()
            result = await self.invoke(call, function, args, kwargs)
            _wait_for_devices()
            seconds.append(time.perf_counter() - started)
            discard(result)
            del result
        return seconds[1:]

    def is_full(self) -> bool:
        """Whether a job that started now would have to wait."""
        return False

    def is_stuck(self, is_deserted: Callable[[Job], bool]) -> bool:
        """Whether no job can run until one of those returns."""
        return False

    def backlog(self) -> int:
        """How many calls wait here, beside those that wait for the shared threads."""
        return 0

    def withdraw(self, job: Job) -> bool:
        """Take back a job that has not begun."""
        return False

    def promote(self, job: Job, may_pass: Callable[[object], bool]) -> None:  # noqa: B027
        """Move a job that has not begun ahead of such others."""

    def wait_until_ready(self) -> None:  # noqa: B027
        """Raise if it never will be."""

    def close(self) -> None:  # noqa: B027
        """Let go of threads and processes, without waiting."""

    def join(self) -> None:  # noqa: B027
        """After `close`, wait for its processes to end."""


@dataclass(frozen=True)
class Placement:
    """Where a function or class runs, and how many of its calls may."""

    runner: Runner
    async_runner: Runner
    gate: Gate | None = None
    # Where a batch runs once it has been joined.
    inner: Placement | None = None

    @functools.cached_property
    def is_remote(self) -> bool:
        return (self.inner or self).runner.is_remote

    def runner_for(self, routine: Routine) -> Runner:
        return self.async_runner if routine.is_async else self.runner


def _wait_for_devices() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
