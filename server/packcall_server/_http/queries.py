"""Jobs and running calls as JSON. Each answer is that of one of the service's queries, which checks the right to it."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import Message

from packcall._protocol import failures
from packcall._values.decode import Decoder
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall_server._access.identity import Identity
from packcall_server._formats.json_form import to_json
from packcall_server._http import errors
from packcall_server._http.request import HttpRequest
from packcall_server._transports.streams import Streams


class Queries:
    def __init__(self, streams: Streams) -> None:
        self._methods = streams.queries.methods

    async def jobs(self, http: HttpRequest, identity: Identity) -> None:
        await http.reply_json([_job(each) for each in (await self._ask("ListJobs", identity)).jobs])

    async def job(self, http: HttpRequest, identity: Identity, job_id: str) -> None:
        answer = await self._ask("GetJob", identity, id=job_id, logs=True)
        report = Decoder(Payload(), {}).value(answer.job.report, "report") if answer.job.HasField("report") else None
        await http.reply_json(_job(answer.job) | {"report": json.loads(to_json(report)), "logs": answer.logs})

    async def cancel_job(self, http: HttpRequest, identity: Identity, job_id: str) -> None:
        await http.reply_json(_job((await self._ask("CancelJob", identity, id=job_id)).job))

    async def calls(self, http: HttpRequest, identity: Identity) -> None:
        await http.reply_json([_scalars(each) for each in (await self._ask("ListCalls", identity)).calls])

    async def cancel_call(self, http: HttpRequest, identity: Identity, call_id: str) -> None:
        await http.reply_json(_scalars((await self._ask("CancelCall", identity, id=call_id)).call))

    async def _ask(self, method: str, identity: Identity, **fields: object) -> Any:
        request_class, answer = self._methods[method]
        return await answer(request_class(**fields), identity)


def _scalars(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would leave out zeros, and quote ints."""
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields if not field.message_type}


def _job(info: pb.JobInfo) -> dict[str, Any]:
    error = errors.describe(failures.read_error(info.error), tracebacks=False) if info.HasField("error") else None
    return _scalars(info) | {"error": error}
