"""An Exchange stream's messages, between gRPC and its connection."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

import grpc

from packcall._errors import PackcallError
from packcall._io.loop import settle
from packcall._protocol import names
from packcall._protocol.framing import GrpcFraming
from packcall.v1.exchange_pb2 import LaneOffer
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._transports.exchange import Exchange
from packcall_server._transports.grpc.auth import header
from packcall_server._transports.grpc.status import Context, set_status
from packcall_server._transports.streams import Streams

logger = logging.getLogger("packcall.streams")

# The offer for a caller that dialled this address, if there is one.
OfferLane = Callable[[Identity, str], LaneOffer | None]


async def serve_exchange(streams: Streams, access: Access, offer_lane: OfferLane, context: Context) -> None:
    metadata = context.invocation_metadata()
    try:
        identity = access.identify(header(metadata, "authorization"))
        dialled = header(metadata, names.DIALLED_HEADER)
        with streams.admitted():
            await _GrpcLink(context).serve(streams, identity, offer_lane(identity, dialled) if dialled else None)
    except PackcallError as error:
        set_status(context, error)
    except asyncio.CancelledError:
        pass  # The client cancelled. Left in the task, the exception would keep the stream until a collection.


class _GrpcLink:
    transport = names.GRPC

    def __init__(self, context: Context) -> None:
        self.framing = GrpcFraming()
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._has_output: asyncio.Future[None] | None = None
        self._resumed: asyncio.Future[None] | None = None

    async def serve(self, streams: Streams, identity: Identity, lane: LaneOffer | None) -> None:
        exchange = streams.open(self, identity, lane)
        tasks = [self._loop.create_task(work(exchange)) for work in (self._write, self._read)]
        for task in tasks:
            task.add_done_callback(self._task_ended)
        try:
            await self._closed
        finally:
            streams.close(exchange)
            for task in tasks:
                task.cancel()

    def flush(self) -> None:
        if self._has_output is not None:
            settle(self._has_output)

    def pause_reading(self) -> None:
        self._resumed = self._loop.create_future()

    def resume_reading(self) -> None:
        if self._resumed is not None:
            settle(self._resumed)

    def close(self, is_orderly: bool) -> None:
        settle(self._closed)

    async def _read(self, exchange: Exchange) -> None:
        while (message := await self._context.read()) is not grpc.aio.EOF:
            self.framing.receive(message)
            del message
            exchange.on_input()
            while self._resumed is not None:
                await self._resumed
                self._resumed = None
                exchange.on_input()
        exchange.end(None)

    async def _write(self, exchange: Exchange) -> None:
        while True:
            self._has_output = self._loop.create_future()
            message = exchange.connection.outgoing()
            if exchange.connection.gone:
                exchange.on_output()
            await (self._has_output if message is None else self._context.write(message.pop()))

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        try:
            error = task.exception()
        except asyncio.CancelledError:
            return
        if error is not None:
            # gRPC's own errors say only that the caller is gone.
            if not isinstance(error, grpc.aio.BaseError) and not type(error).__module__.startswith("grpc"):
                logger.error("a stream failed", exc_info=error)
            self.close(is_orderly=False)
