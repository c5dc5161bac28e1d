"""Plain functions, on the shared threads or on one of their own."""

from __future__ import annotations

import concurrent.futures
import contextvars
from collections.abc import Awaitable, Callable

from packcall._errors import capture, copy_error
from packcall_server._context import CallContext, CarriedError
from packcall_server._runners.baton import Baton
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import StartThread, ThreadPool, stepping_aside, wait_for_client
from packcall_server._runners.runner import Job, Runner, T


class ThreadRunner(Runner):
    def __init__(self, pool: ThreadPool, loop: LoopRunner) -> None:
        self._pool = pool
        self._loop = loop
        self.is_pinned = pool.is_pinned

    def start(self, job: Job) -> None:
        self._pool.submit(job)

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        if future.done():
            return future.result()
        with stepping_aside():
            return future.result()

    async def wait_for_client(self, future: concurrent.futures.Future[T]) -> T:
        return wait_for_client(future)

    @property
    def on_loop(self) -> Runner:
        return self._loop

    async def resolve(self, awaitable: Awaitable[T], call: CallContext | None) -> T:
        """A plain function returned a coroutine, as a decorator around an `async def` does. Both see one context."""
        outcome: concurrent.futures.Future[tuple[T, contextvars.Context] | CarriedError] = concurrent.futures.Future()

        async def job() -> None:
            try:
                outcome.set_result((await self._loop.resolve(awaitable, call), contextvars.copy_context()))
            except BaseException as error:
                outcome.set_result(CarriedError(capture(error)))

        self._loop.start(job, contextvars.copy_context())
        result = await self.wait(outcome)
        if isinstance(result, CarriedError):
            raise CarriedError(copy_error(result.error))
        for variable, value in result[1].items():
            variable.set(value)
        return result[0]

    def is_full(self) -> bool:
        return self._pool.is_full()

    def is_stuck(self, is_deserted: Callable[[Job], bool]) -> bool:
        return self._pool.is_stuck(is_deserted)

    def promote(self, job: Job, may_pass: Callable[[object], bool]) -> None:
        self._pool.promote(job, may_pass)

    def withdraw(self, job: Job) -> bool:
        return self._pool.withdraw(job)


class SharedRunner(ThreadRunner):
    def __init__(self, baton: Baton, loop: LoopRunner) -> None:
        super().__init__(baton.pool, loop)
        self._baton = baton

    def start_from_loop(self, job: Job, is_quick: bool) -> None:
        if not self._baton.take_job(job, is_quick):
            self.start(job)


class PinnedRunner(ThreadRunner):
    """Grad mode and CUDA context belong to a thread, so `concurrency=1` keeps to one."""

    def __init__(self, name: str, loop: LoopRunner, start_thread: StartThread | None = None) -> None:
        super().__init__(ThreadPool(1, f"packcall-{name}", is_pinned=True, start_thread=start_thread), loop)

    def is_full(self) -> bool:
        return False  # Its calls wait at its gate.

    def close(self) -> None:
        self._pool.close()
