"""Dynamic batching. A batch is whatever gathered while the last one ran, or during `batch_wait`."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packcall._errors import BadArgument, Cancelled, PackcallError, copy_error
from packcall._io.blocking import run_now
from packcall._io.waiter import timed_out
from packcall_server._binding import trees
from packcall_server._context import CallContext, CarriedError, running_call
from packcall_server._registry.served import Served
from packcall_server._runners import rows
from packcall_server._runners.batch_context import BatchContext, variables_for_batch
from packcall_server._runners.batch_evidence import Evidence
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool
from packcall_server._runners.runner import Job, Runner
from packcall_server._runners.shedding import Overload, is_too_late, too_late
from packcall_server._runners.threads import ThreadRunner

_Outcome = tuple[Any, PackcallError | None]

_STUCK = (
    "the call's batch hangs, perhaps on another caller's rows, and a thread cannot be stopped; "
    "have the function check current_call().cancelled, or serve it with process=True"
)


@dataclass(eq=False)
class _Member:
    call: CallContext
    function: Callable[..., Any]
    arguments: rows.Arguments
    rows: rows.Rows
    # Until when it may wait for others to join it.
    waits_until: float
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    outcome: concurrent.futures.Future[_Outcome] = field(default_factory=concurrent.futures.Future)

    def who(self) -> object:
        return getattr(self.call, "caller", None), self.call.metadata

    def settle(self, outcome: _Outcome) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Its batch was given up as stuck.
            self.outcome.set_result(outcome)


class BatchRunner(ThreadRunner):
    """Each call is bound on a shared thread, and waits there while one of our own threads runs its batch."""

    def __init__(
        self,
        pool: ThreadPool,
        loop: LoopRunner,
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
        self._changed = threading.Condition()
        self._waiting: list[_Member] = []
        self._concurrency = concurrency
        self._running: set[CallContext] = set()
        self._evidence = Evidence(served.name, served.policy.rows is not None)
        self._longest_run = 0.0
        self._overload = Overload()
        self._run_seconds: collections.deque[float] = collections.deque(maxlen=32)
        # Whether the function reads its caller's name or metadata, so that only calls with the same may join.
        self._asks_who = False

    async def invoke(
        self, call: CallContext, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if len(self._running.intersection(getattr(call, "callers", ()))) >= self._concurrency:
            why = "it is busy with a call that is waiting for this very callback"
            raise CarriedError(BadArgument(f"{self._name} would deadlock: {why}"))
        arguments = (list(args), dict(sorted(kwargs.items())))
        wait = self._policy.batch_wait if call.time_left is None else min(self._policy.batch_wait, call.time_left / 2)
        member = _Member(call, function, arguments, self._describe(call, arguments), time.monotonic() + wait)
        with self._changed:
            self._waiting.append(member)
            self._changed.notify_all()
        withdraw = call._when_cancelled(lambda: self._leave(member))
        self._threads.submit(self._run_next)
        result, error = await self.wait(member.outcome)
        withdraw()
        if error is not None:
            raise CarriedError(copy_error(error))
        return result

    def is_full(self) -> bool:
        return self._threads.is_full() or super().is_full()

    def is_stuck(self, is_deserted: Callable[[Job], bool]) -> bool:
        return sum(context._error is not None for context in self._running.copy()) >= self._concurrency

    def backlog(self) -> int:
        return len(self._waiting)

    def close(self) -> None:
        self._threads.close()
        self._inner.close()

    def _describe(self, call: CallContext, arguments: rows.Arguments) -> rows.Rows:
        names, named = self._policy.rows, []
        for path, value in rows.each_argument(arguments) if names else ():
            parameter = self._signature.parameter_at(path[1])
            if {path[1], parameter and parameter.name}.isdisjoint(names or ()):
                continue
            named.append(path)
            if self._inner.is_remote and isinstance(value, list) and parameter and parameter.converter.tensor_spec():
                # The worker makes the array, and would choose one dtype for the lists of all the callers.
                return rows.Rows({path: 0}, 0)
        return rows.describe(arguments, named if names else None, call._stored_id)

    def _leave(self, member: _Member) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._waiting.remove(member)
            member.settle((None, Cancelled("the call was cancelled before its batch ran")))
            self._changed.notify_all()

    def _take_batch(self) -> list[_Member]:
        with self._changed:
            self._shed()
            while True:
                batch, may_grow = self._first_batch()
                wait = min(member.waits_until for member in batch) - time.monotonic() if may_grow else 0
                if wait <= 0:
                    taken = set(batch)
                    self._waiting = [member for member in self._waiting if member not in taken]
                    self._changed.notify_all()
                    return batch
                self._changed.wait(wait)

    def _shed(self) -> None:
        """Drop those that have waited too long. It is crowded if the rest fill a batch without them."""
        rows_behind, kept = sum(member.rows.count or 1 for member in self._waiting), []
        for member in self._waiting:
            rows_behind -= member.rows.count or 1
            is_crowded = rows_behind >= (self._policy.batch or 1)
            if is_too_late(member.call, self._run_seconds, is_crowded=is_crowded) or (
                is_crowded and self._overload.is_better_dropped(member.call, self._waiting[-1].call)
            ):
                self._overload.note_drop()
                member.settle((None, too_late()))
            else:
                kept.append(member)
        self._waiting = kept

    def _first_batch(self) -> tuple[list[_Member], bool]:
        """The call that has waited longest, with those that can join it, and whether it could still grow."""
        batch = self._waiting[:1]
        if not batch or not self._evidence.may_join(batch[0].rows):
            return batch, False
        room, is_crowded = (self._policy.batch or 0) - batch[0].rows.count, False
        for member in self._waiting[1:]:
            if member.rows.key == batch[0].rows.key and not (self._asks_who and member.who() != batch[0].who()):
                is_crowded = is_crowded or member.rows.count > room
                if member.rows.count <= room:
                    batch.append(member)
                    room -= member.rows.count
        return batch, room > 0 and not is_crowded

    async def _run_next(self) -> None:
        batch = self._take_batch()
        if len(batch) > 1:
            # One caller's bad input must not fail the others, so after any failure each runs alone.
            with contextlib.suppress(BaseException):
                self._run_together(batch)
        for member in batch:
            if not member.outcome.done():
                member.settle(self._run_alone(member))

    def _run_together(self, batch: list[_Member]) -> None:
        """Settle the members, unless the result cannot be trusted."""
        first, last, evidence = batch[0], batch[-1], self._evidence
        counts = [member.rows.count for member in batch]
        result = self._run_joined(batch, sum(counts))
        layout = rows.layout(result, sum(counts), self._policy.rows is not None, self._is_object)
        if layout is None:
            return evidence.warn_of_result()
        pieces = rows.split(result, [path for path, _ in layout], counts, self._is_object)
        evidence.note(first.rows, layout, sum(counts))
        differing = None if result is None else evidence.untried_difference(first.rows, first.arguments, last.arguments)
        if differing is not None or not evidence.trusts_lengths(first.rows, first.arguments, layout, sum(counts)):
            alone, error = outcome = self._run_alone(last)
            try:
                if error is not None:
                    return None
                if differing is not None:
                    evidence.compare(first.rows, differing, pieces[-1], alone)
            finally:
                last.settle(outcome)
        if evidence.may_join(first.rows):
            for member, piece in zip(batch, pieces, strict=True):
                member.settle((piece, None))
        return None

    def _run_joined(self, batch: list[_Member], count: int) -> Any:
        def give_up() -> None:
            for member in batch:
                if member.call._error is None:  # One whose caller has left stays, so that health sees the stuck thread.
                    member.settle((None, Cancelled(_STUCK)))

        def is_stored(value: Any) -> bool:
            return any(call._stored_id(value) is not None for call in with_refs)

        first, with_refs = batch[0], [member.call for member in batch if member.call._in_place]
        arguments = rows.join([member.arguments for member in batch], list(first.rows.lengths), is_stored)
        context = BatchContext([member.call for member in batch], self._longest_run, give_up)
        try:
            result = self._run(context, variables_for_batch(first.variables), first.function, arguments, count)
        finally:
            context.end()
            self._asks_who = self._asks_who or context.has_asked_who
        if context.was_interrupted or context.has_asked_who:
            raise Cancelled("the batch's result is not what each call would get alone")
        return result

    def _run_alone(self, member: _Member) -> _Outcome:
        call, count = member.call, member.rows.count
        if call.cancelled:
            return None, call._error or timed_out()
        try:
            result = self._run(call, member.variables.copy(), member.function, member.arguments, count)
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
        context: CallContext,
        variables: contextvars.Context,
        function: Callable[..., Any],
        arguments: rows.Arguments,
        count: int,
    ) -> Any:
        self._on_batch(self._name, count)
        variables.run(running_call.set, context)
        self._running.add(context)
        started_at = time.monotonic()
        try:
            result = variables.run(run_now, self._inner.invoke(context, function, *arguments))
        finally:
            self._running.discard(context)
        if context._error is None:
            self._run_seconds.append(time.monotonic() - started_at)
            self._longest_run = max(self._longest_run, self._run_seconds[-1])
        return result
