"""`current_call().named` in a worker process, which asks its server through a callback.

A call that is cancelled takes its callback with it. The server then makes another call, STAND_BY, which brings a new
one, and lasts until the function has returned.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

from packcall._errors import PackcallError
from packcall._protocol import failures
from packcall.v1.error_pb2 import Error
from packcall_server._context import CallState, current_state
from packcall_server._dispatch.arguments import Callback
from packcall_server._dispatch.call import Call

STAND_BY = "packcall.stand_by"

_MOST_ERROR_BYTES = 1 << 16
_POLL_SECONDS = 0.01
_new_callbacks: weakref.WeakKeyDictionary[Call, Callable[..., Any]] = weakref.WeakKeyDictionary()


def stand_by(calls: set[Call], callback: Any) -> None:
    """In the worker."""
    own = current_state()
    while others := [each for each in calls.copy() if each is not own and (each.execution or not each.has_run)]:
        _new_callbacks.update(dict.fromkeys(others, callback))
        own.check_wanted()
        time.sleep(_POLL_SECONDS)


def ask_server(call: Call, *request: Any) -> Any:
    """In the worker."""
    while call.cancelled and not (call.is_over or call in _new_callbacks):
        time.sleep(_POLL_SECONDS)
    error, result = _new_callbacks.get(call, Callback(call, 1))(*request)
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
