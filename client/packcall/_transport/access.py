"""A client's credentials."""

from __future__ import annotations

import re
import ssl
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import grpc

from packcall import _addresses
from packcall._errors import Unauthenticated

Pem = str | bytes | PathLike[str]


@dataclass(frozen=True)
class TLS:
    """Certificates for `connect(tls=)`, each a path or PEM bytes. `cert` and `key` are for mutual TLS."""

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("TLS needs both cert and key, or neither")


def read_pem(source: Pem | None) -> bytes | None:
    if source is None:
        return None
    pem = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    if b"-----BEGIN " not in pem:
        raise ValueError(f"{'the given bytes are' if isinstance(source, bytes) else f'{source} is'} not in PEM format")
    return pem


def checked_token(token: str) -> str:
    token = token.strip()
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise ValueError("a token must be 1 to 4096 printable ASCII characters, with no spaces")
    return token


class Access:
    def __init__(self, token: str | None, tls: bool | TLS | None, insecure: bool) -> None:
        self.metadata = () if token is None else (("authorization", f"Bearer {checked_token(token)}"),)
        self._insecure = insecure
        self.credentials: grpc.ChannelCredentials | None = None
        if tls:
            files = tls if isinstance(tls, TLS) else TLS()
            # The system's authorities, which honour SSL_CERT_FILE, before the bundle inside grpcio.
            authority = files.ca or ssl.get_default_verify_paths().cafile
            self.credentials = grpc.ssl_channel_credentials(*map(read_pem, (authority, files.key, files.cert)))

    def check(self, address: str) -> None:
        is_local = _addresses.is_loopback(address)
        if self.metadata and not (self.credentials or self._insecure or is_local):
            raise Unauthenticated(
                f"the token would reach {address} in clear; use tls=True (--tls), "
                "or insecure=True (--insecure) on a network that you trust"
            )
