"""The call that a joined batch runs as."""

from __future__ import annotations

import contextvars
import threading
import time
import types
from collections.abc import Callable, Mapping, Sequence

from packcall import _tracing
from packcall._errors import Cancelled
from packcall_server._context import CallContext

# After a caller has left, a batch may take this long, or this many times the function's longest run in all.
_GRACE_SECONDS, _GRACE_RUNS = 1.0, 2
# The same for how long a cancelled batch may take to return.
_STUCK_SECONDS, _STUCK_RUNS = 10.0, 10


class BatchContext(CallContext):
    """A batch outlasts a caller that leaves, unless it is overdue too. That caller's rows may be what it hangs on."""

    # Whether the function may have cut its work short, so that its result is of no use.
    was_interrupted = False
    # Whether it asked for something of its caller's, in which the callers differ.
    has_asked_who = False

    def __init__(self, calls: Sequence[CallContext], longest_run: float, on_stuck: Callable[[], None]) -> None:
        deadlines = [call._deadline for call in calls]
        super().__init__(None if None in deadlines else max(filter(None, deadlines)))
        self._in_place = {each for call in calls for each in call._in_place}
        self._has_callbacks = any(call._has_callbacks for call in calls)
        self._output = calls[0]._output if len(calls) == 1 else None
        self._calls = calls
        self._longest_run = longest_run
        self._on_stuck = on_stuck
        self._started_at = time.monotonic()
        self._ended = threading.Event()
        self._watch_once = threading.Lock()
        self._withdrawals = [call._when_cancelled(self._note_departure) for call in calls]

    @property
    def time_left(self) -> float | None:
        left = super().time_left
        self.was_interrupted = self.was_interrupted or left == 0
        return left

    @property
    def cancelled(self) -> bool:
        return self.time_left == 0 or self._error is not None

    @property
    def metadata(self) -> Mapping[str, str]:  # type: ignore[override]
        first, *others = (call.metadata for call in self._calls)
        self.has_asked_who = self.has_asked_who or any(other != first for other in others)
        common = {name: text for name, text in first.items() if all(other.get(name) == text for other in others)}
        return types.MappingProxyType(common)

    @property
    def caller(self) -> str | None:
        self.has_asked_who = self.has_asked_who or len({call.caller for call in self._calls}) > 1
        return self._caller_name

    @property
    def _caller_name(self) -> str | None:
        names = {call.caller for call in self._calls}
        return names.pop() if len(names) == 1 else None

    def end(self) -> None:
        self._ended.set()
        while self._withdrawals:
            self._withdrawals.pop()()

    def _note_departure(self) -> None:
        if all(call._error is not None for call in self._calls):
            self._cancel(self._calls[0]._error or Cancelled("every caller of the batch is gone"))
        if self._watch_once.acquire(blocking=False):
            threading.Thread(target=self._watch, name="packcall-batch-watch", daemon=True).start()

    def _watch(self) -> None:
        elapsed = time.monotonic() - self._started_at
        if self._ended.wait(max(_GRACE_SECONDS, _GRACE_RUNS * self._longest_run - elapsed)):
            return
        if self._error is None:
            self._deadline = time.monotonic()
            self.was_interrupted = bool(self._on_cancel)
            self._cancel(Cancelled("the batch was overdue, and one of its callers had left"))
        if not self._ended.wait(max(_STUCK_SECONDS, _STUCK_RUNS * self._longest_run)):
            self._on_stuck()


def variables_for_batch(first: contextvars.Context) -> contextvars.Context:
    """Of its first call's context, a batch has only the span. The rest, such as baggage, is that caller's own."""
    variables = contextvars.copy_context()
    if _tracing.is_active():
        from opentelemetry import context, trace

        span = first.copy().run(trace.get_current_span)
        variables.run(context.attach, trace.set_span_in_context(span, context.Context()))
    return variables
