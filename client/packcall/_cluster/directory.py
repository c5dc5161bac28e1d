"""The addresses that a client was given, as endpoints. A `dns:///` name stands for all of its addresses."""

from __future__ import annotations

import asyncio
import time

from packcall import _addresses
from packcall._cluster.config import Config
from packcall._cluster.endpoint import Endpoint
from packcall._errors import Unavailable
from packcall._io.credentials import Credentials
from packcall._io.keeper import KEEPER
from packcall._io.keeper_work import resolve

_DNS = "dns:///"
_RESOLVE_SECONDS = 2.0


class Directory:
    """Only the keeper uses it, but for `endpoint`."""

    def __init__(self, config: Config, credentials: Credentials) -> None:
        given = config.addresses
        for address in given:
            credentials.check(address.removeprefix(_DNS))
        self.description = ", ".join(given)
        self._config = config
        self._credentials = credentials
        self._fixed = [address for address in given if not address.startswith(_DNS)]
        self._resolved: dict[str, list[str]] = {a.removeprefix(_DNS): [] for a in given if a.startswith(_DNS)}
        self._open: dict[str, Endpoint] = {}
        self._resolved_at = 0.0
        self._resolving: asyncio.Task[None] | None = None
        self._problem = ""

    def endpoint(self, address: str, authority: str | None) -> Endpoint:
        return self._open.get(address) or self._open.setdefault(
            address, Endpoint(address, self._config, self._credentials, authority)
        )

    def current(self) -> list[Endpoint]:
        wanted: dict[str, str | None] = dict.fromkeys(self._fixed)
        wanted.update({address: name for name, addresses in self._resolved.items() for address in addresses})
        return [self.endpoint(address, name) for address, name in wanted.items()]

    def may_name_others(self, known: int) -> bool:
        """Whether it may have several addresses, and more than `known`. Safe from any thread."""
        counts = (len(addresses) or 2 for addresses in list(self._resolved.values()))
        return len(self._fixed) + sum(counts) > max(known, 1)

    async def refreshed(self) -> list[Endpoint]:
        if self._resolved:
            await asyncio.shield(self._start_resolving())
        endpoints = self.current()
        if not endpoints:
            raise Unavailable(f"cannot resolve {self.description}: {self._problem}")
        return endpoints

    def maintain(self, in_use: set[Endpoint]) -> None:
        """gRPC resolves a name again only when a connection drops, which would hide new replicas."""
        if not self._resolved:
            return
        if time.monotonic() - self._resolved_at > _RESOLVE_SECONDS:
            self._start_resolving()
        self.close(keep=in_use | set(self.current()))

    def close(self, keep: set[Endpoint] | frozenset[Endpoint] = frozenset()) -> None:
        for address, endpoint in self._open.copy().items():
            if endpoint not in keep:
                self._open.pop(address).close()

    def _start_resolving(self) -> asyncio.Task[None]:
        if self._resolving is None or self._resolving.done():
            self._resolving = KEEPER.spawn(self._resolve())
        return self._resolving

    async def _resolve(self) -> None:
        for name in self._resolved:
            host, port = _addresses.split(name)
            try:
                found = await resolve(host, port)
            except OSError as error:
                # The last answer stands: a resolver's outage should not take the replicas away.
                self._problem = str(error)
            else:
                self._resolved[name] = sorted({_addresses.join(str(place[0]), port) for _, place in found})
        self._resolved_at = time.monotonic()
