"""Dynamic batching. A batch is whatever gathered while the last one ran, so a lone call never waits."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packcall._errors import BadArgument, Cancelled, PackcallError, capture, fresh
from packcall._io.blocking import run_now
from packcall._io.waiter import timed_out
from packcall_server import _trees as trees
from packcall_server._context import CallContext, CarriedError, running_call
from packcall_server._runners import rows
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool
from packcall_server._runners.runner import Runner
from packcall_server._runners.threads import ThreadRunner

logger = logging.getLogger("packcall.calls")

_REMEMBERED_KEYS = 256


@dataclass(eq=False)
class _Member:
    call: CallContext
    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    key: Hashable
    rows: int
    # Where the call's span is.
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    # Holds (result, error).
    outcome: concurrent.futures.Future[tuple[Any, PackcallError | None]] = field(
        default_factory=concurrent.futures.Future
    )


class _BatchContext(CallContext):
    """A batch goes on for as long as any of its callers waits."""

    def __init__(self, calls: list[CallContext]) -> None:
        deadlines = [call._deadline for call in calls]
        super().__init__(None if None in deadlines else max(filter(None, deadlines)))
        self._in_place = calls[0]._in_place
        self._calls = calls

    def cancel_if_deserted(self) -> None:
        if all(call._error is not None for call in self._calls):
            self._cancel(self._calls[0]._error or Cancelled("every caller of the batch is gone"))


class BatchRunner(ThreadRunner):
    """Each call is bound on a shared thread, and waits there while one of our own threads runs its batch."""

    def __init__(
        self,
        pool: ThreadPool,
        loop: LoopRunner,
        inner: Runner,
        name: str,
        most_rows: int,
        concurrency: int,
        on_batch: Callable[[str, int], None],
        is_object: Callable[[Any], bool],
    ) -> None:
        super().__init__(pool, loop)
        self._inner = inner
        self._name = name
        self._most_rows = most_rows
        self._on_batch = on_batch
        self._is_object = is_object
        self._threads = ThreadPool(concurrency, f"packcall-{name}", is_pinned=True)
        self._lock = threading.Lock()
        self._waiting: list[_Member] = []
        self._concurrency = concurrency
        self._running_alone: set[CallContext] = set()
        # The hashes of the keys of calls whose results were seen to have lengths of their own.
        self._unbatchable: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_KEYS)
        self._has_warned = False

    async def invoke(
        self, call: CallContext, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if len(self._running_alone.intersection(getattr(call, "callers", ()))) >= self._concurrency:
            why = "it is busy with a call that is waiting for this very callback"
            raise CarriedError(BadArgument(f"{self._name} would deadlock: {why}"))
        arguments = (list(args), dict(sorted(kwargs.items())))
        member = _Member(call, function, arguments, *rows.describe(arguments, call._in_place))
        with self._lock:
            self._waiting.append(member)
        withdraw = call._when_cancelled(lambda: self._leave(member))
        self._threads.submit(self._run_next)
        result, error = await self.wait(member.outcome)
        withdraw()
        if error is not None:
            raise CarriedError(fresh(error))
        return result

    def is_full(self) -> bool:
        return self._threads.is_full() or super().is_full()

    def backlog(self) -> int:
        return len(self._waiting)

    def close(self) -> None:
        self._threads.close()
        self._inner.close()

    def _leave(self, member: _Member) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._waiting.remove(member)
            member.outcome.set_result((None, Cancelled("the call was cancelled before its batch ran")))

    def _take_batch(self) -> list[_Member]:
        with self._lock:
            batch, rest = self._waiting[:1], []
            may_grow = batch and batch[0].rows and not self._is_unbatchable(batch[0])
            room = self._most_rows - batch[0].rows if may_grow else 0
            for member in self._waiting[1:]:
                if 0 < member.rows <= room and member.key == batch[0].key:
                    batch.append(member)
                    room -= member.rows
                else:
                    rest.append(member)
            self._waiting = rest
        return batch

    async def _run_next(self) -> None:
        batch = self._take_batch()
        if len(batch) > 1 and self._run_together(batch):
            return
        # One caller's bad input must not fail the others, so after a failure each runs alone.
        for member in batch:
            member.outcome.set_result(self._run_alone(member))

    def _run_together(self, batch: list[_Member]) -> bool:
        context = _BatchContext([member.call for member in batch])
        withdrawals = [member.call._when_cancelled(context.cancel_if_deserted) for member in batch]
        counts = [member.rows for member in batch]
        try:
            arguments = rows.join([member.arguments for member in batch], context._in_place)
            result = self._run(context, batch[0], arguments, sum(counts))
            pieces = rows.split(result, counts, self._is_object)
        except rows.CannotSplit:
            self._warn_once()
            return False
        except BaseException:
            return False
        finally:
            for withdraw in withdrawals:
                withdraw()
        for member, piece in zip(batch, pieces, strict=True):
            member.outcome.set_result((piece, None))
        return True

    def _run_alone(self, member: _Member) -> tuple[Any, PackcallError | None]:
        if member.call.cancelled:
            return None, member.call._error or timed_out()
        self._running_alone.add(member.call)
        try:
            result = self._run(member.call, member, member.arguments, member.rows)
            if member.rows and rows.has_other_rows(result, member.rows, self._is_object):
                self._note_unbatchable(member)
            return trees.copy_arrays(result, self._is_object), None
        except CarriedError as carried:
            return None, fresh(carried.error)
        except BaseException as error:
            return None, capture(error)
        finally:
            self._running_alone.discard(member.call)

    def _is_unbatchable(self, member: _Member) -> bool:
        return bool(self._unbatchable) and hash(member.key) in self._unbatchable

    def _note_unbatchable(self, member: _Member) -> None:
        self._warn_once()
        with self._lock:
            if not self._is_unbatchable(member):
                self._unbatchable.append(hash(member.key))

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s does not return one row for each row of its arguments, so its calls run one by one",
                self._name,
            )

    def _run(self, context: CallContext, first: _Member, arguments: Any, row_count: int) -> Any:
        self._on_batch(self._name, row_count)
        variables = first.variables.copy()
        variables.run(running_call.set, context)
        return variables.run(run_now, self._inner.invoke(context, first.function, *arguments))
