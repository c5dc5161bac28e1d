"""How a server passes versions to its worker processes."""

from __future__ import annotations

import hmac
import os
from typing import Any

from packcall._values.decode import ValueLimits
from packcall._values.extensions import Extension, register_type
from packcall_server._named.content import Content, Pinned, Seal

_PINNED = "packcall.passed.version"


def passed(pinned: Pinned, key: str, limits: ValueLimits) -> Any:
    """The path of its open file or, with no /proc, a copy. Hold `pinned` until the worker has read this.

    A caller may send such an extension too, but has no key.
    """
    path = f"/proc/{os.getpid()}/fd/{pinned.content.file.fileno()}"
    return Extension(_PINNED, (key, path)) if os.path.exists(path) else pinned.content.value(limits)


def accept_versions(key: str) -> None:
    """In the worker."""

    def unpack(fields: tuple[str, str]) -> Any:
        if not hmac.compare_digest(fields[0], key):
            raise ValueError("only the server passes versions")
        return Content(open(fields[1], "rb", buffering=0), Seal()).value(ValueLimits())

    register_type(_PINNED, type("PassedVersion", (), {}), repr, unpack)
