"""Who may enter, by whichever listener."""

from __future__ import annotations

import hmac
import secrets
from pathlib import Path

from packcall._errors import Unauthenticated
from packcall._io.credentials import checked_token
from packcall._protocol.lane import KEY_ID_BYTES
from packcall_server._access.access_file import Caller, digest_of, read_access_file
from packcall_server._access.identity import ALL_RIGHTS, ANYONE, Identity
from packcall_server._settings import Settings

_KEY_BYTES = 32


def read_token_file(path: str | Path) -> str:
    try:
        return checked_token(Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace"))
    except ValueError as error:
        raise ValueError(f"{path} must hold one token, as plain text: {error}") from None


def read_callers(settings: Settings) -> dict[bytes, Caller]:
    """By the digests of their tokens."""
    callers = {} if settings.access_file is None else read_access_file(settings.access_file)
    token = settings.token if settings.token_file is None else read_token_file(settings.token_file)
    if token is not None:
        if (digest := digest_of(checked_token(token))) in callers:
            raise ValueError(
                f"{settings.access_file}: {callers[digest].name} has the token that PACKCALL_TOKEN or --token-file "
                "gives all rights; give it one of its own"
            )
        callers[digest] = Caller(None, ALL_RIGHTS)
    return callers


class Access:
    def __init__(self, settings: Settings) -> None:
        self.is_open_to_all = not settings.has_tokens
        self._identities: dict[bytes, Identity] = {}
        self._lane_keys: dict[Identity, tuple[bytes, bytes]] = {}
        self.apply(read_callers(settings))

    def apply(self, callers: dict[bytes, Caller]) -> None:
        """A token that stays keeps its identity, so that its open streams go on, under the new rights."""
        before, self._identities = self._identities, {}
        calls_by_name = {identity.name: identity.calls for identity in before.values()}
        for digest, (name, rights) in callers.items():
            stays = digest in before and before[digest].name == name
            identity = self._identities[digest] = before.pop(digest) if stays else Identity(name)
            identity.grant(rights)
            identity.calls = calls_by_name.get(name, identity.calls)
        for identity in before.values():
            identity.revoke()
            self._lane_keys.pop(identity, None)

    def identify(self, authorization: str | None) -> Identity:
        """By the value of an `authorization` header."""
        if self.is_open_to_all:
            return ANYONE
        scheme, _, token = (authorization or "").partition(" ")
        # Digests have one length, so comparing them tells nothing of the token's.
        given = digest_of(token.strip())
        found = [identity for digest, identity in self._identities.items() if hmac.compare_digest(given, digest)]
        if not found or scheme.lower() != "bearer":
            raise Unauthenticated(
                "the token is missing or wrong; pass token= to connect, or set PACKCALL_TOKEN for the command line"
            )
        return found[0]

    def lane_key(self, identity: Identity) -> tuple[bytes, bytes]:
        """Its id, and the key that stands for this caller's token on a lane. Neither tells anything of that."""
        if identity not in self._lane_keys:
            self._lane_keys[identity] = secrets.token_bytes(KEY_ID_BYTES), secrets.token_bytes(_KEY_BYTES)
        return self._lane_keys[identity]

    def find_lane_key(self, key_id: bytes) -> tuple[bytes, Identity] | None:
        found = ((key, identity) for identity, (its_id, key) in self._lane_keys.copy().items() if its_id == key_id)
        return next(found, None)
