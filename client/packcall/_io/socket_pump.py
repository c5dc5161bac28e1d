"""Bytes between a lane's socket and its connection, at either end. It never blocks, and knows no thread or loop."""

from __future__ import annotations

import contextlib
import socket
import ssl
from typing import Any

from packcall._protocol.connection import Connection
from packcall._protocol.framing import Buffers
from packcall._protocol.lane import LaneFraming

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# After reading or writing this much, other links get their turn, and deadlines are seen.
_TURN_BYTES = 2 << 20
_MOST_BUFFERS_PER_WRITE = 1024
_TLS_RECORD_BYTES = 16 << 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# A lane has no heartbeats, since a function that holds the GIL would stop them. The kernel finds a dead one.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 45_000}


def tune(sock: socket.socket) -> None:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def outwait_a_full_window(sock: socket.socket) -> None:
    """The kernel's timeout also ends a lane whose peer lives and does not read, as while a function has the GIL."""
    if sock.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


class SocketPump:
    def __init__(self, sock: socket.socket, connection: Connection[Any]) -> None:
        assert isinstance(connection.framing, LaneFraming)
        self.socket = sock
        self.descriptor = sock.fileno()
        # Whether `write` has more to do once the socket takes more.
        self.wants_to_write = False
        self._connection = connection
        self._framing = connection.framing
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._unwritten: Buffers | None = None
        self._cannot_write = False
        self._read_in_turn = 0

    def read(self) -> bool:
        """Receive once. Return whether to do so again at once; raise OSError at the end."""
        buffer = self._framing.buffer(sink := self._connection.sink)
        try:
            size = self.socket.recv_into(buffer)
        except WOULD_BLOCK:
            return False
        if not size:
            raise ConnectionError("the connection was closed")
        self._framing.filled(size)
        if self._tls is not None and self._tls.pending():  # No poll would report what has been decrypted.
            return True
        # After a body's last byte there is seldom more, and whoever polls the socket finds it.
        is_at_end = self._framing.is_drained and not (sink and sink.missing)
        if not is_at_end and (size == len(buffer) or (self._tls is not None and size >= _TLS_RECORD_BYTES)):
            self._read_in_turn += size
            if self._read_in_turn < _TURN_BYTES:
                return True
        self._read_in_turn = 0
        return False

    def write(self, first: Buffers | None = None) -> None:
        """Write `first`, if nothing is under way, and what the connection has.

        A failure is left for `read` to find, after whatever the peer said before it closed.
        """
        self.wants_to_write, self._unwritten = False, first or self._unwritten
        written = 0
        while not self._cannot_write:
            buffers = self._unwritten or self._connection.outgoing()
            if buffers is None:
                return
            self._unwritten = buffers
            try:
                if self._tls is not None:
                    size = self._tls.send(buffers[0])
                elif len(buffers) == 1:
                    size = self.socket.send(buffers[0], _NO_SIGPIPE)
                else:
                    size = self.socket.sendmsg(buffers[:_MOST_BUFFERS_PER_WRITE], (), _NO_SIGPIPE)
            except WOULD_BLOCK:
                break
            except OSError:
                self.shut_down()
                return
            self._unwritten = None if len(buffers) == 1 and size == len(buffers[0]) else _after(buffers, size)
            if not (self._unwritten or self._connection.has_output):
                return
            if (written := written + size) > _TURN_BYTES:
                break
        self.wants_to_write = not self._cannot_write

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """Unlike `close`, this reaches the peer while a forked child has the socket, and wakes whoever polls it."""
        self._cannot_write, self._unwritten, self.wants_to_write = True, None, False
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, how)  # SSLSocket's own would stop decrypting what has come.


def _after(buffers: Buffers, size: int) -> Buffers | None:
    for index, buffer in enumerate(buffers):
        if size < len(buffer):
            return [memoryview(buffer)[size:], *buffers[index + 1 :]]
        size -= len(buffer)
    return None
