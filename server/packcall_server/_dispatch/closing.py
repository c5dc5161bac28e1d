"""Running an object's `close` when nothing holds it any more, where and when its methods would run."""

from __future__ import annotations

import asyncio
import logging

from packcall._io.loop import call_soon
from packcall_server._context import CallContext
from packcall_server._refs.objects import HeldObject
from packcall_server._runners.gates import Gate, Visitor
from packcall_server._workers.handles import WorkerHandle

logger = logging.getLogger("packcall.calls")


class _Closing:
    callers: tuple[Visitor, ...] = ()

    def __init__(self) -> None:
        self.blocked_at: list[Gate] = []


class Closer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def schedule(self, held: HeldObject) -> None:
        """Callable from any thread."""
        if isinstance(held.instance, WorkerHandle):
            held.instance.release()
        elif callable(getattr(type(held.instance), "close", None)):
            call_soon(self._loop, self._start, held)

    async def finish(self, timeout: float) -> None:
        await asyncio.sleep(0)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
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
            except BaseException:
                logger.exception("%s.close raised", held.type_name)
            call_soon(self._loop, closed.set)

        if gate is not None and not gate.try_enter(visitor) and (entry := gate.join_queue(visitor)):
            await entry
        runner.start(job)
        await closed.wait()
        if gate is not None:
            gate.leave(visitor)
