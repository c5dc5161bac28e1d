"""The client's side of agreeing on a shared mapping."""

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


def attach(offer: SharedMemoryOffer) -> tuple[Slots, socket.socket]:
    size = mapping_size(offer.slots, offer.slot_size)
    is_sound = STAMP_BYTES < size <= _LARGEST_MAPPING and offer.slots * 16 <= STAMP_BYTES
    # A server must not be able to point us at some other program's socket.
    if sys.platform != "linux" or not is_sound or not re.fullmatch(names.SOCKET_PATTERN, offer.socket):
        raise ConnectionError("the offer cannot be taken here")

    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
        connection = on_failure.enter_context(forks.not_inherited(socket.socket(socket.AF_UNIX)))
        connection.settimeout(_HANDSHAKE_SECONDS)
        connection.connect("\0" + offer.socket)
        connection.sendall(offer.ticket.encode())
        answer, descriptors, _, _ = socket.recv_fds(connection, 256, 1)
        for descriptor in descriptors:
            always.callback(os.close, descriptor)
        if answer != offer.mapping.encode() or not descriptors or not memfd.has_fixed_size(descriptors[0], size):
            raise ConnectionError("what answered is not the offer's server")
        memory = memoryview(mmap.mmap(descriptors[0], size))
        on_failure.pop_all()
        return Slots(offer.mapping, memory, offer.slots, offer.slot_size, is_client=True), connection
