"""What a running function can learn about its call, and the state behind that."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, cast

from packcall._errors import PackcallError, copy_error
from packcall._io.waiter import enclosing_call, timed_out
from packcall_server._access.identity import ANYONE, Identity

if TYPE_CHECKING:
    from packcall_server._hosting.output import CallOutput

_NEAR_DEADLINE_SECONDS = 0.1


class CallState:
    """What users' code runs for: a call, a batch of them, or an object's `close`."""

    # By the monotonic clock.
    deadline: float | None = None
    # Why nobody waits for it any more.
    error: PackcallError | None = None
    identity: Identity = ANYONE
    # In a worker process, the name of its server's caller.
    on_behalf_of = ""
    metadata: Mapping[str, str] = types.MappingProxyType({})
    # Set if its caller has asked for what it prints and logs.
    output: CallOutput | None = None
    has_callbacks = is_in_forked_child = False
    # Set once its function has returned.
    is_over = False

    # The ids of what came out of refs. Such a tensor must reach the function as the same memory.
    in_place: Collection[int] = ()
    # By the id of each copy that an annotation made of a stored value: that copy, and the value.
    originals: Mapping[int, tuple[object, object]] = {}
    # By the id of each tensor of a named value: that tensor, and what stands for it in any call.
    named_parts: Mapping[int, tuple[object, Hashable]] = {}

    # Where its function is, for an operator to see.
    code_thread = task_thread = 0
    code_task: asyncio.Task[Any] | None = None
    worker: Any = None

    def __init__(self) -> None:
        self.on_cancel: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        return self.error is not None or self.time_left == 0

    @property
    def time_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())

    @property
    def is_at_deadline(self) -> bool:
        """A caller hangs up at its own deadline, which is a little before ours."""
        return self.deadline is not None and self.deadline - time.monotonic() < _NEAR_DEADLINE_SECONDS

    @property
    def caller(self) -> str | None:
        return self.caller_name

    @property
    def caller_name(self) -> str | None:
        """For packcall's own use: a batch takes note when its function reads `caller`."""
        return self.on_behalf_of or self.identity.name

    def check_wanted(self) -> None:
        if self.cancelled:
            raise copy_error(self.error or timed_out())

    def stored_id(self, value: object) -> Hashable | None:
        """What stands for the stored value that this is, or was converted from."""
        key = id(self.originals[id(value)][1]) if id(value) in self.originals else id(value)
        if key in self.named_parts:
            return self.named_parts[key][1]
        return key if key in self.in_place else None

    def when_cancelled(self, action: Callable[[], object]) -> Callable[[], None]:
        """Run `action` on cancellation, possibly twice and on any thread. Return what withdraws it."""
        self.on_cancel.append(action)
        if self.error is not None:
            action()
        return lambda: self.on_cancel.remove(action)

    def cancel(self, error: PackcallError) -> None:
        if self.error is None:
            self.error = error
            for action in self.on_cancel.copy():
                action()

    def stepping_aside(self) -> contextlib.AbstractContextManager[None]:
        """While this thread only waits, let another call have its place. Hold no lock as the block ends."""
        return contextlib.nullcontext()

    def count_nested(self, change: int) -> None:
        """A call that it has made on an event loop has begun, or has ended."""

    def is_here(self) -> bool:
        """Whether this is its function's own thread or task."""
        if threading.get_ident() == self.task_thread:
            return self.code_task is not None and self.code_task is asyncio.current_task()
        return threading.get_ident() == self.code_thread

    def chain(self, blocks: bool) -> str:
        """The `caller` of a call that is made now. Only for its own thread's, or task's, does this one surely wait."""
        is_own = self.code_thread == threading.get_ident() if blocks else self.code_task is asyncio.current_task()
        return " ".join(self.tokens()) if is_own else ""

    def tokens(self) -> list[str]:
        """Of this call and those that wait for it."""
        return []

    def report(self, fields: dict[str, Any]) -> None:
        pass

    def named(self, name: str) -> Any:
        raise RuntimeError("current_call().named() works only inside a served call")


class CallContext:
    """The call that a function is running for. Any thread that is given this may use it."""

    def __init__(self, state: CallState) -> None:
        self._state = state

    @property
    def cancelled(self) -> bool:
        """Whether the caller has stopped waiting: it cancelled, its timeout passed, or it is gone."""
        return self._state.cancelled

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller's timeout, or None if it has none."""
        return self._state.time_left

    @property
    def caller(self) -> str | None:
        """The caller's name in the server's access file, or None."""
        return self._state.caller

    @property
    def metadata(self) -> Mapping[str, str]:
        """What the caller gave to `options(metadata=)`."""
        return self._state.metadata

    def report(self, /, **fields: Any) -> None:
        """Give the caller, or whoever watches the job, the newest progress: at most 16 KiB. It never waits for them."""
        self._state.report(fields)

    def named(self, name: str) -> Any:
        """Return a named value of this server's own, with the caller's rights."""
        return self._state.named(name)


class CarriedError(BaseException):
    """Carries an error of packcall's own through a function's frames, so that it is not taken for the function's."""

    def __init__(self, error: PackcallError) -> None:
        self.error = error


# A client reads it too: a call that is made inside this one belongs to it.
running_call = cast("contextvars.ContextVar[CallState]", enclosing_call)
_OUTSIDE_A_CALL = CallState()


def current_state() -> CallState:
    return running_call.get(_OUTSIDE_A_CALL)


def current_call() -> CallContext:
    """Return the call that this code is running for. Outside a call, it is never cancelled and has no timeout."""
    return CallContext(current_state())


def current_output() -> CallOutput | None:
    """A task or thread that a call starts may go on to work for others. Callers with names are not to hear of that."""
    call = current_state()
    if call.output is None or call.is_in_forked_child or (call.caller_name is not None and not call.is_here()):
        return None
    return call.output
