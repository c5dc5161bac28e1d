"""The kinds of key that grpcio can use. With any other a server starts, or not, and says nothing of why it is deaf."""

from __future__ import annotations

import base64
import re

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END", re.DOTALL)
_CURVE = "06072a8648ce3d0201"
# How a certificate's DER names its own key's algorithm. The identifiers of signatures differ from the first three.
_USABLE = {
    "RSA": "06092a864886f70d010101",
    "P-256": f"{_CURVE}06082a8648ce3d030107",
    "P-384": f"{_CURVE}06052b81040022",
}
_OTHERS = {
    "P-521": f"{_CURVE}06052b81040023",
    "ECDSA on another curve": _CURVE,
    "Ed25519": "06032b65700321",
    "Ed448": "06032b6571033a",
    "RSA-PSS": "06092a864886f70d01010a",
}


def check_key_type(chain: bytes, name: str) -> None:
    """Only the first certificate's key signs a handshake. An authority's may be of more kinds."""
    first = _CERTIFICATE.search(chain)
    if first is None:
        raise ValueError(f"{name} has no BEGIN CERTIFICATE")
    der = base64.b64decode(first[1])
    kind = next((kind for kind, mark in (_USABLE | _OTHERS).items() if bytes.fromhex(mark) in der), "unknown")
    if kind not in _USABLE:
        raise ValueError(
            f"{name} is for a key of the type {kind}, which gRPC cannot use; make one of {', '.join(_USABLE)}, "
            "as with: openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256"
        )
