"""Where records go in a process that is ours: `packcall serve`, or a worker.

Users' code may configure `logging` at any time, so the log is no handler that it could remove. We take the place of
`Logger.callHandlers`: a record that reaches the root, or a handler of standard error, goes to the log once. Handlers
that point elsewhere run as ever.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from packcall_server._context import current_call
from packcall_server._hosting.log_formats import JsonFormatter, TextFormatter, flattened

# Given a record for the log, and the handlers on its way there, which have run unless they write to standard error.
Outlet = Callable[[logging.LogRecord, list[logging.Handler]], object]

_outlet: Outlet | None = None


class _OwnLogger(logging.Logger):
    """One of packcall's, which neither `dictConfig` nor `logging.disable` silences."""

    least = logging.INFO

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, value: bool) -> None: ...

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.least or super().isEnabledFor(level)


def configure(log_format: str, level: str) -> None:
    """Write the log to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.root.setLevel(level.upper())
    logging.getLogger("grpc").setLevel(max(logging.root.level, logging.INFO))  # Its debug records would bury the rest.
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    logging.captureWarnings(True)
    _take_over(lambda record, handlers: handler.handle(record), logging.root.level)


def settings() -> dict[str, Any]:
    """What a worker needs to `forward` the records that this process would have logged."""
    levels = {logger.name: logger.level for logger in _loggers() if logger.level}
    return {"levels": levels | {"": logging.root.level}, "warnings": _outlet is not None}


def forward(settings: dict[str, Any], send: Callable[[dict[str, Any]], object]) -> None:
    """In a worker: the log is the server's, which gives what we `send` to `replay`."""

    def outlet(record: logging.LogRecord, handlers: list[logging.Handler]) -> None:
        try:
            ran = [repr(handler) for handler in handlers if not _writes_to_stderr(handler)]
            send({"record": flattened(record), "ran": ran, "is_wanted": len(ran) < len(handlers)})
        except Exception:
            logging.Handler().handleError(record)

    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.captureWarnings(settings["warnings"])
    # The server logs a failed call itself.
    _take_over(outlet, logging.WARNING)


def replay(message: dict[str, Any]) -> None:
    """Log a worker's record. A handler that both processes have, as from one import, gets it only there."""
    record = logging.makeLogRecord(message["record"])
    handlers = _run_handlers(logging.getLogger(record.name), record, skipped=message["ran"])
    if _outlet is not None:
        _outlet(record, handlers)
    elif not handlers and logging.lastResort is not None:
        is_unhandled = not message["ran"] and record.levelno >= logging.lastResort.level
        if message["is_wanted"] or is_unhandled:
            logging.lastResort.handle(record)


def is_ours(logger_name: str) -> bool:
    return logger_name.partition(".")[0] == "packcall"


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs an error when a client leaves just as its RPC's status is sent. That is no fault of the server's."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")


def _take_over(outlet: Outlet, own_level: int) -> None:
    global _outlet
    if _outlet is None:  # Later, an error tracker may have wrapped ours.
        logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign]
    _outlet = outlet
    _OwnLogger.least = own_level
    logging.getLogger("packcall").setLevel(own_level)
    for logger in _loggers():
        if is_ours(logger.name):
            logger.__class__ = _OwnLogger


def _call_handlers(self: logging.Logger, record: logging.LogRecord) -> None:
    # The server's loop may run in any call's context, so our own records name their caller themselves.
    if (caller := current_call()._caller_name) is not None and not is_ours(self.name):
        vars(record).setdefault("caller", caller)
    handlers = _run_handlers(self, record)
    is_for_log = logging.root in _path(self) or any(map(_writes_to_stderr, handlers)) or is_ours(self.name)
    if is_for_log and _outlet is not None:
        _outlet(record, handlers)


def _run_handlers(
    logger: logging.Logger, record: logging.LogRecord, skipped: Collection[str] = ()
) -> list[logging.Handler]:
    """Return all whose level the record has."""
    handlers = [handler for each in _path(logger) for handler in each.handlers if record.levelno >= handler.level]
    for handler in handlers:
        if _outlet is not None and _writes_to_stderr(handler):
            handler.filter(record)  # It may mask a secret, or add a field.
        elif not skipped or repr(handler) not in skipped:
            handler.handle(record)
    return handlers


def _path(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _writes_to_stderr(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stderr, sys.__stderr__)


def _loggers() -> list[logging.Logger]:
    return [each for each in logging.root.manager.loggerDict.copy().values() if isinstance(each, logging.Logger)]
