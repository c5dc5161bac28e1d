"""Refusing a call that waits for a generator which waits for that call's own caller to read on."""

from __future__ import annotations

import time
from collections.abc import Collection

from packcall._errors import BadArgument
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.waiting import drop

# Credit may be on its way, or another thread about to read.
_LEAST_PAUSE_SECONDS = 0.25


def refuse_deadlocked(at_gates: Collection[Call], calls: Collection[Call]) -> None:
    long_ago = time.perf_counter() - _LEAST_PAUSE_SECONDS
    readers = [
        call for call in at_gates if call.request.reading and call._error is None and call.received_at < long_ago
    ]
    if not readers:
        return
    running = {(call.request.lease, call.request.number): call for call in calls if call.execution is not None}
    # For each waiting call, those that cannot end before it does.
    holds_up: dict[Call, set[object]] = {call: {call, *call.callers} for call in at_gates if call._error is None}
    for call in readers:
        for number, credit in {each.number: each.credit for each in call.request.reading}.items():
            generator = running.get((call.request.lease, number))
            if generator is not None and generator.execution.is_paused(long_ago, credit):
                holds_up[call].add(generator)
    stuck = _stuck(holds_up)
    for call in sorted(stuck.intersection(readers), key=lambda call: -call.received_at):
        # One that only stands behind a deadlock will run once that is broken.
        if call in stuck and call not in _stuck({**holds_up, call: {call, *call.callers}}):
            why = "it is busy with a generator that this caller is reading, and which waits to be read on"
            advice = "finish or close the iterator first, or use submit and take the result after that"
            drop(call, BadArgument(f"{call.callee.label} would deadlock: {why}; {advice}"))
            del holds_up[call]
            stuck = _stuck(holds_up)


def _stuck(holds_up: dict[Call, set[object]]) -> set[Call]:
    """The calls at whose gate everyone inside is held up by one of these same calls."""
    stuck = set(holds_up)
    while True:
        held_up = set().union(*(holds_up[call] for call in stuck))
        free = {
            call for call in stuck if call in call.gates[-1].inside or not held_up.issuperset(call.gates[-1].inside)
        }
        if not free:
            return stuck
        stuck -= free
