"""A server's certificates, read once for all of its listeners."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field

from packcall._io.credentials import check_authority, load_identity, read_identity, read_pem
from packcall_server._settings import Settings


@dataclass(frozen=True)
class Certificates:
    chain: bytes
    key: bytes = field(repr=False)
    # If there is one, clients must show a certificate that it signed.
    client_authority: bytes | None

    def context(self) -> ssl.SSLContext:
        """Raises OSError where `ssl` cannot be given a key from memory."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        load_identity(context, self.chain, self.key)
        if self.client_authority is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=self.client_authority.decode("ascii", "ignore"))
        return context


def read_certificates(settings: Settings) -> Certificates | None:
    chain, key = read_identity(settings.tls_cert, settings.tls_key, "--tls-cert", "--tls-key")
    authority = read_pem(settings.tls_client_ca)
    if key is None or chain is None:
        return None
    if authority is not None:
        check_authority(authority, "--tls-client-ca")
    return Certificates(chain, key, authority)
