"""The requests that run a function, or wait for one that runs as a job."""

from __future__ import annotations

import contextlib

from packcall._errors import BadArgument
from packcall._values.problems import quoted
from packcall.v1.exchange_pb2 import JobRequest
from packcall_server._dispatch.call import Request
from packcall_server._http import replies
from packcall_server._http.conversation import HttpConversation
from packcall_server._http.request import HttpRequest


async def call(http: HttpRequest, name: str) -> None:
    request = _request(http, name)
    if "idempotency-key" in http.headers:
        request.job = JobRequest(key=_key(http), timeout_seconds=request.timeout)
    await HttpConversation(http).conduct(request)


async def spawn(http: HttpRequest, name: str) -> None:
    request = _request(http, name, "logs")
    if (logs := http.parameter("logs", "timeout")) not in (None, "true", "false"):
        raise BadArgument(f"logs takes true or false, not {quoted(logs or '')}")
    request.logs = logs == "true"
    request.job, request.timeout = JobRequest(spawn=True, key=_key(http), timeout_seconds=request.timeout), None
    await HttpConversation(http, accept=replies.TEXT).conduct(request)


async def job_result(http: HttpRequest, job_id: str) -> None:
    request = _request(http, "")
    request.job = JobRequest(id=job_id)
    await HttpConversation(http).conduct(request)


def _request(http: HttpRequest, name: str, *more_parameters: str) -> Request:
    size, timeout = http.declared_size(), http.seconds("timeout", *more_parameters)
    return Request(name, timeout=timeout, size=size, wire_size=size, transport="http")


def _key(http: HttpRequest) -> str:
    """The same key as a packcall client's, with or without the quotes that the header's standard has."""
    if (text := http.headers.get("idempotency-key")) is None:
        return ""
    key = (text[1:-1] if text.startswith('"') and text.endswith('"') else text).encode("latin-1")
    with contextlib.suppress(UnicodeDecodeError):
        if key:
            return key.decode()
    raise BadArgument("an Idempotency-Key must be text in UTF-8, and not empty")
