"""Dropping calls that wait for a turn, a slot or a thread: those that would be late, and those with a newer one."""

from __future__ import annotations

import asyncio
import collections
from dataclasses import dataclass, field

from packcall._errors import PackcallError, Superseded
from packcall_server._dispatch.call import Call
from packcall_server._registry.served import Routine
from packcall_server._runners.gates import Gate
from packcall_server._runners.shedding import Overload, time_needed, too_late

# The loop rounds to milliseconds, and a deadline must not come early.
TIMER_RESOLUTION = 0.002
_REMEMBERED_SERIES = 4096


def drop(call: Call, error: PackcallError) -> bool:
    """End a call if it has not begun, and return whether that was so. It then never will."""
    if call._error is not None or call.started_at:
        return False
    if (execution := call.execution) is not None:
        if not execution.runner.withdraw(execution):
            return False
        call.execution = None
        call.users -= 1
    call.abort(error)
    return True


@dataclass
class _Line:
    """The calls of one function that have had to wait, until they end."""

    timers: dict[Call, asyncio.TimerHandle | None] = field(default_factory=dict)
    # They stay only for as long as no other wants their place.
    doubtful: set[Call] = field(default_factory=set)
    overload: Overload = field(default_factory=Overload)

    def shed(self, call: Call) -> None:
        if drop(call, too_late()):
            self.overload.note_drop()


class Shedder:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: dict[Routine, _Line] = {}

    def add(self, call: Call) -> None:
        line = self._lines.setdefault(call.callee.routine, _Line())
        line.timers[call], call.has_waited = None, True
        while line.doubtful:
            line.shed(line.doubtful.pop())
        if (timeout := call._timeout) is not None:
            self._review(call, line, timeout)

    def remove(self, call: Call) -> None:
        line, call.has_waited = self._lines[call.callee.routine], False
        line.doubtful.discard(call)
        if timer := line.timers.pop(call):
            timer.cancel()
        if not line.timers:
            del self._lines[call.callee.routine]

    def _review(self, call: Call, line: _Line, timeout: float) -> None:
        left = call.time_left
        if not left or call.started_at:
            return
        needed = time_needed(call.callee.routine.run_seconds, timeout)
        is_doubtful = left <= needed.crowded + TIMER_RESOLUTION and needed.crowded > 0
        last = next(reversed(line.timers))
        is_crowded = last is not call and not last.started_at
        if left <= needed.alone or (is_crowded and (is_doubtful or line.overload.is_better_dropped(call, last))):
            return line.shed(call)
        if is_doubtful:
            line.doubtful.add(call)
        # Runs that end meanwhile may change what is needed, so look again before that could be.
        at = needed.alone if is_doubtful else max(needed.crowded, left / 2)
        delay = max(left - at, TIMER_RESOLUTION)
        line.timers[call] = self._loop.call_later(delay, self._review, call, line, timeout)


@dataclass
class _Series:
    """One client's `latest` calls to one function."""

    # The highest rank whose arguments have arrived.
    newest: int = 0
    calls: set[Call] = field(default_factory=set)


class LatestCalls:
    def __init__(self) -> None:
        # A series outlasts its calls, since the network may hold an old one back until the newest has ended.
        self._series: collections.OrderedDict[tuple[str | None, ...], _Series] = collections.OrderedDict()

    def add(self, call: Call) -> None:
        key = _key(call)
        self._series.setdefault(key, _Series()).calls.add(call)
        self._series.move_to_end(key)
        if len(self._series) > _REMEMBERED_SERIES and not next(iter(self._series.values())).calls:
            self._series.popitem(last=False)
        elif len(self._series) > _REMEMBERED_SERIES:
            self._series.move_to_end(next(iter(self._series)))

    def arrive(self, call: Call) -> None:
        """Drop the older ones that have not begun. This one takes the place of one that waited."""
        series, rank = self._series[_key(call)], call.request.latest
        if rank < series.newest:
            raise _superseded()
        series.newest = rank
        for older in [other for other in series.calls if other.request.latest < rank]:
            if drop(older, _superseded()) and older.received_at:
                call.waits_since = older.waits_since or older.received_at

    def remove(self, call: Call) -> None:
        if (series := self._series.get(_key(call))) is not None:
            series.calls.discard(call)


def take_older_place(call: Call, gate: Gate | None) -> None:
    """At a gate, or else for a thread. A client that sends faster than the queue moves would never reach its head."""

    def may_pass(other: object) -> bool:
        if not isinstance(other, Call):
            return False
        # One client's calls to one object keep their order.
        is_ordered = other.request.ref and (other.request.lease, other.request.ref) == _key(call)[::2]
        return other._error is not None or (
            not is_ordered and (other.waits_since or other.received_at) > call.waits_since
        )

    if gate is not None:
        gate.promote(call, may_pass)
    else:
        call.execution.runner.promote(call.execution, lambda job: may_pass(getattr(job, "call", None)))


def _key(call: Call) -> tuple[str | None, ...]:
    return call.request.lease, call.request.function, call.request.ref, call.request.identity.name


def _superseded() -> Superseded:
    return Superseded("a newer call from this client took this one's place; the function did not run")
