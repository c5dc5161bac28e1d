"""Who may enter, by whichever listener."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from pathlib import Path

from packcall._errors import Unauthenticated
from packcall._io.credentials import checked_token
from packcall._protocol.lane import KEY_ID_BYTES
from packcall_server._identity import ANYONE, Identity
from packcall_server._settings import Settings

_KEY_BYTES = 32


def read_token_file(path: str | Path) -> str:
    try:
        return checked_token(Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace"))
    except ValueError as error:
        raise ValueError(f"{path} must hold one token, as plain text: {error}") from None


class Access:
    def __init__(self, settings: Settings) -> None:
        token = settings.token if settings.token_file is None else read_token_file(settings.token_file)
        self._expected = None if token is None else _digest(checked_token(token))
        self._lane_keys: dict[Identity, tuple[bytes, bytes]] = {}
        self._by_key_id: dict[bytes, tuple[bytes, Identity]] = {}

    @property
    def is_open_to_all(self) -> bool:
        return self._expected is None

    def identify(self, authorization: str | None) -> Identity:
        """By the value of an `authorization` header."""
        if self._expected is not None:
            scheme, _, token = (authorization or "").partition(" ")
            if not (hmac.compare_digest(_digest(token.strip()), self._expected) and scheme.lower() == "bearer"):
                raise Unauthenticated(
                    "the token is missing or wrong; pass token= to connect, or set PACKCALL_TOKEN for the command line"
                )
        return ANYONE

    def lane_key(self, identity: Identity) -> tuple[bytes, bytes]:
        """Its id, and the key that stands for this caller's token on a lane. Neither tells anything of that."""
        if identity not in self._lane_keys:
            key_id, key = self._lane_keys[identity] = secrets.token_bytes(KEY_ID_BYTES), secrets.token_bytes(_KEY_BYTES)
            self._by_key_id[key_id] = key, identity
        return self._lane_keys[identity]

    def find_lane_key(self, key_id: bytes) -> tuple[bytes, Identity] | None:
        return self._by_key_id.get(key_id)


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of the token's."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
