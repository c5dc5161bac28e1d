"""`async def` functions, on a loop of their own, so that one that blocks cannot stall the network or health checks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from packcall._io.loop import call_soon
from packcall_server._context import CallState
from packcall_server._runners.contexts import copier
from packcall_server._runners.runner import Runner, T, Task


class LoopRunner(Runner):
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        # A call starts from what was set where the server was started, whichever connection brings it.
        self._new_context = copier(contextvars.copy_context())
        self._is_closed = False
        threading.Thread(target=self._run, name="packcall-async", daemon=True).start()

    def start(self, task: Task) -> None:
        self.spawn(functools.partial(_run_to_its_end, task))

    def spawn(self, job: Callable[[], Coroutine[Any, Any, None]], context: contextvars.Context | None = None) -> None:
        context = self._new_context() if context is None else context
        self._loop.call_soon_threadsafe(self._create_task, job, context=context)

    async def wait(self, future: concurrent.futures.Future[T], call: CallState | None) -> T:
        return await asyncio.wrap_future(future)

    async def resolve(self, awaitable: Awaitable[T], call: CallState | None) -> T:
        task = asyncio.current_task()
        if call is None or task is None:
            return await awaitable
        # Emptied on the way out: a cancellation that lands later must not hit our own clean-up.
        interruptible, call.code_task, call.task_thread = [task], task, threading.get_ident()

        def cancel() -> None:
            call_soon(self._loop, lambda: interruptible and interruptible.pop().cancel())

        withdraw = call.when_cancelled(cancel)
        try:
            return await awaitable
        finally:
            withdraw()
            interruptible.clear()
            call.code_task = None

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def is_blocked_by(self, call: CallState) -> bool:
        return call.code_task is not None and asyncio.current_task(self._loop) is call.code_task

    def close(self) -> None:
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _create_task(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        task = self._loop.create_task(job())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _run(self) -> None:
        while not self._is_closed:
            # A task that a function started itself may exit, and asyncio lets that stop the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()


async def _run_to_its_end(task: Task) -> None:
    await task.run()
    task.end()
