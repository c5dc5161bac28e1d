"""An Exchange on a stream of whole messages that the server's loop reads and writes: gRPC's, or a WebSocket's."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from packcall._errors import ProtocolError, copy_error
from packcall._io.loop import settle
from packcall._protocol.framing import GrpcFraming
from packcall.v1.exchange_pb2 import LaneOffer
from packcall_server._access.identity import Identity
from packcall_server._transports.exchange import Exchange
from packcall_server._transports.link import ServerLink
from packcall_server._transports.streams import Streams

logger = logging.getLogger("packcall.streams")


class MessageLink(ServerLink):
    """`receive` gives None after the last message. `means_gone` knows the errors that say only that the caller left."""

    framing: GrpcFraming

    def __init__(
        self,
        transport: str,
        receive: Callable[[], Awaitable[bytes | None]],
        send: Callable[[bytes], Awaitable[None]],
        means_gone: Callable[[BaseException], bool] = lambda error: False,
    ) -> None:
        self.transport = transport
        self.framing = GrpcFraming()
        self._receive = receive
        self._send = send
        self._means_gone = means_gone
        self._loop = asyncio.get_running_loop()
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._has_output: asyncio.Future[None] | None = None
        self._resumed: asyncio.Future[None] | None = None

    async def serve(
        self, streams: Streams, identity: Identity, lane: LaneOffer | None = None, takes_calls: bool = True
    ) -> None:
        exchange = streams.open(self, identity, lane, takes_calls)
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
        try:
            while (message := await self._receive()) is not None:
                self.framing.receive(message)
                del message
                exchange.on_input()
                while self._resumed is not None:
                    await self._resumed
                    self._resumed = None
                    exchange.on_input()
        except ProtocolError as error:
            exchange.end(copy_error(error))
        else:
            exchange.end(None)

    async def _write(self, exchange: Exchange) -> None:
        while True:
            self._has_output = self._loop.create_future()
            message = exchange.connection.outgoing()
            if message is None or exchange.connection.gone:  # With nothing left to write, a drain may end it.
                exchange.on_output()
            await (self._has_output if message is None else self._send(bytes(message.pop())))

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        try:
            error = task.exception()
        except asyncio.CancelledError:
            return
        if error is not None:
            if not self._means_gone(error):
                logger.error("a stream failed", exc_info=error)
            self.close(is_orderly=False)
