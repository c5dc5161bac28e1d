"""packcall, through its public API alone."""

import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import packcall
from benchmarks.peers import Array

SLEEPERS_PER_REPLICA = 4


@contextmanager
def serve() -> Iterator[str]:
    from packcall_server import Registry, Server  # Here, so that a client's process does without it.

    app = Registry()
    held: list[Array] = []

    @app.function
    def add(a: int, b: int) -> int:
        return a + b

    @app.function
    def echo(value: Any) -> Any:
        return value

    @app.function
    def checksum(array: np.ndarray) -> int:
        return zlib.crc32(array.data)

    @app.function
    def hold(nbytes: int) -> int:
        held[:] = [np.arange(nbytes // 4, dtype=np.uint32).view(np.float32)]
        return checksum(held[0])

    @app.function
    def take() -> np.ndarray:
        return held[0]

    @app.function(concurrency=SLEEPERS_PER_REPLICA)
    def sleep(seconds: float, tag: int) -> int:
        time.sleep(seconds)
        return tag

    @app.function
    def load_model() -> None:
        from examples.embeddings import app as model

        model.load_model()

    def embed(sentences: np.ndarray) -> np.ndarray:
        from examples.embeddings import app as model

        return model.embed(sentences)

    app.function("embed")(embed)
    app.function("embed_batched", batch=32)(embed)

    with Server(app, listen="127.0.0.1:0") as server:
        yield server.address


class Client:
    def __init__(self, address: str | list[str], **settings: Any) -> None:
        self._client = packcall.connect(address, **settings)
        self.call = self._client.call
        self.add = self._client.function("add")
        self.echo = self._client.function("echo")

    def add_all(self, firsts: Iterable[int], seconds: Iterable[int]) -> list[int]:
        return list(self.add.map(firsts, seconds))

    def echo_into(self, array: Array, out: Array) -> Array:
        result: Array = self.echo.options(out=out)(array)
        return result

    def close(self) -> None:
        self._client.close()


class TcpClient(Client):
    def __init__(self, address: str | list[str]) -> None:
        super().__init__(address, shared_memory=False)
