"""Plain functions, on the shared threads or on one of their own."""

from __future__ import annotations

import concurrent.futures
import contextvars
import functools
from collections.abc import Awaitable

from packcall._errors import capture, copy_error
from packcall._io.blocking import run_now
from packcall_server._context import CallState, CarriedError, current_state
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import StartThread, ThreadPool
from packcall_server._runners.runner import Runner, T, Task


class ThreadRunner(Runner):
    runs_anywhere = True

    def __init__(self, pool: ThreadPool, loop: LoopRunner) -> None:
        self.pool = pool
        self._loop = loop

    def start(self, task: Task) -> None:
        self.pool.submit(functools.partial(self._run_task, task))

    def _run_task(self, task: Task) -> None:
        run_now(task.run())
        self.pool.finishing()
        task.end()

    async def wait(self, future: concurrent.futures.Future[T], call: CallState | None) -> T:
        if future.done():
            return future.result()
        with (call or current_state()).stepping_aside():
            return future.result()

    @property
    def on_loop(self) -> Runner:
        return self._loop

    async def resolve(self, awaitable: Awaitable[T], call: CallState | None) -> T:
        """A plain function returned a coroutine, as a decorator around an `async def` does. Both see one context."""
        outcome: concurrent.futures.Future[tuple[T, contextvars.Context] | CarriedError] = concurrent.futures.Future()

        async def job() -> None:
            try:
                outcome.set_result((await self._loop.resolve(awaitable, call), contextvars.copy_context()))
            except BaseException as error:
                outcome.set_result(CarriedError(capture(error)))

        self._loop.spawn(job, contextvars.copy_context())
        result = await self.wait(outcome, call)
        if isinstance(result, CarriedError):
            raise CarriedError(copy_error(result.error))
        for variable, value in result[1].items():
            variable.set(value)
        return result[0]


class PinnedRunner(ThreadRunner):
    """Grad mode and CUDA context belong to a thread, so `concurrency=1` keeps to one."""

    runs_anywhere = False

    def __init__(self, name: str, loop: LoopRunner, start_thread: StartThread | None = None) -> None:
        super().__init__(ThreadPool(1, f"packcall-{name}", is_pinned=True, start_thread=start_thread), loop)

    def close(self) -> None:
        self.pool.close()
