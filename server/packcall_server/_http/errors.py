"""The one place where an error becomes an HTTP status and a JSON body."""

from __future__ import annotations

import json
from typing import Any

from packcall import _errors as errors
from packcall_server._runners.shedding import too_late


class NoSuchPath(errors.FunctionNotFound): ...


class WrongMethod(errors.BadArgument): ...


class NotAcceptable(errors.UnsupportedValue): ...


class WrongMediaType(errors.UnsupportedValue): ...


class TooSlow(errors.LimitExceeded): ...


class HeadTooLarge(errors.LimitExceeded): ...


# The status, and whether the function ran. Proxies retry a 502 or a 503, so only what did not run gets one.
_OUTCOMES: dict[type[errors.PackcallError], tuple[int, bool | None]] = {
    errors.UnsupportedValue: (400, False),
    errors.BadArgument: (400, False),
    errors.Unauthenticated: (401, False),
    errors.PermissionDenied: (403, False),
    errors.FunctionNotFound: (404, False),
    errors.NotFound: (404, False),
    WrongMethod: (405, False),
    NotAcceptable: (406, False),
    TooSlow: (408, False),
    errors.Superseded: (409, False),
    errors.StaleRef: (410, False),
    errors.LimitExceeded: (413, False),
    WrongMediaType: (415, False),
    HeadTooLarge: (431, False),
    errors.Cancelled: (499, None),
    errors.RemoteError: (500, True),
    errors.Unavailable: (503, False),
    errors.DeadlineExceeded: (504, None),
    errors.PackcallError: (500, None),
}


def status_of(error: errors.PackcallError) -> int:
    if isinstance(error, errors.RemoteError) and error.kind == NotAcceptable.__name__ and not error.traceback:
        return 406  # Found out only once the result was there.
    return _outcome(error)[0]


def describe(error: errors.PackcallError, tracebacks: bool) -> dict[str, Any]:
    public_class = next(base for base in type(error).__mro__ if base.__module__ == "packcall")
    description = {"error": public_class.__name__, "message": str(error), "ran": _outcome(error)[1]}
    if isinstance(error, errors.DeadlineExceeded) and error.args == too_late().args:
        description["ran"] = False
    if isinstance(error, errors.RemoteError):
        description |= {"message": error.message, "kind": error.kind}
        if tracebacks and error.traceback:
            description["traceback"] = error.traceback
    return description


def body_of(error: errors.PackcallError, tracebacks: bool = False, *, is_about_a_job: bool = False) -> bytes:
    description = describe(error, tracebacks)
    if is_about_a_job:  # That a question about it was refused says nothing of the job.
        description["ran"] = description["ran"] or None
    return json.dumps(description).encode() + b"\n"


def _outcome(error: errors.PackcallError) -> tuple[int, bool | None]:
    return next(_OUTCOMES[base] for base in type(error).__mro__ if base in _OUTCOMES)
