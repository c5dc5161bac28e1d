"""The runner that forwards calls to worker processes."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from packcall._calls.call import Target
from packcall._calls.options import Options
from packcall._errors import (
    Cancelled,
    OutcomeUnknown,
    PackcallError,
    RemoteError,
    Unavailable,
    WorkerCrashed,
    copy_error,
)
from packcall._io.blocking import BlockingItems
from packcall._remote.function import Function
from packcall._values.problems import quoted
from packcall_server._binding import trees
from packcall_server._context import CallState, CarriedError, running_call
from packcall_server._refs.remote import RemoteFunction
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool
from packcall_server._runners.threads import ThreadRunner
from packcall_server._workers import named_requests
from packcall_server._workers.handles import WorkerHandle
from packcall_server._workers.loans import Lender
from packcall_server._workers.pool import WorkerPool
from packcall_server._workers.recipes import CHANGES, RUN_INIT, RUN_PUBLISH, UPLOAD_STEM

logger = logging.getLogger("packcall.workers")

_SECONDS_TO_DIE = 1.0
# An object's `close` may hang the worker just before it is asked for its changes.
_SECONDS_TO_COLLECT = 120.0


class ProcessRunner(ThreadRunner):
    is_remote = True

    def __init__(self, pool: ThreadPool, loop: LoopRunner, workers: WorkerPool) -> None:
        super().__init__(pool, loop)
        self.workers = workers

    async def invoke(
        self, call: CallState, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return self._forward(call, function, args, kwargs, 0)

    async def measure(
        self,
        call: CallState,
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
        self, call: CallState, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], repeat: int
    ) -> Any:
        assert isinstance(function, RemoteFunction)
        candidates = trees.leaves([function.handle, args, kwargs]) if call.in_place else [function.handle]
        try:
            stay = _CallInWorker(
                self.workers, call, function, [leaf for leaf in candidates if isinstance(leaf, WorkerHandle)]
            )
            return stay.run(args, kwargs, repeat)
        except PackcallError as error:
            raise CarriedError(copy_error(error)) from None


class _CallInWorker:
    """One call's stay in a worker. For a generator it is the iterator, and lasts until that is closed."""

    _items: BlockingItems | None = None

    def __init__(
        self, workers: WorkerPool, call: CallState, function: RemoteFunction, handles: list[WorkerHandle]
    ) -> None:
        self._workers = workers
        self._call = call
        self._slot, self._process = workers.take(call, handles)
        call.worker = self._process
        self._function = function
        self._name = _name_of(function)
        self._began_at = 0.0

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], repeat: int) -> Any:
        call, function = self._call, self._function
        self._catch_up_on_hooks()
        with self._leaving_on_error():
            args, kwargs = Lender(self._process.loans, call).lend((args, kwargs))
            target = Target(
                function.name, function.handle._handle if isinstance(function.handle, WorkerHandle) else None
            )
            remote = self._process.function(
                target,
                Options(
                    on_report=call.report,
                    logs=call.output.relay if call.output else False,
                    time_repeat=repeat,
                    metadata=call.metadata,
                    on_behalf_of=call.caller_name,
                    first_callback=functools.partial(named_requests.answer, call),
                ),
            )
            self._began_at = time.monotonic()
            result = remote(*args, **kwargs)
            if isinstance(result, BlockingItems):
                self._items = result
                return self
            self._note_warm()
            self._collect()
        self._workers.give_back(self._slot)
        return result

    def __iter__(self) -> _CallInWorker:
        return self

    def __next__(self) -> Any:
        items, self._items = self._items, None
        if items is None:
            raise StopIteration
        try:
            with self._leaving_on_error():
                for item in items:
                    self._items = items
                    self._note_warm()
                    return item
                if self._call.cancelled:
                    raise Cancelled("the call was cancelled")
                self._collect()
        except PackcallError as error:
            raise CarriedError(copy_error(error)) from None
        self._workers.give_back(self._slot)
        raise StopIteration

    def close(self) -> None:
        items, self._items = self._items, None
        if items is not None:
            items.close()
            self._settle()
            self._workers.give_back(self._slot)

    __del__ = close

    def _catch_up_on_hooks(self) -> None:
        """Not under the call's timeout: a worker that was killed for that would only have to start over."""
        for moment, name, argv in self._workers.hooks.reruns_after(self._process.hooks_run_at):
            try:
                with self._leaving_on_error(), self._apart(), self._hook_limit():
                    self._builtin(RUN_INIT)(name, argv)
            except RemoteError as error:
                raise Unavailable(f"the function did not run, since in its worker process {error.message}") from None
            self._process.hooks_run_at = moment
        if self._workers.hooks.on_publish.by_name:
            self._catch_up_on_versions()

    def _catch_up_on_versions(self) -> None:
        for version, arguments in self._workers.loaded_versions():
            name, number = version.name, version.number
            if name in self._workers.hooks.on_publish.by_name and self._process.loaded.get(name) != number:
                try:
                    with self._leaving_on_error(), self._apart(), self._hook_limit():
                        self._builtin(RUN_PUBLISH)(*arguments())
                except RemoteError as error:
                    why = f"its worker process refused version {number} of {quoted(name)} ({error})"
                    raise Unavailable(f"the function did not run, since {why}") from None
                self._process.loaded[name] = number

    def _builtin(self, name: str, timeout: float | None = None) -> Function:
        return self._process.function(Target(name), Options(timeout))

    def _hook_limit(self) -> contextlib.AbstractContextManager[None]:
        return self._process.killed_if_it_hangs("a hook", self._workers.hooks.slowest_seconds())

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """What is asked of the worker meanwhile does not end with the call."""
        token = running_call.set(CallState())
        try:
            with self._call.stepping_aside():
                yield
        finally:
            running_call.reset(token)

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            crash = self._after(error)
            self._workers.give_back(self._slot)
            if crash is not None:
                raise copy_error(crash) from None
            raise

    def _after(self, error: BaseException) -> WorkerCrashed | None:
        """Leave the worker fit for the next call. Return an error if it died of this one."""
        if self._call.cancelled and not self._process.fate and not isinstance(error, RemoteError | OutcomeUnknown):
            self._settle()
        elif self._process.fate or isinstance(error, OutcomeUnknown | Unavailable | Cancelled):
            self._end_worker(_SECONDS_TO_DIE)
            return WorkerCrashed(
                f"the worker process {self._process.fate} while it ran {self._name}; a new one takes its place"
            )
        else:
            with contextlib.suppress(PackcallError):
                self._collect()
        return None

    def _settle(self) -> None:
        """Wait for an abandoned function to return, and kill it if it will not."""
        is_first = self._name not in self._process.warm
        patience = self._workers.kill_delays.seconds(self._name, is_first=is_first, timed_out=self._call.is_at_deadline)
        stand_by = self._builtin(named_requests.STAND_BY, patience)
        with self._apart(), contextlib.suppress(PackcallError):
            stand_by(functools.partial(named_requests.answer, self._call))
            try:
                self._collect()
            except RemoteError as error:  # Its caller is no longer there to be told.
                logger.warning("%s: %r", self._name, error.message)
            return
        if is_first:
            self._workers.kill_delays.note_first_call(self._name, patience)
        self._end_worker(0)

    def _note_warm(self) -> None:
        if self._name not in self._process.warm:
            self._process.warm.add(self._name)
            self._workers.kill_delays.note_first_call(self._name, time.monotonic() - self._began_at)

    def _collect(self) -> None:
        if loans := self._process.loans:
            with self._apart():
                changes, still_held = self._builtin(CHANGES, _SECONDS_TO_COLLECT)()
            loans.collect(changes, still_held)

    def _end_worker(self, patience: float) -> None:
        if not self._process.wait_for_death(patience):
            self._process.kill()
            self._process.wait_for_death()


def _name_of(function: RemoteFunction) -> str:
    if function.handle is None:
        return function.name.removeprefix(f"{UPLOAD_STEM}.")
    return ".".join(filter(None, (function.handle.type_name, function.name)))
