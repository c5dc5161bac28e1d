"""Sending one iterator argument's items, as far ahead as the server allows.

Each source is read by a thread or a task of its own, since it may block, or wait for the call's own results.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from packcall._calls.handles import ArgumentExporter
from packcall._errors import PackcallError, undeliverable
from packcall._io.blocking import BLOCKING, run_now
from packcall._io.loop import LoopDriver, call_soon
from packcall._io.waiter import Mailbox, Waiter
from packcall._protocol import names
from packcall._protocol.source import NO_BODY, Source
from packcall._values.encode import Encoder
from packcall._values.scalars import write_scalars
from packcall.v1.exchange_pb2 import ExchangeRequest, StreamCredit

AnySource = Iterator[Any] | AsyncIterator[Any]

_END = object()


class StreamSender:
    """Make it where the call is made: an async source belongs to that loop, and any source to that context."""

    def __init__(self, number: int, source: AnySource, is_async_client: bool) -> None:
        self._number = number
        self._source = source
        self._is_async = isinstance(source, AsyncIterator) and (is_async_client or not isinstance(source, Iterator))
        self._loop = asyncio._get_running_loop() if self._is_async and is_async_client else None
        self._context = contextvars.copy_context()
        self._credits = Mailbox()
        self._started = threading.Lock()
        self._task: asyncio.Task[Any] | None = None
        self._is_over = False

    def grant(self, credit: StreamCredit) -> None:
        self._credits.put(credit)

    def start(
        self, exporter: ArgumentExporter, send: Callable[[bytes, Source], None], fail: Callable[[BaseException], None]
    ) -> None:
        self._start(lambda waiter: self._send_all(waiter, exporter, send, fail))

    def close(self) -> None:
        """From any thread. A plain source that is inside `next` is closed when that returns."""
        self._is_over = True
        self._credits.put(None)
        self._start(lambda waiter: self._close_source())
        if (task := self._task) is not None:
            call_soon(task.get_loop(), lambda: self._task and self._task.cancel())

    def _start(self, work: Callable[[Waiter], Any]) -> None:
        def on_a_thread() -> None:
            asyncio.run(work(LoopDriver())) if self._is_async else run_now(work(BLOCKING))

        if not self._started.acquire(blocking=False):
            return
        if (loop := self._loop) is not None:
            call_soon(loop, self._context.run, lambda: _hold(loop.create_task(work(LoopDriver()))))
        else:
            threading.Thread(target=self._context.run, args=[on_a_thread], name="packcall-source", daemon=True).start()

    async def _send_all(
        self,
        waiter: Waiter,
        exporter: ArgumentExporter,
        send: Callable[[bytes, Source], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        source: Any = self._source
        self._task = asyncio.current_task() if self._is_async else None
        items = size = count = 0
        try:
            while not self._is_over:
                if items <= 0 or size <= 0:
                    if (credit := await waiter.next_event(self._credits, None)) is not None:
                        items, size = items + credit.items, size + credit.bytes
                    continue
                item = await anext(source, _END) if self._is_async else next(source, _END)
                frame, body = self._encode(item, count, exporter)
                send(frame, body)
                if item is _END:
                    break
                items, size, count = items - 1, size - body.size, count + 1
        except BaseException as error:
            if not self._is_over:
                fail(error)
        finally:
            self._task = None
            await self._close_source()

    def _encode(self, item: Any, count: int, exporter: ArgumentExporter) -> tuple[bytes, Source]:
        frame, body = ExchangeRequest(), NO_BODY
        message = frame.stream_items
        message.stream, message.end = self._number, item is _END
        if item is not _END and not write_scalars((item,), message.payload.values):
            encoder = Encoder(message.payload, exporter, columns=True)
            try:
                encoder.add(item, f"stream[{count}]")
            except PackcallError as error:  # Its own class would claim that the function did not run.
                raise undeliverable(error) from None
            encoder.snapshot()  # The source may reuse its buffer.
            body = Source(encoder, names.SERVER_FEATURES)
        return frame.SerializeToString(), body

    async def _close_source(self) -> None:
        source: Any = self._source
        with contextlib.suppress(Exception):  # Nobody is there to be told.
            if self._is_async and hasattr(source, "aclose"):
                await source.aclose()
            elif hasattr(source, "close"):
                source.close()


_tasks: set[asyncio.Task[Any]] = set()


def _hold(task: asyncio.Task[Any]) -> None:
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
