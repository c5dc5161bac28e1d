"""One address, and the way to whatever answers there: gRPC or, where that cannot be used, a lane alone.

Its coroutines run on the keeper.
"""

from __future__ import annotations

import asyncio
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from packcall import _addresses
from packcall._cluster.config import Config
from packcall._cluster.congestion import congestion_of
from packcall._errors import PackcallError, Unavailable, copy_error
from packcall._io import forks
from packcall._io.credentials import Credentials
from packcall._io.dialler import Dialler, Opened, greeted
from packcall._io.keeper import KEEPER
from packcall._io.link import BROKEN, Attempt, Link, Refusal
from packcall._io.loop import next_event
from packcall._io.waiter import deadline_after
from packcall._protocol import failures, framing, lane, names
from packcall._protocol.framing import M
from packcall._protocol.source import NO_BODY
from packcall.v1.exchange_pb2 import ExchangeRequest, LaneOffer, Query

if TYPE_CHECKING:
    from packcall._io.grpc_link import Channel, Metadata

# Gets a replica's id and a time. The links to it that were opened before then are dead.
OnCut = Callable[[str, float], None]

# After the first with no Hello, a second connection is tried. If that answers, the old one has the second to do so.
_REDIAL_SECONDS, _LAST_CHANCE_SECONDS = 1.0, 5.0
_LOOK_SECONDS = 0.25
_REMEMBERED_OFFERS = 256
_FORK_ADVICE = (
    "gRPC cannot be used in this forked process while GRPC_ENABLE_FORK_SUPPORT is set; "
    "unset it, or start processes with multiprocessing's 'spawn' method"
)


class _Process:
    """What a forked child must know of its parent's clients. A new one there reaches the same servers by these."""

    def __init__(self) -> None:
        self.offers: dict[tuple[str, bytes], LaneOffer] = {}
        self.has_used_grpc = self.has_inherited_grpc = False

    def note_fork(self) -> None:
        self.has_inherited_grpc |= self.has_used_grpc
        self.has_used_grpc = False

    def note_grpc(self) -> None:
        if self.has_inherited_grpc and not self.has_used_grpc:
            forks.shift_thread_stacks()
        self.has_used_grpc = True

    def remember(self, key: tuple[str, bytes], offer: LaneOffer) -> None:
        self.offers.pop(key, None)
        self.offers[key] = LaneOffer.FromString(offer.SerializeToString())
        if len(self.offers) > _REMEMBERED_OFFERS:
            del self.offers[next(iter(self.offers))]


_process = _Process()
forks.in_child(_process.note_fork)


