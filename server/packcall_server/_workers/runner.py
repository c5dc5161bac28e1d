"""The runner that forwards calls to worker processes."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from packcall._calls.call import Target
from packcall._calls.options import Options
from packcall._errors import (
    Cancelled,
    DeadlineExceeded,
    OutcomeUnknown,
    PackcallError,
    RemoteError,
    Unavailable,
    WorkerCrashed,
    fresh,
)
from packcall._io.blocking import BlockingItems
from packcall._remote.function import Function
from packcall_server import _trees as trees
from packcall_server._context import CallContext, CarriedError
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool, stepping_aside
from packcall_server._runners.threads import ThreadRunner
from packcall_server._workers.handles import WorkerFunction, WorkerHandle
from packcall_server._workers.loans import Loans
from packcall_server._workers.pool import WorkerPool
from packcall_server._workers.recipes import RUN_INIT

# How long a function gets to notice that its caller is gone, before it is killed with its worker's objects.
_SECONDS_PAST_DEADLINE = 0.5
_SECONDS_PAST_CANCELLATION = 3.0
_SECONDS_TO_DIE = 1.0
_POLL_SECONDS = 0.02


class ProcessRunner(ThreadRunner):
    is_remote = True

    def __init__(self, pool: ThreadPool, loop: LoopRunner, workers: WorkerPool) -> None:
        super().__init__(pool, loop)
        self.workers = workers

    async def invoke(
        self, call: CallContext, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return self._forward(call, function, args, kwargs, 0)

    async def measure(
        self,
        call: CallContext,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        repeat: int,
        discard: Callable[[Any], None],
    ) -> list[float]:
        seconds: list[float] = self._forward(call, function, args, kwargs, repeat)
        return seconds

    def wait_until_ready(self) -> None:
        self.workers.wait_until_started()

    def close(self) -> None:
        self.workers.close()

    def join(self) -> None:
        self.workers.join()

    def _forward(
        self, call: CallContext, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], repeat: int
    ) -> Any:
        assert isinstance(function, WorkerFunction)
        candidates = trees.leaves([function.handle, args, kwargs]) if call._in_place else [function.handle]
        try:
            visit = _Visit(self.workers, call, [leaf for leaf in candidates if isinstance(leaf, WorkerHandle)])
            return visit.run(function, args, kwargs, repeat)
        except PackcallError as error:
            raise CarriedError(fresh(error)) from None


class _Visit:
    """One call's stay in a worker. For a generator it is the iterator, and lasts until that is closed."""

    _items: BlockingItems | None = None

    def __init__(self, workers: WorkerPool, call: CallContext, handles: list[WorkerHandle]) -> None:
        self._workers = workers
        self._call = call
        self._seat, self._process = workers.take(call, handles)
        assert self._process.client is not None
        self._client = self._process.client
        self._loans = Loans(self._client, call)

    def run(self, function: WorkerFunction, args: Sequence[Any], kwargs: Mapping[str, Any], repeat: int) -> Any:
        call = self._call
        self._catch_up_on_hooks()
        with self._leaving_on_error():
            args, kwargs = self._loans.lend((args, kwargs))
            target = Target(function.name, function.handle._handle if function.handle else None)
            remote = Function(self._client._core, target, Options(call.time_left, time_repeat=repeat))
            result = self._await(remote.submit(*args, **kwargs))
            if isinstance(result, BlockingItems):
                self._items = result
                return self
            self._loans.collect()
        self._workers.give_back(self._seat)
        return result

    def __iter__(self) -> _Visit:
        return self

    def __next__(self) -> Any:
        items, self._items = self._items, None
        if items is None:
            raise StopIteration
        withdraw = self._call._when_cancelled(items.close)
        try:
            with self._leaving_on_error(), stepping_aside():
                for item in items:
                    self._items = items
                    return item
                if self._call.cancelled:
                    raise Cancelled("the call was cancelled")
                self._loans.collect()
        except PackcallError as error:
            raise CarriedError(fresh(error)) from None
        finally:
            withdraw()
        self._workers.give_back(self._seat)
        raise StopIteration

    def close(self) -> None:
        items, self._items = self._items, None
        if items is not None:
            items.close()
            self._settle()
            self._workers.give_back(self._seat)

    __del__ = close

    def _catch_up_on_hooks(self) -> None:
        """With no timeout: a worker that was killed for one would only have to start over."""
        for moment, name, argv in self._workers.hooks.reruns_after(self._process.hooks_run_at):
            try:
                with self._leaving_on_error(), stepping_aside():
                    self._client.call(RUN_INIT, name, argv)
            except RemoteError as error:
                raise Unavailable(f"the function did not run, since in its worker process {error.message}") from None
            self._process.hooks_run_at = moment

    def _await(self, future: concurrent.futures.Future[Any]) -> Any:
        withdraw = self._call._when_cancelled(future.cancel)
        try:
            with stepping_aside():
                error = future.exception()
        except concurrent.futures.CancelledError:
            error = Cancelled("the call was cancelled")
        finally:
            withdraw()
        if error is not None:
            raise copy.copy(error)
        return future.result()

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            crash = self._after(error)
            self._workers.give_back(self._seat)
            if crash is not None:
                raise fresh(crash) from None
            raise

    def _after(self, error: BaseException) -> WorkerCrashed | None:
        """Leave the worker fit for the next call. Return an error if it died of this one."""
        if isinstance(error, RemoteError):
            with contextlib.suppress(PackcallError):
                self._loans.collect()
        elif isinstance(error, Cancelled | DeadlineExceeded) and self._call.cancelled:
            self._settle()
        elif self._process.fate or isinstance(error, OutcomeUnknown | Unavailable | Cancelled):
            self._end_worker(_SECONDS_TO_DIE)
            return WorkerCrashed(f"the worker process {self._process.fate}; a new one takes its place")
        return None

    def _settle(self) -> None:
        """Wait for an abandoned function to return, and kill it if it will not."""
        patience = _SECONDS_PAST_DEADLINE if self._call.time_left == 0 else _SECONDS_PAST_CANCELLATION
        deadline = time.monotonic() + patience
        with stepping_aside(), contextlib.suppress(PackcallError):
            while True:
                status = self._process.status(deadline)
                if not status.running_calls and not status.queued_calls:
                    self._loans.collect()
                    return
                time.sleep(_POLL_SECONDS)
        self._end_worker(0)

    def _end_worker(self, patience: float) -> None:
        if not self._process.wait_for_death(patience):
            self._process.kill()
            self._process.wait_for_death()
