"""The systems under test.

Each module has `serve()`, a context manager that yields an address on loopback, and client classes that take that
address. `add` adds two integers. `echo` sends a one-dimensional float32 array, which the server has whole before it
answers, and returns what came back. Only the processes that run a peer import its module.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float32]


class Address(str):
    """HOST:PORT, with what else a client or a relay must know."""

    lane_port: int | None = None
    authority: bytes | None = None
    token: str | None = None


class Client(Protocol):
    def add(self, a: int, b: int) -> int: ...

    def echo(self, array: Array) -> Array: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Peer:
    module: str
    client: str
    description: str
    # It takes so long to import that its processes are kept from one row to the next.
    slow_to_start: bool = False
    polls_when_idle: bool = False
    server: str = "serve"

    def serve(self) -> AbstractContextManager[str]:
        server: AbstractContextManager[str] = getattr(self._import(), self.server)()
        return server

    def client_class(self) -> Callable[[Any], Client]:
        found: Callable[[Any], Client] = getattr(self._import(), self.client)
        return found

    def _import(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")


PEERS = {
    "packcall": Peer("packcall_rpc", "Client", "default settings, so a Unix socket and shared memory on Linux"),
    "packcall-tcp": Peer("packcall_rpc", "TcpClient", "`shared_memory=False`, as between two hosts"),
    "packcall-aio": Peer(
        "packcall_rpc", "AsyncClient", "`packcall.aio` with `shared_memory=False`, on asyncio's own loop"
    ),
    "packcall-grpc": Peer("packcall_rpc", "GrpcClient", "`direct=False` and `shared_memory=False`: gRPC alone"),
    "packcall-tls": Peer("packcall_rpc", "TcpClient", "as packcall-tcp, with TLS", server="serve_tls"),
    "packcall-grpc-tls": Peer("packcall_rpc", "GrpcClient", "as packcall-grpc, with TLS", server="serve_tls"),
    "packcall-access": Peer(
        "packcall_rpc", "TcpClient", "as packcall-tcp, with an access file of 100 callers", server="serve_with_access"
    ),
    "packcall-store": Peer(
        "packcall_rpc", "TcpClient", "as packcall-tcp, with a folder as the store", server="serve_with_store"
    ),
    "packcall-json": Peer("json_http", "Client", "JSON over HTTP, from `http.client` on one connection"),
    "starlette": Peer(
        "json_http", "Client", "the same client, and a plain function on Starlette", server="serve_directly"
    ),
    "packcall-openpi": Peer("openpi", "Client", "`--openpi`, from a client that is built as openpi's is"),
    "websockets": Peer("openpi", "Client", "the same client, and a bare server of websockets", server="serve_bare"),
    "socket": Peer("bare_socket", "Client", "a length, then `sendall` and `recv_into`; no RPC system, but the floor"),
    "socket-tls": Peer("bare_socket", "Client", "the same with Python's `ssl`", server="serve_tls"),
    "pickle": Peer(
        "bare_socket", "Client", "a length and a pickle on a socket; the server loads it and dumps it again"
    ),
    "grpcio": Peer("unary_grpcio", "Client", "one unary protobuf message each way, with the size limit lifted"),
    "flight-action": Peer("arrow_flight", "ActionClient", "Arrow Flight's DoAction"),
    "flight-exchange": Peer("arrow_flight", "ExchangeClient", "Arrow Flight, with a new DoExchange for each call"),
    "flight-warm": Peer("arrow_flight", "WarmClient", "Arrow Flight, with one DoExchange kept open for all calls"),
    "pytorch": Peer(
        "pytorch_rpc",
        "Client",
        "PyTorch RPC over TCP only: its own same-host transports are turned off",
        slow_to_start=True,
    ),
    "pytorch-local": Peer(
        "pytorch_rpc",
        "LocalClient",
        "PyTorch RPC with its defaults, so its same-host transports are on",
        slow_to_start=True,
        polls_when_idle=True,
        server="serve_local",
    ),
    "zmq": Peer("zero_mq", "Client", "pyzmq's REQ and REP with msgspec, written by hand, copying no array"),
    "portal": Peer("portal_rpc", "Client", "portal, with its defaults", polls_when_idle=True),
    "tvm": Peer(
        "tvm_rpc", "Client", "TVM RPC; an echo uploads into a tensor that is kept, and downloads it", slow_to_start=True
    ),
}
