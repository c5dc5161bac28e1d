"""A TCP relay on loopback that stands for the network: it counts bytes, and can stall or drop its connections."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = self.received = 0
        # Once this many bytes have come from the server, no more are passed on.
        self.most_received = float("inf")
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_connections(self):
        dropped, self._sockets = self._sockets, []
        for connection in dropped:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.drop_connections()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self._sockets += near, far
                for source, sink, counter in ((near, far, "sent"), (far, near, "received")):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink, counter), daemon=True).start()

    def _pump(self, source, sink, counter):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                setattr(self, counter, getattr(self, counter) + len(data))
                if counter == "received" and self.received > self.most_received:
                    return
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
