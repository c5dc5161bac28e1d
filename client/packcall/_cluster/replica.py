"""One run of one server, as a client knows it: its channel, warm streams, lease and shared mapping."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from packcall._cluster.lease import Lease
from packcall._errors import PackcallError, StaleRef
from packcall._io import shared_memory
from packcall._io.endpoint import Endpoint
from packcall._io.stream import Stream
from packcall._protocol.slots import Slots
from packcall.v1.exchange_pb2 import Hello, SharedMemoryOffer

_MAX_IDLE_STREAMS = 64
_IDLE_STREAM_SECONDS = 20.0
_DEFAULT_LEASE_SECONDS = 60.0
_SILENT_SECONDS = 3.0
# A proxy moves keys when its backends change. With ten of them, this many new keys miss a given one 0.1% of the time.
KEYS_TO_FIND_OWNER = 64


def new_route() -> str:
    return secrets.token_hex(8)


class Replica:
    def __init__(self, hello: Hello, endpoint: Endpoint, route: str) -> None:
        self.id = hello.replica
        self.endpoint = endpoint
        # Behind a proxy that hashes it, this key led here last.
        self.route = route
        self.lease = Lease(hello.lease_seconds if hello.lease_seconds > 0 else _DEFAULT_LEASE_SECONDS)
        self.calls_in_flight = 0
        self.last_chosen = 0
        self.down_since: float | None = None
        self.heard_at = time.monotonic()
        # Another server answers in its place, whatever the key.
        self.is_replaced = False
        self.slots: Slots | None = None
        self._mapping: shared_memory.SharedMapping | None = None
        self._tried_sharing = False
        self._sharing_lock = threading.Lock()
        self._idle: list[Stream] = []

    @property
    def is_silent(self) -> bool:
        """Its streams have missed their heartbeats, or it has none. It may be frozen."""
        return time.monotonic() - self.heard_at > _SILENT_SECONDS

    def share_memory(self, offer: SharedMemoryOffer) -> None:
        with self._sharing_lock:
            if offer.socket and not self._tried_sharing:
                self._tried_sharing = True
                self._mapping = shared_memory.attach(offer)
                self.slots = self._mapping.slots if self._mapping else None

    def start_unary(
        self, method: str, request: Any, response: Any, timeout: float, on_done: Callable[[Any], None]
    ) -> None:
        """Only this replica knows its lease. If whoever answers does not, look for it under other keys."""
        deadline = time.monotonic() + timeout
        self._try_route(self.route, KEYS_TO_FIND_OWNER, (method, request, response), deadline, on_done)

    def _try_route(
        self, route: str, keys_left: int, rpc: tuple[str, Any, Any], deadline: float, on_done: Callable[[Any], None]
    ) -> None:
        def answered(outcome: object) -> None:
            if isinstance(outcome, StaleRef) and keys_left:
                self._try_route(new_route(), keys_left - 1, rpc, deadline, on_done)
                return
            if keys_left < KEYS_TO_FIND_OWNER and not isinstance(outcome, PackcallError):
                self.route = route
            on_done(outcome)

        self.endpoint.start_unary(*rpc, route, max(0.0, deadline - time.monotonic()), answered)

    # The cluster's lock guards the idle streams.

    def take_idle(self) -> Stream | None:
        while self._idle:
            stream = self._idle.pop()
            if stream.is_open:
                return stream
        return None

    def keep_idle(self, stream: Stream) -> bool:
        if len(self._idle) >= _MAX_IDLE_STREAMS or self.down_since is not None:
            return False
        stream.idle_since = self.heard_at = time.monotonic()
        self._idle.append(stream)
        return True

    def surplus_streams(self) -> list[Stream]:
        """Give up the streams that a burst left behind. One stays warm, unless the replica is down."""
        expired = time.monotonic() - _IDLE_STREAM_SECONDS
        is_down = self.down_since is not None
        count = len(self._idle) if is_down else sum(stream.idle_since < expired for stream in self._idle[:-1])
        surplus, self._idle = self._idle[:count], self._idle[count:]
        return surplus

    def stop_sharing(self) -> None:
        self.slots = None
        mapping, self._mapping = self._mapping, None
        if mapping is not None:
            mapping.close()

    def __del__(self) -> None:
        self.stop_sharing()
