"""`map` over a source that may be silent, or wait for the map's own results. So a thread or a task reads it."""

from __future__ import annotations

import asyncio
import collections
import functools
from collections.abc import AsyncIterable, Iterable, Sequence, Sized
from typing import Any

from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.mapping import MapFeed, NotYet, _Frame
from packcall._calls.options import Options
from packcall._errors import DeadlineExceeded, PackcallError
from packcall._io import forks
from packcall._io.beside import END, Beside
from packcall._io.waiter import Mailbox, Waiter, deadline_after
from packcall._values.scalars import SCALAR_TYPES

AnyIterable = Iterable[Any] | AsyncIterable[Any]

_BRIEF_SECONDS = 0.002


def new_feed(core: ClientCore, target: Target, options: Options, iterables: Sequence[Any]) -> MapFeed:
    if any(map(_may_block if core.is_blocking else _is_async, iterables)):
        return _LiveFeed(core, target, options, iterables)
    return MapFeed(core, target, options, zip(*iterables, strict=False))


def _may_block(source: object) -> bool:
    """A collection has its items already. A database's cursor may belong to the thread that made it."""
    return not (isinstance(source, Sized) or hasattr(source, "fetchone"))


def _is_async(source: object) -> bool:
    return isinstance(source, AsyncIterable)


class _Source:
    """It reads a frame's worth when asked. After an item that the source may write over, it waits to be asked again."""

    def __init__(self, iterables: Sequence[Any], is_async: bool) -> None:
        self.frame_size = 1
        self._iterators = [aiter(each) if is_async and _is_async(each) else iter(each) for each in iterables]
        self._zipped = None if is_async else zip(*self._iterators, strict=False)
        self._beside: Beside | None = None
        self._is_asked = False
        self._wanted, self._bell = Mailbox(), Mailbox()
        # An item's arguments, what was raised in their place, or None for a pause.
        self._arrived: collections.deque[Any] = collections.deque()

    def __iter__(self) -> _Source:
        return self

    def __next__(self) -> Any:
        while self._arrived:
            if isinstance(self._arrived[0], BaseException):
                raise self._arrived.popleft()  # An error that this frame named would be in a cycle.
            if (arguments := self._arrived.popleft()) is not None:
                return arguments
            self._is_asked = False
        if not self._is_asked:
            self._is_asked = True
            self._wanted.put(self.frame_size)
        if self._beside is None:
            self._beside = Beside(is_async := self._zipped is None, on_callers_loop=is_async)
            self._beside.start(self._read)
        raise NotYet

    def ring(self) -> None:
        if self._bell.events.empty():
            self._bell.put(None)

    async def wait(self, waiter: Waiter, deadline: float | None) -> bool:
        """Until an item may be there, or `ring`. Return False if the time ran out."""
        try:
            if not self._arrived:
                await waiter.next_event(self._bell, deadline)
        except DeadlineExceeded:
            return False
        return True

    def close(self) -> None:
        self._wanted.put(0)
        if self._beside is not None:
            self._beside.interrupt()
        self.ring()

    async def _read(self, waiter: Waiter) -> None:
        try:
            while count := await waiter.next_event(self._wanted, None):
                try:
                    while count and self._wanted.events.empty() and await self._read_one():
                        count -= 1
                        if self._zipped is None:  # A source that only computes must not hold the caller's loop.
                            await asyncio.sleep(0)
                except Exception as error:
                    self._put(error)
                self._put(None)
        except BaseException as error:  # If the source itself raised it, the map must not seem complete.
            self._put(error)

    async def _read_one(self) -> bool:
        arguments = await self._zip_async() if self._zipped is None else next(self._zipped, END)
        self._put(StopIteration() if arguments is END else arguments)
        return arguments is not END and SCALAR_TYPES.issuperset(map(type, arguments))

    async def _zip_async(self) -> Any:
        arguments = []
        for each in self._iterators:
            if (item := await anext(each, END) if hasattr(each, "__anext__") else next(each, END)) is END:
                return END
            arguments.append(item)
        return tuple(arguments)

    def _put(self, arrival: object) -> None:
        self._arrived.append(arrival)
        self.ring()


class _LiveFeed(MapFeed):
    _waits_for_source = False

    def __init__(self, core: ClientCore, target: Target, options: Options, iterables: Sequence[Any]) -> None:
        self._source = _Source(iterables, not core.is_blocking)
        self._wait = functools.partial(self._source.wait, core.driver)
        self._begun_in: object = None
        # asyncio has its own ways to bound a wait.
        self._patience = options.timeout if options.has_own_timeout and core.is_blocking else None
        super().__init__(core, target, options, self._source)

    async def more(self) -> list[Any]:
        deadline, self._begun_in = deadline_after(self._patience), self._begun_in or self._core.session
        while not (results := await super().more()) and self._arguments is not None:
            if self._begun_in is not self._core.session:  # The source's reader did not come along.
                raise PackcallError(forks.BEGUN_IN_PARENT)
            if not await self._wait(deadline):
                raise DeadlineExceeded("map's source gave no item within the timeout")
        return results

    def _stop_reading(self) -> None:
        super()._stop_reading()
        self._source.close()

    async def _comes_at_once(self) -> bool:
        self._source.frame_size = self._frame_size
        return await self._wait(deadline_after(_BRIEF_SECONDS))

    async def _read(self, frame: _Frame) -> list[Any]:
        if (call := frame.call) is not None:
            call.on_event(self._source.ring)
            while not call.is_ready() and self._wants_more() and await self._wait(call.deadline):
                await self._add_frames()
        return await super()._read(frame)
