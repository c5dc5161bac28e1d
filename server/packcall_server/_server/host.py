"""A server on its loop: its listeners, its state and its drain."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from packcall._errors import Unavailable, refused
from packcall._values import buffers
from packcall.v1.exchange_pb2 import LaneOffer
from packcall_server._access.access_file import Caller
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._access.tls import Certificates, read_certificates
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._runners.background import Background
from packcall_server._transports.lane_listener import LaneListener
from packcall_server._transports.streams import Streams

if TYPE_CHECKING:
    from packcall_server._http.listener import HttpListener
    from packcall_server._transports.grpc.listener import GrpcListener

_LAST_WORDS_SECONDS = 1.0
_LEAST_CLOSE_SECONDS = 5.0
_WATCH_SECONDS = 0.25
_POLL_SECONDS = 0.01
# What a server that has only a lane calls itself.
_LANE_ALONE = "unix:lane"


class Listener(Protocol):
    async def start(self) -> None: ...

    async def use_certificates(self, certificates: Certificates) -> None:
        """For connections from now on."""

    async def stop(self) -> None:
        """Close the port, and cut whatever is still open."""


class Host:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.streams = Streams(dispatcher)
        self.grpc: GrpcListener | None = None
        self.lane: LaneListener | None = None
        self.http: HttpListener | None = None
        self._access = Access(dispatcher.settings)
        self._listeners: list[Listener] = []
        # Each runs after the calls have ended, with the seconds that are left.
        self.on_close: list[Callable[[float], Awaitable[None]]] = []
        self._chores = Background(1, "packcall-chores")
        for chore in (dispatcher.sweep, self.streams.tick):
            self._chores.repeat(chore, 0)
        self._chores.repeat(self._check_stuck, _WATCH_SECONDS)
        self._lease_tick = min(1.0, dispatcher.settings.lease_seconds / 20)
        self._chores.repeat(self._age_leases, self._lease_tick)

    async def listen(self) -> None:
        from packcall_server._transports.grpc.listener import GrpcListener

        settings = self.dispatcher.settings
        certificates, access = read_certificates(settings), self._access
        # First, so that every Hello can offer it.
        if settings.direct and sys.platform != "win32":
            self.lane = LaneListener(settings, self.streams, access, certificates, self.dispatcher.placements.pool)
            await self._start(self.lane)
        self.grpc = GrpcListener(self.dispatcher, self.streams, access, certificates, self._offer_lane)
        await self._start(self.grpc)
        if settings.http:
            self.http = _http_listener()(self.dispatcher, self.streams, access, certificates, self.grpc.address)
            await self._start(self.http)

    async def listen_on_lane_alone(self) -> bytes:
        """With no port and no gRPC, as a worker does. Return the offer, which alone lets a client in."""
        settings = self.dispatcher.settings
        self.lane = LaneListener(settings, self.streams, self._access, None, self.dispatcher.placements.pool)
        self._listeners.append(self.lane)
        await self.lane.start(is_local_only=True)
        offer = self.lane.offer(ANYONE, _LANE_ALONE, _LANE_ALONE)
        assert offer is not None
        return offer.SerializeToString()

    async def use_callers(self, callers: dict[bytes, Caller]) -> None:
        self._access.apply(callers)
        self.streams.end_revoked()
        self.dispatcher.end_revoked_calls()

    async def use_certificates(self, certificates: Certificates) -> None:
        for listener in self._listeners:
            await listener.use_certificates(certificates)

    async def set_state(self, state: State) -> None:
        if self.dispatcher.state is not State.DRAINING:
            self.dispatcher.admission.state = state
            await self._show_health()

    async def _check_stuck(self) -> None:
        if self.dispatcher.stuck_check.check(self.dispatcher.calls.copy()):
            await self._show_health()

    async def _age_leases(self) -> None:
        self.dispatcher.age_leases(self._lease_tick)
        buffers.drop_idle()

    async def _show_health(self) -> None:
        if self.grpc is not None:
            await self.grpc.show_health()

    async def drain(self, grace: float) -> None:
        """The ports stay open meanwhile, for health checks and queries, and so that new calls are told why."""
        dispatcher, streams, deadline = self.dispatcher, self.streams, time.monotonic() + grace
        await self.set_state(State.DRAINING)
        streams.end_idle()
        await _until(lambda: all(call.error for call in dispatcher.calls.copy()) and not streams.count, grace)
        # Those that wait go first, or they would be let into the places that the others leave.
        for call in sorted(dispatcher.calls.copy(), key=lambda call: call.has_run):
            call.abort(refused(Unavailable("the server shut down before the call finished"), State.DRAINING.value))
        await _until(lambda: not dispatcher.calls and not streams.count, _LAST_WORDS_SECONDS)
        for close in (*self.on_close, dispatcher.close):
            await close(max(deadline - time.monotonic(), _LEAST_CLOSE_SECONDS))
        await asyncio.gather(*(listener.stop() for listener in self._listeners))
        await self._chores.finish(0)
        await streams.shared_memory.close()

    async def _start(self, listener: Listener) -> None:
        self._listeners.append(listener)
        await listener.start()

    def _offer_lane(self, identity: Identity, dialled: str) -> LaneOffer | None:
        assert self.grpc is not None
        return self.lane.offer(identity, dialled, self.grpc.address) if self.lane else None


def _http_listener() -> type[HttpListener]:
    try:
        from packcall_server._http.listener import HttpListener
    except ImportError as error:
        advice = "install packcall with its `http` extra, packcall[http]"
        raise ValueError(f"--http needs more than is installed ({error}); {advice}") from None
    return HttpListener


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
