"""Dynamic batching. A batch is whatever gathered while the last one ran, or during `batch_wait`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packcall._errors import Cancelled, PackcallError, copy_error
from packcall._io.blocking import run_now
from packcall._io.waiter import timed_out
from packcall_server._binding import trees
from packcall_server._context import CallState, CarriedError, running_call
from packcall_server._registry.served import Served
from packcall_server._runners import rows
from packcall_server._runners.batch_context import BatchContext, start_timer, variables_for_batch
from packcall_server._runners.batch_evidence import Evidence
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool
from packcall_server._runners.queue import Entrant, Gate, Queue
from packcall_server._runners.runner import Runner
from packcall_server._runners.threads import ThreadRunner

_Outcome = tuple[Any, PackcallError | None]

# A cancelled batch may take this long to return, or this many times the function's longest run.
_STUCK_SECONDS, _STUCK_RUNS = 10.0, 10
_STUCK = (
    "the call's batch hangs, perhaps on another caller's rows, and a thread cannot be stopped; "
    "have the function check current_call().cancelled, or serve it with process=True"
)


@dataclass(eq=False)
class _Member:
    call: Entrant
    function: Callable[..., Any]
    arguments: rows.Arguments
    rows: rows.Rows
    # Until when it may wait for others to join it.
    waits_until: float
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    outcome: concurrent.futures.Future[_Outcome] = field(default_factory=concurrent.futures.Future)

    def who(self) -> object:
        return self.call.caller, self.call.metadata

    def settle(self, outcome: _Outcome) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Its batch was given up as stuck.
            self.outcome.set_result(outcome)


class BatchRunner(ThreadRunner):
    """Each call is bound on a shared thread, and waits in the queue until one of our own threads takes its batch."""

    def __init__(
        self,
        pool: ThreadPool,
        loop: LoopRunner,
        queue: Queue,
        inner: Runner,
        served: Served,
        concurrency: int,
        on_batch: Callable[[str, int], None],
        is_object: Callable[[Any], bool],
    ) -> None:
        super().__init__(pool, loop)
        self._inner = inner
        self._name = served.name
        self._signature = served.routine.signature
        self._policy = served.policy
        self._on_batch = on_batch
        self._is_object = is_object
        self._threads = ThreadPool(concurrency, f"packcall-{served.name}", is_pinned=True)
        self._queue = queue
        self._changed = threading.Condition(queue.lock)
        self.batch_gate = self._gate = Gate(concurrency, batch=served.policy.batch or 1)
        self._members: dict[Entrant, _Member] = {}
        self._evidence = Evidence(served.name, served.policy.rows is not None)
        self._longest_run = self._taken_at = 0.0
        # Whether the function reads its caller's name or metadata, so that only calls with the same may join.
        self._asks_who = False

    async def invoke(
        self, call: CallState, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        assert isinstance(call, Entrant)
        arguments = (list(args), dict(sorted(kwargs.items())))
        wait = self._policy.batch_wait if call.time_left is None else min(self._policy.batch_wait, call.time_left / 2)
        if call.waits_since:  # Or a client that replaces its call within each wait would never have one run.
            wait -= time.perf_counter() - call.waits_since
        member = _Member(call, function, arguments, self._describe(call, arguments), time.monotonic() + wait)
        with self._changed:
            self._members[call] = member
            self._queue.enter(call, (self._gate,))
            if call.dropped_for is not None:
                # It was replaced while it was bound. It may still run first, since the next may fare the same.
                member.waits_until = 0
                if len(self._gate.line) > 1 or self._gate.is_full() or self._taken_at > call.received_at:
                    self._queue.drop(call, call.dropped_for)
            self._changed.notify_all()
        withdraw = call.when_cancelled(lambda: self._leave(member))
        self._threads.submit(self._run_next)
        result, error = await self.wait(member.outcome, call)
        withdraw()
        if error is not None:
            raise CarriedError(copy_error(error))
        return result

    def close(self) -> None:
        self._threads.close()
        self._inner.close()

    def _describe(self, call: CallState, arguments: rows.Arguments) -> rows.Rows:
        names, named = self._policy.rows, []
        for path, value in rows.each_argument(arguments) if names else ():
            parameter = self._signature.parameter_at(path[1])
            if {path[1], parameter and parameter.name}.isdisjoint(names or ()):
                continue
            named.append(path)
            if self._inner.is_remote and isinstance(value, list) and parameter and parameter.converter.tensor_spec():
                # The worker makes the array, and would choose one dtype for the lists of all the callers.
                return rows.Rows({path: 0}, 0)
        return rows.describe(arguments, named if names else None, call.stored_id)

    def _leave(self, member: _Member) -> None:
        with self._changed:
            if self._members.get(member.call) is member:
                del self._members[member.call]
                self._queue.step_out(member.call)
                member.settle((None, member.call.error))
                self._changed.notify_all()

    def _take_batch(self) -> list[_Member]:
        with self._changed:
            self._queue.shed(self._gate)
            while True:
                batch, may_grow = self._first_batch(
                    [self._members[call] for call in self._gate.line if call.error is None]
                )
                wait = min(member.waits_until for member in batch) - time.monotonic() if may_grow else 0
                if wait <= 0:
                    break
                self._changed.wait(wait)
            for member in batch:
                self._queue.step_out(member.call)
                del self._members[member.call]
                member.call.begin()
                self._taken_at = time.perf_counter()
            for member in batch[1:]:  # The first holds the slot for as long as any of them runs.
                member.call.callers += (batch[0].call,)
            self._gate.inside.update(member.call for member in batch[:1])
            self._changed.notify_all()
            return batch

    def _first_batch(self, waiting: list[_Member]) -> tuple[list[_Member], bool]:
        """The call that has waited longest, with those that can join it, and whether it could still grow."""
        batch = waiting[:1]
        if not batch or batch[0].call.runs_once or not self._evidence.may_join(batch[0].rows):
            return batch, False
        room, is_crowded = (self._policy.batch or 0) - batch[0].rows.count, False
        for member in (each for each in waiting[1:] if not each.call.runs_once):
            if member.rows.key == batch[0].rows.key and not (self._asks_who and member.who() != batch[0].who()):
                is_crowded = is_crowded or member.rows.count > room
                if member.rows.count <= room:
                    batch.append(member)
                    room -= member.rows.count
        return batch, room > 0 and not is_crowded

    def _run_next(self) -> None:
        if not (batch := self._take_batch()):
            return
        give_up = functools.partial(self._give_up, batch, self._threads.replacer())
        try:
            if len(batch) > 1:
                # One caller's bad input must not fail the others, so after any failure each runs alone.
                with contextlib.suppress(BaseException):
                    self._run_together(batch, give_up)
            for member in batch:
                if not member.outcome.done():
                    member.settle(self._run_alone(member, give_up))
        finally:
            with self._changed:
                self._gate.inside.discard(batch[0].call)

    def _give_up(self, batch: list[_Member], replace_thread: Callable[[], bool]) -> None:
        with self._changed:
            if is_replaced := replace_thread():
                self._gate.inside.discard(batch[0].call)
        for member in batch:
            # If its thread cannot be replaced, one whose caller has left stays, so that health sees it.
            if is_replaced or member.call.error is None:
                member.settle((None, Cancelled(_STUCK)))

    def _run_together(self, batch: list[_Member], give_up: Callable[[], None]) -> None:
        """Settle the members, unless the result cannot be trusted."""
        first, last, evidence = batch[0], batch[-1], self._evidence
        counts = [member.rows.count for member in batch]
        result = self._run_joined(batch, sum(counts), give_up)
        layout = rows.layout(result, sum(counts), self._policy.rows is not None, self._is_object)
        if layout is None:
            return evidence.warn_of_result()
        pieces = rows.split(result, [path for path, _ in layout], counts, self._is_object)
        evidence.note(first.rows, layout, sum(counts))
        if not evidence.trusts_lengths(first.rows, first.arguments, layout, sum(counts)):
            last.settle(outcome := self._run_alone(last, give_up))
            if outcome[1] is not None:
                return None
        if evidence.may_join(first.rows):
            for member, piece in zip(batch, pieces, strict=True):
                member.settle((piece, None))
        return None

    def _run_joined(self, batch: list[_Member], count: int, give_up: Callable[[], None]) -> Any:
        def is_stored(value: Any) -> bool:
            return any(call.stored_id(value) is not None for call in with_refs)

        first, with_refs = (
            batch[0],
            [member.call for member in batch if member.call.in_place or member.call.named_parts],
        )
        arguments = rows.join([member.arguments for member in batch], list(first.rows.lengths), is_stored)
        context = BatchContext([member.call for member in batch], self._longest_run)
        try:
            result = self._run(batch, context, variables_for_batch(first.variables), arguments, count, give_up)
        finally:
            context.end()
            self._asks_who = self._asks_who or context.has_asked_who
        if context.was_interrupted or context.has_asked_who:
            raise Cancelled("the batch's result is not what each call would get alone")
        return result

    def _run_alone(self, member: _Member, give_up: Callable[[], None]) -> _Outcome:
        call, count = member.call, member.rows.count
        if call.cancelled:
            return None, call.error or timed_out()
        try:
            result = self._run([member], call, member.variables.copy(), member.arguments, count, give_up)
            if not call.cancelled:
                layout = rows.layout(result, count, self._policy.rows is not None, self._is_object)
                self._evidence.note_alone(member.rows, layout)
            return trees.copy_arrays(result, self._is_object), None
        except CarriedError as carried:
            return None, copy_error(carried.error)
        except BaseException as error:
            return None, self._signature.capture(error, *member.arguments)

    def _run(
        self,
        members: list[_Member],
        context: CallState,
        variables: contextvars.Context,
        arguments: rows.Arguments,
        count: int,
        give_up: Callable[[], None],
    ) -> Any:
        self._on_batch(self._name, count)
        variables.run(running_call.set, context)
        context.code_thread = threading.get_ident()
        for member in members:
            member.call.code_thread, member.call.runs_in = context.code_thread, context
        timers, patience = [], max(_STUCK_SECONDS, _STUCK_RUNS * self._longest_run)
        withdraw = context.when_cancelled(lambda: timers.append(start_timer(patience, give_up)))
        started_at = time.monotonic()
        try:
            result = variables.run(run_now, self._inner.invoke(context, members[0].function, *arguments))
        finally:
            withdraw()
            for timer in timers:
                timer.cancel()
            for member in members:
                member.call.runs_in = None
        if context.error is None:
            self._longest_run = max(self._longest_run, time.monotonic() - started_at)
        return result
