"""One run of one server, as a client knows it: the only door to it. Its coroutines run on the keeper."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import time
from typing import Any

from packcall._cluster.endpoint import Endpoint
from packcall._cluster.lease import DEFAULT_SECONDS, Lease
from packcall._cluster.pool import Pool, Usage
from packcall._errors import StaleRef
from packcall._io import shared_memory
from packcall._io.keeper import KEEPER
from packcall._io.keeper_work import off_keeper
from packcall._io.link import Attempt
from packcall._io.waiter import deadline_after, seconds_until
from packcall._protocol.framing import M
from packcall._protocol.slots import Slots
from packcall.v1.exchange_pb2 import Hello, SharedMemoryOffer

_SILENT_SECONDS = 3.0
# A proxy moves keys when its backends change. With ten of them, this many new keys miss a given one 0.1% of the time.
KEYS_TO_FIND_OWNER = 64


def new_route() -> str:
    return secrets.token_hex(8)


class Replica:
    def __init__(self, replica_id: str, endpoint: Endpoint, route: str, usage: Usage) -> None:
        self.id = replica_id
        self.endpoint = endpoint
        # Behind a proxy that hashes it, this key led here last.
        self.route = route
        self.job_scope = ""
        self.lease = Lease(replica_id)
        self.pool = Pool(usage)
        self.calls: set[Attempt] = set()
        self.last_chosen = 0
        self.heard_at = time.monotonic()
        self.down_since: float | None = self.heard_at
        # Another server answers in its place, whatever the key.
        self.is_replaced = False
        self.slots: Slots | None = None
        # The server keeps its side of the mapping for as long as this is open.
        self._sharing_socket: socket.socket | None = None
        self._sharing: asyncio.Task[None] | None = None

    @property
    def is_silent(self) -> bool:
        """No answer or heartbeat has come lately. It may be frozen, or only unused."""
        return time.monotonic() - self.heard_at > _SILENT_SECONDS and not self.endpoint.is_congested

    @property
    def may_have_refs(self) -> bool:
        """A payload that nobody has read yet may hold some."""
        return self.lease.is_open or any(call.posted > call.consumed for call in self.calls.copy())

    @property
    def keys_to_try(self) -> int:
        """When another server answers in its place. A lane has shown that no proxy routes by them."""
        return 0 if self.is_replaced or self.pool.has_had_lane else KEYS_TO_FIND_OWNER

    def note_heartbeat(self) -> None:
        self.heard_at = time.monotonic()

    async def take_hello(self, hello: Hello, shares_memory: bool) -> None:
        self.job_scope = hello.job_scope
        self.lease.seconds = hello.lease_seconds if hello.lease_seconds > 0 else DEFAULT_SECONDS
        if shares_memory and hello.shared_memory.socket:
            self._sharing = self._sharing or KEEPER.spawn(self._share_memory(hello.shared_memory))
            await asyncio.shield(self._sharing)
        self.note_heartbeat()

    async def ask(self, method: str, request: Any, response_class: type[M], timeout: float | None) -> M:
        """Only this replica knows its lease. If whoever answers does not, look for it under other keys."""
        deadline, route, keys_tried = deadline_after(timeout), self.route, 0
        while True:
            try:
                response = await self.endpoint.ask(method, request, response_class, route, seconds_until(deadline))
            except StaleRef:
                if keys_tried >= self.keys_to_try:
                    raise
                route, keys_tried = new_route(), keys_tried + 1
            else:
                self.route = route
                return response

    def look_after(self, now: float) -> bool:
        """Return whether there is nothing more to do until it is used again."""
        return self.pool.look_after(now, bool(self.calls)) & self.lease.maintain(self.ask) and not self.calls

    async def _share_memory(self, offer: SharedMemoryOffer) -> None:
        with contextlib.suppress(OSError):  # The stream then carries the bytes.
            self.slots, self._sharing_socket = await off_keeper(lambda: shared_memory.attach(offer))

    def stop_sharing(self) -> None:
        self.slots = None
        if self._sharing_socket is not None:
            self._sharing_socket.close()

    def __del__(self) -> None:
        self.stop_sharing()
