"""What people write for themselves: pyzmq, with msgspec for the header and the array as a second frame."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
import zmq

from benchmarks.peers import Array

encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


def answer(socket: zmq.Socket) -> None:
    while True:
        name, *args = decode(socket.recv())
        if name == "add":
            socket.send(encode(args[0] + args[1]))
        else:
            socket.send(np.frombuffer(socket.recv(copy=False), args[0]), copy=False)


@contextmanager
def serve() -> Iterator[str]:
    socket = zmq.Context().socket(zmq.REP)
    port = socket.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=answer, args=(socket,), daemon=True).start()
    yield f"127.0.0.1:{port}"


class Client:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.REQ)
        self._socket.connect(f"tcp://{address}")

    def add(self, a: int, b: int) -> int:
        self._socket.send(encode(("add", a, b)))
        return int(decode(self._socket.recv()))

    def echo(self, array: Array) -> Array:
        self._socket.send(encode(("echo", array.dtype.str)), zmq.SNDMORE)
        self._socket.send(array, copy=False)
        return np.frombuffer(self._socket.recv(copy=False), array.dtype)

    def close(self) -> None:
        self._socket.close(linger=0)
