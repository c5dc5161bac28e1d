"""A client's credentials."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packcall import _addresses
from packcall._errors import Unauthenticated
from packcall._io import memfd
from packcall._io.key_types import check_key_type

Pem = str | bytes | os.PathLike[str]

_PEM_MARK = "-----BEGIN "


@dataclass(frozen=True)
class TLS:
    """Certificates for `connect(tls=)`, each a path or the PEM itself. `cert` and `key` are for mutual TLS.

    `server_name` is the name that the server's certificate must have, if it is not the address's, as through a tunnel.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.server_name is not None and not re.fullmatch(r"[\w-]+(\.[\w-]+)*", self.server_name, re.ASCII):
            raise ValueError(f"server_name= takes a host's name or IPv4 address with no port, not {self.server_name!r}")
        if (self.cert is None) != (self.key is None):
            raise ValueError("TLS needs both cert and key, or neither")


def read_pem(source: Pem | None) -> bytes | None:
    if source is None:
        return None
    path = path_of(source)
    pem = path.read_bytes() if path else os.fsencode(source)
    if _PEM_MARK.encode() not in pem:
        raise ValueError(f"{f'{path} is' if path else 'the given bytes are'} not in PEM format, as ASCII or UTF-8 text")
    # grpcio finds a block only at the very start of a line. Files that were joined may have a BOM in the middle.
    lines = pem.replace(codecs.BOM_UTF8, b"").replace(b"----------BEGIN", b"-----\n-----BEGIN").splitlines()
    return b"".join(line.strip() + b"\n" for line in lines)


def check_authority(pem: bytes, name: str) -> None:
    """gRPC would only say that it cannot bind or connect."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except ssl.SSLError as error:
        raise ValueError(f"{name} holds no certificate: {error}") from None


@dataclass(frozen=True)
class KeyPair:
    """A certificate's chain and its key, with the files that they came from, if they did."""

    chain: bytes
    key: bytes = field(repr=False)
    chain_path: Path | None
    key_path: Path | None

    def load(self, context: ssl.SSLContext) -> None:
        """`ssl` reads only files, and a key must not be put on a disk. Raises OSError where there is no way."""
        with contextlib.ExitStack() as files:
            try:
                paths = [files.enter_context(_in_memory(each)) for each in (self.chain, self.key)]
            except OSError:
                if self.chain_path is None or self.key_path is None:
                    raise
                paths = [str(self.chain_path), str(self.key_path)]
            context.load_cert_chain(paths[0], paths[1], password="")


def read_key_pair(cert: Pem | None, key: Pem | None, cert_name: str, key_name: str) -> KeyPair | None:
    """If both are given. They are checked to be of use together, where `ssl` can read them."""
    if cert is None or key is None:
        return None
    pair = KeyPair(read_pem(cert) or b"", read_pem(key) or b"", path_of(cert), path_of(key))
    try:
        pair.load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    except ssl.SSLError as error:
        raise ValueError(f"{cert_name} and {key_name} are not a certificate and its unencrypted key: {error}") from None
    except OSError:
        pass
    check_key_type(pair.chain, cert_name)
    return pair


def path_of(source: Pem) -> Path | None:
    is_pem = isinstance(source, bytes) or (isinstance(source, str) and _PEM_MARK in source)
    return None if is_pem else Path(os.fsdecode(source)).expanduser()


def checked_token(token: str) -> str:
    if not isinstance(token, str):
        raise TypeError(f"token= takes the token's own text, not {type(token).__name__}; read its file as text")
    token = token.strip()
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise ValueError("a token must be 1 to 4096 printable ASCII characters, with no spaces")
    return token


@contextlib.contextmanager
def _in_memory(content: bytes) -> Iterator[str]:
    with open(memfd.create("pem"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


class Credentials:
    """What a client shows and trusts, on either link."""

    def __init__(self, token: str | None, tls: bool | TLS | None, insecure: bool) -> None:
        self.metadata = () if token is None else (("authorization", f"Bearer {checked_token(token)}"),)
        self._insecure = insecure
        if not (tls is None or isinstance(tls, int | TLS)):
            raise TypeError(f"tls= takes True or packcall.TLS(ca=, cert=, key=), not {type(tls).__name__}")
        self.uses_tls = bool(tls)
        files = tls if isinstance(tls, TLS) else TLS()
        # The system's authorities, which honour SSL_CERT_FILE, before the bundle inside grpcio.
        authority = files.ca or (ssl.get_default_verify_paths().cafile if tls else None)
        self.authority = read_pem(authority)
        if files.ca and self.authority:
            check_authority(self.authority, "the TLS authority")
        self._pair = pair = read_key_pair(files.cert, files.key, "the TLS cert", "key")
        self.cert = pair.chain if pair else None
        self.key = pair.key if pair else None
        self.server_name = files.server_name
        everything = self.metadata, self.uses_tls, self.authority, self.key, self.cert, self.server_name
        self.fingerprint = hashlib.sha256(repr(everything).encode()).digest()
        self._context: ssl.SSLContext | None = None

    def check(self, address: str) -> None:
        is_local = _addresses.is_loopback(address)
        if self.metadata and not (self.uses_tls or self._insecure or is_local):
            raise Unauthenticated(
                f"the token would reach {address} in clear; use tls=True (--tls), "
                "or insecure=True (--insecure) on a network that you trust"
            )

    def lane_context(self) -> ssl.SSLContext | None:
        """The same checks as gRPC makes. Raises OSError if they cannot be made here."""
        if self.uses_tls and self._context is None:
            if self.authority is None:
                raise OSError("the only authorities are those inside grpcio")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cadata=self.authority.decode("ascii", "ignore"))
            if self._pair is not None:
                self._pair.load(context)
            self._context = context
        return self._context
