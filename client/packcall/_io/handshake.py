"""The opening of a lane, from both ends, on an event loop. Each raises OSError if the other fails its proof."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from packcall._io import forks
from packcall._io.loop import settle
from packcall._io.socket_pump import tune
from packcall._protocol import lane

T = TypeVar("T")

HANDSHAKE_SECONDS = 3.0


async def dial(
    family: int, address: Any, tls: ssl.SSLContext | None, server_name: str, key_id: bytes, key: bytes, purpose: bytes
) -> socket.socket:
    with _Peer(socket.socket(family)).closing_on_failure() as peer:
        if family == socket.AF_UNIX:
            peer.socket.connect(address)  # Never in progress: a full backlog is a failure.
        else:
            await asyncio.wait_for(asyncio.get_running_loop().sock_connect(peer.socket, address), HANDSHAKE_SECONDS)
        await peer.send(lane.PREFACE)
        await peer.start_tls(tls, server_hostname=server_name)
        introduction = key_id + secrets.token_bytes(lane.NONCE_BYTES) + purpose
        await peer.send(introduction)
        servers_proof, own_proof = lane.proofs(key, introduction, await peer.receive(lane.NONCE_BYTES))
        await peer.expect(servers_proof)
        await peer.send(own_proof)
        return peer.socket


async def answer(
    sock: socket.socket, tls: ssl.SSLContext | None, find_key: Callable[[bytes], tuple[bytes, T] | None]
) -> tuple[socket.socket, T, bytes]:
    """Return the socket, whatever `find_key` gave beside the key, and the lane's purpose."""
    with _Peer(sock).closing_on_failure() as peer:
        await peer.expect(lane.PREFACE, fails_early=True)
        await peer.start_tls(tls, server_side=True)
        introduction = await peer.receive(lane.INTRODUCTION_BYTES)
        found, purpose = find_key(introduction[: lane.KEY_ID_BYTES]), introduction[-1:]
        if found is None or purpose not in (lane.FOR_CALLS, lane.FOR_QUERIES):
            raise ConnectionError("an unknown key")
        nonce = secrets.token_bytes(lane.NONCE_BYTES)
        own_proof, clients_proof = lane.proofs(found[0], introduction, nonce)
        await peer.send(nonce + own_proof)
        await peer.expect(clients_proof)
        return peer.socket, found[1], purpose


class _Peer:
    """Reads exactly what is due, so that nothing of the first frame is taken."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = forks.not_inherited(sock)

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[_Peer]:
        try:
            tune(self.socket)
            yield self
        except BaseException:
            self.socket.close()
            raise

    async def start_tls(self, tls: ssl.SSLContext | None, **role: Any) -> None:
        if tls is not None:
            self.socket = secured = tls.wrap_socket(self.socket, do_handshake_on_connect=False, **role)
            await self._retry(forks.not_inherited(secured).do_handshake, writes=False)

    async def send(self, data: bytes) -> None:
        while data:
            data = data[await self._retry(self.socket.send, data, writes=True) :]

    async def receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._retry(self.socket.recv, size - len(data), writes=False)):
                raise ConnectionError("the connection was closed")
            data += more
        return data

    async def expect(self, expected: bytes, fails_early: bool = False) -> None:
        """A secret is compared only whole."""
        for part in (expected[:1], expected[1:]) if fails_early else (expected,):
            if not hmac.compare_digest(await self.receive(len(part)), part):
                raise ConnectionError("what answered is not the lane's other end")

    async def _retry(self, operation: Callable[..., T], *args: Any, writes: bool) -> T:
        loop, descriptor = asyncio.get_running_loop(), self.socket.fileno()
        while True:
            try:
                return operation(*args)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError) as wait:
                is_write = writes if isinstance(wait, BlockingIOError) else isinstance(wait, ssl.SSLWantWriteError)
            ready = loop.create_future()
            (loop.add_writer if is_write else loop.add_reader)(descriptor, settle, ready)
            try:
                await ready
            finally:
                (loop.remove_writer if is_write else loop.remove_reader)(descriptor)
