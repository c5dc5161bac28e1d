"""Where records go in a process that is ours: `packcall serve`, or a worker.

The log is an ordinary handler. While the app starts it is only `logging.lastResort`, so that `basicConfig` works as in
a script. Then it joins the root logger, and takes the records that no handler of the app's writes to standard error.
packcall's own loggers write to it alone.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

from packcall_server._context import current_state
from packcall_server._hosting.log_formats import JsonFormatter, TextFormatter, flattened

_FORMATTERS = {"text": TextFormatter, "json": JsonFormatter}

_log: logging.Handler | None = None
# None in a program that is not ours, and in its workers.
_format: str | None = None


def configure(log_format: str, level: str) -> None:
    """Write the log to standard error."""
    global _log, _format
    if _log is None:
        _log = logging.StreamHandler()
        _log.addFilter(_is_not_written)
    _format = log_format
    _log.setFormatter(_FORMATTERS[log_format]())
    logging.root.setLevel(level.upper())
    logging.getLogger("grpc").setLevel(max(logging.root.level, logging.INFO))  # Its debug records would bury the rest.
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    logging.captureWarnings(True)
    _take_own_records(_log, logging.root.level)


def settings() -> dict[str, Any]:
    """What a worker needs to `forward` the records that this process would have logged."""
    levels = {logger.name: logger.level for logger in loggers() if logger.level and not is_ours(logger.name)}
    return {"levels": levels, "format": _format}


def forward(settings: dict[str, Any], send: Callable[[dict[str, Any]], object]) -> None:
    """In a worker: the log is the server's, which gives what we `send` to `replay`."""
    global _log, _format
    _log, _format = _Forwarder(send), settings["format"]
    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.captureWarnings(_format is not None)
    # The server logs a failed call itself.
    _take_own_records(_log, logging.WARNING)


def join_the_apps_handlers() -> None:
    """Once the app has started, and so has configured `logging` if it ever does."""
    assert _log is not None
    _take_own_records(_log, logging.getLogger("packcall").level)
    logging.root.addHandler(_log)
    for handler in (handler for logger in loggers() for handler in logger.handlers):
        handler.addFilter(_name_the_caller)
        if _format is not None and writes_to_stderr(handler) and has_plain_format(handler):
            handler.setFormatter(_FORMATTERS[_format]())


def replay(message: dict[str, Any]) -> None:
    """Log a worker's record. A handler that both processes have, as from one import, gets it only there."""
    record = logging.makeLogRecord(message["record"])
    handlers = handlers_of(record)
    if not (handlers or message["ran"]) and logging.lastResort is not None:
        handlers = [logging.lastResort]
    for handler in handlers:
        is_done = repr(handler) in message["ran"] or (message["is_written"] and writes_to_stderr(handler))
        if record.levelno >= handler.level and not is_done:
            handler.handle(record)


def is_ours(logger_name: str) -> bool:
    return logger_name.partition(".")[0] == "packcall"


def loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def handlers_of(record: logging.LogRecord) -> list[logging.Handler]:
    """Those on its way to the root."""
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return handlers


def writes_to_stderr(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stderr, sys.__stderr__)


def has_plain_format(handler: logging.Handler) -> bool:
    """Whether another can stand for it. A formatter of the app's own class may mask secrets."""
    return handler.formatter is None or type(handler.formatter) in (logging.Formatter, *_FORMATTERS.values())


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[dict[str, Any]], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            ran = [repr(handler) for handler in handlers_of(record) if handler is not self]
            self._send({"record": flattened(record), "ran": ran, "is_written": not _is_not_written(record)})
        except Exception:
            self.handleError(record)


def _take_own_records(log: logging.Handler, level: int) -> None:
    log.addFilter(_name_the_caller)
    logging.lastResort = log
    ours = logging.getLogger("packcall")
    ours.addHandler(log)
    ours.setLevel(level)
    ours.propagate = False
    for logger in loggers():
        if is_ours(logger.name):
            logger.disabled = False  # `dictConfig` disables all the loggers that it does not name.


def _is_not_written(record: logging.LogRecord) -> bool:
    """If the app has a handler for standard error, that one's level and filters decide."""
    return not any(writes_to_stderr(handler) and handler is not _log for handler in handlers_of(record))


def _name_the_caller(record: logging.LogRecord) -> bool:
    # The server's loop may run in any call's context, so our own records name their caller themselves.
    if (caller := current_state().caller_name) is not None and not is_ours(record.name):
        vars(record).setdefault("caller", caller)
    return True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs an error when a client leaves just as its RPC's status is sent. That is no fault of the server's."""
    return not str(record.msg).startswith("ExecuteBatchError raised in core")
