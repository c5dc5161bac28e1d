"""Requests that carry a JobRequest.

The way in gets a JobWait, which only waits, and which it may abort like any call. The job is another Call, an ordinary
one among `dispatcher.calls`, that no way in holds. But for `admit`, `start` and `finish`, this runs on the loop.
"""

from __future__ import annotations

import asyncio
import dataclasses
import math
import secrets
import time

from packcall._errors import (
    BadArgument,
    Cancelled,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
    UnsupportedValue,
    copy_error,
    refused,
)
from packcall._io.loop import call_soon
from packcall._io.waiter import timed_out
from packcall._protocol import names
from packcall.v1.exchange_pb2 import JobRequest
from packcall_server._access.identity import revoked
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import Call, Request
from packcall_server._dispatch.conversation import Conversation
from packcall_server._dispatch.dispatch import DRAINING, Dispatcher
from packcall_server._jobs.conversation import JobConversation, no_generators
from packcall_server._jobs.job import JOB_BYTES, Job
from packcall_server._jobs.results import Result
from packcall_server._jobs.store import Record
from packcall_server._jobs.table import JobTable, no_such_job
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.objects import HeldObject
from packcall_server._runners.background import Background
from packcall_server._store.blobs import Blobs

_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.02, 0.5


class JobWait(Call):
    def __init__(self, request: Request, admission: JobRequests, asked: JobRequest) -> None:
        super().__init__(request, admission)
        self.asked = asked
        # The job may run, whatever becomes of this.
        self.has_run = True
        # The call that is to be the job, while its arguments arrive.
        self.candidate: Call | None = None
        self.left: asyncio.Future[None] = admission.loop.create_future()

    @property
    def claim(self) -> Claim:
        """It is the job that holds the arguments."""
        return self.candidate.claim if self.candidate else super().claim

    def mark_sent(self, exporter: ResultExporter, payload_index: int) -> None:
        """Its refs keep the makers that the job gave them."""
        while exporter.minted:
            exporter.minted.pop()[1].origin = self.request.number, payload_index


