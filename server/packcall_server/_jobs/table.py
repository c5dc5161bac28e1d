"""A server's jobs, from the claim of an id to its expiry. All of this runs on the server's loop, but for `_begin`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import hmac
import json
import logging
import re
import secrets
import time

from packcall._errors import (
    Cancelled,
    LimitExceeded,
    PackcallError,
    StaleRef,
    Unavailable,
)
from packcall._io.loop import call_soon
from packcall_server._access.identity import Identity
from packcall_server._dispatch.call import Call, Outcome
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._jobs.conversation import JobConversation
from packcall_server._jobs.job import JOB_BYTES, EndedJobs, Job
from packcall_server._jobs.store import RUNNING, JobStore, Record
from packcall_server._runners.background import Background
from packcall_server._store.blobs import Blobs

logger = logging.getLogger("packcall.calls")

_ID = re.compile("[0-9a-f]{48}")
_TICK_SECONDS = 0.5
_SAVE_AGAIN_SECONDS = 1.0
_MOST_SECONDS_BETWEEN_SWEEPS = 600.0


class JobTable:
    def __init__(self, dispatcher: Dispatcher, blobs: Blobs, background: Background) -> None:
        settings = dispatcher.settings
        self.store = None
        self.scope, self._secret = dispatcher.replica, secrets.token_bytes(32)
        if blobs.is_durable:
            self.store = JobStore(blobs, dispatcher.replica, settings.job_seconds, settings.lease_seconds)
            self.scope, self._secret = self.store.scope, self.store.secret
        self._dispatcher = dispatcher
        self._settings = settings
        self._background = background
        self._jobs: dict[str, Job] = {}
        self._claiming: dict[str, asyncio.Event] = {}
        self._key_count = 0
        self._unfinished: set[Job] = set()
        # Those whose end the store has not taken, and those whose results hold refs.
        self._unsaved: set[Job] = set()
        self._with_refs: set[Job] = set()
        # Those with their outcomes, and those of which only the key is left.
        self._kept, self._dropped = EndedJobs(), EndedJobs()
        background.repeat(self._tick, min(_TICK_SECONDS, settings.lease_seconds / 8))
        if self.store is not None:
            background.repeat(self._keep_lease, min(_TICK_SECONDS, settings.lease_seconds / 8))
            background.repeat(self._save_again, _SAVE_AGAIN_SECONDS)
            sweep = functools.partial(background.run, self.store.sweep)
            background.repeat(sweep, min(max(settings.job_seconds / 2, 1), _MOST_SECONDS_BETWEEN_SWEEPS))

    @property
    def size(self) -> int:
        return self._kept.size + self._dropped.size

    def id_for(self, caller: str | None, function: str, key: str) -> str:
        if not key:
            return self.scope + secrets.token_hex(16)
        return self.scope + hmac.digest(self._secret, json.dumps([caller, function, key]).encode(), "sha256")[:16].hex()

    def is_elsewhere(self, job_id: str) -> bool:
        return bool(_ID.fullmatch(job_id)) and not job_id.startswith(self.scope)

    def is_taken(self, job_id: str) -> bool:
        job = self._jobs.get(job_id)
        return job is not None and not (job.record.did_not_run or job.record.is_expired)

    async def find(self, caller: str | None, job_id: str) -> Job | Record | None:
        """A Job is this server's. A Record is from the store."""
        job = self._jobs.get(job_id)
        if job is not None and job.record.caller != caller:
            return None
        # Another server may have used a key that was left free here.
        if self.store is None or self.is_taken(job_id) or job in self._unsaved or (job and job.ended):
            return None if job is None or job.record.is_expired else job
        return await self._background.run(self.store.find, caller, job_id) if _ID.fullmatch(job_id) else None

    async def records(self, caller: str | None, count: int) -> list[Record]:
        records = [current_record(job) for job in self._jobs.values() if job.record.caller == caller]
        if self.store is not None:
            records += await self._background.run(self.store.newest, caller, count, [each.id for each in records])
        return [each for each in records if not (each.is_dropped or each.is_expired)]

    async def take(self, record: Record, call: Call, conversation: JobConversation) -> Job | Record:
        """Start the call as a new job, unless a job has its id already. Return whichever has it."""
        while (claiming := self._claiming.get(record.id)) is not None:
            await claiming.wait()
        if self.is_taken(record.id):
            return self._jobs[record.id]
        self._dispatcher.admission.check_queue(call)  # Starting it does too, but by then it has a record.
        self._claiming[record.id] = asyncio.Event()
        try:
            if (old := self._jobs.get(record.id)) is not None:
                await self._settled(old)
                self._forget(old)
            if (found := await self._claim(record)) is not None:
                return found
        finally:
            self._claiming.pop(record.id).set()
        job = self._add(record, call)
        # From here on it owes nothing to its caller's lease, and the refs in its result are its own.
        call.request.lease = secrets.token_urlsafe(16)
        call.id, call.is_detached, call.on_outcome = (
            record.id,
            True,
            functools.partial(call_soon, call.admission.loop, self._end, job),
        )
        conversation.on_begin = functools.partial(self._begin, job)
        call.admission.start(call, conversation)
        return job

    async def cancel(self, job: Job) -> None:
        if job.call is not None:
            job.was_cancelled = True
            job.call.abort(Cancelled("the job was cancelled"))
        await self._settled(job)

    async def close(self, timeout: float) -> None:
        await self._background.finish(timeout)
        if self.store is not None:
            with contextlib.suppress(PackcallError, asyncio.TimeoutError):
                await asyncio.wait_for(self._save_again(), timeout)
                await asyncio.wait_for(self._background.run(self.store.close), timeout)
        self._background.close()

    async def _settled(self, job: Job) -> None:
        if job.ended is not None:
            await asyncio.wait([job.ended])

    async def _claim(self, record: Record) -> Record | None:
        if self.store is None:
            most = self._settings.max_job_bytes // (2 * JOB_BYTES)
            if record.key and self._key_count >= most:
                advice = "raise it, lower --job-seconds or use --store"
                raise LimitExceeded(f"{most} keys are remembered, all that --max-job-bytes has room for; {advice}")
            return None
        try:
            return await self._background.run(self.store.claim, record)
        except PackcallError as error:
            # The write may have happened, and then other servers would wait for this job.
            self._unsaved.add(Job(record.ending(error, self._settings.job_seconds, did_not_run=True), None, None))
            raise

    def _add(self, record: Record, call: Call) -> Job:
        self._jobs[record.id] = job = Job(record, call, asyncio.get_running_loop().create_future())
        self._key_count += bool(record.key)
        self._unfinished.add(job)
        return job

    def _begin(self, job: Job) -> None:
        """On the function's thread. It changes nothing of the job, which the loop may be ending."""
        running = dataclasses.replace(job.record, state=RUNNING, started=time.time())
        if self.store is not None and not self.store.update(running):
            raise Unavailable("another server took this one for stopped, and ended the job; the function did not run")

    def _end(self, job: Job, call: Call, outcome: Outcome) -> None:
        if job.call is None:
            return
        error = None
        if isinstance(outcome, PackcallError):
            error = outcome
            if error.ran is False and isinstance(error, Cancelled) and self._is_shutdown(job):
                error = Unavailable("the server shut down before the job began; the function did not run")
        else:
            job.result, exporter = outcome
            if exporter.minted:
                job.result = dataclasses.replace(outcome[0], lease=call.request.lease)
                self._with_refs.add(job)
            call.mark_sent(exporter, 0)
        # A job that was cancelled keeps its key, so that sending it again does not undo that.
        did_not_run = error is not None and error.ran is False and not isinstance(error, Cancelled)
        job.record = current_record(job).ending(error, self._settings.job_seconds, did_not_run=did_not_run)
        job.call = None
        self._dispatcher.finish(call, error)
        self._background.spawn(self._publish(job))

    def _is_shutdown(self, job: Job) -> bool:
        return self._dispatcher.is_draining and not job.was_cancelled

    async def _publish(self, job: Job) -> None:
        """Whoever has seen an outcome finds it again after a crash."""
        try:
            await self._save(job)
        except PackcallError as error:
            logger.warning("the outcome of a job of %s is only in memory for now: %s", job.record.function, error)
            self._unsaved.add(job)
        ended, job.ended = job.ended, None
        assert ended is not None
        ended.set_result((job.record, job.result))
        self._unfinished.remove(job)
        self._kept.add(job)
        while self._kept.size and self.size > self._settings.max_job_bytes:
            self._drop(self._kept.first_to_go())

    async def _save(self, job: Job) -> None:
        if self.store is not None:
            pieces = job.result.stored_form() if job.result else []
            await self._background.run(self.store.finish, job.record, pieces, sum(map(len, pieces)))

    def _drop(self, job: Job) -> None:
        """Its key must still keep the function from running again."""
        record = job.record.without_outcome()
        self._forget(job)
        if self.store is not None:
            self._background.spawn(self._background.run(self.store.drop, record))
        elif record.key and not record.did_not_run:
            self._jobs[record.id] = remnant = Job(dataclasses.replace(record, key="-", function=""), None, None)
            self._key_count += 1
            self._dropped.add(remnant)

    def _forget(self, job: Job) -> None:
        if self._jobs.get(job.record.id) is not job:
            return
        del self._jobs[job.record.id]
        self._key_count -= bool(job.record.key)
        if job in self._unsaved:  # The store must still learn that it has ended.
            self._unsaved.add(Job(job.record.without_outcome(), None, None))
        for group in (self._kept, self._dropped, self._unsaved, self._with_refs):
            group.discard(job)
        if job.result is not None and job.result.lease:
            self._dispatcher.refs.close_lease(Identity(job.record.caller), job.result.lease)

    async def _tick(self) -> None:
        for job in [*self._kept.take_expired(), *self._dropped.take_expired()]:
            self._forget(job)
        for job in self._with_refs:
            with contextlib.suppress(StaleRef):
                self._dispatcher.refs.renew(Identity(job.record.caller), job.result.lease if job.result else "")

    async def _keep_lease(self) -> None:
        if self.store is not None and (self._unfinished or self._unsaved):
            await self._background.run(self.store.renew_lease)
            tickets = await self._background.run(self.store.take_cancels)
            for job in [job for job in self._unfinished if job.record.ticket in tickets] if tickets else ():
                self._background.spawn(self.cancel(job))

    async def _save_again(self) -> None:
        for job in list(self._unsaved):
            with contextlib.suppress(PackcallError):
                await self._save(job)
                self._unsaved.discard(job)


def current_record(job: Job) -> Record:
    if job.call is None or not job.call.started_at:
        return job.record
    started = time.time() - (time.perf_counter() - job.call.started_at)
    return dataclasses.replace(job.record, state=RUNNING, started=started)
