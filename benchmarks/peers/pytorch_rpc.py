"""torch.distributed.rpc: held to TCP as it would be between two hosts, or with its same-host transports."""

import operator
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.distributed import rpc

from benchmarks.peers import Array


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def join_group(name: str, rank: int, meeting_place: str, is_local: bool) -> None:
    # This RPC runs whatever it is sent, so nothing of it may listen beyond loopback.
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.filterwarnings("ignore", message=".*ProcessGroup.*")
    # These are its TCP paths. It prefers mpt_uv, which spreads a tensor over several connections and is the faster.
    tcp_only = {} if is_local else {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}
    options = rpc.TensorPipeRpcBackendOptions(init_method=meeting_place, **tcp_only)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


@contextmanager
def serve(is_local: bool = False) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        meeting_place = (Path(folder) / "store").as_uri()

        def run() -> None:
            join_group("server", 0, meeting_place, is_local)
            rpc.shutdown()  # Serves until the client shuts down too.

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        yield meeting_place
        thread.join(timeout=5)


serve_local = partial(serve, is_local=True)


class Client:
    is_local = False

    def __init__(self, address: str) -> None:
        join_group("client", 1, address, self.is_local)
        self._server = rpc.get_worker_info("server")

    def add(self, a: int, b: int) -> int:
        return int(rpc.rpc_sync(self._server, operator.add, args=(a, b)))

    def echo(self, array: Array) -> Array:
        result: Array = rpc.rpc_sync(self._server, echo, args=(torch.from_numpy(array),)).numpy()
        return result

    def close(self) -> None:
        rpc.shutdown()


class LocalClient(Client):
    is_local = True
