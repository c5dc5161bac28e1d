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

    def serve(self) -> AbstractContextManager[str]:
        server: AbstractContextManager[str] = self._import().serve()
        return server

    def client_class(self) -> Callable[[Any], Client]:
        found: Callable[[Any], Client] = getattr(self._import(), self.client)
        return found

    def _import(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")


PEERS = {
    "packcall": Peer("packcall_rpc", "Client", "default settings, so shared memory on Linux"),
    "packcall-tcp": Peer("packcall_rpc", "TcpClient", "`shared_memory=False`, as between two hosts"),
    "socket": Peer("bare_socket", "Client", "a length, then `sendall` and `recv_into`; no RPC system, but the floor"),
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
    "tvm": Peer(
        "tvm_rpc", "Client", "TVM RPC; an echo uploads into a tensor that is kept, and downloads it", slow_to_start=True
    ),
}
