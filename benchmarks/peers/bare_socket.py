"""What TCP itself costs: a fixed header, then the array's own memory, or a pickle."""

import pickle
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from benchmarks.peers import Address, Array

HEADER = struct.Struct("<qqq")
ADD, ECHO, ECHO_INTO, PICKLE = range(4)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    rest, flags = buffer.cast("B"), 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest:
        count = connection.recv_into(rest, 0, flags)
        if not count:
            raise EOFError
        rest = rest[count:]


def send_pickle(connection: socket.socket, value: object) -> None:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    connection.sendall(HEADER.pack(PICKLE, len(data), 0) + data)


def receive_pickle(connection: socket.socket, size: int) -> Any:
    receive_into(connection, data := memoryview(bytearray(size)))
    return pickle.loads(data)


def answer(listener: socket.socket, token: str) -> None:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    header = memoryview(bytearray(HEADER.size))
    kept = np.empty(0, np.float32)
    with connection, suppress(EOFError):
        # A pickle can run anything, so let nobody else in.
        receive_into(connection, given := memoryview(bytearray(len(token))))
        while secrets.compare_digest(given, token.encode()):
            receive_into(connection, header)
            operation, first, second = HEADER.unpack(header)
            if operation == ADD:
                connection.sendall(HEADER.pack(ADD, first + second, 0))
            elif operation == PICKLE:
                send_pickle(connection, receive_pickle(connection, first))
            else:
                if operation == ECHO_INTO and kept.size != first:
                    kept = np.empty(first, np.float32)
                array = kept if operation == ECHO_INTO else np.empty(first, np.float32)
                receive_into(connection, array.data)
                connection.sendall(array.data.cast("B"))
                del array


@contextmanager
def serve(tls: ssl.SSLContext | None = None) -> Iterator[Address]:
    plain = socket.create_server(("127.0.0.1", 0))
    with tls.wrap_socket(plain, server_side=True) if tls else plain as listener:
        address = Address(f"127.0.0.1:{listener.getsockname()[1]}")
        address.token = secrets.token_hex(8)
        threading.Thread(target=answer, args=(listener, address.token), daemon=True).start()
        yield address


@contextmanager
def serve_tls() -> Iterator[Address]:
    import trustme

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serve(tls) as address:
        address.authority = authority.cert_pem.bytes()
        yield address


class Client:
    def __init__(self, address: Address) -> None:
        host, port = address.split(":")
        self._connection = socket.create_connection((host, int(port)))
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if address.authority:
            tls = ssl.create_default_context(cadata=address.authority.decode())
            self._connection = tls.wrap_socket(self._connection, server_hostname=host)
        self._connection.sendall(str(address.token).encode())
        self._header = memoryview(bytearray(HEADER.size))

    def add(self, a: int, b: int) -> int:
        self._connection.sendall(HEADER.pack(ADD, a, b))
        return self._receive_number()

    def call(self, function: str, value: object) -> Any:
        """Every function is an echo."""
        send_pickle(self._connection, value)
        return receive_pickle(self._connection, self._receive_number())

    def echo(self, array: Array) -> Array:
        return self._exchange(ECHO, array, np.empty_like(array))

    def echo_into(self, array: Array, out: Array) -> Array:
        """Both ends receive into memory that they have used before."""
        return self._exchange(ECHO_INTO, array, out)

    def close(self) -> None:
        self._connection.close()

    def _receive_number(self) -> int:
        receive_into(self._connection, self._header)
        return int(HEADER.unpack(self._header)[1])

    def _exchange(self, operation: int, array: Array, out: Array) -> Array:
        self._connection.sendall(HEADER.pack(operation, array.size, 0))
        self._connection.sendall(array.data.cast("B"))
        receive_into(self._connection, out.data)
        return out
