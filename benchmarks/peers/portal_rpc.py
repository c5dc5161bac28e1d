"""portal, a socket RPC for NumPy arrays."""

import operator
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import portal

from benchmarks.peers import Array


@contextmanager
def serve() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server = portal.Server(port, host="127.0.0.1", logging=False)
    server.bind("add", operator.add)
    server.bind("echo", lambda array: array)
    server.start(block=False)
    yield f"127.0.0.1:{port}"
    server.close(timeout=1)


class Client:
    def __init__(self, address: str) -> None:
        self._client = portal.Client(address, logging=False)

    def add(self, a: int, b: int) -> int:
        return int(self._client.call("add", a, b).result())

    def echo(self, array: Array) -> Array:
        result: Array = self._client.call("echo", array).result()
        return result

    def close(self) -> None:
        self._client.close(timeout=1)
