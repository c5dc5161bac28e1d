"""Every error that a call can end in, sorted by what the caller should do next."""

from __future__ import annotations

import copy
import functools
import os
import traceback as tracebacks
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from packcall._calls.options import CallStats

T = TypeVar("T")
E = TypeVar("E", bound="PackcallError")


class PackcallError(Exception):
    """The base of all of packcall's errors."""

    # Where the failed call's time went. None if the error is not that of a call.
    stats: CallStats | None = None
    # Whether the function ran. None means that it may have.
    ran: bool | None = None
    # Why it was refused, where the class does not say: "starting", "draining", "busy", "quota", "behind", "too_late"
    # or "deadlock".
    reason: str = ""


class UnsupportedValue(PackcallError, TypeError):
    """A value cannot travel. The function did not run."""

    ran = False


class BadArgument(PackcallError, TypeError):
    """The arguments do not fit the function. It did not run."""

    ran = False


class FunctionNotFound(PackcallError):
    """The server has no function of that name."""

    ran = False


class NotFound(PackcallError):
    """There is no such name, version, key or job. The function did not run."""

    ran = False


class StaleRef(PackcallError):
    """A ref was released, is another client's, or its server is gone. The function did not run."""

    ran = False


class LimitExceeded(PackcallError):
    """The call is past one of the server's limits. The function did not run."""

    ran = False


class Unauthenticated(PackcallError):
    """The credentials are missing or wrong. The function did not run."""

    ran = False


class PermissionDenied(PackcallError):
    """The caller lacks the right. The function did not run."""

    ran = False


class Superseded(PackcallError):
    """A newer call took the place of this one. The function did not run."""

    ran = False


class Unavailable(PackcallError):
    """No server, or one that is starting, draining or overloaded. The function did not run: safe to retry."""

    ran = False


class OutcomeUnknown(PackcallError):
    """The connection broke after the call was sent. The function may have run."""


class WorkerCrashed(PackcallError):
    """The worker process died during the call. The function may have run."""


class DeadlineExceeded(PackcallError, TimeoutError):
    """The timeout passed. The function may have run."""


class Cancelled(PackcallError):
    """The call was cancelled. The function may have run."""


class PartlyDone(PackcallError):
    """A publish or a delete reached only some replicas: `done` has their addresses, and `failed` the others' errors."""

    # The Version that was published. None for a delete.
    version: Any = None
    done: list[str]
    failed: dict[str, PackcallError]


class ProtocolError(PackcallError):
    """The peer broke the contract."""


class RemoteError(PackcallError):
    """The function ran, and raised or returned what cannot be delivered.

    It is also an instance of the builtin exception nearest to the remote one, so `except KeyError` works.
    """

    ran = True

    def __init__(self, kind: str, message: str, traceback: str = "") -> None:
        Exception.__init__(self, kind, message)
        self.kind = kind
        self.message = message
        self.traceback = traceback
        if traceback:
            self.__notes__ = [f"\nOn the other end:\n{traceback.rstrip()}"]

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" if self.message else self.kind

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.kind, self.message, self.traceback, nearest_builtin(self), os_fields_of(self)
        return remote_error, fields, self.stats and {"stats": self.stats}


def refused(error: E, reason: str) -> E:
    """Mark an error as that of a call which did not run, and say why."""
    error.ran, error.reason = False, reason
    return error


# No control-flow exception belongs here: a remote StopIteration or SystemExit must not steer the caller.
_BUILTINS: dict[str, type[Exception]] = {
    builtin.__name__: builtin
    for builtin in (
        ArithmeticError, AssertionError, AttributeError, BufferError, ConnectionError, EOFError, FileExistsError,
        FileNotFoundError, FloatingPointError, ImportError, IndexError, IsADirectoryError, KeyError, LookupError,
        MemoryError, ModuleNotFoundError, NameError, NotADirectoryError, NotImplementedError, OSError, OverflowError,
        PermissionError, RecursionError, RuntimeError, TimeoutError, TypeError, UnicodeError, ValueError,
        ZeroDivisionError,
    )
}  # fmt: skip
_OS_FIELDS = {"errno": (int,), "strerror": (str,), "filename": (str, bytes, int), "filename2": (str, bytes, int)}


