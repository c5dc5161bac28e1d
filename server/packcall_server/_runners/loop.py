"""`async def` functions, on a loop of their own, so that one that blocks cannot stall the network or health checks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from packcall._io.loop import call_soon
from packcall_server._context import CallContext
from packcall_server._runners.contexts import copier
from packcall_server._runners.runner import Job, Runner, T


class LoopRunner(Runner):
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[asyncio.Task[Any], Job] = {}
        # A call starts from what was set where the server was started, whichever connection brings it.
        self._new_context = copier(contextvars.copy_context())
        self._is_closed = False
        threading.Thread(target=self._run, name="packcall-async", daemon=True).start()

    def start(self, job: Job, context: contextvars.Context | None = None) -> None:
        context = self._new_context() if context is None else context
        self._loop.call_soon_threadsafe(self._create_task, job, context=context)

    async def wait(self, future: concurrent.futures.Future[T]) -> T:
        return await asyncio.wrap_future(future)

    async def resolve(self, awaitable: Awaitable[T], call: CallContext | None) -> T:
        task = asyncio.current_task()
        if call is None or task is None:
            return await awaitable
        # Emptied on the way out: a cancellation that lands later must not hit our own clean-up.
        interruptible = [task]

        def cancel() -> None:
            call_soon(self._loop, lambda: interruptible and interruptible.pop().cancel())

        withdraw = call._when_cancelled(cancel)
        try:
            return await awaitable
        finally:
            withdraw()
            interruptible.clear()

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def is_stuck(self, is_deserted: Callable[[Job], bool]) -> bool:
        task = asyncio.current_task(self._loop)
        job = None if task is None else self._tasks.get(task)
        return job is not None and is_deserted(job)

    def tasks(self) -> list[asyncio.Task[Any]]:
        return list(self._tasks.copy())

    def close(self) -> None:
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _create_task(self, job: Job) -> None:
        task = self._loop.create_task(job())
        self._tasks[task] = job
        task.add_done_callback(self._tasks.pop)

    def _run(self) -> None:
        while not self._is_closed:
            # A task that a function started itself may exit, and asyncio lets that stop the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()
