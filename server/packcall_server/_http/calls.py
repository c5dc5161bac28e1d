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
from packcall_server._http.request import HttpRequest
from packcall_server._transports.streams import Streams


class Calls:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams
        self._loop = asyncio.get_running_loop()

    async def call(self, http: HttpRequest, identity: Identity, name: str) -> None:
        request = _request(http, identity, name)
        if "idempotency-key" in http.headers:
            request.job = JobRequest(key=_key(http), timeout_seconds=request.timeout)
        await self._conduct(http, request, replies.accepted(http.headers.get("accept", "")))

    async def spawn(self, http: HttpRequest, identity: Identity, name: str) -> None:
        request = _request(http, identity, name, "logs")
        if (logs := http.parameter("logs", "timeout")) not in (None, "true", "false"):
            raise BadArgument(f"logs takes true or false, not {quoted(logs or '')}")
        request.logs = logs == "true"
        request.job, request.timeout = JobRequest(spawn=True, key=_key(http), timeout_seconds=request.timeout), None
        await self._conduct(http, request, replies.accepted(replies.TEXT))

    async def job_result(self, http: HttpRequest, identity: Identity, job_id: str) -> None:
        request = _request(http, identity, "")
        request.job = JobRequest(id=job_id)
        await self._conduct(http, request, replies.accepted(http.headers.get("accept", "")))

    async def _conduct(self, http: HttpRequest, request: Request, forms: tuple[replies.Form, ...]) -> None:
        with self._streams.admitted():
            body = Body(http.headers.get("content-type", ""))
            call = self._dispatcher.admit(request)
            conversation = HttpConversation(call, body, forms, http.stream, self._loop, self._dispatcher.budget)
            try:
                if request.function:
                    _check_callee(call, forms)
                    body.data = await http.read(functools.partial(_claim, call))
                http.connection.watch(lambda: call.abort(Cancelled(GONE)))
                await self._answer(http, call, conversation)
            except BaseException as error:
                writing = conversation.end()
                self._dispatcher.finish(call, error)
                if writing is not None and isinstance(error, PackcallError):
                    http.expect_reader(0)
                    await writing
                if not (isinstance(error, PackcallError) and http.has_begun_reply):
                    raise
                await self._break_off(http, conversation, error)
            else:
                self._dispatcher.finish(call, None)

    async def _answer(self, http: HttpRequest, call: Call, conversation: HttpConversation) -> None:
        (media_type, data, timings), _ = await self._dispatcher.run(call, conversation)
        with conversation.sending(data):
            if (job := call.request.job) is not None and job.spawn:
                await http.reply_json({"id": data.decode()}, 202, [(b"location", b"/jobs/" + data)])
            elif conversation.stream is None:
                await http.reply(200, media_type, data, [(b"server-timing", replies.server_timing(timings).encode())])
            else:
                http.expect_reader(len(data))
                await http.stream(media_type, data, is_last=True)

    async def _break_off(self, http: HttpRequest, conversation: HttpConversation, error: PackcallError) -> None:
        """uvicorn closes the connection of a response that is left unfinished, and every HTTP client reports that."""
        if (stream := conversation.stream) is not None:
            data = stream.failure(error, self._dispatcher.settings.tracebacks)
            http.expect_reader(len(data))
            await http.write(data, is_last=stream.has_trailer)


def _request(http: HttpRequest, identity: Identity, name: str, *more_parameters: str) -> Request:
    size, timeout = http.declared_size(), http.seconds("timeout", *more_parameters)
    request = Request(name, timeout=timeout, size=size, wire_size=size, identity=identity, transport="http")
    request.trace_context = _tracing.context_in(http.headers.items())
    return request


def _key(http: HttpRequest) -> str:
    """The same key as a packcall client's, with or without the quotes that the header's standard has."""
    if (text := http.headers.get("idempotency-key")) is None:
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
    if call.error is not None:
        raise copy_error(call.error)
    request = call.request
    if received > request.size:
        call.claim.add(received - request.size)
        request.size = request.wire_size = received
