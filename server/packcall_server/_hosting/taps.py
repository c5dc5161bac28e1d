"""Copying what is printed and logged to the call whose code does it. Nothing is tapped until a caller asks."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from packcall_server._hosting import logs
from packcall_server._hosting.log_formats import for_caller
from packcall_server._hosting.output import CallOutput

Find = Callable[[], CallOutput | None]

_installing = threading.Lock()
_copied: weakref.WeakSet[logging.LogRecord] = weakref.WeakSet()


class _ThisThread(threading.local):
    # A stream that writes to another must not show the same thing twice.
    is_tapping = False
    # Nor must a handler that is about to write a record to a stream.
    skips_a_write = False


_this = _ThisThread()


def install(find: Find) -> None:
    """`find` gives the output of the running call. The streams are not replaced, so old references count too."""
    with _installing:
        streams = (sys.stdout, sys.__stdout__, sys.stderr, sys.__stderr__)
        for stream, is_error in zip(streams, (False, False, True, True), strict=True):
            with contextlib.suppress(AttributeError):
                _tap(stream, "write", find, functools.partial(_copy_text, is_error))
                _tap(stream, "flush", find, functools.partial(CallOutput.flush, is_error=is_error))
        handlers = [handler for logger in logs.loggers() for handler in logger.handlers]
        for handler in filter(None, (*handlers, logging.lastResort)):
            if not (handler.filters and isinstance(handler.filters[-1], _RecordTap)):
                others = [each for each in handler.filters if not isinstance(each, _RecordTap)]
                handler.filters = [*others, _RecordTap(handler, find)]


class _RecordTap(logging.Filter):
    """A handler's last filter, which so sees only the records that the others let through."""

    def __init__(self, handler: logging.Handler, find: Find) -> None:
        self._handler = handler
        self._find = find

    def filter(self, record: logging.LogRecord) -> bool:
        if (output := self._find()) is None:
            return True
        handler = self._handler
        is_shown = _is_on_a_tapped_stream(handler)
        is_hidden_by_another = not is_shown and any(map(_is_on_a_tapped_stream, logs.handlers_of(record)))
        if is_shown and not logs.has_plain_format(handler):
            return True  # It may mask secrets, so the caller gets its text.
        if not (logs.is_ours(record.name) or is_hidden_by_another or record in _copied):
            _copied.add(record)
            with contextlib.suppress(Exception):  # The handler will report a record that cannot be formatted.
                output.write(True, for_caller(record, has_traceback=output.has_tracebacks) + "\n")
        _this.skips_a_write = is_shown
        return True


def _is_on_a_tapped_stream(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and _is_tapped(getattr(handler.stream, "write", None))


def _is_tapped(method: object) -> bool:
    return getattr(method, "__module__", None) == __name__


def _copy_text(is_error: bool, output: CallOutput, text: object) -> None:
    if isinstance(text, str) and not _this.skips_a_write:
        output.write(is_error, text)
    _this.skips_a_write = False


def _tap(stream: Any, method: str, find: Find, copy: Callable[..., None]) -> None:
    if _is_tapped(original := getattr(stream, method)):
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

    setattr(stream, method, tapped)
