"""What a running function can learn about its call."""

from __future__ import annotations

import contextvars
import time
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

from packcall._errors import PackcallError
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._hosting.output import CallOutput


class CallContext:
    def __init__(self, deadline: float | None = None) -> None:
        self._deadline = deadline
        self._error: PackcallError | None = None
        self._on_cancel: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        """Whether the caller has stopped waiting: it cancelled, its timeout passed, or it is gone."""
        return self._error is not None or self.time_left == 0

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller's timeout, or None if it has none."""
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    @property
    def caller(self) -> str | None:
        """The caller's name in the server's access file, or None."""
        return self._caller_name

    # What the caller gave to `options(metadata=)`.
    metadata: Mapping[str, str] = types.MappingProxyType({})

    # The ids of what came out of refs. Such a tensor must reach the function as the same memory.
    _in_place: Collection[int] = ()
    _has_callbacks = False
    # Set if its caller has asked for what it prints and logs.
    _output: CallOutput | None = None
    _is_in_forked_child = False
    # In a worker process, the name of its server's caller.
    _on_behalf_of = ""
    # The process that it was sent on to.
    _worker: Any = None
    # By the id of each copy that an annotation made of a stored value: that copy, and the value.
    _originals: Mapping[int, tuple[object, object]] = {}

    @property
    def _timeout(self) -> float | None:
        return None

    @property
    def _identity(self) -> Identity:
        return ANYONE

    @property
    def _caller_name(self) -> str | None:
        """For packcall's own use: a batch takes note when its function reads `caller`."""
        return self._on_behalf_of or self._identity.name

    def _stored_id(self, value: object) -> int | None:
        """The id of the stored value that this is, or was converted from."""
        if id(value) in self._originals:
            return id(self._originals[id(value)][1])
        return id(value) if id(value) in self._in_place else None

    def _when_cancelled(self, action: Callable[[], object]) -> Callable[[], None]:
        """Run `action` on cancellation, possibly twice and on any thread. Return what withdraws it."""
        self._on_cancel.append(action)
        if self._error is not None:
            action()
        return lambda: self._on_cancel.remove(action)

    def _cancel(self, error: PackcallError) -> None:
        if self._error is None:
            self._error = error
            for action in self._on_cancel.copy():
                action()


class CarriedError(BaseException):
    """Carries an error of packcall's own through a function's frames, so that it is not taken for the function's."""

    def __init__(self, error: PackcallError) -> None:
        self.error = error


running_call: contextvars.ContextVar[CallContext] = contextvars.ContextVar("packcall_running_call")
_OUTSIDE_A_CALL = CallContext()


def current_call() -> CallContext:
    """Return the call that this code is running for. Outside a call, it is never cancelled and has no timeout."""
    return running_call.get(_OUTSIDE_A_CALL)


def current_output() -> CallOutput | None:
    call = current_call()
    return None if call._is_in_forked_child else call._output
