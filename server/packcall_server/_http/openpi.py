"""`/openpi/NAME`: a function, or an object's `infer`, as the policy behind openpi's WebSocket protocol."""

from __future__ import annotations

import asyncio
import secrets
from typing import Any

from websockets.frames import CloseCode

from packcall._errors import BadArgument, Cancelled, PackcallError, RemoteError, UnsupportedValue
from packcall._protocol.source import LARGE_TREE_BYTES
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import Payload, Timings
from packcall_server._binding import Kind
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import GONE, Call, Request
from packcall_server._dispatch.conversation import Conversation
from packcall_server._dispatch.dispatch import State
from packcall_server._http import errors, openpi_messages
from packcall_server._http.payloads import ReceivedReply
from packcall_server._http.request import HttpRequest
from packcall_server._http.websocket import WebSocket
from packcall_server._registry.served import Served

_TICK_SECONDS = 0.25


async def serve_openpi(http: HttpRequest, name: str) -> None:
    """What a proxy should know is an HTTP status. The client shows no body, so the rest is a reason for closing."""
    dispatcher, streams, timeout = http.dispatcher, http.streams, http.seconds("timeout")
    http.identity.check_call(name)
    if dispatcher.is_draining:
        dispatcher.check_serving()
    socket = WebSocket(http, http.settings.max_message_bytes)
    session = _Session(http, socket, timeout)
    try:
        # The client waits for as long as the metadata takes, as it does while openpi's own server loads a model.
        with streams.admitted_for_queries():
            while dispatcher.state is State.STARTING and socket.is_open:
                await asyncio.sleep(_TICK_SECONDS)
        with streams.admitted():
            await session.run(name)
    except PackcallError as error:
        session.fail(error)
    except ConnectionError:
        pass
    finally:
        socket.close(CloseCode.INTERNAL_ERROR)


class _Session:
    """One robot's connection. It has one call at a time, and its object lives as long as it does."""

    _call: Call | None = None
    # Whether the client waits for an answer, which is the only time that it reads an error's text.
    _is_asked = False

    def __init__(self, http: HttpRequest, socket: WebSocket, timeout: float | None) -> None:
        self._http = http
        self._dispatcher = http.dispatcher
        self._socket = socket
        self._timeout = timeout
        self._lease = secrets.token_urlsafe(16)
        # With its lease's name in it, so that a step needs no lease, and so can leave no object behind.
        self._ref = ""
        self._arriving = Claim(http.dispatcher.budget)
        socket.on_arriving, socket.on_closed = self._claim, self._abort

    async def run(self, name: str) -> None:
        served = self._dispatcher.callees.find_served(self._http.identity, name)
        watcher = asyncio.create_task(self._watch())
        try:
            await self._socket.send(await (self._make_object(served) if served.is_class else self._metadata(served)))
            function, as_row = "infer" if served.is_class else name, _takes_rows(served)
            while (message := await self._next_observation()) is not None:
                request = Request(function, len(message), len(message), ref=self._ref, timeout=self._timeout)
                step = _Step(message, as_row)
                del message
                await self._socket.send(await self._run(request, step))
                self._is_asked = False
                self._close_if_drained()
        finally:
            watcher.cancel()
            self._arriving.close()
            self._dispatcher.refs.close_lease(self._http.identity, self._lease)

    def fail(self, error: PackcallError) -> None:
        found = errors.describe(error, self._dispatcher.settings.tracebacks)
        line = f"{found['kind'] if isinstance(error, RemoteError) else found['error']}: {found['message']}"
        text = f"{found.get('traceback', '').rstrip()}\n{line}".lstrip()
        self._socket.close(CloseCode.INTERNAL_ERROR, line, text if self._is_asked else "")

    async def _make_object(self, served: Served) -> Any:
        """Return its metadata."""
        ref = await self._run(Request(served.name, lease=self._lease), _Construction())
        self._ref = f"{self._lease}/{ref.id}"
        if "infer" not in ref.methods:
            raise BadArgument(f"{served.name} has no method infer, which openpi's clients call")
        found = [name for name in ref.methods if name.partition(".")[0] == "metadata"]
        return await self._run(Request(found[0], ref=self._ref), _Step()) if found else openpi_messages.write({})

    async def _metadata(self, served: Served) -> Any:
        if served.routine.is_generator:
            raise BadArgument(f"{served.name} is a generator, and an observation gets one answer")
        if (name := f"{served.name}.metadata") in self._dispatcher.catalog.all():
            return await self._run(Request(name), _Step())
        return openpi_messages.write({})

    async def _next_observation(self) -> bytes | None:
        try:
            return await self._socket.receive()
        finally:
            self._is_asked = True
            self._arriving.close()
            self._arriving = Claim(self._dispatcher.budget)

    async def _run(self, request: Request, conversation: Conversation) -> Any:
        if not self._socket.is_open:
            raise ConnectionError
        request.transport = "openpi"
        try:
            with self._http.admitted(request) as call:
                self._call = call
                reply, exporter = await self._dispatcher.run(call, conversation)
                call.mark_sent(exporter, 0)
                call.bytes_sent += len(reply) if isinstance(reply, bytes) else 0
                return reply
        finally:
            self._call = None

    async def _watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(min(_TICK_SECONDS, self._dispatcher.settings.lease_seconds / 4))
                if self._call is None:
                    self._http.identity.check_valid()
                    self._close_if_drained()
                if self._ref:
                    self._dispatcher.refs.renew(self._http.identity, self._lease)
        except PackcallError as error:
            self.fail(error)

    def _close_if_drained(self) -> None:
        if self._dispatcher.is_draining and not self._is_asked:
            self._socket.close(CloseCode.GOING_AWAY, "the server is draining; connect again")

    def _claim(self, size: int) -> None:
        try:
            self._arriving.add(size)
        except PackcallError as error:
            self._is_asked = True
            self.fail(error)

    def _abort(self) -> None:
        if self._call is not None:
            self._call.abort(Cancelled(GONE))


def _takes_rows(served: Served) -> bool:
    """Whether it is batched and takes a list of observations, which then need no leading axis."""
    first = served.routine.signature.parameters.positional[:1]
    return bool(served.policy.batch and first and first[0].converter.describe().kind is Kind.ITEMS)


class _Step(Conversation):
    """A call with one observation, or with no argument."""

    def __init__(self, message: bytes | None = None, as_row: bool = False) -> None:
        self.is_large = len(message or b"") > LARGE_TREE_BYTES
        self._message = message
        self._as_row = as_row

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        message, self._message = self._message, None
        if message is None:
            return [], {}
        observation = openpi_messages.read(message, importer)
        return [[observation] if self._as_row else observation], {}

    def new_reply(self, exporter: Exporter) -> ReceivedReply:
        return ReceivedReply(exporter, self._write)

    def seal(self, reply: ReceivedReply, timings: Timings) -> Any:
        return reply.written

    def _write(self, value: Any) -> bytes:
        if self._as_row and not (isinstance(value, list | tuple) and len(value) == 1):
            raise UnsupportedValue("a policy that takes a list of observations must return a list, with one for each")
        return openpi_messages.write(value[0] if self._as_row else value)


class _Construction(Conversation):
    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        return [], {}

    def new_reply(self, exporter: Exporter) -> Encoder:
        return Encoder(Payload(), exporter)

    def seal(self, reply: Encoder, timings: Timings) -> Any:
        return reply.payload.values[0].ref
