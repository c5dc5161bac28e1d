"""The requests that run a function, or wait for one that runs as a job."""

from __future__ import annotations

import asyncio
import contextlib
import functools

from packcall import _tracing
from packcall._errors import BadArgument, Cancelled, PackcallError, copy_error
from packcall._values.problems import quoted
from packcall.v1.exchange_pb2 import JobRequest
from packcall_server._access.identity import Identity
from packcall_server._dispatch.call import GONE, Call, Request
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http import replies
from packcall_server._http.arguments import Body
from packcall_server._http.conversation import HttpConversation
from packcall_server._http.payloads import NEEDS_A_CLIENT
from packcall_server._http.request import Visit
from packcall_server._transports.streams import Streams


class Calls:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams
        self._loop = asyncio.get_running_loop()

    async def call(self, visit: Visit, identity: Identity, name: str) -> None:
        request = _request(visit, identity, name)
        if "idempotency-key" in visit.headers:
            request.job = JobRequest(key=_key(visit), timeout_seconds=request.timeout)
        await self._conduct(visit, request, replies.accepted(visit.headers.get("accept", "")))

    async def spawn(self, visit: Visit, identity: Identity, name: str) -> None:
        request = _request(visit, identity, name)
        request.job, request.timeout = JobRequest(spawn=True, key=_key(visit), timeout_seconds=request.timeout), None
        await self._conduct(visit, request, replies.accepted(replies.TEXT))

    async def job_result(self, visit: Visit, identity: Identity, job_id: str) -> None:
        request = _request(visit, identity, "")
        request.job = JobRequest(id=job_id)
        await self._conduct(visit, request, replies.accepted(visit.headers.get("accept", "")))

    async def _conduct(self, visit: Visit, request: Request, forms: tuple[replies.Form, ...]) -> None:
        with self._streams.admitted():
            body = Body(visit.headers.get("content-type", ""))
            call = self._dispatcher.admit(request)
            conversation = HttpConversation(call, body, forms, visit.stream, self._loop)
            try:
                if request.function:
                    _check_callee(call, forms)
                    body.data = await visit.read(functools.partial(_claim, call))
                visit.connection.watch(lambda: call.abort(Cancelled(GONE)))
                await self._answer(visit, call, conversation)
            except BaseException as error:
                conversation.end()
                self._dispatcher.finish(call, error)
                if not (isinstance(error, PackcallError) and visit.has_begun_reply):
                    raise
                await self._break_off(visit, conversation, error)
            else:
                self._dispatcher.finish(call, None)

    async def _answer(self, visit: Visit, call: Call, conversation: HttpConversation) -> None:
        (media_type, data, timings), _ = await self._dispatcher.run(call, conversation)
        call.bytes_sent += len(data)
        if (job := call.request.job) is not None and job.spawn:
            await visit.reply_json({"id": data.decode()}, 202, [(b"location", b"/jobs/" + data)])
        elif conversation.stream is None:
            await visit.reply(200, media_type, data, [(b"server-timing", replies.server_timing(timings).encode())])
        else:
            visit.expect_reader(len(data))
            await visit.stream(media_type, data, is_last=True)

    async def _break_off(self, visit: Visit, conversation: HttpConversation, error: PackcallError) -> None:
        """uvicorn closes the connection of a response that is left unfinished, and every HTTP client reports that."""
        if (stream := conversation.stream) is not None:
            data = stream.failure(error, self._dispatcher.settings.tracebacks)
            visit.expect_reader(len(data))
            await visit.write(data, is_last=stream.has_trailer)


def _request(visit: Visit, identity: Identity, name: str) -> Request:
    size, timeout = visit.declared_size(), visit.seconds("timeout")
    request = Request(name, timeout=timeout, size=size, wire_size=size, identity=identity, transport="http")
    request.trace_context = _tracing.context_in(visit.headers.items())
    return request


def _key(visit: Visit) -> str:
    """The same key as a packcall client's, with or without the quotes that the header's standard has."""
    if (text := visit.headers.get("idempotency-key")) is None:
        return ""
    key = (text[1:-1] if text.startswith('"') and text.endswith('"') else text).encode("latin-1")
    with contextlib.suppress(UnicodeDecodeError):
        if key:
            return key.decode()
    raise BadArgument("an Idempotency-Key must be text in UTF-8, and not empty")


def _check_callee(call: Call, forms: tuple[replies.Form, ...]) -> None:
    if call.callee.makes_ref:
        raise BadArgument(f"{quoted(call.callee.label)} makes an object: {NEEDS_A_CLIENT}")
    if call.callee.routine.is_generator:
        replies.stream_for(forms)


def _claim(call: Call, received: int) -> None:
    """A chunked body has no size until it ends."""
    if call._error is not None:
        raise copy_error(call._error)
    request = call.request
    if received > request.size:
        # The caller of a job only waits. It is the job that holds the arguments.
        (getattr(call, "candidate", None) or call).claim.add(received - request.size)
        request.size = request.wire_size = received
