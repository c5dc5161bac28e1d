"""packcall, called through its public API alone."""

import asyncio
import secrets
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import packcall
from benchmarks.peers import Address, Array
from benchmarks.values import Detection, DetectionClass
from benchmarks.workloads import sum_of_pages

SLEEPERS_PER_REPLICA = 4


def echo_in_worker(value: Any) -> Any:
    return value


@contextmanager
def serve(**settings: Any) -> Iterator[Address]:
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
    async def nap(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @app.function
    def spin(seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(1000))

    @app.function
    def echo_dicts(rows: list[dict[str, int | float | str | list[float]]]) -> list[dict[str, Any]]:
        return rows

    @app.function
    def echo_typed_dicts(rows: list[Detection]) -> list[Detection]:
        return rows

    @app.function
    def echo_instances(rows: list[DetectionClass]) -> list[DetectionClass]:
        return rows

    @app.function
    async def add_async(a: int, b: int) -> int:
        return a + b

    @app.function
    def count_to(end: int) -> Iterator[int]:
        yield from range(end)

    @app.function
    def total(numbers: Iterator[int]) -> int:
        return sum(numbers)

    @app.function
    def call_back(callback: Callable[[int], int], times: int) -> int:
        return sum(map(callback, range(times)))

    @app.function
    def sum_pages(arrays: Iterable[np.ndarray]) -> int:
        return sum(map(sum_of_pages, arrays))

    with Server(app, listen="127.0.0.1:0", **settings) as server:
        # Only now, so that its worker starts with its first call.
        app.function(process=True, concurrency=1)(echo_in_worker)
        address = Address(server.address)
        address.lane_port = int(str(server.direct_address).rpartition(":")[2])
        yield address


@contextmanager
def serve_tls() -> Iterator[Address]:
    import trustme

    authority = trustme.CA()
    with tempfile.TemporaryDirectory() as folder:
        pem = Path(folder, "server.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        with serve(tls_cert=pem, tls_key=pem) as address:
            address.authority = authority.cert_pem.bytes()
            yield address


@contextmanager
def serve_with_store() -> Iterator[Address]:
    with tempfile.TemporaryDirectory() as folder, serve(store=folder) as address:
        yield address


@contextmanager
def serve_with_access() -> Iterator[Address]:
    """The last caller is the one that calls. It has both quotas, and twenty patterns, of which the last fits."""
    from packcall_server._access.access_file import entry_for

    rights = {
        "call": [*(f"team{number}.*" for number in range(19)), "ad*"],
        "max_calls": 8,
        "max_stored_bytes": 1 << 30,
    }
    tokens = [secrets.token_hex() for _ in range(100)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "access.toml")
        file.write_text("".join(entry_for(f"caller{number}", token, rights) for number, token in enumerate(tokens)))
        with serve(access_file=file) as address:
            address.token = tokens[-1]
            yield address


class Client:
    def __init__(self, address: str | list[str], **settings: Any) -> None:
        authority, token = getattr(address, "authority", None), getattr(address, "token", None)
        self.address, self.settings = address, settings
        self._client = packcall.connect(address, tls=authority and packcall.TLS(ca=authority), token=token, **settings)
        self.call, self.put = self._client.call, self._client.put
        self.add = self._client.function("add")
        self.echo = self._client.function("echo")
        stats: list[packcall.CallStats] = []
        # The first calls go by gRPC, until the lane is proven.
        while not stats or (settings.get("direct", True) and stats[-1].transport != "direct"):
            self.add.options(on_stats=stats.append)(0, 0)

    def connect_again(self) -> packcall.Client:
        return packcall.connect(self.address, timeout=30, **self.settings)

    def echo_into(self, array: Array, out: Array) -> Array:
        result: Array = self.echo.options(out=out)(array)
        return result

    def close(self) -> None:
        self._client.close()


class TcpClient(Client):
    def __init__(self, address: str | list[str]) -> None:
        super().__init__(address, shared_memory=False)


class GrpcClient(Client):
    def __init__(self, address: str | list[str]) -> None:
        super().__init__(address, shared_memory=False, direct=False)


class AsyncClient:
    def __init__(self, address: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._client = packcall.aio.connect(address, shared_memory=False)
        self.time_adds(200)

    def time_adds(self, calls: int) -> list[float]:
        return self._loop.run_until_complete(self._time_adds(calls + calls // 10))[-calls:]

    def close(self) -> None:
        self._loop.run_until_complete(self._client.close())

    async def _time_adds(self, calls: int) -> list[float]:
        add, seconds = self._client.function("add"), []
        for _ in range(calls):
            start = time.perf_counter()
            result = await add(1, 2)
            seconds.append(time.perf_counter() - start)
            if result != 3:
                raise ValueError(f"1 + 2 gave {result!r}")
        return seconds
