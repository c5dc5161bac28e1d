"""All of a server's open streams: their number, their heartbeat and their end."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator

from packcall._errors import Unavailable
from packcall._protocol import names
from packcall._version import PROTOCOL_VERSION
from packcall.v1.exchange_pb2 import Hello
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._listeners.grpc.exchange import ExchangeStream
from packcall_server._listeners.grpc.shared_memory import SharedMemory
from packcall_server._listeners.grpc.status import Context, set_status

# A stream gets a heartbeat on its second quiet tick.
_TICK_SECONDS = 0.5


class Streams:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.count = 0
        self.shared_memory = SharedMemory(dispatcher.settings)
        self._dispatcher = dispatcher
        self._exchanges: set[ExchangeStream] = set()
        self._hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            features=[names.FIRST_CHUNK],
            replica=secrets.token_hex(8),
            lease_seconds=dispatcher.settings.lease_seconds,
        )

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        """Count an RPC that calls a function, or refuse it before anything is read."""
        dispatcher = self._dispatcher
        try:
            dispatcher.check_serving()
        except Unavailable:
            dispatcher.observer.rpc_refused(dispatcher.state.value)
            raise
        limit = dispatcher.settings.max_streams
        if self.count >= limit:
            dispatcher.observer.rpc_refused("max_streams")
            raise Unavailable(f"the server is busy: {limit} streams are open, its --max-streams; try again")
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1

    async def exchange(self, requests: object, context: Context) -> None:
        stream = ExchangeStream(context, self._dispatcher, self.shared_memory)
        try:
            with self.admitted():
                self._exchanges.add(stream)
                await stream.serve(self._hello)
        except Unavailable as error:
            set_status(context, error)
        except asyncio.CancelledError:
            pass  # The client cancelled. Left in the task, the exception would keep the stream until a collection.
        finally:
            self._exchanges.discard(stream)

    async def keep_time(self) -> None:
        while True:
            due = time.monotonic() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            stalled = max(0.0, time.monotonic() - due)
            for stream in list(self._exchanges):
                stream.tick(stalled)

    def end_idle(self) -> None:
        for stream in list(self._exchanges):
            stream.end_if_idle()
