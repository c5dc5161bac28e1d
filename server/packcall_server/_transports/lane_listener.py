"""The direct lane's ports: who is offered them, and who gets in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import logging
import os
import secrets
import select
import socket
import ssl
import sys
from collections.abc import Iterator

from packcall import _addresses
from packcall._errors import PackcallError
from packcall._io import forks, handshake
from packcall._protocol import lane, names
from packcall.v1.exchange_pb2 import LaneOffer
from packcall_server._access.identity import Identity
from packcall_server._access.tls import Certificates
from packcall_server._access.tokens import Access
from packcall_server._runners.pool import ThreadPool
from packcall_server._settings import Settings
from packcall_server._transports.lane_link import LaneLink, LaneThreads
from packcall_server._transports.streams import Streams

logger = logging.getLogger("packcall.streams")

_BACKLOG = 1024
# Past this, the oldest gives way, so that silent peers cannot keep others out.
_MOST_UNPROVEN = 256
_ACCEPTS_PER_TURN = 32
_OUT_OF_DESCRIPTORS_SECONDS = 0.5


class LaneListener:
    def __init__(
        self, settings: Settings, streams: Streams, access: Access, certificates: Certificates | None, pool: ThreadPool
    ) -> None:
        # Of the TCP lane.
        self.address: str | None = None
        self._settings = settings
        self._streams = streams
        self._access = access
        self._certificates = certificates
        self._tls: ssl.SSLContext | None = None
        self._loop = asyncio.get_running_loop()
        self._listeners: list[socket.socket] = []
        self._unproven: dict[asyncio.Task[None], None] = {}
        self._links: dict[int, LaneLink] = {}
        self._threads = LaneThreads(pool, settings.threads // 2)
        # Tells of a caller that has left while its lane's thread is in a function. Elsewhere, a tick does.
        self._hang_ups = select.epoll() if sys.platform == "linux" else None
        if self._hang_ups is not None:
            self._loop.add_reader(self._hang_ups.fileno(), self._take_hang_ups, self._hang_ups)
        self._port = 0
        self._socket_name = ""

    async def start(self, is_local_only: bool = False) -> None:
        """Only an address that the user chose is worth failing for. Without a lane, gRPC carries the calls."""
        settings = self._settings
        chosen = settings.direct_listen or ":0"
        try:
            self._tls = self._certificates.context() if self._certificates else None
        except OSError as error:
            return logger.warning("there is no direct lane, since its TLS cannot be set up: %s", error)
        if not (is_local_only or _addresses.is_unix(settings.listen)):
            if not chosen.startswith(":"):
                self._listen_on_tcp(*_addresses.split(chosen))
            else:
                host = _addresses.split(settings.listen)[0]
                for port in dict.fromkeys((int(chosen[1:]), 0)):
                    with _warning_of_failure():
                        self._listen_on_tcp(host, port)
                        break
        if sys.platform == "linux":
            with contextlib.nullcontext() if is_local_only else _warning_of_failure():
                name = names.SOCKET_PREFIX + secrets.token_hex(16)
                self._listen(socket.AF_UNIX, "\0" + name)
                self._socket_name = name

    def offer(self, identity: Identity, dialled: str, own_address: str) -> LaneOffer | None:
        """For a caller that reached gRPC, which listens on `own_address`, by dialling `dialled`."""
        if _addresses.is_unix(own_address):
            port, is_own = 0, _is_same_socket(dialled, own_address)
        else:
            try:
                (host, dialled_port), (own_host, own_port) = _addresses.split(dialled), _addresses.split(own_address)
            except ValueError:
                return None
            port, is_own = (self._port, _is_own_host(host, own_host)) if dialled_port == own_port else (0, False)
        if not (port or (is_own and self._socket_name)):
            return None
        key_id, key = self._access.lane_key(identity)
        return LaneOffer(port=port, socket=self._socket_name if is_own else "", key_id=key_id, key=key)

    async def use_certificates(self, certificates: Certificates) -> None:
        if self._tls is not None:
            self._tls = certificates.context()

    async def stop(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self._listeners.clear()
        for task in self._unproven:
            task.cancel()
        for link in list(self._links.values()):
            link.close(is_orderly=False)
        await asyncio.sleep(0)
        if self._hang_ups is not None:
            self._loop.remove_reader(self._hang_ups.fileno())
            self._hang_ups.close()

    def _take_hang_ups(self, hang_ups: select.epoll) -> None:
        for descriptor, _ in hang_ups.poll(0):
            if (link := self._links.get(descriptor)) is not None:
                link.look()

    def _listen_on_tcp(self, host: str, port: int) -> None:
        """On each of the host's addresses that this machine has, and for a wildcard on both families, as gRPC does."""
        places = socket.getaddrinfo(
            None if _is_wildcard(host) else host, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE
        )
        failure = OSError(f"{host} has no address")
        for family, place in dict.fromkeys((entry[0], entry[4]) for entry in places):
            try:
                self._port = self._listen(family, (place[0], self._port or port, *place[2:])).getsockname()[1]
            except OSError as error:
                failure = error
        if not self._port:
            raise OSError(failure.errno, f"cannot listen on {_addresses.join(host, port)}: {failure.strerror}")
        self.address = _addresses.join(host, self._port)
        logger.info("the direct lane is at %s", self.address)

    def _listen(self, family: int, address: object) -> socket.socket:
        listener = forks.not_inherited(socket.create_server(address, family=family, backlog=_BACKLOG))  # type: ignore[arg-type]
        listener.setblocking(False)
        self._listeners.append(listener)
        self._watch(listener)
        return listener

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_OUT_OF_DESCRIPTORS_SECONDS, self._watch, listener)
                return
            if len(self._unproven) >= _MOST_UNPROVEN:
                oldest = next(iter(self._unproven))
                del self._unproven[oldest]
                oldest.cancel()
            task = self._loop.create_task(self._let_in(sock))
            self._unproven[task] = None
            timer = self._loop.call_later(handshake.HANDSHAKE_SECONDS, task.cancel)
            task.add_done_callback(functools.partial(self._trial_ended, sock, timer))

    def _trial_ended(self, sock: socket.socket, timer: asyncio.TimerHandle, task: asyncio.Task[None]) -> None:
        self._unproven.pop(task, None)
        timer.cancel()
        if task.cancelled():  # Perhaps before it began.
            sock.close()

    async def _let_in(self, sock: socket.socket) -> None:
        try:
            sock, identity, purpose = await handshake.answer(sock, self._tls, self._access.find_lane_key)
        except OSError:
            self._streams.note_refusal("lane_handshake")
            return
        takes_calls = purpose == lane.FOR_CALLS
        on_close = contextlib.ExitStack()
        link = LaneLink(sock, self._threads, on_close.close)
        try:
            on_close.enter_context(self._streams.admitted() if takes_calls else self._streams.admitted_for_queries())
        except PackcallError as error:
            link.refuse(error)
            return
        exchange = self._streams.open(link, identity, None, takes_calls)
        on_close.callback(self._streams.close, exchange)
        self._links[link.descriptor] = link
        on_close.callback(self._links.pop, link.descriptor)
        if self._hang_ups is not None:
            self._hang_ups.register(link.descriptor, select.EPOLLRDHUP | select.EPOLLONESHOT)
        link.serve(exchange)


@contextlib.contextmanager
def _warning_of_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("for the direct lane: %s", error.strerror)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def _is_own_host(dialled: str, own: str) -> bool:
    """Another address with our port may be a proxy's, even on this machine."""
    loopback = ("localhost", "127.0.0.1", "::1")
    dialled, own = dialled.lower(), own.lower()
    return dialled == own or (
        dialled in loopback and (_is_wildcard(own) or ("localhost" in (dialled, own) and own in loopback))
    )


def _is_same_socket(dialled: str, own: str) -> bool:
    paths = [os.path.normpath(each.removeprefix("unix:").removeprefix("//")) for each in (dialled, own)]
    return _addresses.is_unix(dialled) and paths[0] == paths[1]
