"""The server's side of agreeing on shared mappings. Nothing here has a path, so a crash leaves nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import mmap
import os
import secrets
import socket
import sys
from collections.abc import Coroutine

from packcall._io import forks, memfd
from packcall._protocol import names
from packcall._protocol.slots import Slots, mapping_size
from packcall.v1.exchange_pb2 import SharedMemoryOffer
from packcall_server._settings import Settings

logger = logging.getLogger("packcall.streams")

_SLOTS = 16
# Small enough to stay in the cache between the two copies.
_SLOT_BYTES = 2 << 20
_MAPPING_BYTES = mapping_size(_SLOTS, _SLOT_BYTES)
_HANDSHAKE_SECONDS = 2.0
_MOST_UNPROVEN = 64


class SharedMemory:
    def __init__(self, settings: Settings) -> None:
        self.mappings: dict[str, Slots] = {}
        self._most_mappings = max(1, settings.max_inflight_bytes // 4 // _MAPPING_BYTES)
        self._tickets: dict[bytes, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._name = ""
        if settings.shared_memory and sys.platform == "linux":
            try:
                os.close(memfd.create("packcall"))
                self._listen()
            except OSError as error:  # A sandbox may forbid it.
                logger.warning("clients on this host get no shared memory, so large calls are slower: %s", error)

    def offer(self, offer: SharedMemoryOffer) -> None:
        """Only a stream that has passed authentication gets a ticket."""
        if self._name:
            offer.socket, offer.slots, offer.slot_size = self._name, _SLOTS, _SLOT_BYTES
            offer.ticket, offer.mapping = secrets.token_hex(16), secrets.token_hex(16)
            self._tickets[offer.ticket.encode()] = offer.mapping

    def withdraw(self, offer: SharedMemoryOffer) -> None:
        self._tickets.pop(offer.ticket.encode(), None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _listen(self) -> None:
        name = names.SOCKET_PREFIX + secrets.token_hex(16)
        listener = forks.not_inherited(socket.socket(socket.AF_UNIX))
        listener.bind("\0" + name)
        listener.listen()
        listener.setblocking(False)
        self._name = name
        self._spawn(self._accept(listener))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # Out of descriptors, for now.
                    await asyncio.sleep(_HANDSHAKE_SECONDS)
                    continue
                if len(self._tasks) - len(self.mappings) > _MOST_UNPROVEN:
                    connection.close()
                else:
                    self._spawn(self._serve(forks.not_inherited(connection)))

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
            ticket = await asyncio.wait_for(loop.sock_recv(connection, 64), _HANDSHAKE_SECONDS)
            name = self._tickets.pop(ticket, None)
            if name is None or len(self.mappings) >= self._most_mappings:
                return
            self.mappings[name] = _share(name, connection)
            try:
                await loop.sock_recv(connection, 1)
            finally:
                del self.mappings[name]


def _share(name: str, connection: socket.socket) -> Slots:
    descriptor = memfd.create("packcall")
    try:
        memfd.fix_size(descriptor, _MAPPING_BYTES)
        memory = memoryview(mmap.mmap(descriptor, _MAPPING_BYTES))
        socket.send_fds(connection, [name.encode()], [descriptor])
    finally:
        os.close(descriptor)
    return Slots(name, memory, _SLOTS, _SLOT_BYTES, is_client=False)
