"""The one place where an error becomes an HTTP status and a JSON body."""

from __future__ import annotations

import json
from typing import Any

from packcall import _errors as errors


class NotAcceptable(errors.UnsupportedValue): ...


# Proxies retry a 502 or a 503, so only what did not run gets one.
_STATUSES: dict[type[errors.PackcallError], int] = {
    errors.UnsupportedValue: 400,
    errors.BadArgument: 400,
    errors.Unauthenticated: 401,
    errors.PermissionDenied: 403,
    errors.FunctionNotFound: 404,
    errors.NotFound: 404,
    NotAcceptable: 406,
    errors.Superseded: 409,
    errors.StaleRef: 410,
    errors.LimitExceeded: 413,
    errors.Cancelled: 499,
    errors.RemoteError: 500,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
    errors.PackcallError: 500,
}


def with_status(status: int, error: errors.PackcallError) -> errors.PackcallError:
    """Where HTTP has a more exact status than that of the error's class."""
    vars(error)["http_status"] = status
    return error


def status_of(error: errors.PackcallError) -> int:
    if isinstance(error, errors.RemoteError) and error.kind == NotAcceptable.__name__ and not error.traceback:
        return 406  # Found out only once the result was there.
    usual = next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)
    return getattr(error, "http_status", usual)


def describe(error: errors.PackcallError, tracebacks: bool) -> dict[str, Any]:
    public_class = next(base for base in type(error).__mro__ if base.__module__ == "packcall")
    description = {"error": public_class.__name__, "message": str(error), "ran": error.ran, "reason": error.reason}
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
