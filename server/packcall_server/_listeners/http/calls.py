"""`POST /call/NAME`."""

from __future__ import annotations

import asyncio
import functools

from packcall import _tracing
from packcall._errors import BadArgument, Cancelled, PackcallError, fresh
from packcall._values.problems import quoted
from packcall_server._dispatch.call import Call, Request
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._identity import Identity
from packcall_server._listeners.http.visit import GONE, Visit
from packcall_server._services.http import replies
from packcall_server._services.http.arguments import Body
from packcall_server._services.http.conversation import HttpConversation
from packcall_server._services.http.payloads import NEEDS_A_CLIENT
from packcall_server._services.streams import Streams


class Calls:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams
        self._loop = asyncio.get_running_loop()

    async def call(self, visit: Visit, identity: Identity, name: str) -> None:
        with self._streams.admitted():
            forms = replies.accepted(visit.headers.get("accept", ""))
            body = Body(visit.headers.get("content-type", ""))
            size = visit.declared_size()
            request = Request(
                name, timeout=visit.seconds("timeout"), size=size, wire_size=size, identity=identity, transport="http"
            )
            request.trace_context = _tracing.context_in(visit.headers.items())
            call = self._dispatcher.admit(request)
            conversation = HttpConversation(call, body, forms, visit.stream, self._loop)
            try:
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
        if conversation.stream is None:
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


def _check_callee(call: Call, forms: tuple[replies.Form, ...]) -> None:
    if call.callee.makes_ref:
        raise BadArgument(f"{quoted(call.callee.label)} makes an object: {NEEDS_A_CLIENT}")
    if call.callee.routine.is_generator:
        replies.stream_for(forms)


def _claim(call: Call, received: int) -> None:
    """A chunked body has no size until it ends."""
    if call._error is not None:
        raise fresh(call._error)
    request = call.request
    if received > request.size:
        call.claim.add(received - request.size)
        request.size = request.wire_size = received
