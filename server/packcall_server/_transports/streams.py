"""All of a server's open streams, on either link: their number, their clock and their end."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from packcall._errors import Unavailable, refused
from packcall._protocol import names
from packcall._version import PROTOCOL_VERSION
from packcall.v1.exchange_pb2 import Hello, LaneOffer
from packcall_server._access.identity import Identity, revoked
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._transports.exchange import Exchange
from packcall_server._transports.link import ServerLink
from packcall_server._transports.queries import Queries
from packcall_server._transports.shared_memory import SharedMemory

# A stream gets a heartbeat on its second quiet tick.
_TICK_SECONDS = 0.5


class Streams:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.count = 0
        self.shared_memory = SharedMemory(dispatcher.settings)
        self.note_refusal = dispatcher.observer.rpc_refused
        self._dispatcher = dispatcher
        self._exchanges: dict[Exchange, Hello] = {}
        self._now = 0.0
        self._direct_count = self._query_lanes = 0
        self.queries = Queries(dispatcher, lambda: (self.count, self._direct_count))

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        """Count a stream or a request that calls a function, or refuse it before anything is read."""
        dispatcher = self._dispatcher
        try:
            dispatcher.check_serving()
        except Unavailable:
            self.note_refusal(dispatcher.state.value)
            raise
        self._check_room(self.count)
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1

    @contextlib.contextmanager
    def admitted_for_queries(self) -> Iterator[None]:
        """Such lanes are counted apart, so that leases are renewed on a server that is full."""
        self._check_room(self._query_lanes)
        self._query_lanes += 1
        try:
            yield
        finally:
            self._query_lanes -= 1

    def open(self, link: ServerLink, identity: Identity, lane: LaneOffer | None, takes_calls: bool = True) -> Exchange:
        hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            features=names.SERVER_FEATURES,
            replica=self._dispatcher.replica,
            lease_seconds=self._dispatcher.settings.lease_seconds,
            lane=lane,
            job_scope=self._dispatcher.jobs.scope,
        )
        if takes_calls:
            self.shared_memory.offer(hello.shared_memory)
            self._direct_count += link.transport == names.DIRECT
        queries = None if takes_calls else self.queries
        exchange = Exchange(link, hello, identity, self._dispatcher, self.shared_memory.mappings, queries)
        self._exchanges[exchange] = hello
        return exchange

    def close(self, exchange: Exchange) -> None:
        """Its link is gone."""
        self.shared_memory.withdraw(self._exchanges.pop(exchange).shared_memory)
        self._direct_count -= exchange.takes_calls and exchange.link.transport == names.DIRECT
        exchange.on_closed()

    async def tick(self) -> None:
        """Streams age by ticks, not by the clock, so a server that was stalled does not blame its clients."""
        await asyncio.sleep(_TICK_SECONDS)
        self._now += _TICK_SECONDS
        for exchange in list(self._exchanges):
            exchange.link.look()
            exchange.link.post(exchange.tick, self._now)

    def end_revoked(self) -> None:
        for exchange in [each for each in self._exchanges if each.identity.is_revoked]:
            exchange.link.post(exchange.end, revoked())

    def end_idle(self) -> None:
        for exchange in list(self._exchanges):
            exchange.link.post(exchange.end_if_drained)

    def _check_room(self, count: int) -> None:
        limit = self._dispatcher.settings.max_streams
        if count >= limit:
            self.note_refusal("max_streams")
            why = f"the server is busy: {limit} streams are open, its --max-streams; try again"
            raise refused(Unavailable(why), names.BUSY)
