"""What every runner does."""

from __future__ import annotations

import abc
import concurrent.futures
import functools
import sys
import time
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from packcall._errors import capture
from packcall_server._context import CallState, CarriedError
from packcall_server._registry.served import Routine
from packcall_server._runners.forked import end_child
from packcall_server._runners.queue import Gate

T = TypeVar("T")


class Task(Protocol):
    """`run` awaits only its runner's methods. On a thread those block instead of suspending."""

    async def run(self) -> None: ...
    def end(self) -> None: ...


class Runner(abc.ABC):
    # Whether its functions are in another process, which then checks their signatures.
    is_remote = False
    # Whether any thread may run its tasks, as the one that has read the call.
    runs_anywhere = False
    # Where its calls wait once their arguments are bound.
    batch_gate: Gate | None = None

    @abc.abstractmethod
    def start(self, task: Task) -> None: ...

    @abc.abstractmethod
    async def wait(self, future: concurrent.futures.Future[T], call: CallState | None) -> T:
        """Wait, without keeping other calls from running."""

    @property
    def on_loop(self) -> Runner:
        """The runner in whose tasks `resolve` awaits."""
        return self

    @abc.abstractmethod
    async def resolve(self, awaitable: Awaitable[T], call: CallState | None) -> T:
        """Await user code, which is cancelled with `call`."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Do something that may take long."""
        return work()

    async def invoke(
        self, call: CallState, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if call.is_in_forked_child:
                end_child(error)
            if isinstance(error, StopIteration):  # Leaving a coroutine would turn it into a RuntimeError.
                raise CarriedError(capture(error)) from None
            raise
        if call.is_in_forked_child:
            end_child(None)
        return await self.resolve(result, call) if isinstance(result, types.CoroutineType) else result

    async def measure(
        self,
        call: CallState,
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
    # The places of the threads that it shares.
    threads: Gate | None = None
    # Where a batch runs once it has been joined.
    inner: Placement | None = None

    @functools.cached_property
    def is_remote(self) -> bool:
        return (self.inner or self).runner.is_remote

    def runner_for(self, routine: Routine) -> Runner:
        return self.async_runner if routine.is_async else self.runner

    def gates_for(self, routine: Routine) -> tuple[Gate, ...]:
        on_thread = self.runner_for(routine).runs_anywhere
        return tuple(gate for gate in (self.gate, self.threads if on_thread else None) if gate is not None)


def _wait_for_devices() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
