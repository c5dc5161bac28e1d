"""The client's side of agreeing on a shared mapping. Any failure just means that the stream carries the bytes."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import socket
import sys

from packcall._io import forks, memfd
from packcall._protocol import names
from packcall._protocol.slots import STAMP_BYTES, Slots, mapping_size
from packcall.v1.exchange_pb2 import SharedMemoryOffer

_LARGEST_MAPPING = 1 << 30
_HANDSHAKE_SECONDS = 2.0


class SharedMapping:
    def __init__(self, slots: Slots, connection: socket.socket) -> None:
        self.slots = slots
        # The server keeps its side of the mapping for as long as this is open.
        self._connection = connection

    def close(self) -> None:
        self._connection.close()


def attach(offer: SharedMemoryOffer) -> SharedMapping | None:
    size = mapping_size(offer.slots, offer.slot_size)
    is_sound = STAMP_BYTES < size <= _LARGEST_MAPPING and offer.slots * 16 <= STAMP_BYTES
    # A server must not be able to point us at some other program's socket.
    if sys.platform != "linux" or not is_sound or not re.fullmatch(names.SOCKET_PATTERN, offer.socket):
        return None

    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        connection = on_failure.enter_context(forks.not_inherited(socket.socket(socket.AF_UNIX)))
        connection.settimeout(_HANDSHAKE_SECONDS)
        connection.connect("\0" + offer.socket)
        connection.sendall(offer.ticket.encode())
        answer, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
        for descriptor in descriptors:
            always.callback(os.close, descriptor)
        if answer != offer.mapping.encode() or not descriptors or not memfd.has_fixed_size(descriptors[0], size):
            return None
        memory = memoryview(mmap.mmap(descriptors[0], size))
        on_failure.pop_all()
        return SharedMapping(Slots(offer.mapping, memory, offer.slots, offer.slot_size, is_client=True), connection)
    return None
