"""The publishes and fetches that are under way. They outlive calls and connections, which is how they resume."""

from __future__ import annotations

import hashlib
import threading
import time
from dataclasses import dataclass, field

from packcall._errors import BadArgument, NotFound, Unavailable, refused
from packcall._protocol import names
from packcall._values.problems import quoted
from packcall_server._named.content import Content, Draft

_IDLE_SECONDS = 120.0
# How long one must have been idle for another to take its room.
STALE_SECONDS = 10.0
# Of one caller.
_MOST_TRANSFERS = 1024
_MOST_OPEN_VERSIONS = 128


@dataclass(eq=False)
class Transfer:
    content: Content
    caller: str | None
    # A rollback has none.
    draft: Draft | None = None
    # The key of its file, once that is in the store.
    file: str = ""
    used_at: float = field(default_factory=time.monotonic)

    @property
    def is_fetch(self) -> bool:
        return self.draft is None and not self.file


class Transfers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[str, str], Transfer] = {}

    def find(self, name: str, transfer_id: str) -> Transfer | None:
        if not 16 <= len(transfer_id) <= 128:
            raise BadArgument("a transfer is named by 16 to 128 random characters")
        if transfer := self._open.get((name, transfer_id)):
            transfer.used_at = time.monotonic()
        return transfer

    def get(self, name: str, transfer_id: str) -> Transfer:
        if (transfer := self.find(name, transfer_id)) is None:
            raise NotFound(f"no such transfer of {quoted(name)}: it ended, was idle too long or predates a restart")
        return transfer

    def add(self, name: str, transfer_id: str, transfer: Transfer) -> Transfer:
        """Return the one that stands: a call that was cut may be running beside its repetition."""
        if self._is_past_quota(transfer) and not (self.expire(STALE_SECONDS) and not self._is_past_quota(transfer)):
            why = (
                f"the server is busy: one caller may have {_MOST_TRANSFERS} publishes and fetches under way, "
                f"of {_MOST_OPEN_VERSIONS} versions; try again"
            )
            raise refused(Unavailable(why), names.QUOTA)
        with self._lock:
            return self._open.setdefault((name, transfer_id), transfer)

    def end(self, name: str, transfer_id: str) -> None:
        with self._lock:
            self._open.pop((name, transfer_id), None)

    def expire(self, idle_seconds: float = _IDLE_SECONDS) -> bool:
        """Return whether there were any."""
        oldest = time.monotonic() - idle_seconds
        with self._lock:
            idle = [self._open.pop(key) for key, transfer in list(self._open.items()) if transfer.used_at <= oldest]
        return bool(idle)

    def _is_past_quota(self, new: Transfer) -> bool:
        own = [each.content for each in list(self._open.values()) if each.caller == new.caller]
        return len(own) >= _MOST_TRANSFERS or len({*own, new.content}) > _MOST_OPEN_VERSIONS


def publish_id(transfer_id: str) -> str:
    return hashlib.sha256(transfer_id.encode()).hexdigest()[:32]
