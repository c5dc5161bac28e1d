"""Reading a user's iterator beside its call, since it may block, or wait for the call's own results."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from typing import Any

from packcall._io.blocking import BLOCKING, run_now
from packcall._io.loop import LoopDriver, call_soon, spawn
from packcall._io.waiter import Start

# What `next` gives in place of StopIteration, which cannot pass through a coroutine.
END: Any = object()


class Beside:
    """One thread or task. Make it where the call is made: a source belongs to that context, and that loop if any."""

    def __init__(self, is_async: bool, *, on_callers_loop: bool) -> None:
        # While this is set, `interrupt` cancels it.
        self.task: asyncio.Task[Any] | None = None
        self._is_async = is_async
        self._loop = asyncio._get_running_loop() if on_callers_loop else None
        self._context = contextvars.copy_context()
        self._started = threading.Lock()

    def start(self, work: Start) -> None:
        """From any thread. Only the first work is done."""
        if not self._started.acquire(blocking=False):
            return
        if self._loop is not None:
            call_soon(self._loop, self._context.run, lambda: spawn(self._await(work)))
        else:
            run = self._context.run
            threading.Thread(target=run, args=[self._block, work], name="packcall-source", daemon=True).start()

    def interrupt(self) -> None:
        """From any thread. A plain source cannot be stopped inside `next`."""
        if (task := self.task) is not None:
            call_soon(task.get_loop(), lambda: self.task and self.task.cancel())

    def _block(self, work: Start) -> None:
        asyncio.run(self._await(work)) if self._is_async else run_now(work(BLOCKING))

    async def _await(self, work: Start) -> None:
        self.task = asyncio.current_task()
        try:
            await work(LoopDriver())
        finally:
            self.task = None
