"""`current_call().named` in a worker process, which asks its server through a callback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from packcall._errors import PackcallError
from packcall._protocol import failures
from packcall.v1.error_pb2 import Error
from packcall_server._context import CallState

_MOST_ERROR_BYTES = 1 << 16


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
