"""A loopback TCP relay that a test can slow, freeze and cut."""

import contextlib
import math
import socket
import struct
import threading
import time

_PIECE_BYTES = 256 << 10


class Direction:
    """One way through a relay, over all of its connections."""

    def __init__(self):
        self.passed = 0
        # Bytes a second for each connection.
        self.rate = math.inf
        # Once this many bytes have passed, the rest wait.
        self.allowance = math.inf

    def hold_after(self, size):
        self.allowance = self.passed + size

    def is_held(self):
        return self.passed >= self.allowance


class Relay:
    """Listens at `address`, and forwards to `target`, which may be changed. `up` leads to the server."""

    def __init__(self, target):
        self.target = target
        self.up, self.down = Direction(), Direction()
        self.connections_made = 0
        self._links = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def freeze(self):
        """Pass nothing, not even the end of a connection, as when a cable is pulled."""
        self.up.allowance = self.down.allowance = 0

    def thaw(self):
        self.up.allowance = self.down.allowance = math.inf

    def cut(self):
        """End every connection, and drop what was held. New ones flow freely."""
        for link in list(self._links):
            for end in link:
                # With a reset. After an orderly end, a peer whose write is stuck waits for its keepalive.
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._end(link)
        self.thaw()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(self._listener)
        self.cut()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections_made += 1
                threading.Thread(target=self._carry, args=[near], name="relay", daemon=True).start()

    def _carry(self, near):
        host, _, port = self.target.rpartition(":")
        with near, contextlib.suppress(OSError), socket.create_connection((host, int(port))) as far:
            link = near, far
            self._links.add(link)
            back = threading.Thread(target=self._pump, args=[link, far, near, self.down], name="relay", daemon=True)
            back.start()
            self._pump(link, near, far, self.up)
            back.join()

    def _pump(self, link, source, sink, direction):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(int(min(_PIECE_BYTES, direction.rate / 20 + 1))):
                if not self._wait_for_passage(link, direction):
                    break
                sink.sendall(data)
                direction.passed += len(data)
                if direction.rate < math.inf:
                    time.sleep(len(data) / direction.rate)
        self._wait_for_passage(link, direction)
        self._end(link)

    def _wait_for_passage(self, link, direction):
        while direction.is_held() and link in self._links:
            time.sleep(0.005)
        return link in self._links

    def _end(self, link):
        self._links.discard(link)
        for end in link:
            _shut(end)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
