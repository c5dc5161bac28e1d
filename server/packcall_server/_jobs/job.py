"""One job as a server has it in memory, and the budget for those that have ended."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from packcall_server._dispatch.call import Call
from packcall_server._jobs.output import Tail
from packcall_server._jobs.results import Result
from packcall_server._jobs.store import RUNNING, WAITING, Record

# No less than what an ended job takes beside its outcome and its texts.
JOB_BYTES = 1024


@dataclass(eq=False, slots=True)
class Job:
    record: Record
    # Until its function has ended.
    call: Call | None = None
    # Until its outcome may be told, which is once the store has been given it.
    ended: asyncio.Future[None] | None = None
    result: Result | None = None
    tail: Tail | None = None
    # How many are being given its result. Its refs must last until they have theirs.
    readers: int = 0
    # If so, it is only what the store had a moment ago, and its result is there.
    is_from_store: bool = False

    def current_record(self) -> Record:
        """What may be told of it now. Whoever has seen an end must find it again after a crash."""
        record, call = self.record, self.call
        if call is None:
            if self.ended is None:
                return record
            state = RUNNING if record.started else WAITING
            return dataclasses.replace(record, state=state, ended=0.0, did_not_run=False, error=b"")
        if not call.started_at:
            return record
        started = time.time() - (time.perf_counter() - call.started_at)
        report = b"" if call.last_report is None else call.last_report.SerializeToString()
        logs, logged = self.tail.read() if self.tail else ("", 0)
        return dataclasses.replace(record, state=RUNNING, started=started, report=report, logs=logs, logged=logged)


class EndedJobs:
    """In the order in which they ended, which is that of their expiry."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[str | None, int] = {}
        self._by_caller: dict[str | None, collections.OrderedDict[Job, int]] = {}

    def add(self, job: Job) -> None:
        record = job.record
        size = JOB_BYTES + len(record.error + record.report) + 4 * len(record.key + record.function + record.logs)
        size += job.result.size if job.result else 0
        self._by_caller.setdefault(record.caller, collections.OrderedDict())[job] = size
        self._sizes[record.caller] = self._sizes.get(record.caller, 0) + size
        self.size += size

    def discard(self, job: Job) -> None:
        caller = job.record.caller
        if size := self._by_caller.get(caller, collections.OrderedDict()).pop(job, 0):
            self._sizes[caller] -= size
            self.size -= size

    def size_of(self, caller: str | None) -> int:
        return self._sizes.get(caller, 0)

    def jobs_of(self, caller: str | None) -> Collection[Job]:
        return self._by_caller.get(caller, {}).keys()

    def first_to_go(self) -> Job:
        """The oldest of the caller who has most, so that one who floods the server loses only its own."""
        return next(iter(self._by_caller[max(self._sizes, key=self._sizes.__getitem__)]))

    def take_expired(self) -> Iterator[Job]:
        for jobs in self._by_caller.values():
            while jobs and (job := next(iter(jobs))).record.is_expired:
                self.discard(job)
                yield job
