"""Copying what is printed and logged to the call whose code does it. Nothing is tapped until a caller asks."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from packcall_server._hosting import logs
from packcall_server._hosting.log_formats import for_caller
from packcall_server._hosting.output import CallOutput

Find = Callable[[], CallOutput | None]

_installing = threading.Lock()


class _ThisThread(threading.local):
    # A handler that writes to a stream, or a stream that writes to another, must not show the same thing twice.
    is_tapping = False


_this = _ThisThread()


def install(find: Find) -> None:
    """`find` gives the output of the running call. The streams are not replaced, so old references count too."""
    with _installing:
        for is_error, stream in (
            (False, sys.stdout),
            (False, sys.__stdout__),
            (True, sys.stderr),
            (True, sys.__stderr__),
        ):
            with contextlib.suppress(AttributeError):
                _tap_stream(stream, is_error, find)
        _tap(logging.Logger, "callHandlers", find, _copy_record)


def _tap_stream(stream: Any, is_error: bool, find: Find) -> None:
    _tap(stream, "write", find, lambda output, text: output.write(is_error, text) if isinstance(text, str) else None)
    _tap(stream, "flush", find, lambda output: output.flush(is_error))


def _copy_record(output: CallOutput, logger: logging.Logger, record: logging.LogRecord) -> None:
    if not logs.is_ours(record.name):
        with contextlib.suppress(Exception):  # Its handlers have reported a record that cannot be formatted.
            output.write(True, for_caller(record, has_traceback=output.has_tracebacks) + "\n")


def _tap(owner: Any, method: str, find: Find, copy: Callable[..., None]) -> None:
    original = getattr(owner, method)
    if getattr(original, "__module__", None) == __name__:
        return

    def tapped(*args: Any) -> Any:
        if _this.is_tapping or (output := find()) is None:
            return original(*args)
        _this.is_tapping = True
        try:
            result = original(*args)
            copy(output, *args)
            return result
        finally:
            _this.is_tapping = False

    setattr(owner, method, tapped)
