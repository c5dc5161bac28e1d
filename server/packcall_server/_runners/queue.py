"""The one queue. A call that cannot run yet waits here: for its object's turn, a slot, a thread's place or a batch.

So `latest`, shedding, the limit on waiting calls and the refusal of deadlocks are written once. One lock guards it all.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from packcall._errors import BadArgument, PackcallError, Unavailable, refused
from packcall._protocol import names
from packcall.v1.exchange_pb2 import OpenIteration
from packcall_server._context import CallState
from packcall_server._registry.run_times import RunTimes, too_late

# A thread that wants its place back may hold a lock for which all the others wait. If none of them has moved for this
# long, it goes on without a place. Each further one waits four times as long.
_STANDSTILL_SECONDS = 3.0


class Gate:
    """Bounds how many are inside an object, a function, a class or the shared threads.

    Those in a gate of threads leave it while they wait for others. A gate with a `batch` size lets nobody in by itself:
    its runner takes calls from the line.
    """

    __slots__ = ("batch", "inside", "is_for_threads", "line", "moved_at", "places")

    def __init__(self, places: int, *, is_for_threads: bool = False, batch: int = 0) -> None:
        self.places, self.is_for_threads, self.batch = places, is_for_threads, batch
        self.inside: set[Entrant] = set()
        self.line: list[Entrant] = []
        self.moved_at = 0.0

    def is_full(self) -> bool:
        return len(self.inside) >= self.places


class Entrant(CallState):
    """A call, or an object's `close`, as the queue sees it."""

    label = ""
    # The gates that it is in, the one at which it waits, and those after that.
    gates: list[Gate]
    waits_at: Gate | None = None
    gates_ahead: Sequence[Gate] = ()
    # Called under the lock when it has passed the gates that it waited for.
    on_entry: Callable[[], object] | None = None
    # From then on it is never dropped, and does not count as waiting.
    has_run = False
    started_at = 0.0
    # It has a key, so it joins no batch, which may run twice.
    runs_once = False
    # The batch that it is running in.
    runs_in: CallState | None = None
    # That by which it may be shed, and what says how long it would take.
    timeout: float | None = None
    run_times: RunTimes
    # The calls that wait for this one, through callbacks or calls of their own.
    callers: tuple[Entrant, ...] = ()
    # Since when it has waited, and since when the older calls did whose place it takes.
    received_at = waits_since = 0.0
    # Why it was to be dropped, at a moment when it stood in no line.
    dropped_for: PackcallError | None = None
    # Those with the same keep their order.
    order: object = None
    # The generators that its caller will not read on until it has ended.
    reading: Sequence[OpenIteration] = ()
    is_excused = False

    def begin(self) -> None:
        if not self.has_run:
            self.has_run, self.started_at = True, time.perf_counter()

    def abort(self, error: PackcallError) -> None:
        self.cancel(error)


