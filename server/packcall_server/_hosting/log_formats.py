"""The forms of the log. Callers choose much of what is logged, so only a real record can start a line."""

from __future__ import annotations

import json
import logging
from datetime import datetime, timezone
from typing import Any

from packcall._text import printable

_CONTINUATION = "\n  | "
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        source = f"{record.name} [{caller}]" if (caller := vars(record).get("caller")) else record.name
        lines = [f"{_time(record)} {record.levelname} {source}: {record.getMessage()}".rstrip("\n")]
        if traceback := _traceback(self, record):
            lines.append(traceback)
        return _CONTINUATION.join(map(printable, "\n".join(lines).split("\n")))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if traceback := _traceback(self, record):
            entry["traceback"] = traceback
        extras = {name: value for name, value in vars(record).items() if name not in {*_STANDARD_ATTRIBUTES, *entry}}
        return json.dumps(entry | extras, default=repr)


def for_caller(record: logging.LogRecord, *, has_traceback: bool) -> str:
    traceback = _traceback(logging.Formatter(), record) if has_traceback else ""
    return f"{record.levelname} {record.name}: {record.getMessage()}\n{traceback}".rstrip("\n")


def flattened(record: logging.LogRecord) -> dict[str, Any]:
    """What `logging.makeLogRecord` needs to make the record again, with its arguments and exception as text."""
    exception = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
    return vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": exception}


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    exception = formatter.formatException(record.exc_info) if record.exc_info else record.exc_text
    return "\n".join(filter(None, (exception, record.stack_info)))
