"""Jobs and running calls as JSON. Each answer is that of one of the service's queries, which checks the right to it."""

from __future__ import annotations

import json
from typing import Any

from google.protobuf.message import Message

from packcall._protocol import failures
from packcall._values.decode import Decoder
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall_server._formats.json_form import to_json
from packcall_server._http import errors
from packcall_server._http.request import HttpRequest


async def jobs(http: HttpRequest) -> None:
    await http.reply_json([_job(each) for each in (await _ask(http, "ListJobs")).jobs])


async def job(http: HttpRequest, job_id: str) -> None:
    answer = await _ask(http, "GetJob", id=job_id, logs=True)
    report = Decoder(Payload(), {}).value(answer.job.report, "report") if answer.job.HasField("report") else None
    await http.reply_json(_job(answer.job) | {"report": json.loads(to_json(report)), "logs": answer.logs})


async def cancel_job(http: HttpRequest, job_id: str) -> None:
    await http.reply_json(_job((await _ask(http, "CancelJob", id=job_id)).job))


async def calls(http: HttpRequest) -> None:
    await http.reply_json([_scalars(each) for each in (await _ask(http, "ListCalls")).calls])


async def cancel_call(http: HttpRequest, call_id: str) -> None:
    await http.reply_json(_scalars((await _ask(http, "CancelCall", id=call_id)).call))


async def _ask(http: HttpRequest, method: str, **fields: object) -> Any:
    request_class, answer = http.streams.queries.methods[method]
    return await answer(request_class(**fields), http.identity)


def _scalars(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would leave out zeros, and quote ints."""
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields if not field.message_type}


def _job(info: pb.JobInfo) -> dict[str, Any]:
    error = errors.describe(failures.read_error(info.error), tracebacks=False) if info.HasField("error") else None
    return _scalars(info) | {"error": error}