class Endpoint:
    def __init__(self, address: str, config: Config, credentials: Credentials, authority: str | None = None) -> None:
        """`authority` is the name that `address` was resolved from."""
        self.address = address
        self.authority = authority
        self._config = config
        self._credentials = credentials
        self._channel: Channel | None = None
        self._all_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._redialling: asyncio.Task[None] | None = None
        self._query_lanes: set[Link] = set()
        self._idle_query_lane: Link | None = None
        self._congestion = congestion_of(address)
        self.is_closed = False

    @property
    def is_congested(self) -> bool:
        return self._congestion.lasts_at(time.monotonic())

    @property
    def was_slow_lately(self) -> bool:
        return self._congestion.is_possible_at(time.monotonic())

    @property
    def uses_grpc(self) -> bool:
        return self._channel is not None

    @property
    def caller(self) -> tuple[str, bytes]:
        """Equal for the clients that are one caller to this address."""
        return self.address, self._credentials.fingerprint

    async def open(self, route: str, on_cut: OnCut) -> Opened | Refusal:
        if (opened := await self._dial_without_grpc(lane.FOR_CALLS)) is not None:
            return opened
        asks_for_lane = ((names.DIALLED_HEADER, self.address),) if self._wants_lane() else ()
        opened = await self._open_stream(((names.ROUTE_HEADER, route), *asks_for_lane), on_cut)
        if not isinstance(opened, Refusal) and opened[1].HasField("lane"):
            _process.remember(self.caller, opened[1].lane)
        return opened

    def dialler(self, offer: LaneOffer | None) -> Dialler | None:
        if offer is None or not offer.key or not self._wants_lane():
            return None
        try:
            tls = self._credentials.lane_context()
        except OSError:
            return None
        server_name = self._credentials.server_name
        if _addresses.is_unix(self.address):
            return Dialler(offer, self.address, None, tls, server_name or "localhost", local=True)
        host, name = (_addresses.split(address)[0] for address in (self.address, self.authority or self.address))
        return Dialler(offer, self.address, host, tls, server_name or name, local=self._config.shared_memory)

    async def ask(self, method: str, request: Message, response_class: type[M], route: str, timeout: float | None) -> M:
        """Make an RPC that is safe to repeat. `method` is one of ours, or a full path."""
        data = request.SerializeToString()
        outcome = None if method.startswith("/") else await self._ask_without_grpc(method, data, timeout)
        if outcome is None:
            answer = self._open_channel().start_unary(method, data, ((names.ROUTE_HEADER, route),), timeout)
            outcome = await next_event(answer, None)
        if isinstance(outcome, PackcallError):
            raise copy_error(outcome)
        return framing.parse(response_class, outcome)

    def close(self) -> None:
        self.is_closed = True
        for link in self._query_lanes:
            link.close(Unavailable(f"the client of {self.address} is closed"))
        for channel in list(self._all_channels):
            channel.close()

    async def _open_stream(self, metadata: Metadata, on_cut: OnCut) -> Opened | Refusal:
        from packcall._io.grpc_link import GrpcLink

        channel = self._open_channel()
        had_worked, began_at = bool(channel.heard_at), time.monotonic()
        watching = KEEPER.spawn(self._redial_once_silent(channel, metadata, on_cut))
        try:
            opened = await greeted(GrpcLink(channel, metadata))
        finally:
            watching.cancel()
        now = time.monotonic()
        if not isinstance(opened, Refusal) or opened.is_stated:
            self._congestion.note_hello(began_at, now)
            return opened
        # A connection that has broken since it was last used says nothing of the server.
        if had_worked and (channel is not self._channel or (channel.has_failed and now - began_at < _REDIAL_SECONDS)):
            return await self._open_stream(metadata, on_cut)
        return opened

    async def _redial_once_silent(self, channel: Channel, metadata: Metadata, on_cut: OnCut) -> None:
        await asyncio.sleep(_REDIAL_SECONDS)
        while self.is_congested or time.monotonic() - channel.heard_at < _REDIAL_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
        if channel.heard_at and channel is self._channel and (self._redialling is None or self._redialling.done()):
            self._redialling = KEEPER.spawn(self._redial(channel, metadata, on_cut))

    async def _redial(self, old: Channel, metadata: Metadata, on_cut: OnCut) -> None:
        """Tell a dead connection from a busy server, which answers a new connection no sooner than the old."""
        from packcall._io.grpc_link import GrpcLink

        if self.is_closed or old is not self._channel:
            return
        new = self._new_channel()
        on_old, on_new = GrpcLink(old, metadata), GrpcLink(new, metadata)
        try:
            opened = await greeted(on_new)
            on_new.close()
            if isinstance(opened, Refusal) or old is not self._channel or old.heard_at > on_old.opened_at:
                return new.retire()
            self._channel, self._redialling = new, None
            old.retire()
            for link in old.links - {on_old}:
                link.close(Unavailable(f"lost {self.address} before the call"), only_for=link.greeting)
            await asyncio.sleep(_LAST_CHANCE_SECONDS)
            if old.heard_at < on_old.opened_at and not any(link.is_downloading for link in old.links):
                on_cut(opened[1].replica, on_old.opened_at - _REDIAL_SECONDS)
        finally:
            on_old.close()

    def _wants_lane(self) -> bool:
        is_named = self.address.isascii() and self.address.isprintable()
        may_be_proxied = self.authority is None and not _addresses.is_loopback(self.address)
        is_proxied = may_be_proxied and _has_http_proxy(_addresses.split(self.address)[0])
        return self._config.direct and is_named and not is_proxied and sys.platform != "win32"

    def _open_channel(self) -> Channel:
        if self.is_closed:
            raise Unavailable(f"the channel to {self.address} is closed")
        if self._channel is None or self._channel.has_failed:
            if not self._can_use_grpc():
                raise PackcallError(f"{self.address} has no direct lane that this process knows, and {_FORK_ADVICE}")
            if self._channel is not None:
                self._channel.retire()
            self._channel = self._new_channel()
        return self._channel

    def _new_channel(self) -> Channel:
        from packcall._io.grpc_link import Channel

        _process.note_grpc()
        self._all_channels.add(channel := Channel(self.address, self._credentials, self.authority))
        return channel

    def _can_use_grpc(self) -> bool:
        is_spoilt = _process.has_inherited_grpc and "GRPC_ENABLE_FORK_SUPPORT" in os.environ
        return not (self._config.only_lane or is_spoilt)

    async def _dial_without_grpc(self, purpose: bytes) -> Opened | Refusal | None:
        """None leaves it to gRPC, which in a forked child is the last resort."""
        if self._config.only_lane:
            offer: LaneOffer | None = LaneOffer.FromString(self._config.only_lane)
        else:
            offer = _process.offers.get(self.caller)
        if not (self._config.only_lane or _process.has_inherited_grpc) or (dialler := self.dialler(offer)) is None:
            return None
        opened = await dialler.dial(purpose, beside_grpc=False)
        if isinstance(opened, Refusal) and not opened.is_stated:
            if self._can_use_grpc():
                _process.offers.pop(self.caller, None)
                return None
            return opened if self._config.only_lane else Refusal(Unavailable(f"{opened.error}; {_FORK_ADVICE}"), False)
        return opened

    async def _ask_without_grpc(self, method: str, data: bytes, timeout: float | None) -> bytes | PackcallError | None:
        attempt, frame = Attempt(), ExchangeRequest(query=Query(method=method, request=data)).SerializeToString()
        deadline = deadline_after(timeout)
        link, self._idle_query_lane = self._idle_query_lane, None
        if link is None or not link.begin(attempt, frame, NO_BODY, None):
            opened = await self._dial_without_grpc(lane.FOR_QUERIES)
            if opened is None or isinstance(opened, Refusal):
                return opened and opened.error
            link = opened[0]
            self._query_lanes = {each for each in self._query_lanes if each.is_open} | {link}
            if self.is_closed or not link.begin(attempt, frame, NO_BODY, None):
                link.close()
                return Unavailable(f"lost {self.address} before it was asked")
        try:
            link.park()
            kind, message, sink = await next_event(attempt, deadline)
        finally:
            if link.finish() and self._idle_query_lane is None:
                self._idle_query_lane = link
            else:
                link.close()
        if kind == BROKEN:
            return Unavailable(f"cannot reach a server at {self.address}: {message}")
        return failures.read_failure(message, sink) if kind == "failure" else bytes(message.response)


def _has_http_proxy(host: str) -> bool:
    """By the variables that gRPC reads. Where it may read them otherwise, there is taken to be one."""
    if not any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        return False
    lists = (os.environ[name] for name in ("no_grpc_proxy", "no_proxy") if name in os.environ)
    exempt = next(lists, "").lower().replace(" ", "").split(",")
    return not any(name and f".{host.lower()}".endswith(f".{name.lstrip('.')}") for name in exempt)
