"""A stream argument: the items that have come, and the iterator that its function reads them by."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from packcall._errors import Cancelled, PackcallError, ProtocolError, copy_error
from packcall._protocol.sink import Sink
from packcall_server._binding import IncomingStream
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.conversation import Signal, pending

if TYPE_CHECKING:
    from packcall_server._dispatch.call import Call

# How far a source may be ahead of its function. One item may pass the bytes.
MOST_ITEMS_AHEAD, MOST_BYTES_AHEAD = 64, 16 << 20


class Inbox:
    """The way in puts frames here, and the function's thread takes them."""

    def __init__(self) -> None:
        self.frames: collections.deque[tuple[Sink, Claim]] = collections.deque()
        self.is_whole = False
        self.error: PackcallError | None = None
        self._grant: Callable[[int, int], None] | None = None
        self._lock = threading.Lock()
        self._waiting: list[Signal] = []
        self._frames_allowed = self._bytes_allowed = self._items_read = self._bytes_read = self._bytes_ahead = 0

    def open(self, grant: Callable[[int, int], None], budget_bytes: int) -> None:
        """`grant` gives the caller credit. What that lets it send must not be refused for filling the budget."""
        if self._grant is not None:
            raise ProtocolError("two streams with one id")
        self._grant = grant
        self._bytes_ahead = min(MOST_BYTES_AHEAD, budget_bytes // 4 + 1)
        self.note_read(MOST_ITEMS_AHEAD, self._bytes_ahead)

    def expect(self, size: int, is_last: bool) -> None:
        with self._lock:
            has_credit = self._frames_allowed > 0 and self._bytes_allowed > 0
            if self.is_whole or not (has_credit or (is_last and not size)):
                raise ProtocolError("a stream's items past its end, or past its credit")
            self._frames_allowed -= 1
            self._bytes_allowed -= size

    def put(self, sink: Sink, claim: Claim, is_last: bool) -> None:
        claim.end_streaming()
        self.frames.append((sink, claim))
        self.is_whole = is_last
        self._wake()

    def fail(self, error: PackcallError) -> None:
        self.error = self.error or error
        while self.frames:
            try:
                self.frames.pop()[1].close()
            except IndexError:  # The function has taken it.
                break
        self._wake()

    def arrival(self) -> Signal | None:
        """None if there is no need to wait."""
        with self._lock:
            if self.frames or self.is_whole or self.error:
                return None
            self._waiting.append(signal := pending())
        return signal

    def note_read(self, items: int, size: int) -> None:
        with self._lock:
            items, size = self._items_read + items, self._bytes_read + size
            is_due = 2 * items >= MOST_ITEMS_AHEAD or 2 * size >= self._bytes_ahead
            self._items_read, self._bytes_read = (0, 0) if is_due else (items, size)
            self._frames_allowed += items * is_due
            self._bytes_allowed += size * is_due
        if is_due and self._grant is not None and not self.is_whole:
            self._grant(items, size)

    def _wake(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        for signal in waiting:
            signal.set_result(None)


class StreamArgument(IncomingStream):
    def __init__(self, call: Call, inbox: Inbox, decode: Callable[[Sink, Claim, StreamArgument], list[Any]]) -> None:
        self._call = call
        self._inbox = inbox
        self._decode = decode
        self._items: collections.deque[Any] = collections.deque()

    def __next__(self) -> Any:
        if asyncio._get_running_loop() is not None and self._call.callee.routine.is_async:
            raise TypeError("an `async def` reads a stream with `async for`")
        while not self._items:
            self._call.wait_for_client(self._inbox.arrival())
            if not self._read_frame():
                raise StopIteration
        return self._items.popleft()

    async def __anext__(self) -> Any:
        while not self._items:
            await self._call.await_client(self._inbox.arrival())
            if not self._read_frame():
                raise StopAsyncIteration
        return self._items.popleft()

    def reserve(self, size: int) -> None:
        """What an item is converted to is the function's own at once, so it need only fit."""
        with contextlib.closing(Claim(self._call.admission.resources.budget)) as claim:
            claim.add(size)

    def _read_frame(self) -> bool:
        """Return False at the end. The error is looked at last, since failing empties the inbox."""
        inbox, was_whole = self._inbox, self._inbox.is_whole
        try:
            sink, claim = inbox.frames.popleft()
        except IndexError:
            if inbox.error is not None:
                raise copy_error(inbox.error) from None
            return not was_whole
        try:
            self._items += (items := self._decode(sink, claim, self))
        except PackcallError as error:
            inbox.fail(copy_error(error))
            raise
        finally:
            claim.close()
        if inbox.error is not None or self._call.is_over:
            self._items.clear()
            raise copy_error(inbox.error or Cancelled("this stream's call has ended"))
        inbox.note_read(max(1, len(items)), sink.size)
        return True

    def __repr__(self) -> str:
        return "<packcall stream>"