class Queue:
    """Hold `lock` for all but `come_back`."""

    def __init__(self, most_waiting: int) -> None:
        self.lock = threading.RLock()
        # Those in a line that have not run.
        self.waiting: set[Entrant] = set()
        self._most_waiting = most_waiting

    def enter(self, call: Entrant, gates: Sequence[Gate]) -> bool:
        """Return whether it is through. If not, it gets `on_entry` or `abort` later."""
        for gate in gates:
            if len(gate.inside) >= gate.places or gate.batch:
                call.gates_ahead = gates[gates.index(gate) + 1 :]
                self._join(call, gate)
                return False
            gate.inside.add(call)
            call.gates.append(gate)
        return True

    def leave(self, call: Entrant, gate: Gate) -> None:
        call.gates.remove(gate)
        gate.inside.remove(call)
        if gate.line:
            self.let_in(gate)

    def let_in(self, gate: Gate) -> None:
        while gate.line and len(gate.inside) < gate.places and not gate.batch:
            following = gate.line[0]
            if not self._shed(gate, 0):
                self.step_out(following)
                gate.moved_at = time.monotonic()
                if self.enter(following, (gate, *following.gates_ahead)):
                    on_entry, following.on_entry = following.on_entry, None
                    assert on_entry is not None
                    on_entry()

    def step_out(self, call: Entrant) -> None:
        """Of the line that it is in, if any."""
        if (gate := call.waits_at) is not None:
            gate.line.remove(call)
            self.waiting.discard(call)
            call.waits_at = None

    def drop(self, call: Entrant, error: PackcallError) -> bool:
        """End a call that waits to begin, and return whether it did. It then never will."""
        if call.error is not None or call.has_run:
            return False
        if call.received_at and call.waits_at is None:
            call.dropped_for = error
            return False
        self.step_out(call)
        call.abort(error)
        return True

    def check_room(self, gates: Sequence[Gate | None]) -> None:
        """For a call that would pass these."""
        if len(self.waiting) >= self._most_waiting and any(gate and gate.is_full() for gate in gates):
            raise self._busy()

    def shed(self, gate: Gate) -> None:
        for place in reversed(range(len(gate.line))):
            self._shed(gate, place)

    def come_back(self, call: Entrant, gate: Gate, *, is_first: bool) -> None:
        """Block until a thread that stepped aside has its place again."""
        entered, asked_at = threading.Event(), time.monotonic()
        with self.lock:
            if not (gate.is_full() and call.is_excused) and self.enter(call, (gate,)):
                return
            call.on_entry = entered.set
            if is_first and call.waits_at is gate:
                gate.line.remove(call)
                gate.line.insert(0, call)
        while not (call.is_excused or entered.wait(_STANDSTILL_SECONDS / 3)):
            patience = _STANDSTILL_SECONDS * 4 ** max(0, len(gate.inside) - gate.places)
            call.is_excused = call.waits_at is None or time.monotonic() - max(asked_at, gate.moved_at) >= patience
        with self.lock:
            if gate not in call.gates:
                self.step_out(call)
                call.on_entry = None
                gate.inside.add(call)
                call.gates.append(gate)

    def refuse_deadlocked(
        self, suspects: Collection[Entrant], paused_for: Callable[[Entrant], Iterator[Entrant]]
    ) -> None:
        """Drop the suspects that wait for what waits for them: a caller of theirs, or a generator that is paused."""
        in_line = [call for call in self.waiting if call.error is None]
        holds_up = {call: {call, *call.callers, *paused_for(call)} for call in in_line}
        for call in sorted(_stuck(holds_up).intersection(suspects), key=lambda call: -call.received_at):
            # One that only stands behind a deadlock will run once that is broken.
            if call not in _stuck(holds_up) or call in _stuck({**holds_up, call: {call}}):
                continue
            why = "it is busy with a call that is waiting for this very callback or call"
            if any(paused_for(call)):
                why = "it is busy with a generator that this caller is reading, and which waits to be read on"
                why += "; finish or close the iterator first, or use submit and take the result after that"
            self.drop(call, refused(BadArgument(f"{call.label} would deadlock: {why}"), names.DEADLOCK))
            del holds_up[call]

    def _join(self, call: Entrant, gate: Gate) -> None:
        place = len(gate.line)
        # A client that sends `latest` calls faster than the line moves would never reach its head.
        while call.waits_since and place and _may_pass(call, gate.line[place - 1]):
            place -= 1
        gate.line.insert(place, call)
        call.waits_at = gate
        if call.has_run and not gate.batch:
            return
        is_crowded = len(self.waiting) >= self._most_waiting and not call.waits_since
        self.waiting.add(call)
        if is_crowded:
            self.drop(call, self._busy())
        elif call.callers:
            self.refuse_deadlocked([call], lambda call: iter(()))

    def _shed(self, gate: Gate, place: int) -> bool:
        """Drop the call at this place in the line if it can no longer finish in its time."""
        call = gate.line[place]
        if call.timeout is None or call.has_run:
            return False
        is_crowded = len(gate.line) - place > (gate.batch or 1)
        last = gate.line[-1] if is_crowded else None
        return call.run_times.is_too_late(call, call.timeout, last) and self.drop(call, too_late())

    def _busy(self) -> Unavailable:
        why = f"the server is busy: {self._most_waiting} calls are waiting, its --max-queued-calls; try again"
        return refused(Unavailable(why), names.BUSY)


def _may_pass(call: Entrant, other: Entrant) -> bool:
    is_ordered = other.order is not None and other.order == call.order
    return other.error is not None or (not is_ordered and (other.waits_since or other.received_at) > call.waits_since)


def _stuck(holds_up: dict[Entrant, set[Entrant]]) -> set[Entrant]:
    """The calls at whose gate everyone inside is held up by one of these same calls."""
    stuck = {call for call in holds_up if (gate := call.waits_at) and gate.is_full() and not gate.is_for_threads}
    while True:
        held_up = set().union(*(holds_up[call] for call in stuck))
        free = {call for call in stuck if call.waits_at and not held_up.issuperset(call.waits_at.inside)}
        if not free:
            return stuck
        stuck -= free