class JobRequests:
    def __init__(self, dispatcher: Dispatcher, blobs: Blobs) -> None:
        self.resources = dispatcher.resources
        self.loop = asyncio.get_running_loop()
        self.waiting: set[Call] = set()
        self._dispatcher = dispatcher
        self._background = Background(32, "packcall-jobs")
        self.table = JobTable(dispatcher, blobs, self._background)
        self.scope = self.table.scope

    def admit(self, request: Request) -> JobWait:
        asked = request.job
        assert asked is not None
        _check(request, asked)
        if asked.scope and asked.scope != self.table.scope:
            raise OutcomeUnknown("the call first went to another server, or to an earlier run of this one")
        wait = JobWait(request, self, asked)
        if asked.id:
            self._dispatcher.check_serving()
        else:
            wait.candidate = call = self._admit_candidate(request, asked)
            wait.callee, call.on_outcome = call.callee, lambda call, _: wait.abort(call.error or timed_out())
        self.waiting.add(wait)
        return wait

    def start(self, wait: Call, conversation: Conversation, runs_here: bool = False) -> None:
        assert isinstance(wait, JobWait)
        if wait.error is not None:
            return wait.settle(wait.error)
        wait.received_at = time.perf_counter()
        candidate, wait.candidate = wait.candidate, None
        if candidate is not None:
            candidate.on_outcome = None
        call_soon(self.loop, lambda: self._background.spawn(self._answer(wait, conversation, candidate)))

    def finish(self, wait: Call, error: BaseException | None) -> None:
        assert isinstance(wait, JobWait)
        with self.resources.queue.lock:
            wait.on_outcome, wait.is_over = None, True
        call_soon(self.loop, wait.left.cancel)
        self.waiting.discard(wait)
        candidate, wait.candidate = wait.candidate, None
        if candidate is not None:
            self._dispatcher.finish(candidate, error)
        while wait.exporters:
            wait.exporters.pop().take_back()

    def _admit_candidate(self, request: Request, asked: JobRequest) -> Call:
        timeout = asked.timeout_seconds if 0 < asked.timeout_seconds < math.inf else None
        own = dataclasses.replace(request, job=None, number=0, timeout=timeout, reading=())
        if asked.spawn:
            own.caller = ""  # A callback that spawns does not wait for the job, so the job may wait for it.
        own.is_repeat = bool(asked.key) and self._is_taken(request, asked.key)
        call = self._dispatcher.admit(own)
        call.runs_once = bool(asked.key)
        if call.callee.routine.is_generator:
            self._dispatcher.finish(call, no_generators())
            raise no_generators()
        return call

    def _is_taken(self, request: Request, key: str) -> bool:
        caller, borrowed = request.identity, list[HeldObject]()
        try:
            label = self._dispatcher.callees.find(caller, request.function, request.ref, request.lease, borrowed).label
        except PackcallError:
            return False  # Admitting it says why.
        finally:
            self.resources.refs.give_back(borrowed)
        return self.table.is_taken(self.table.id_for(caller.name, label, key))

    async def _answer(self, wait: JobWait, conversation: Conversation, candidate: Call | None) -> None:
        request, asked, caller = wait.request, wait.asked, wait.request.identity
        exporter = ResultExporter(
            self.resources.ref_maker, caller, request.lease, self._dispatcher.placements.shared, None
        )
        found = None
        try:
            if candidate is None:
                found = await self.table.find(caller.name, asked.id)
                for name in found.record.rights:
                    caller.check_call(name)
            else:
                found = await self._accept(candidate, conversation, asked)
                del candidate
            with self.table.reading(found):
                if asked.spawn and not found.current_record().did_not_run:
                    result = Result.of_text(found.record.id)
                elif isinstance(outcome := await self._outcome(wait, found), PackcallError):
                    return wait.settle(outcome)
                else:
                    result = outcome
                if caller.is_revoked:
                    raise Cancelled(str(revoked()))
                sealed = await self._background.run(result.deliver, conversation, exporter, self.resources.refs, caller)
        except PackcallError as error:
            exporter.take_back()
            if asked.id or found is not None:
                error.ran = None  # That the wait has failed says nothing of the job.
            return wait.settle(copy_error(error))
        with self.resources.queue.lock:
            if wait.is_over:
                return exporter.take_back()
            wait.exporters.append(exporter)
        wait.settle((sealed, exporter))

    async def _accept(self, call: Call, source: Conversation, asked: JobRequest) -> Job:
        request, table, failure = call.request, self.table, None
        most_bytes = self._dispatcher.settings.max_job_bytes - 2 * JOB_BYTES
        call.conversation = conversation = JobConversation(most_bytes, begin_blocks=table.store is not None)
        try:
            digests = await self._background.run(conversation.take_arguments, source, call, bool(asked.key))
            caller, label = request.identity.name, call.callee.label
            job_id, ticket = table.id_for(caller, label, asked.key), secrets.token_hex(16)
            rights, run = sorted(call.callee.makers or [label]), self._dispatcher.replica
            expires = (now := time.time()) + self._dispatcher.settings.job_seconds
            record = Record(job_id, caller, label, rights, asked.key, digests[0], run, ticket, now, expires=expires)
            found = await table.take(record, call, conversation)
            if found.record.arguments not in digests:
                raise BadArgument(
                    f"the key {asked.key!r} belongs to a call of {label} with other arguments, which may have run"
                )
            return found
        except PackcallError as error:
            failure = copy_error(error)
            if request.is_repeat and error.ran is False and not isinstance(error, BadArgument | UnsupportedValue):
                raise OutcomeUnknown(f"this key's call may have run, and the repeat was refused: {error}") from None
            raise
        finally:
            if not call.is_detached:
                self._dispatcher.finish(call, failure)

    async def _outcome(self, wait: JobWait, job: Job) -> Result | PackcallError:
        pause = _FIRST_POLL_SECONDS
        while job.is_from_store and not job.record.ended:
            await _unless_left(wait, None, pause)
            if self._dispatcher.is_draining:  # Another server's job is no reason to hold that up.
                raise refused(Unavailable("this server is draining, and the job is another's"), DRAINING.value)
            job, pause = await self.table.find(job.record.caller, job.record.id), min(2 * pause, _LAST_POLL_SECONDS)
        if job.call is not None and wait.request.timeout is None:
            job.call.add_callers(wait.request.caller)  # They now wait for the job, which may need what they hold.
        if job.ended is not None:
            await _unless_left(wait, job.ended, None)
        if job.record.error:
            return job.record.failure()
        if (result := await self.table.result_of(job)) is not None:
            return result
        if wait.asked.id:
            raise no_such_job()
        raise OutcomeUnknown(
            "this key has been used, and its outcome was dropped to keep within --max-job-bytes or a quota"
        )


def _check(request: Request, asked: JobRequest) -> None:
    if asked.id:
        if request.function or request.ref or request.streamed or asked != JobRequest(id=asked.id):
            raise BadArgument("a request for a job's result has only the job's id")
    elif not (asked.key or asked.spawn):
        raise BadArgument("a JobRequest needs a key, spawn or an id")
    if len(asked.key.encode()) > names.MOST_KEY_BYTES:
        raise BadArgument(f"a key has at most {names.MOST_KEY_BYTES} bytes")
    if not asked.timeout_seconds >= 0:
        raise BadArgument(f"a job's timeout of {asked.timeout_seconds} seconds")
    if request.is_map or request.time_repeat or request.latest:
        raise BadArgument("a job or a keyed call does not go with map, timer or latest")
    if request.function.startswith(names.BUILTIN_PREFIX) and not request.ref:
        raise BadArgument("a built-in function cannot be a job or take a key")
    request.check_lease()


async def _unless_left(wait: JobWait, ended: asyncio.Future[None] | None, seconds: float | None) -> None:
    futures = [wait.left] if ended is None else [wait.left, ended]
    await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    if wait.is_over:
        raise Cancelled("the caller is gone")
