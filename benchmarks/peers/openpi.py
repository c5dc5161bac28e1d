"""A robot's step in openpi's protocol: by packcall, and by a bare server of the same WebSocket library."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack
import numpy as np
import websockets.asyncio.server
import websockets.sync.client


def policy(observation: dict[str, Any]) -> dict[str, Any]:
    return {"actions": np.tile(observation["state"], (50, 1))}


def pack(value: Any) -> bytes:
    def as_map(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(value, default=as_map)


def unpack(message: bytes) -> Any:
    def as_array(fields: dict[Any, Any]) -> Any:
        is_array = b"__ndarray__" in fields
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"]) if is_array else fields

    return msgpack.unpackb(message, object_hook=as_array)


@contextmanager
def serve() -> Iterator[str]:
    from packcall_server import Registry, Server

    app = Registry()
    app.function(policy)
    with Server(app, listen="127.0.0.1:0", http="127.0.0.1:0", openpi="policy") as server:
        yield str(server.http_address)


@contextmanager
def serve_bare() -> Iterator[str]:
    """As openpi's own is built: it runs the policy on its event loop, and checks nothing."""

    async def answer(socket: websockets.asyncio.server.ServerConnection) -> None:
        await socket.send(pack({}))
        async for message in socket:
            await socket.send(pack(policy(unpack(message))))

    async def start() -> websockets.asyncio.server.Server:
        return await websockets.asyncio.server.serve(answer, "127.0.0.1", 0, compression=None, max_size=None)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


class Client:
    def __init__(self, address: str) -> None:
        self._socket = websockets.sync.client.connect(f"ws://{address}", compression=None, proxy=None)
        self._socket.recv()
        self.close = self._socket.close

    def infer(self, observation: dict[str, Any]) -> Any:
        self._socket.send(pack(observation))
        return unpack(self._socket.recv())