def nearest_builtin(error: BaseException) -> str:
    return next((base.__name__ for base in type(error).__mro__ if _BUILTINS.get(base.__name__) is base), "")


@functools.cache
def _remote_class(builtin: type) -> type[RemoteError]:
    namespace = {"__module__": "packcall", "__init__": RemoteError.__init__, "__str__": RemoteError.__str__}
    return type("RemoteError", (RemoteError, builtin), namespace)


def remote_error(
    kind: str, message: str, traceback: str = "", builtin: str = "", os_fields: Mapping[str, Any] | None = None
) -> RemoteError:
    base: type | None = _BUILTINS.get(builtin)
    if base is None:
        return RemoteError(kind, message, traceback)
    if not (os_fields and issubclass(base, OSError)):
        return _remote_class(base)(kind, message, traceback)
    by_number: type = type(OSError(os_fields.get("errno"), ""))
    error = _remote_class(by_number if by_number.__name__ == kind else base)(kind, message, traceback)
    for name, value in os_fields.items():
        setattr(error, name, value)
    return error


def os_fields_of(error: BaseException) -> dict[str, Any]:
    """Those fields of an OSError that are set, as plain values. A path becomes its text."""
    fields = {}
    for name, plain_types in _OS_FIELDS.items() if isinstance(error, OSError) else ():
        value = getattr(error, name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if type(value) in plain_types:
            fields[name] = value
    return fields


def capture(error: BaseException) -> RemoteError:
    """Describe what user code raised, as text only: a stored traceback would keep the call's tensors alive.

    Whatever is asked of an exception may raise another, and this never does.
    """
    frames = _attempt(lambda: _user_frames(error), None)
    if _attempt(lambda: isinstance(error, RemoteError), False):
        kind, message = _text_of(lambda: cast(Any, error).kind), _text_of(lambda: cast(Any, error).message)
    else:
        kind, message = _text_of(lambda: type(error).__name__), _text_of(lambda: error)
    traceback = _attempt(lambda: "".join(tracebacks.format_exception(type(error), error, frames)), "")
    if not traceback:
        stack = _attempt(lambda: "".join(tracebacks.format_tb(frames)), "")
        traceback = f"Traceback (most recent call last):\n{stack}{kind}: {message}\n"
    builtin = _attempt(lambda: nearest_builtin(error), "")
    return remote_error(kind, message, traceback, builtin, _attempt(lambda: os_fields_of(error), None))


def own_or_captured(error: BaseException) -> PackcallError:
    """A value's own code, such as a Mapping's, may raise anything while it is bound or marshalled."""
    is_own = issubclass(type(error), PackcallError) and type(error).__module__.startswith("packcall")
    return copy_error(cast(PackcallError, error)) if is_own else capture(error)


def _user_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OWN_MODULES):
        frames = frames.tb_next
    return frames


def _text_of(read: Callable[[], object]) -> str:
    return _attempt(lambda: str.__str__(str(read())), "<the exception's __str__ failed>")


def _attempt(work: Callable[[], T], fallback: T) -> T:
    try:
        return work()
    except BaseException:
        return fallback


def undeliverable(error: PackcallError) -> RemoteError:
    """Restate an error about a result. Its own class would claim that the function did not run."""
    return remote_error(type(error).__name__, str(error), builtin=nearest_builtin(error))


def copy_error(error: PackcallError) -> PackcallError:
    """A copy to raise. Raising an error that a frame still holds makes a cycle, which keeps tensors alive."""
    return copy.copy(error)


_OWN_MODULES = ("packcall._", "packcall_server._")

for _error_class in (PackcallError, *PackcallError.__subclasses__()):
    _error_class.__module__ = "packcall"
