"""Keeping other sites from using a visitor's browser to reach the server."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from packcall import _addresses
from packcall._errors import PermissionDenied
from packcall._values.problems import quoted


class Sites:
    def __init__(self, address: str, origins: Collection[str]) -> None:
        self._origins = origins
        self._hosts = {urlsplit(origin).netloc for origin in origins}
        self._is_loopback = _addresses.is_loopback(address)

    def check(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "").lower()
        # A site can point its own name at 127.0.0.1, and is then its own origin.
        if self._is_loopback and host and not _names_loopback(host) and host not in self._hosts:
            raise PermissionDenied(
                f"this server is on loopback, but was asked for {quoted(host)}; "
                "if a proxy of yours passes that on, name its origin in --http-origins"
            )
        origin = headers.get("origin")
        # Behind a proxy that ends TLS, the scheme differs.
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
            raise PermissionDenied(f"pages of {quoted(origin)} may not use this server; name it in --http-origins")


@functools.lru_cache(maxsize=16)
def _names_loopback(host: str) -> bool:
    has_port = ":" in host.rpartition("]")[2]
    if host.partition(":")[0] == "0.0.0.0":  # openpi's client dials this by default, and it is no site's name.
        return True
    try:
        return not _addresses.is_unix(host) and _addresses.is_loopback(host if has_port else f"{host}:0")
    except ValueError:
        return False
