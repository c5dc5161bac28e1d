"""The call that a joined batch runs as."""

from __future__ import annotations

import contextvars
import threading
import time
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from packcall import _tracing
from packcall._errors import Cancelled
from packcall_server._context import CallState

# After a caller has left, a batch may take this long, or this many times the function's longest run in all.
_GRACE_SECONDS, _GRACE_RUNS = 1.0, 2


class BatchContext(CallState):
    """A batch outlasts a caller that leaves, unless it is overdue too. That caller's rows may be what it hangs on."""

    # Whether the function may have cut its work short, so that its result is of no use.
    was_interrupted = False
    # Whether it asked for something of its caller's, in which the callers differ.
    has_asked_who = False

    def __init__(self, calls: Sequence[CallState], longest_run: float) -> None:
        super().__init__()
        deadlines = [call.deadline for call in calls]
        self.deadline = None if None in deadlines else max(filter(None, deadlines))
        self.in_place = {each for call in calls for each in call.in_place}
        self.has_callbacks = any(call.has_callbacks for call in calls)
        self._calls = calls
        self._overdue_at = time.monotonic() + _GRACE_RUNS * longest_run
        self._timer: threading.Timer | None = None
        self._withdrawals = [call.when_cancelled(self._note_departure) for call in calls]

    @property
    def time_left(self) -> float | None:
        left = super().time_left
        self.was_interrupted = self.was_interrupted or left == 0
        return left

    @property
    def cancelled(self) -> bool:
        return self.time_left == 0 or self.error is not None

    @property
    def metadata(self) -> Mapping[str, str]:  # type: ignore[override]
        first, *others = (call.metadata for call in self._calls)
        self.has_asked_who = self.has_asked_who or any(other != first for other in others)
        common = {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}
        return types.MappingProxyType(common)

    @property
    def caller(self) -> str | None:
        self.has_asked_who = self.has_asked_who or len({call.caller for call in self._calls}) > 1
        return self.caller_name

    @property
    def caller_name(self) -> str | None:
        names = {call.caller for call in self._calls}
        return names.pop() if len(names) == 1 else None

    def tokens(self) -> list[str]:
        return [token for call in reversed(self._calls) for token in call.tokens()]

    def report(self, fields: dict[str, Any]) -> None:
        for call in self._calls:
            call.report(fields)

    def named(self, name: str) -> Any:
        self.has_asked_who = self.has_asked_who or len({call.caller for call in self._calls}) > 1
        if self.has_asked_who:
            raise Cancelled("the callers of this batch differ, so each runs alone")
        return self._calls[0].named(name)

    def end(self) -> None:
        self.is_over = True
        while self._withdrawals:
            self._withdrawals.pop()()
        if self._timer is not None:
            self._timer.cancel()

    def _note_departure(self) -> None:
        if all(call.error is not None for call in self._calls):
            self.cancel(self._calls[0].error or Cancelled("every caller of the batch is gone"))
        elif self._timer is None:
            self._timer = start_timer(max(_GRACE_SECONDS, self._overdue_at - time.monotonic()), self._interrupt)

    def _interrupt(self) -> None:
        if self.error is None and not self.is_over:
            self.deadline = time.monotonic()
            self.was_interrupted = self.code_task is not None or self.worker is not None
            self.cancel(Cancelled("the batch was overdue, and one of its callers had left"))


def start_timer(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def variables_for_batch(first: contextvars.Context) -> contextvars.Context:
    """Of its first call's context, a batch has only the span. The rest, such as baggage, is that caller's own."""
    variables = contextvars.copy_context()
    if _tracing.is_active():
        from opentelemetry import context, trace

        span = first.copy().run(trace.get_current_span)
        variables.run(context.attach, trace.set_span_in_context(span, context.Context()))
    return variables
