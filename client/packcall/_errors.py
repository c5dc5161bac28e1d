"""Every error that a call can end in, sorted by what the caller should do next."""

from __future__ import annotations

import copy
import functools
import traceback as tracebacks
from typing import Any


class PackcallError(Exception):
    """The base of all of packcall's errors."""


class UnsupportedValue(PackcallError, TypeError):
    """A value cannot travel. The function did not run."""


class BadArgument(PackcallError, TypeError):
    """The arguments do not fit the function. It did not run."""


class FunctionNotFound(PackcallError):
    """The server has no function of that name."""


class StaleRef(PackcallError):
    """A ref was released, is another client's, or its server is gone. The function did not run."""


class LimitExceeded(PackcallError):
    """The call is past one of the server's limits. The function did not run."""


class Unauthenticated(PackcallError):
    """The credentials are missing or wrong. The function did not run."""


class Unavailable(PackcallError):
    """No server, or one that is starting, draining or overloaded. The function did not run: safe to retry."""


class OutcomeUnknown(PackcallError):
    """The connection broke after the call was sent. The function may have run."""


class WorkerCrashed(PackcallError):
    """The worker process died during the call. The function may have run."""


class DeadlineExceeded(PackcallError, TimeoutError):
    """The timeout passed. The function may have run."""


class Cancelled(PackcallError):
    """The call was cancelled. The function may have run."""


class ProtocolError(PackcallError):
    """The peer broke the contract."""


class RemoteError(PackcallError):
    """The function ran, and raised or returned what cannot be delivered.

    It is also an instance of the builtin exception nearest to the remote one, so `except KeyError` works.
    """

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
        return remote_error, (self.kind, self.message, self.traceback, nearest_builtin(self))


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


def nearest_builtin(error: BaseException) -> str:
    return next((base.__name__ for base in type(error).__mro__ if _BUILTINS.get(base.__name__) is base), "")


@functools.cache
def _remote_class(builtin: str) -> type[RemoteError]:
    namespace = {"__module__": "packcall", "__init__": RemoteError.__init__, "__str__": RemoteError.__str__}
    return type("RemoteError", (RemoteError, _BUILTINS[builtin]), namespace)


def remote_error(kind: str, message: str, traceback: str = "", builtin: str = "") -> RemoteError:
    return (_remote_class(builtin) if builtin in _BUILTINS else RemoteError)(kind, message, traceback)


def capture(error: BaseException) -> RemoteError:
    """Describe what user code raised, as text only: a stored traceback would keep the call's tensors alive."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frames = frames.tb_next
    traceback = "".join(tracebacks.format_exception(type(error), error, frames))
    if isinstance(error, RemoteError):
        return remote_error(error.kind, error.message, traceback, nearest_builtin(error))
    try:
        message = str(error)
    except Exception:
        message = "<the exception's __str__ failed>"
    return remote_error(type(error).__name__, message, traceback, nearest_builtin(error))


def undeliverable(error: PackcallError) -> RemoteError:
    """Restate an error about a result. Its own class would claim that the function did not run."""
    return remote_error(type(error).__name__, str(error), builtin=nearest_builtin(error))


def fresh(error: PackcallError) -> PackcallError:
    """A copy to raise. Raising an error that a frame still holds makes a cycle, which keeps tensors alive."""
    return copy.copy(error)


_OWN_MODULES = ("packcall._", "packcall_server._")

for _error_class in (PackcallError, *PackcallError.__subclasses__()):
    _error_class.__module__ = "packcall"
