"""What TCP itself costs: a fixed header, then the array's own memory."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from benchmarks.peers import Array

HEADER = struct.Struct("<qqq")
ADD, ECHO, ECHO_INTO = range(3)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    rest = buffer.cast("B")
    while rest:
        count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]


def answer(listener: socket.socket) -> None:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    header = memoryview(bytearray(HEADER.size))
    kept = np.empty(0, np.float32)
    with connection, suppress(EOFError):
        while True:
            receive_into(connection, header)
            operation, first, second = HEADER.unpack(header)
            if operation == ADD:
                connection.sendall(HEADER.pack(ADD, first + second, 0))
                continue
            if operation == ECHO_INTO and kept.size != first:
                kept = np.empty(first, np.float32)
            array = kept if operation == ECHO_INTO else np.empty(first, np.float32)
            receive_into(connection, array.data)
            connection.sendall(array.data)
            del array


@contextmanager
def serve() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


class Client:
    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self._connection = socket.create_connection((host, int(port)))
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._header = memoryview(bytearray(HEADER.size))

    def add(self, a: int, b: int) -> int:
        self._connection.sendall(HEADER.pack(ADD, a, b))
        receive_into(self._connection, self._header)
        return int(HEADER.unpack(self._header)[1])

    def echo(self, array: Array) -> Array:
        return self._exchange(ECHO, array, np.empty_like(array))

    def echo_into(self, array: Array, out: Array) -> Array:
        """Both ends receive into memory that they have used before."""
        return self._exchange(ECHO_INTO, array, out)

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, operation: int, array: Array, out: Array) -> Array:
        self._connection.sendall(HEADER.pack(operation, array.size, 0))
        self._connection.sendall(array.data)
        receive_into(self._connection, out.data)
        return out
