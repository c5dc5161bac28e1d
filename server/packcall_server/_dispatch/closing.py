"""Running an object's `close` when nothing holds it any more, where and when its methods would run."""

from __future__ import annotations

import asyncio
import logging

from packcall._errors import capture
from packcall._io.loop import call_soon
from packcall_server._context import CallContext, CarriedError
from packcall_server._refs.objects import HeldObject
from packcall_server._runners.gates import Gate, Visitor
from packcall_server._runners.pool import ThreadPool
from packcall_server._workers.handles import WorkerHandle

logger = logging.getLogger("packcall.calls")

_THREADS = 64


class _Closing:
    callers: tuple[Visitor, ...] = ()

    def __init__(self) -> None:
        self.blocked_at: list[Gate] = []


class Closer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        # Apart from the functions' threads, all of which a few slow objects would otherwise take.
        self._threads = ThreadPool(_THREADS, "packcall-close")

    def schedule(self, held: HeldObject) -> None:
        """Callable from any thread."""
        if type(held.instance) is WorkerHandle:
            held.instance.release()
        elif held.has_close:
            call_soon(self._loop, self._start, held)

    async def finish(self, timeout: float) -> None:
        await asyncio.sleep(0)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        self._threads.close()
        if unclosed := sum(not task.done() for task in self._tasks):
            logger.warning("stopping with %d object(s) not closed; a longer --grace gives them time", unclosed)

    def _start(self, held: HeldObject) -> None:
        task = self._loop.create_task(self._close(held))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _close(self, held: HeldObject) -> None:
        gate, runner, visitor = held.placement.gate, held.placement.runner, _Closing()
        closed = asyncio.Event()

        async def job() -> None:
            try:
                await runner.invoke(CallContext(), held.instance.close, (), {})
            except BaseException as error:
                failure = error.error if type(error) is CarriedError else capture(error)
                logger.error("%s.close raised\n%s", held.type_name, getattr(failure, "traceback", failure))
            finally:
                call_soon(self._loop, closed.set)

        if gate is not None and not gate.try_enter(visitor) and (entry := gate.join_queue(visitor)):
            await entry
        try:
            runner.start(job) if runner.is_pinned else self._threads.submit(job)
            await closed.wait()
        finally:
            if gate is not None:
                gate.leave(visitor)
