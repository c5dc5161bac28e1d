"""Running an object's `close` when nothing holds it any more, where and when its methods would run."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from packcall._errors import capture
from packcall._io.blocking import run_now
from packcall._io.loop import call_soon, settle
from packcall_server._context import CarriedError
from packcall_server._refs.objects import HeldObject
from packcall_server._refs.remote import RemoteValue
from packcall_server._runners.background import Background
from packcall_server._runners.queue import Entrant, Queue
from packcall_server._runners.threads import PinnedRunner

logger = logging.getLogger("packcall.calls")

# After this long, a `close` keeps its class's slot no more.
_HUNG_SECONDS = 10.0


class Closer:
    def __init__(self, queue: Queue) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = queue
        self._background = Background(64, "packcall-close")

    def schedule(self, held: HeldObject) -> None:
        """Callable from any thread."""
        if issubclass(type(held.instance), RemoteValue):
            held.instance.release()
        elif held.has_close:
            call_soon(self._loop, lambda: self._background.spawn(self._close(held)))

    async def finish(self, timeout: float) -> None:
        if unclosed := await self._background.finish(timeout):
            logger.warning("stopping with %d object(s) not closed; a longer --grace gives them time", unclosed)
        self._background.close()

    async def _close(self, held: HeldObject) -> None:
        loop, gate, runner, closing = self._loop, held.placement.gate, held.placement.runner, Entrant()
        threads = runner.pool if isinstance(runner, PinnedRunner) else self._background.threads
        entered, closed = loop.create_future(), loop.create_future()
        closing.gates, closing.has_run, closing.on_entry = [], True, lambda: call_soon(loop, settle, entered)
        replacers: list[Callable[[], bool]] = []

        def close() -> None:
            replacers.append(threads.replacer())
            try:
                run_now(runner.invoke(closing, held.instance.close, (), {}))
            except BaseException as error:
                failure = error.error if type(error) is CarriedError else capture(error)
                logger.error("%s.close raised\n%s", held.type_name, getattr(failure, "traceback", failure))
            finally:
                call_soon(loop, settle, closed)

        with self._queue.lock:
            is_inside = self._queue.enter(closing, [gate] if gate else [])
        if not is_inside:
            await entered
        try:
            threads.submit(close)
            await asyncio.wait([closed], timeout=_HUNG_SECONDS)
            if gate is not None and not closed.done():
                if replacers and replacers[0]():
                    logger.warning(
                        "%s.close has not returned in %d s, and loses its slot", held.type_name, _HUNG_SECONDS
                    )
                else:
                    await closed
        finally:
            with self._queue.lock:
                if gate is not None:
                    self._queue.leave(closing, gate)
        await closed
