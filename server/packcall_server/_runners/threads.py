"""Plain functions, on the shared threads or on one of their own."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Awaitable

from packcall._errors import capture, fresh
from packcall_server._context import CallContext, CarriedError, current_call, running_call
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool, stepping_aside
from packcall_server._runners.runner import Job, Runner, T


class ThreadRunner(Runner):
    def __init__(self, pool: ThreadPool, loop: LoopRunner) -> None:
        self._pool = pool
        self._loop = loop

    def start(self, job: Job) -> None:
        self._pool.submit(job)

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        if future.done():
            return future.result()
        with stepping_aside():
            return future.result()

    async def resolve(self, awaitable: Awaitable[T], call: CallContext | None) -> T:
        """A plain function returned a coroutine, as a decorator around an `async def` does."""
        outcome: concurrent.futures.Future[list[T] | CarriedError] = concurrent.futures.Future()
        context = current_call()

        async def job() -> None:
            running_call.set(context)
            try:
                outcome.set_result([await self._loop.resolve(awaitable, call)])
            except BaseException as error:
                outcome.set_result(CarriedError(capture(error)))

        self._loop.start(job)
        result = await self.wait(outcome)
        if isinstance(result, CarriedError):
            raise CarriedError(fresh(result.error))
        return result[0]

    def is_full(self) -> bool:
        return self._pool.is_full()

    def withdraw(self, job: Job) -> bool:
        return self._pool.withdraw(job)


class PinnedRunner(ThreadRunner):
    """Grad mode and CUDA context belong to a thread, so `concurrency=1` keeps to one."""

    def __init__(self, name: str, loop: LoopRunner) -> None:
        super().__init__(ThreadPool(1, f"packcall-{name}", is_pinned=True), loop)

    def is_full(self) -> bool:
        return False  # Its calls wait at its gate.

    def close(self) -> None:
        self._pool.close()
