"""A version, lent to a worker process as the path of its open file. Where there is no /proc, it goes as a copy."""

from __future__ import annotations

import hmac
import os
from typing import Any

from packcall._values.decode import ValueLimits
from packcall._values.extensions import Extension, register_type
from packcall_server._named.content import Content, Pinned

_PINNED = "packcall.lent.version"


def lend(pinned: Pinned, key: str, limits: ValueLimits) -> Any:
    """Hold `pinned` until the worker has read this. A caller may send such an extension too, but has no key."""
    path = f"/proc/{os.getpid()}/fd/{pinned.content.file.fileno()}"
    return Extension(_PINNED, (key, path)) if os.path.exists(path) else pinned.content.value(limits)


def accept_loans(key: str) -> None:
    """In the worker."""

    def unpack(fields: tuple[str, str]) -> Any:
        if not hmac.compare_digest(fields[0], key):
            raise ValueError("only the server lends versions")
        return Content.open(open(fields[1], "rb", buffering=0)).value(ValueLimits())

    register_type(_PINNED, type("LentVersion", (), {}), repr, unpack)
