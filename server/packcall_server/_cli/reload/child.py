"""The server's side of --reload."""

from __future__ import annotations

import os
import signal
import socket
import threading
from typing import Any

from packcall_server._hosting import sources
from packcall_server._hosting.channel import Channel
from packcall_server._server.server import Server

CHANNEL_VARIABLE = "_PACKCALL_SUPERVISOR"
# The settings that may ask for a free port, and where a server tells the one that it got.
_ADDRESSES = {
    "listen": "address",
    "health_listen": "health_address",
    "metrics": "metrics_address",
    "http": "http_address",
}


class Supervised:
    """Waits for its turn. It was started early, so that an edit does not wait for packcall's own imports."""

    def __init__(self, descriptor: int) -> None:
        self._channel = Channel(socket.socket(fileno=descriptor))
        orders = next(iter(self._channel), None)
        if orders is None:
            raise SystemExit
        self._addresses: dict[str, str] = orders["addresses"]
        sources.listeners.append(lambda path, stamp: self._channel.send(file=path, stamp=stamp))
        threading.Thread(target=self._end_with_supervisor, name="packcall-lifeline", daemon=True).start()

    def on_the_same_ports(self, settings: dict[str, Any]) -> dict[str, Any]:
        kept = {name: address for name, address in self._addresses.items() if str(settings[name]).endswith(":0")}
        return settings | kept

    def report_ready(self, server: Server) -> None:
        for path in filter(sources.is_users_file, sources.loaded_files()):
            sources.announce(path)  # Compiled modules, which come by another way.
        addresses = {name: getattr(server, attribute, None) for name, attribute in _ADDRESSES.items()}
        self._channel.send(addresses={name: address for name, address in addresses.items() if address})

    def _end_with_supervisor(self) -> None:
        next(iter(self._channel), None)
        os.kill(os.getpid(), signal.SIGTERM)


def find_supervisor() -> Supervised | None:
    descriptor = os.environ.pop(CHANNEL_VARIABLE, None)
    return None if descriptor is None else Supervised(int(descriptor))
