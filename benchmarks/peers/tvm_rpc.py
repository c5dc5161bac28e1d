"""TVM's RPC, whose tensors live on the server and are copied up and down."""

import operator
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import rpc

from benchmarks.peers import Array


def register_functions() -> None:
    tvm.register_global_func("bench.add", operator.add)


@contextmanager
def serve() -> Iterator[str]:
    key = secrets.token_hex(8)  # This server runs whatever it is sent, so let nobody else in.
    server = rpc.Server("127.0.0.1", key=key, silent=True, server_init_callback=register_functions)
    yield f"127.0.0.1:{server.port}:{key}"
    server.terminate()


class Client:
    def __init__(self, address: str) -> None:
        host, port, key = address.split(":")
        self._session = rpc.connect(host, int(port), key=key)
        self._add = self._session.get_function("bench.add")
        self._tensor = tvm.runtime.empty((1,), "float32", self._session.cpu())

    def add(self, a: int, b: int) -> int:
        return int(self._add(a, b))

    def echo(self, array: Array) -> Array:
        if self._tensor.shape != array.shape:
            self._tensor = tvm.runtime.empty(array.shape, "float32", self._session.cpu())
        result: Array = self._tensor.copyfrom(array).numpy()
        return result

    def close(self) -> None:
        # A session has no close(): it ends with the last object that uses it.
        del self._tensor, self._add, self._session
