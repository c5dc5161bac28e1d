"""A loopback TCP relay that a test can slow, freeze and cut."""

import collections
import contextlib
import itertools
import math
import socket
import struct
import threading
import time

_PIECE_BYTES = 256 << 10
hosts = itertools.cycle(f"127.0.1.{number}" for number in range(1, 255))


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
    """Listens at `address`, and forwards to `target`, which may be changed. `up` leads to the server.

    Given the lane's address, it stands at another host with the server's own two ports, as a router would, and so
    carries the lane too. `carried` has the bytes that went by each link.
    """

    def __init__(self, target, lane=None):
        self.target = target
        self.up, self.down = Direction(), Direction()
        self.connections_made = 0
        self.carried = collections.Counter()
        self._links, self._stranded = set(), set()
        host = next(hosts) if lane else "127.0.0.1"
        self._listeners = [self._listen("grpc", host, port_of(target) if lane else 0, lambda: self.target)]
        self.address = f"{host}:{self._listeners[0].getsockname()[1]}"
        if lane:
            self._listeners.append(self._listen("direct", host, port_of(lane), lambda: lane))

    def freeze(self):
        """Pass nothing, not even the end of a connection, as when a cable is pulled."""
        self.up.allowance = self.down.allowance = 0

    def thaw(self):
        self.up.allowance = self.down.allowance = math.inf

    def strand(self):
        """Pass nothing more on today's connections, as when the client's address changes. New ones flow freely."""
        self._stranded |= self._links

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
        for listener in self._listeners:
            _shut(listener)
        self.cut()

    def _listen(self, way, host, port, target):
        listener = socket.create_server((host, port))
        threading.Thread(target=self._accept, args=[listener, way, target], name="relay", daemon=True).start()
        return listener

    def _accept(self, listener, way, target):
        with listener, contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                self.connections_made += way == "grpc"
                threading.Thread(target=self._carry, args=[near, way, target()], name="relay", daemon=True).start()

    def _carry(self, near, way, target):
        host, _, port = target.rpartition(":")
        with near, contextlib.suppress(OSError), socket.create_connection((host, int(port))) as far:
            link = near, far
            self._links.add(link)
            back = threading.Thread(
                target=self._pump, args=[link, far, near, self.down, way], name="relay", daemon=True
            )
            back.start()
            self._pump(link, near, far, self.up, way)
            back.join()

    def _pump(self, link, source, sink, direction, way):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(int(min(_PIECE_BYTES, direction.rate / 20 + 1))):
                if not self._wait_for_passage(link, direction):
                    break
                # Counted first, since a test may look as soon as the answer to these bytes is back.
                self.carried[way] += len(data)
                direction.passed += len(data)
                sink.sendall(data)
                if direction.rate < math.inf:
                    time.sleep(len(data) / direction.rate)
        self._wait_for_passage(link, direction)
        self._end(link)

    def _wait_for_passage(self, link, direction):
        while (direction.is_held() or link in self._stranded) and link in self._links:
            time.sleep(0.005)
        return link in self._links

    def _end(self, link):
        self._links.discard(link)
        for end in link:
            _shut(end)


def port_of(address):
    return int(address.rpartition(":")[2])


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
