"""Sending the items of a call's iterator arguments, as far ahead as the server allows."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from packcall._calls.handles import ArgumentExporter
from packcall._errors import BadArgument, PackcallError, ProtocolError, undeliverable
from packcall._io.beside import END, Beside
from packcall._io.waiter import Mailbox, Start, Waiter, waiting_call
from packcall._protocol import names
from packcall._protocol.source import NO_BODY, Source
from packcall._values.encode import Encoder
from packcall._values.scalars import write_scalars
from packcall.v1.exchange_pb2 import ExchangeRequest, StreamCredit

AnySource = Iterator[Any] | AsyncIterator[Any]
Send = Callable[[bytes, Source, Callable[[], object] | None], None]
Fail = Callable[[BaseException], None]

# A source may reuse its buffer. A smaller item is copied, and a larger one is waited for until it has gone.
_MOST_COPIED_BYTES = 256 << 10

# A call that was tried again with one of these would take it for an empty stream.
_spent: weakref.WeakSet[AnySource] = weakref.WeakSet()


class StreamArguments:
    def __init__(self, sources: list[AnySource], is_async_client: bool) -> None:
        self._senders = [_Sender(number, each, is_async_client) for number, each in enumerate(sources, 1)]
        # What the sources raised.
        self.errors: list[BaseException] = []

    def start(self, first: StreamCredit, exporter: ArgumentExporter, send: Send, stop: Callable[[], None]) -> None:
        def fail(error: BaseException) -> None:
            if isinstance(error, PackcallError) and error.ran is False:
                error.ran = None  # That was said of a call that the source made.
            self.errors.append(error)
            stop()

        self.grant(first)
        for sender in self._senders:
            sender.start(first.caller, exporter, send, fail)

    def grant(self, credit: StreamCredit) -> None:
        if not 0 < credit.stream <= len(self._senders):
            raise ProtocolError(f"the server wants stream {credit.stream}, which this call does not have")
        self._senders[credit.stream - 1].grant(credit)

    def close(self, was_refused: bool) -> None:
        for sender in self._senders:
            sender.close(was_refused)


class _Sender:
    def __init__(self, number: int, source: AnySource, is_async_client: bool) -> None:
        self._is_generator = isinstance(source, GeneratorType | AsyncGeneratorType)
        if self._is_generator and source in _spent:
            raise BadArgument("an earlier call has read this generator and closed it; make a new one for each call")
        self._number = number
        self._source = source
        self._is_async = isinstance(source, AsyncIterator) and (is_async_client or not isinstance(source, Iterator))
        self._beside = Beside(self._is_async, on_callers_loop=self._is_async and is_async_client)
        self._credits, self._gone = Mailbox(), Mailbox()
        # What holds the refs of the items that the server may have yet to read.
        self._held: collections.deque[ArgumentExporter] = collections.deque()
        self._is_over = False

    def grant(self, credit: StreamCredit) -> None:
        self._credits.put(credit)

    def start(self, caller: str, exporter: ArgumentExporter, send: Send, fail: Fail) -> None:
        self._start(lambda waiter: self._send_all(waiter, caller, exporter, send, fail))

    def close(self, was_refused: bool) -> None:
        """From any thread. A plain source that is inside `next` is closed when that returns.

        One that a refused call has not read is left as it is, for another try.
        """
        self._is_over = True
        self._credits.put(None)
        self._gone.put(None)
        if not was_refused:
            self._start(lambda waiter: self._close_source())
        self._beside.interrupt()

    def _start(self, work: Start) -> None:
        if self._is_generator:
            _spent.add(self._source)
        self._beside.start(work)

    async def _send_all(self, waiter: Waiter, caller: str, exporter: ArgumentExporter, send: Send, fail: Fail) -> None:
        source: Any = self._source
        waiting_call.set(f"{waiting_call.get()} {caller}".strip())
        items = size = count = 0
        try:
            while not self._is_over:
                if items <= 0 or size <= 0:
                    if (credit := await waiter.next_event(self._credits, None)) is not None:
                        items, size = items + credit.items, size + credit.bytes
                        self._held = collections.deque(self._held, max(items, self._held.maxlen or 0))
                    continue
                item = await anext(source, END) if self._is_async else next(source, END)
                frame, body, is_borrowed = self._encode(item, count, exporter)
                if is_borrowed:
                    send(frame, body, lambda: self._gone.put(None))
                    await waiter.next_event(self._gone, None)
                else:
                    send(frame, body, None)
                if item is END:
                    break
                items, size, count = items - 1, size - body.size, count + 1
        except BaseException as error:
            if not self._is_over:
                fail(error)
        finally:
            await self._close_source()

    def _encode(self, item: Any, count: int, exporter: ArgumentExporter) -> tuple[bytes, Source, bool]:
        frame, body, is_borrowed = ExchangeRequest(), NO_BODY, False
        message = frame.stream_items
        message.stream, message.end = self._number, item is END
        if item is not END and not write_scalars((item,), message.payload.values):
            self._held.append(exporter := exporter.for_item())
            encoder = Encoder(message.payload, exporter, columns=True)
            try:
                encoder.add(item, f"stream[{count}]")
            except PackcallError as error:  # Its own class would claim that the function did not run.
                raise undeliverable(error) from None
            if not (is_borrowed := encoder.body_size > _MOST_COPIED_BYTES):
                encoder.snapshot()
            body = Source(encoder, names.SERVER_FEATURES)
        return frame.SerializeToString(), body, is_borrowed

    async def _close_source(self) -> None:
        source: Any = self._source
        self._beside.task = None  # Its clean-up is not to be interrupted.
        with contextlib.suppress(Exception):  # Nobody is there to be told.
            if self._is_async and hasattr(source, "aclose"):
                await source.aclose()
            elif hasattr(source, "close"):
                source.close()
