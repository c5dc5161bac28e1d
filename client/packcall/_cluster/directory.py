"""The addresses that a client was given, as endpoints. A `dns:///` name stands for all of its addresses."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Sequence

from packcall import _addresses
from packcall._errors import Unavailable
from packcall._io.credentials import Access
from packcall._io.endpoint import Endpoint
from packcall._io.waiter import Mailbox, Wait

_DNS = "dns:///"
_RESOLVE_SECONDS = 2.0


class Directory:
    def __init__(self, addresses: str | Sequence[str], access: Access) -> None:
        given = [address.strip() for address in ([addresses] if isinstance(addresses, str) else addresses)]
        if not given:
            raise ValueError("connect needs at least one address")
        for address in given:
            access.check(address.removeprefix(_DNS))
        self.description = ", ".join(given)
        self._access = access
        self._fixed = [address for address in given if not address.startswith(_DNS)]
        self._resolved: dict[str, list[str]] = {a.removeprefix(_DNS): [] for a in given if a.startswith(_DNS)}
        self._lock = threading.Lock()
        self._open: dict[str, Endpoint] = {}
        self._resolved_at = 0.0
        self._waiting: list[Mailbox] | None = None
        self._problem = ""

    def current(self) -> list[Endpoint]:
        with self._lock:
            wanted: dict[str, str | None] = dict.fromkeys(self._fixed)
            wanted.update({address: name for name, addresses in self._resolved.items() for address in addresses})
            for address, name in wanted.items():
                if address not in self._open:
                    self._open[address] = Endpoint(address, self._access, name)
            return [self._open[address] for address in wanted]

    async def refreshed(self, wait: Wait, deadline: float | None) -> list[Endpoint]:
        if self._resolved:
            mailbox = Mailbox()
            self._resolve_in_background(mailbox)
            await wait(mailbox, deadline)
        endpoints = self.current()
        if not endpoints:
            raise Unavailable(f"cannot resolve {self.description}: {self._problem}")
        return endpoints

    def maintain(self, in_use: set[Endpoint]) -> None:
        """gRPC resolves a name again only when a connection drops, which would hide new replicas."""
        if not self._resolved:
            return
        if time.monotonic() - self._resolved_at > _RESOLVE_SECONDS:
            self._resolve_in_background(None)
        self.close(keep=in_use | set(self.current()))

    def close(self, keep: set[Endpoint] | frozenset[Endpoint] = frozenset()) -> None:
        with self._lock:
            closing = [
                self._open.pop(address) for address, endpoint in list(self._open.items()) if endpoint not in keep
            ]
        for endpoint in closing:
            endpoint.close()

    def _resolve_in_background(self, mailbox: Mailbox | None) -> None:
        # getaddrinfo has no timeout, so it runs where it can delay neither a deadline nor a lease.
        with self._lock:
            if self._waiting is None:
                self._waiting = []
                threading.Thread(target=self._resolve, name="packcall-resolver", daemon=True).start()
            if mailbox is not None:
                self._waiting.append(mailbox)

    def _resolve(self) -> None:
        for name in self._resolved:
            host, port = _addresses.split(name)
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                # The last answer stands: a resolver's outage should not take the replicas away.
                self._problem = str(error)
            else:
                self._resolved[name] = sorted({_addresses.join(str(entry[4][0]), port) for entry in found})
        with self._lock:
            self._resolved_at = time.monotonic()
            waiting, self._waiting = self._waiting or [], None
        for mailbox in waiting:
            mailbox.put(None)
