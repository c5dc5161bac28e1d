"""The server's own tasks and threads. They are apart from the functions', so they go on while those are all busy."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from packcall._errors import PackcallError, Unavailable, own_or_captured
from packcall._io.loop import call_soon, settle
from packcall_server._runners.pool import ThreadPool

logger = logging.getLogger("packcall.serve")

T = TypeVar("T")

# A server that is restarted often must get to its chores too.
_MOST_FIRST_SECONDS = 30.0


class Background:
    """Use it on the server's loop."""

    def __init__(self, threads: int, name: str) -> None:
        self.threads = ThreadPool(threads, name)
        self._tasks: set[asyncio.Task[None]] = set()
        self._chores: list[asyncio.Task[None]] = []

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        """Do something that blocks. Whatever it raises comes as a PackcallError."""
        loop = asyncio.get_running_loop()
        done: asyncio.Future[None] = loop.create_future()
        results, failures = list[T](), list[PackcallError]()

        def job() -> None:
            try:
                results.append(work(*args))
            except BaseException as error:
                failures.append(own_or_captured(error))
            call_soon(loop, settle, done)

        try:
            self.threads.submit(job)
        except RuntimeError as error:
            raise Unavailable(f"the server cannot start a thread ({error})") from None
        await done
        if failures:
            raise failures.pop()
        return results.pop()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(_quietly(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def repeat(self, chore: Callable[[], Awaitable[object]], seconds: float) -> None:
        async def keep_doing() -> None:
            await asyncio.sleep(min(seconds, _MOST_FIRST_SECONDS))
            while True:
                await _quietly(chore())
                await asyncio.sleep(seconds)

        self._chores.append(asyncio.create_task(keep_doing()))

    async def finish(self, timeout: float) -> int:
        """Wait for its tasks, and end its chores. Return how many tasks are left."""
        await asyncio.sleep(0)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for chore in self._chores:
            chore.cancel()
        return sum(not task.done() for task in self._tasks)

    def close(self) -> None:
        self.threads.close()


async def _quietly(work: Awaitable[object]) -> None:
    try:
        await work
    except PackcallError:
        pass  # What a store refuses now, a later chore or sweep does.
    except Exception:
        logger.exception("the server's own work failed")
