"""Times a robot's step with three camera frames, beside a bare server of the same WebSocket library.

    python -m benchmarks.openpi

The bare server is built as openpi's own is: it runs the policy on its event loop, and checks nothing. Each server has a
process of its own, and the rounds are interleaved. It needs the `http` extra.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import msgpack
import numpy as np
from websockets.asyncio.server import ServerConnection, serve
from websockets.sync.client import ClientConnection, connect

TARGET = 1.2


def policy(observation: dict) -> dict:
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


def serve_by_packcall(parent: Connection) -> None:
    from packcall_server import Registry, Server

    app = Registry()
    app.function(policy)
    with Server(app, listen="127.0.0.1:0", http="127.0.0.1:0", openpi="policy") as server:
        parent.send(server.http_address)
        server.wait()


def serve_bare(parent: Connection) -> None:
    async def answer(socket: ServerConnection) -> None:
        await socket.send(pack({}))
        async for message in socket:
            await socket.send(pack(policy(unpack(message))))

    async def run() -> None:
        async with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
            parent.send(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            await server.serve_forever()

    asyncio.run(run())


def time_step(socket: ClientConnection, observation: dict[str, Any]) -> float:
    began = time.perf_counter()
    socket.send(pack(observation))
    actions = unpack(socket.recv())["actions"]
    seconds = time.perf_counter() - began
    if not np.array_equal(actions[-1], observation["state"]):
        raise RuntimeError("a wrong answer")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.openpi", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=200, help="in each round")
    options = parser.parse_args()

    random = np.random.default_rng(0)
    images = {name: random.integers(0, 256, (224, 224, 3), np.uint8) for name in ("head", "left", "right")}
    observation = {"images": images, "state": random.random(14), "prompt": "fold the towel"}
    with ExitStack() as stack:
        sockets = {}
        for name, run in (("packcall", serve_by_packcall), ("bare websockets", serve_bare)):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=run, args=[theirs])
            process.start()
            theirs.close()
            stack.callback(process.kill)
            sockets[name] = stack.enter_context(connect(f"ws://{ours.recv()}", compression=None, proxy=None))
            sockets[name].recv()
        rounds: dict[str, list[float]] = {name: [] for name in sockets}
        for _ in range(options.rounds):
            for name, socket in sockets.items():
                rounds[name].append(statistics.median(time_step(socket, observation) for _ in range(options.steps)))

    medians = {name: statistics.median(each) for name, each in rounds.items()}
    print(f"| a step with three 224 x 224 frames | median | rounds | packcall's time / this (target: {TARGET}) |")
    print("| --- | --- | --- | --- |")
    for name, each in rounds.items():
        times = f"{medians[name] * 1e6:.0f} µs | {min(each) * 1e6:.0f}-{max(each) * 1e6:.0f} µs"
        print(f"| {name} | {times} | {medians['packcall'] / medians[name]:.2f} |")


if __name__ == "__main__":
    main()
