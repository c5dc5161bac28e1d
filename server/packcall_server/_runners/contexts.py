"""Context variables, of which no call may see another's."""

from __future__ import annotations

import contextvars
import decimal
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")

# Settings that `decimal` and NumPy describe as a thread's, and keep in context variables.
_DECIMAL = ("current_context", "decimal_context")
_THREAD_STATE = frozenset((*_DECIMAL, "numpy.ufunc.extobj", "format_options"))


def keep_thread_state(finished: contextvars.Context, kept: contextvars.Context) -> None:
    """A pinned thread's next call finds these as the last one left them, as it does grad mode."""
    for variable, value in finished.items():
        if variable.name in _THREAD_STATE:
            kept.run(variable.set, value)


def copier(origin: contextvars.Context) -> Callable[[], contextvars.Context]:
    """What makes copies of `origin` that share nothing. `decimal` changes its settings in place."""
    if not any(variable.name in _DECIMAL for variable in origin):
        return origin.copy
    settings = origin.run(decimal.getcontext).copy()

    def copy() -> contextvars.Context:
        context = origin.copy()
        context.run(decimal.setcontext, settings.copy())
        return context

    return copy


@types.coroutine
def run_in(context: contextvars.Context, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `work` in a context of its own, without the cost of a task."""
    step: Callable[[Any], Any] = work.send
    sent: Any = None
    while True:
        try:
            awaited = context.run(step, sent)
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            sent = None  # An exception that this frame held would be in a cycle.
        try:
            step, sent = work.send, (yield awaited)
        except BaseException as error:
            step, sent = work.throw, error
