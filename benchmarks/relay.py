"""A loopback link that delays every byte and buffers without limit, so that only the ends' own windows can bind."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from benchmarks.peers import Address

BUFFER_BYTES = 2**19
HOST = "127.0.0.2"


class Direction:
    """Carries one direction of one connection."""

    # As when an address has changed: bytes go nowhere, and nothing says so.
    is_silent = False

    def __init__(self, source: socket.socket, sink: socket.socket, delay: float) -> None:
        self._source, self._sink, self._delay = source, sink, delay
        self._in_flight: SimpleQueue[tuple[float, memoryview, int] | None] = SimpleQueue()
        # Fresh pages would make the link slower the more it holds, which is just what a window looks like.
        self._spare: list[memoryview] = []

    def read(self) -> None:
        with suppress(OSError):
            while True:
                buffer = self._spare.pop() if self._spare else memoryview(bytearray(BUFFER_BYTES))
                count = self._source.recv_into(buffer)
                if not count:
                    break
                self._in_flight.put((time.monotonic() + self._delay, buffer, count))
        self._in_flight.put(None)

    def write(self) -> None:
        with suppress(OSError):
            for due, buffer, count in iter(self._in_flight.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                if not self.is_silent:
                    self._sink.sendall(buffer[:count])
                self._spare.append(buffer)
            self._sink.shutdown(socket.SHUT_WR)


def in_background(function: Callable[[], None]) -> None:
    threading.Thread(target=function, daemon=True).start()


@contextmanager
def relay(address: str, delay: float, directions: list[Direction] | None = None) -> Iterator[Address]:
    """Yields an address that leads to `address`, `delay` seconds later in each direction.

    Like a router, it stands at another host with the same ports, so it carries packcall's lane too.
    It adds to `directions` as it accepts connections.
    """
    host, port = address.split(":")

    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection((host, listener.getsockname()[1]))
                for source, sink in (near, far), (far, near):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    direction = Direction(source, sink, delay)
                    if directions is not None:
                        directions.append(direction)
                    in_background(direction.read)
                    in_background(direction.write)

    with ExitStack() as listeners:
        for each in filter(None, (int(port), getattr(address, "lane_port", None))):
            in_background(partial(accept, listeners.enter_context(socket.create_server((HOST, each)))))
        relayed = Address(f"{HOST}:{port}")
        relayed.token = getattr(address, "token", None)
        yield relayed
