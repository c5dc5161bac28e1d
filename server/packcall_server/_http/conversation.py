"""One call whose arguments are an HTTP body, and whose reply is another."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from packcall._errors import Cancelled, LimitExceeded, PackcallError, copy_error, undeliverable
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import GONE, Call, Request
from packcall_server._dispatch.conversation import Conversation, Signal, pending
from packcall_server._http import errors, replies
from packcall_server._http.arguments import Body
from packcall_server._http.payloads import ReceivedReply, refuse_objects
from packcall_server._http.request import HttpRequest
from packcall_server._refs.exporter import ResultExporter

_LARGE_BYTES = 32 << 10
_ENDED = "the call has ended"


class HttpConversation(Conversation):
    is_duplex = True
    _call: Call
    # Set once the result has turned out to be a generator's items.
    _stream: replies.Stream | None = None
    _writing: asyncio.Task[None] | None = None
    _sent: Signal | None = None
    _is_ended = False

    def __init__(self, http: HttpRequest, accept: str = "") -> None:
        self._http = http
        self._forms = replies.accepted(accept or http.headers.get("accept", ""))
        self._body = Body(http.headers.get("content-type", ""))
        self._loop = asyncio.get_running_loop()

    async def conduct(self, request: Request) -> None:
        http = self._http
        with http.streams.admitted():
            try:
                with http.admitted(request) as self._call:
                    if request.function:
                        await self._read_body()
                    await self._answer()
            except PackcallError as error:
                if self._writing is not None:  # An item is never cut in two.
                    http.expect_reader(0)
                    await self._writing
                if self._stream is None or not http.has_begun_reply:
                    raise
                # uvicorn closes the connection of a response that is left unfinished, and every client reports that.
                data = self._stream.failure % errors.body_of(error, http.settings.tracebacks)
                http.expect_reader(len(data))
                await http.write(data, is_last=self._stream.has_trailer)

    async def _read_body(self) -> None:
        refuse_objects(self._call)
        if self._call.callee.routine.is_generator:
            replies.stream_for(self._forms)
        self._body.data = await self._http.read(self._claim)
        self.is_large = len(self._body.data) > _LARGE_BYTES or not self._body.is_json

    def _claim(self, more: int) -> None:
        call = self._call
        if call.error is not None:
            raise copy_error(call.error)
        if more:
            call.claim.add(more)
            call.request.size = call.request.wire_size = call.request.size + more

    async def _answer(self) -> None:
        http, call = self._http, self._call
        http.connection.watch(lambda: call.abort(Cancelled(GONE)))
        try:
            (written, timings), _ = await http.dispatcher.run(call, self)
        finally:
            self._is_ended = True
            self._settle(Cancelled(_ENDED))
        if self._stream is not None:
            return await self._write_piece(self._stream.end(timings), is_last=True)
        media_type, data = written
        with self._sending(data):
            if (job := call.request.job) is not None and job.spawn:
                await http.reply_json({"id": data.decode()}, 202, [(b"location", b"/jobs/" + data)])
            else:
                await http.reply(200, media_type, data, [(b"server-timing", replies.server_timing(timings))])

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        return self._body.read(self._call.callee.routine, importer)

    def new_reply(self, exporter: Exporter) -> ReceivedReply:
        return ReceivedReply(exporter, self._in_its_form)

    def _in_its_form(self, value: Any) -> tuple[str, bytes]:
        with contextlib.closing(Claim(self._http.dispatcher.budget)) as claim:
            return replies.write(value, self._forms if self._stream is None else [self._stream.item], claim.add)

    def seal(self, reply: ReceivedReply, timings: Timings) -> tuple[Any, Timings]:
        return reply.written, timings

    def begin_iteration(self) -> None:
        self._stream = replies.stream_for(self._forms)

    def await_credit(self) -> None:
        """The socket is the credit: `send_items` waits while the client is behind."""

    def send_items(self, reply: ReceivedReply, exporter: ResultExporter, cut_short: bool = False) -> Signal:
        self._call.mark_sent(exporter, 0)
        self._sent = sent = pending()
        try:
            self._loop.call_soon_threadsafe(self._start_writing, reply.written[1])
        except RuntimeError:
            sent.set_result(Cancelled("the server has stopped"))
        return sent

    def _start_writing(self, data: bytes) -> None:
        if self._is_ended:
            self._settle(Cancelled(_ENDED))
        else:
            self._writing = self._loop.create_task(self._write_item(data))

    async def _write_item(self, data: bytes) -> None:
        error: PackcallError | None = Cancelled(_ENDED)
        try:
            await self._write_piece(data, is_last=False)
            error = None
        except PackcallError as refusal:
            error = copy_error(refusal)
        finally:
            self._writing = None
            self._settle(error)

    async def _write_piece(self, data: bytes, is_last: bool) -> None:
        http, stream = self._http, self._stream
        assert stream is not None
        data = (stream.opening if not http.has_begun_reply else b"" if is_last else stream.separator) + data
        with self._sending(data):
            if is_last:
                http.expect_reader(len(data))
            await http.stream(stream.item.media_type, data, is_last)

    @contextlib.contextmanager
    def _sending(self, data: bytes) -> Iterator[None]:
        """It is a copy, which stays for as long as its reader takes."""
        try:
            with self._call.claim.copy_of_result(len(data), is_made=True):
                self._call.bytes_sent += len(data)
                yield
        except LimitExceeded as error:
            raise undeliverable(error) from None

    def _settle(self, error: PackcallError | None) -> None:
        """Let the function go on."""
        if self._sent is not None and not self._sent.done():
            self._sent.set_result(error)
