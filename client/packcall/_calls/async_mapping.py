"""asyncio's `map` over async iterables. Results come while the source is silent, and calls start as its items do."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.mapping import MapFeed, NotYet, _Frame
from packcall._calls.options import Options
from packcall._io.loop import call_soon, settle

AnyIterable = Iterable[Any] | AsyncIterable[Any]


class _Source:
    """Zips its iterables in one task, so that a generator keeps its context. It reads an item only when asked to."""

    def __init__(self, iterables: Sequence[AnyIterable]) -> None:
        self._iterators = [aiter(each) if isinstance(each, AsyncIterable) else iter(each) for each in iterables]
        self._task: asyncio.Task[None] | None = None
        self._wanted: asyncio.Future[None] | None = None
        # An item's arguments, or what was raised in their place.
        self._arrived: list[tuple[Any, ...] | BaseException] = []
        self.arrival: asyncio.Future[None] | None = None

    def __iter__(self) -> _Source:
        return self

    def __next__(self) -> tuple[Any, ...]:
        if self._arrived:
            self.arrival = None
            if isinstance(self._arrived[0], BaseException):
                raise self._arrived.pop()  # type: ignore[misc]
            return self._arrived.pop()  # type: ignore[return-value]
        if self.arrival is None:
            self.arrival = asyncio.get_running_loop().create_future()
            self._task = self._task or asyncio.create_task(self._read())
            if self._wanted is not None:
                settle(self._wanted)
        raise NotYet

    def close(self) -> None:
        """From any thread."""
        if self._task is not None:
            call_soon(self._task.get_loop(), self._task.cancel)

    async def _read(self) -> None:
        try:
            while True:
                try:
                    self._arrived.append(tuple([await _next(each) for each in self._iterators]))
                except StopAsyncIteration:
                    return
                except Exception as error:
                    self._arrived.append(error)
                self._announce()
                self._wanted = asyncio.get_running_loop().create_future()
                await self._wanted
        except asyncio.CancelledError as error:
            self._arrived[:] = [error]  # If the source itself raised it, the map must not seem complete.
            raise
        finally:
            self._arrived = self._arrived or [StopIteration()]
            self._announce()

    def _announce(self) -> None:
        if self.arrival is not None:
            settle(self.arrival)


async def _next(iterator: Any) -> Any:
    if hasattr(iterator, "__anext__"):
        return await anext(iterator)
    for item in iterator:
        return item
    raise StopAsyncIteration


class AsyncMapFeed(MapFeed):
    _waits_for_source = False

    def __init__(self, core: ClientCore, target: Target, options: Options, iterables: Sequence[AnyIterable]) -> None:
        self._source = _Source(iterables)
        super().__init__(core, target, options, self._source)

    async def more(self) -> list[Any]:
        while not (results := await super().more()) and self._arguments is not None:
            assert self._source.arrival is not None
            await asyncio.wait([self._source.arrival])
        return results

    def _stop_reading(self) -> None:
        super()._stop_reading()
        self._source.close()

    async def _comes_at_once(self) -> bool:
        # One turn of the loop wakes the source's task, and it has then run.
        await asyncio.sleep(0)
        return self._source.arrival is not None and self._source.arrival.done()

    async def _read(self, frame: _Frame) -> list[Any]:
        if frame.call is None or frame.call.is_ready() or not self._wants_more():
            return await super()._read(frame)
        # It is told to stop, and not cancelled, so that no frame is left half sent when the result comes.
        is_read = asyncio.get_running_loop().create_future()
        sending = asyncio.create_task(self._send_until(is_read))
        try:
            return await super()._read(frame)
        except asyncio.CancelledError:
            sending.cancel()
            raise
        finally:
            settle(is_read)
            with contextlib.suppress(Exception):  # The next frame meets the same error, at its own place.
                await sending

    async def _send_until(self, is_read: asyncio.Future[None]) -> None:
        while self._wants_more() and self._source.arrival is not None:
            await asyncio.wait([is_read, self._source.arrival], return_when=asyncio.FIRST_COMPLETED)
            if is_read.done():
                return
            await self._add_frames()
