"""One job in the memory of the server that runs it, and the budget for those that have ended."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Iterator
from dataclasses import dataclass

from packcall_server._dispatch.call import Call
from packcall_server._jobs.results import Result
from packcall_server._jobs.store import Record

# No less than what an ended job takes beside its outcome and its texts.
JOB_BYTES = 1024


@dataclass(eq=False, slots=True)
class Job:
    record: Record
    # Until its function has ended.
    call: Call | None
    # Until its outcome may be told, which is once the store has been given it.
    ended: asyncio.Future[tuple[Record, Result | None]] | None
    result: Result | None = None
    was_cancelled: bool = False


class EndedJobs:
    """In the order in which they ended, which is that of their expiry."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[str | None, int] = {}
        self._by_caller: dict[str | None, collections.OrderedDict[Job, int]] = {}

    def add(self, job: Job) -> None:
        record = job.record
        size = JOB_BYTES + len(record.error) + 4 * len(record.key + record.function)
        size += job.result.size if job.result else 0
        self._by_caller.setdefault(record.caller, collections.OrderedDict())[job] = size
        self._sizes[record.caller] = self._sizes.get(record.caller, 0) + size
        self.size += size

    def discard(self, job: Job) -> None:
        caller = job.record.caller
        if size := self._by_caller.get(caller, collections.OrderedDict()).pop(job, 0):
            self._sizes[caller] -= size
            self.size -= size

    def first_to_go(self) -> Job:
        """The oldest of the caller who has most, so that one who floods the server loses only its own."""
        return next(iter(self._by_caller[max(self._sizes, key=self._sizes.__getitem__)]))

    def take_expired(self) -> Iterator[Job]:
        for jobs in self._by_caller.values():
            while jobs and (job := next(iter(jobs))).record.is_expired:
                self.discard(job)
                yield job
