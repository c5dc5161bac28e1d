"""The RPCs that describe, cancel, list and clear a caller's jobs."""

from __future__ import annotations

import logging
from typing import Any

from google.protobuf.message import Message

from packcall._errors import StaleRef
from packcall._protocol import failures
from packcall._values.problems import quoted
from packcall.v1 import service_pb2 as pb
from packcall_server._access.identity import Identity
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._jobs.job import Job
from packcall_server._jobs.requests import JobRequests
from packcall_server._jobs.store import Record
from packcall_server._jobs.table import no_such_job

logger = logging.getLogger("packcall.calls")

_MOST_LISTED = 1000
_ERROR_TEXT_BYTES = 600


class JobQueries:
    def __init__(self, dispatcher: Dispatcher, jobs: JobRequests) -> None:
        self._dispatcher = dispatcher
        self._table = jobs.table
        self.methods: dict[str, tuple[type[Message], Any]] = {
            "GetJob": (pb.GetJobRequest, self.get),
            "CancelJob": (pb.CancelJobRequest, self.cancel),
            "ListJobs": (pb.ListJobsRequest, self.list),
            "ClearCaller": (pb.ClearCallerRequest, self.clear_caller),
        }

    async def get(self, request: pb.GetJobRequest, identity: Identity) -> pb.GetJobResponse:
        record = (await self._find(identity, request.id)).current_record()
        if record.is_dropped:
            raise no_such_job()
        answer = pb.GetJobResponse(job=_info(record), replica=self._dispatcher.replica)
        if record.report:
            answer.job.report.ParseFromString(record.report)
        if request.logs:
            answer.logs, answer.logged = record.logs, record.logged
        return answer

    async def cancel(self, request: pb.CancelJobRequest, identity: Identity) -> pb.CancelJobResponse:
        job = await self._table.cancel(await self._find(identity, request.id))
        return pb.CancelJobResponse(job=_info(job.current_record()))

    async def list(self, request: pb.ListJobsRequest, identity: Identity) -> pb.ListJobsResponse:
        records = await self._table.records(identity.name, _MOST_LISTED)
        records.sort(key=lambda record: (bool(record.ended), -record.created))
        return pb.ListJobsResponse(jobs=map(_info, records[:_MOST_LISTED]))

    async def clear_caller(self, request: pb.ClearCallerRequest, identity: Identity) -> pb.ClearCallerResponse:
        identity.check_admin()
        caller, refs = request.caller or None, self._dispatcher.refs
        leases = {lease_id: len(lease.entries) for (name, lease_id), lease in refs.leases().items() if name == caller}
        for lease_id in leases:
            refs.close_lease(Identity(caller), lease_id)
        answer = pb.ClearCallerResponse(refs=sum(leases.values()), jobs=await self._table.clear(caller))
        who = identity.name or "an operator"
        logger.warning("%s cleared %d refs and %d jobs of %s", who, answer.refs, answer.jobs, quoted(request.caller))
        return answer

    async def _find(self, identity: Identity, job_id: str) -> Job:
        if self._table.is_elsewhere(job_id):
            raise StaleRef("the job is with another server, or predates a restart")
        return await self._table.find(identity.name, job_id)


def _info(record: Record) -> pb.JobInfo:
    info = pb.JobInfo(
        id=record.id, function=record.function, key=record.key, state=record.state, created=record.created,
        started=record.started, ended=record.ended,
    )  # fmt: skip
    if record.error:
        failures.write_error(record.failure(), info.error, _ERROR_TEXT_BYTES, tracebacks=False)
    return info
