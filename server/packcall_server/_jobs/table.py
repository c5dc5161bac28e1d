"""A server's jobs, from the claim of an id to its expiry. All of this runs on the server's loop, but for `_begin`."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import functools
import hmac
import json
import logging
import re
import secrets
import time
from collections.abc import Iterator

from packcall._errors import Cancelled, LimitExceeded, NotFound, PackcallError, StaleRef, Unavailable
from packcall._io.loop import call_soon
from packcall_server._access.identity import Identity
from packcall_server._dispatch.call import Call, Outcome
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._jobs.conversation import JobConversation
from packcall_server._jobs.job import JOB_BYTES, EndedJobs, Job
from packcall_server._jobs.output import Tail
from packcall_server._jobs.results import Result
from packcall_server._jobs.store import RUNNING, JobStore, Record
from packcall_server._runners.background import Background
from packcall_server._store.blobs import Blobs

logger = logging.getLogger("packcall.calls")

_ID = re.compile("[0-9a-f]{48}")
_KEY_ADVICE = "raise it, lower --job-seconds, use --store, or have an admin run `packcall clear`"
_TICK_SECONDS = 0.5
_SAVE_AGAIN_SECONDS = 1.0
_MOST_SECONDS_BETWEEN_SWEEPS = 600.0
_CANCEL_SECONDS, _CANCEL_POLL_SECONDS = 5.0, 0.1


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
        self._key_counts: collections.Counter[str | None] = collections.Counter()
        self._unfinished: set[Job] = set()
        # Those whose end the store has not taken.
        self._unsaved: set[Job] = set()
        # Those whose results hold refs, oldest first, with the size of what is behind those.
        self._with_refs: dict[Job, int] = {}
        # Those with their outcomes, and those of which only the key is left.
        self._kept, self._dropped = EndedJobs(), EndedJobs()
        background.repeat(self._tick, min(_TICK_SECONDS, settings.lease_seconds / 8))
        if self.store is not None:
            background.repeat(self._keep_lease, min(_TICK_SECONDS, settings.lease_seconds / 8))
            background.repeat(self._save_again, _SAVE_AGAIN_SECONDS)
            background.repeat(self._save_progress, _SAVE_AGAIN_SECONDS)
            sweep = functools.partial(background.run, self.store.sweep)
            background.repeat(sweep, min(max(settings.job_seconds / 2, 1), _MOST_SECONDS_BETWEEN_SWEEPS))

    def id_for(self, caller: str | None, function: str, key: str) -> str:
        if not key:
            return self.scope + secrets.token_hex(16)
        return self.scope + hmac.digest(self._secret, json.dumps([caller, function, key]).encode(), "sha256")[:16].hex()

    def is_elsewhere(self, job_id: str) -> bool:
        return bool(_ID.fullmatch(job_id)) and not job_id.startswith(self.scope)

    def is_taken(self, job_id: str) -> bool:
        job = self._jobs.get(job_id)
        return job is not None and not (job.record.did_not_run or job.record.is_expired)

    async def find(self, caller: str | None, job_id: str) -> Job:
        job = self._jobs.get(job_id)
        # Another server may have used a key that was left free here.
        is_known = self.is_taken(job_id) or job in self._unsaved or (job and job.ended)
        if self.store is not None and not is_known and _ID.fullmatch(job_id):
            record = await self._background.run(self.store.find, caller, job_id)
            job = None if record is None else Job(record, is_from_store=True)
        if job is None or job.record.caller != caller or job.record.is_expired:
            raise no_such_job()
        return job

    async def result_of(self, job: Job) -> Result | None:
        """Of one that has ended with no error. None if it was dropped."""
        if self.store is None or not job.is_from_store or job.record.is_dropped:
            return job.result
        return await self._background.run(self.store.result_of, job.record)

    async def records(self, caller: str | None, count: int) -> list[Record]:
        records = [job.current_record() for job in self._jobs.values() if job.record.caller == caller]
        if self.store is not None:
            records += await self._background.run(self.store.newest, caller, count, [each.id for each in records])
        return [each for each in records if not (each.is_dropped or each.is_expired)]

    async def take(self, record: Record, call: Call, conversation: JobConversation) -> Job:
        """Start the call as a new job, unless a job has its id already. Return whichever has it."""
        while (claiming := self._claiming.get(record.id)) is not None:
            await claiming.wait()
        if self.is_taken(record.id):
            return self._jobs[record.id]
        self._dispatcher.admission.check_queue(call)  # Starting it does too, but by then it has a record.
        self._make_room_for(call.identity, record)
        self._claiming[record.id] = asyncio.Event()
        try:
            if (old := self._jobs.get(record.id)) is not None:
                await self._settled(old)
                self._forget(old)
            if (found := await self._claim(record)) is not None:
                return Job(found, is_from_store=True)
        finally:
            self._claiming.pop(record.id).set()
        self._jobs[record.id] = job = Job(record, call, asyncio.get_running_loop().create_future())
        self._key_counts[record.caller] += bool(record.key)
        self._unfinished.add(job)
        # From here on it owes nothing to its caller's lease, and the refs in its result are its own.
        call.request.lease = secrets.token_urlsafe(16)
        call.id, call.is_detached = record.id, True
        call.on_outcome = functools.partial(call_soon, call.admission.loop, self._end, job)
        if call.request.logs:
            job.tail = Tail()
            call.capture_output(job.tail.add)
        conversation.on_begin = functools.partial(self._begin, job)
        call.admission.start(call, conversation)
        return job

    async def cancel(self, job: Job) -> Job:
        """Return it as it is then. Another server's may not have ended."""
        if job.is_from_store and not job.record.ended and self.store is not None:
            await self._background.run(self.store.ask_to_cancel, job.record)
            deadline = time.monotonic() + _CANCEL_SECONDS
            while not job.current_record().ended and time.monotonic() < deadline:
                await asyncio.sleep(_CANCEL_POLL_SECONDS)
                job = await self.find(job.record.caller, job.record.id)
            return job
        if job.call is not None:
            job.call.abort(Cancelled("the job was cancelled"))
        await self._settled(job)
        return job

    @contextlib.contextmanager
    def reading(self, job: Job) -> Iterator[None]:
        job.readers += 1
        try:
            yield
        finally:
            job.readers -= 1
            self._close_lease_if_unused(job)

    async def clear(self, caller: str | None) -> int:
        """Forget a caller's ended jobs and their keys. Return how many there were."""
        ended = [*self._kept.jobs_of(caller), *self._dropped.jobs_of(caller)]
        for job in ended:
            self._forget(job)
        stored = await self._background.run(self.store.clear, caller) if self.store else set()
        return len(stored | {job.record.id for job in ended})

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

    def _make_room_for(self, caller: Identity, record: Record) -> None:
        self._forget_expired()
        name, quota = caller.name, caller.rights.max_stored_bytes
        while quota is not None and self._kept.size_of(name) + self._dropped.size_of(name) > quota:
            if not (kept := self._kept.jobs_of(name)):
                if not record.key:
                    break
                raise LimitExceeded(f"the keys of {name} fill its max_stored_bytes ({quota}); {_KEY_ADVICE}")
            self._drop(next(iter(kept)), f"the max_stored_bytes of {name}")
        if self.store is None and record.key:
            free = self._settings.max_job_bytes // (2 * JOB_BYTES) - self._key_counts.total()
            # So a caller always leaves the others as many as it has.
            if free <= (0 if name is None else self._key_counts[name]):
                held = self._key_counts[name]
                raise LimitExceeded(
                    f"{held} keys are remembered, this caller's share of --max-job-bytes; {_KEY_ADVICE}"
                )

    async def _claim(self, record: Record) -> Record | None:
        if self.store is None:
            return None
        try:
            return await self._background.run(self.store.claim, record)
        except PackcallError as error:
            # The write may have happened, and then other servers would wait for this job.
            self._unsaved.add(Job(record.ending(error, did_not_run=True)))
            raise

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
        else:
            job.result, exporter = outcome
            if exporter.minted:
                job.result = dataclasses.replace(outcome[0], lease=call.request.lease)
                lease = self._dispatcher.refs.lease_of(call.identity, call.request.lease)
                self._with_refs[job] = lease.ledger.total if lease else 0
            call.mark_sent(exporter, 0)
        # A job that was cancelled keeps its key, so that sending it again does not undo that.
        did_not_run = error is not None and error.ran is False and not isinstance(error, Cancelled)
        job.record = job.current_record().ending(error, did_not_run=did_not_run)
        job.call = job.tail = None
        self._dispatcher.finish(call, error)
        self._background.spawn(self._publish(job, call.identity))

    async def _publish(self, job: Job, caller: Identity) -> None:
        try:
            await self._save(job)
        except PackcallError as error:
            logger.warning("the outcome of a job of %s is only in memory for now: %s", job.record.function, error)
            self._unsaved.add(job)
        ended, job.ended = job.ended, None
        assert ended is not None
        ended.set_result(None)
        self._unfinished.remove(job)
        self._kept.add(job)
        while self._kept.size and self._kept.size + self._dropped.size > self._settings.max_job_bytes:
            self._drop(self._kept.first_to_go(), "--max-job-bytes")
        if job in self._with_refs:
            self._make_room_for_refs(job, caller)

    def _make_room_for_refs(self, newest: Job, caller: Identity) -> None:
        """The refs of ended jobs take at most half of what may be stored, so that the rest stays usable."""
        own = {job: size for job, size in self._with_refs.items() if job.record.caller == caller.name}
        shares = (own, caller.rights.max_stored_bytes), (self._with_refs, self._settings.max_stored_bytes)
        excess = max((sum(sizes.values()) - most / 2 for sizes, most in shares if most is not None), default=0)
        for job, size in own.items():
            if excess > 0 and size and job is not newest and job.ended is None:
                excess -= size
                self._drop(job, "half of the limit on stored bytes")

    async def _save(self, job: Job) -> None:
        if self.store is not None:
            pieces = job.result.stored_form() if job.result else []
            await self._background.run(self.store.finish, job.record, pieces, sum(map(len, pieces)))

    def _drop(self, job: Job, limit: str) -> None:
        """Its key must still keep the function from running again."""
        logger.info(
            "dropping the outcome of the job %s of %s, to keep within %s", job.record.id, job.record.function, limit
        )
        record = job.record.without_outcome()
        self._forget(job)
        if self.store is not None:
            self._background.spawn(self._background.run(self.store.drop, record))
        elif record.key and not record.did_not_run:
            self._jobs[record.id] = remnant = Job(dataclasses.replace(record, key="-", function=""))
            self._key_counts[record.caller] += 1
            self._dropped.add(remnant)

    def _forget(self, job: Job) -> None:
        if self._jobs.get(job.record.id) is not job:
            return
        del self._jobs[job.record.id]
        self._key_counts[job.record.caller] -= bool(job.record.key)
        if job in self._unsaved:  # The store must still learn that it has ended.
            self._unsaved.add(Job(job.record.without_outcome()))
        for group in (self._kept, self._dropped, self._unsaved):
            group.discard(job)
        self._with_refs.pop(job, None)
        self._close_lease_if_unused(job)

    def _close_lease_if_unused(self, job: Job) -> None:
        if job.result is not None and job.result.lease and not job.readers and job not in self._with_refs:
            self._dispatcher.refs.close_lease(Identity(job.record.caller), job.result.lease)

    def _forget_expired(self) -> None:
        for job in [*self._kept.take_expired(), *self._dropped.take_expired()]:
            self._forget(job)

    async def _tick(self) -> None:
        self._forget_expired()
        for job in self._with_refs:
            with contextlib.suppress(StaleRef):
                self._dispatcher.refs.renew(Identity(job.record.caller), job.result.lease if job.result else "")

    async def _keep_lease(self) -> None:
        if self.store is not None and (self._unfinished or self._unsaved):
            await self._background.run(self.store.renew_lease)
            tickets = await self._background.run(self.store.take_cancels)
            for job in [job for job in self._unfinished if job.record.ticket in tickets] if tickets else ():
                self._background.spawn(self.cancel(job))

    async def _save_progress(self) -> None:
        assert self.store is not None
        for job in list(self._unfinished):
            now, saved = job.current_record(), job.record
            if job.call is not None and (now.report, now.logged) != (saved.report, saved.logged):
                await self._background.run(self.store.update, now)
                if job.call is not None:
                    job.record = now

    async def _save_again(self) -> None:
        for job in list(self._unsaved):
            with contextlib.suppress(PackcallError):
                await self._save(job)
                self._unsaved.discard(job)


def no_such_job() -> PackcallError:
    why = "the id is wrong or another caller's, or its result is no longer kept. It may have run"
    error: PackcallError = NotFound(f"no such job: {why}")
    error.ran = None
    return error
