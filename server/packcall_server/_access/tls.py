"""A server's certificates, read once for all of its listeners."""

from __future__ import annotations

import ssl
from dataclasses import dataclass

from packcall._io.credentials import KeyPair, check_authority, read_key_pair, read_pem
from packcall_server._settings import Settings


@dataclass(frozen=True)
class Certificates:
    pair: KeyPair
    # If there is one, clients must show a certificate that it signed.
    client_authority: bytes | None

    def context(self) -> ssl.SSLContext:
        """Raises OSError where `ssl` cannot be given a key from memory."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        self.pair.load(context)
        if self.client_authority is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=self.client_authority.decode("ascii", "ignore"))
        return context


def read_certificates(settings: Settings) -> Certificates | None:
    pair = read_key_pair(settings.tls_cert, settings.tls_key, "--tls-cert", "--tls-key")
    authority = read_pem(settings.tls_client_ca)
    if pair is None:
        return None
    if authority is not None:
        check_authority(authority, "--tls-client-ca")
    return Certificates(pair, authority)
