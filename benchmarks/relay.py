"""A loopback link that delays every byte and buffers without limit, so that only the ends' own windows can bind."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

BUFFER_BYTES = 2**19


class Direction:
    """Carries one direction of one connection."""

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
                self._sink.sendall(buffer[:count])
                self._spare.append(buffer)
            self._sink.shutdown(socket.SHUT_WR)


def in_background(function: Callable[[], None]) -> None:
    threading.Thread(target=function, daemon=True).start()


@contextmanager
def relay(address: str, delay: float) -> Iterator[str]:
    """Yields an address that leads to `address`, `delay` seconds later in each direction."""
    host, port = address.split(":")

    def accept() -> None:
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection((host, int(port)))
                for source, sink in (near, far), (far, near):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    direction = Direction(source, sink, delay)
                    in_background(direction.read)
                    in_background(direction.write)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(accept)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
