"""Opens lanes to the server that made one offer. All of it runs on the keeper."""

from __future__ import annotations

import asyncio
import re
import socket
import ssl
import sys
from typing import Any

from packcall._errors import PackcallError, Unavailable
from packcall._io import handshake
from packcall._io.keeper_work import resolve
from packcall._io.link import Link, Refusal
from packcall._io.loop import next_event
from packcall._io.socket_link import SocketLink
from packcall._io.socket_pump import outwait_a_full_window
from packcall._protocol import failures, lane, names
from packcall.v1.exchange_pb2 import Hello, LaneOffer

Opened = tuple[Link, Hello]

# With no gRPC to turn to, a server whose function holds the global lock is waited for.
_LONE_HANDSHAKE_SECONDS = 75.0


class Dialler:
    def __init__(
        self, offer: LaneOffer, peer: str, host: str | None, tls: ssl.SSLContext | None, server_name: str, local: bool
    ) -> None:
        """`host` is the one that gRPC dialled. `local` allows a Unix socket."""
        self.offer = offer
        # A server must not be able to point us at some other program's socket.
        self.is_local = local and sys.platform == "linux" and bool(re.fullmatch(names.SOCKET_PATTERN, offer.socket))
        self._peer = peer
        self._host = host if 0 < offer.port < 65536 else None
        self._tls = tls
        self._server_name = server_name
        self._proven: tuple[int, Any] | None = None

    async def dial(self, purpose: bytes = lane.FOR_CALLS, beside_grpc: bool = True) -> Opened | Refusal:
        """gRPC beside the lane tells a dead server from a busy one, which the kernel cannot."""
        seconds = handshake.HANDSHAKE_SECONDS if beside_grpc else _LONE_HANDSHAKE_SECONDS
        try:
            sock = await asyncio.wait_for(self._connect(purpose), seconds)
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            self._proven = None
            return Refusal(Unavailable(f"cannot reach the lane of {self._peer}: {str(error) or 'no answer'}"), False)
        if beside_grpc:
            outwait_a_full_window(sock)
        link = SocketLink(sock, self._peer)
        link.park()
        return await greeted(link)

    async def _connect(self, purpose: bytes) -> socket.socket:
        if self._proven is not None:
            return await self._shake_hands(self._proven, purpose)
        failure: OSError = ConnectionError("it offers none that this client can take")
        if self.is_local:
            try:
                return await self._shake_hands((socket.AF_UNIX, "\0" + self.offer.socket), purpose)
            except OSError as error:
                failure = error
        for place in await resolve(self._host, self.offer.port) if self._host else ():
            try:
                return await self._shake_hands(place, purpose)
            except OSError as error:
                failure = error
        raise failure

    async def _shake_hands(self, place: tuple[int, Any], purpose: bytes) -> socket.socket:
        sock = await handshake.dial(*place, self._tls, self._server_name, self.offer.key_id, self.offer.key, purpose)
        self._proven = place
        return sock


async def greeted(link: Link) -> Opened | Refusal:
    """Wait for a new link's first frame."""
    try:
        kind, message, sink = await next_event(link.greeting, None)
        if kind == "hello":
            link.finish()
            return link, message
        refusal = Refusal(failures.read_failure(message, sink), True) if sink else Refusal(message, link.was_refused)
    except PackcallError as error:
        refusal = Refusal(error, False)
    except BaseException:
        link.close()
        raise
    link.close()
    return refusal
