"""Between a server and its worker processes: versions one way, and requests for named values the other."""

from __future__ import annotations

import hmac
import os
from collections.abc import Callable
from typing import Any

from packcall._errors import PackcallError
from packcall._protocol import failures
from packcall._values.decode import ValueLimits
from packcall._values.extensions import Extension, register_type
from packcall.v1.error_pb2 import Error
from packcall_server._context import CallState
from packcall_server._named.content import Content, Pinned, Seal

_PINNED = "packcall.passed.version"
_MOST_ERROR_BYTES = 1 << 16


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


def ask_server(callback: Callable[..., Any], *request: Any) -> Any:
    """In the worker."""
    error, result = callback(*request)
    if error:
        raise failures.read_error(Error.FromString(error))
    return result


def answer(call: CallState, function: str, name: str, *args: Any) -> tuple[bytes, Any]:
    """An error goes as a value, since one that a callback raised would arrive as a RemoteError."""
    try:
        return b"", call.named(name).invoke(function, name, *args)
    except PackcallError as error:
        failures.write_error(error, message := Error(), _MOST_ERROR_BYTES, tracebacks=True)
        return message.SerializeToString(), None
