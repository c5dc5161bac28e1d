"""The blocking `map` over iterators, which may wait for the map's own results. So another thread reads them."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
from collections.abc import Iterator, Sized
from typing import Any

from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.mapping import MapFeed, NotYet, _Frame
from packcall._calls.options import Options
from packcall._errors import DeadlineExceeded, PackcallError
from packcall._io import forks
from packcall._io.waiter import deadline_after, only_waiting, seconds_until
from packcall._values.scalars import SCALAR_TYPES

_BRIEF_SECONDS = 0.002


def may_wait(source: object) -> bool:
    """A collection has its items already. A database's cursor may belong to the thread that made it."""
    return not (isinstance(source, Sized) or hasattr(source, "fetchone"))


class _Source:
    """It reads a frame's worth when asked. After an item that the source may write over, it waits to be asked again."""

    def __init__(self, items: Iterator[tuple[Any, ...]]) -> None:
        self.frame_size = 1
        self._items = items
        self._is_asked = False
        self._wanted: queue.SimpleQueue[int] = queue.SimpleQueue()
        # An item's arguments, what was raised in their place, or None for a pause.
        self._arrived: queue.SimpleQueue[tuple[Any, ...] | BaseException | None] = queue.SimpleQueue()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def __iter__(self) -> _Source:
        return self

    def __next__(self) -> tuple[Any, ...]:
        while not self._arrived.empty():
            arrived: list[Any] = [self._arrived.get()]  # An error that this frame named would be in a cycle.
            if isinstance(arrived[0], BaseException):
                raise arrived.pop()
            if arrived[0] is not None:
                return tuple(arrived.pop())
            self._is_asked = False
        if not self._is_asked:
            self._is_asked = True
            self._wanted.put(self.frame_size)
        if self._thread is None:
            run = contextvars.copy_context().run
            self._thread = threading.Thread(target=run, args=[self._read], name="packcall-map", daemon=True)
            self._thread.start()
        elif not self._thread.is_alive() and self._arrived.empty():
            raise PackcallError(forks.BEGUN_IN_PARENT)
        raise NotYet

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def wait(self, seconds: float | None) -> bool:
        """Until an item may be there, or `ring`. Return False if the time ran out."""
        with contextlib.suppress(queue.Empty), only_waiting():
            if self._arrived.empty():
                self._bell.get(True, seconds)
            return True
        return False

    def close(self) -> None:
        self._wanted.put(0)
        self.ring()

    def _read(self) -> None:
        while count := self._wanted.get():
            try:
                while count and self._read_one() and self._wanted.empty():
                    count -= 1
            except BaseException as error:
                self._arrived.put(error)
            self._arrived.put(None)
            self.ring()

    def _read_one(self) -> bool:
        self._arrived.put(item := next(self._items))
        self.ring()
        return SCALAR_TYPES.issuperset(map(type, item))


class ThreadedMapFeed(MapFeed):
    _waits_for_source = False

    def __init__(self, core: ClientCore, target: Target, options: Options, items: Iterator[tuple[Any, ...]]) -> None:
        self._source = _Source(items)
        super().__init__(core, target, options, self._source)

    async def more(self) -> list[Any]:
        deadline = deadline_after(self._options.timeout if self._options.has_own_timeout else None)
        while not (results := await super().more()) and self._arguments is not None:
            if not self._source.wait(seconds_until(deadline)):
                raise DeadlineExceeded("map's source gave no item within the timeout")
        return results

    def _stop_reading(self) -> None:
        super()._stop_reading()
        self._source.close()

    async def _comes_at_once(self) -> bool:
        self._source.frame_size = self._frame_size
        return self._source.wait(_BRIEF_SECONDS)

    async def _read(self, frame: _Frame) -> list[Any]:
        if (call := frame.call) is not None:
            call.on_event(self._source.ring)
            while not call.is_ready() and self._wants_more() and self._source.wait(seconds_until(call.deadline)):
                await self._add_frames()
        return await super()._read(frame)
