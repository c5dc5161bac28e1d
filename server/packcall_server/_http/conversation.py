"""One call whose arguments are an HTTP body, and whose reply is another."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from packcall._errors import Cancelled, LimitExceeded, PackcallError, copy_error, undeliverable
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.budget import Budget, Claim
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Conversation, Signal, pending
from packcall_server._http import replies
from packcall_server._http.arguments import Body
from packcall_server._http.payloads import ReceivedReply
from packcall_server._refs.exporter import ResultExporter

_LARGE_BYTES = 32 << 10
_ENDED = "the call has ended"

_GO_ON: Signal = concurrent.futures.Future()
_GO_ON.set_result(None)


class HttpConversation(Conversation):
    """`write` sends a piece of a stream, given the stream's media type. It runs on the loop."""

    is_duplex = True
    # Set once the result has turned out to be a generator's items.
    stream: replies.Stream | None = None
    _writing: asyncio.Task[None] | None = None
    _sent = _GO_ON
    _is_ended = False

    def __init__(
        self,
        call: Call,
        body: Body,
        forms: tuple[replies.Form, ...],
        write: Callable[[str, bytes], Awaitable[None]],
        loop: asyncio.AbstractEventLoop,
        budget: Budget,
    ) -> None:
        self._budget = budget
        self._forms = forms
        self._call = call
        self._body = body
        self._write = write
        self._loop = loop

    @property
    def is_large(self) -> bool:  # type: ignore[override]
        """The body arrives after this conversation is made."""
        return len(self._body.data) > _LARGE_BYTES or not self._body.is_json

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        return self._body.read(self._call.callee.routine, importer)

    def new_reply(self, exporter: Exporter) -> ReceivedReply:
        return ReceivedReply(exporter, self._in_its_form)

    def seal(self, reply: ReceivedReply, timings: Timings) -> tuple[str, bytes, Timings]:
        if self.stream is not None:
            return self.stream.media_type, self.stream.end(timings), timings
        media_type, data = reply.written
        return media_type, data, timings

    def _in_its_form(self, value: Any) -> tuple[str, bytes]:
        with contextlib.closing(Claim(self._budget)) as claim:
            if self.stream is None:
                return replies.write(value, self._forms, claim.add)
            replies.make_room(value, self.stream.media_type, claim.add)
            return self.stream.media_type, self.stream.item(value)

    def begin_iteration(self) -> None:
        self.stream = replies.stream_for(self._forms)

    def await_credit(self) -> Signal:
        """The socket is the credit: `send_items` waits while the client is behind."""
        return _GO_ON

    def send_items(self, reply: ReceivedReply, exporter: ResultExporter, cut_short: bool = False) -> Signal:
        self._call.mark_sent(exporter, 0)
        self._sent = sent = pending()
        try:
            self._loop.call_soon_threadsafe(self._start_writing, *reply.written)
        except RuntimeError:
            sent.set_result(Cancelled("the server has stopped"))
        return sent

    def end(self) -> asyncio.Task[None] | None:
        """On the loop. The function waits no longer. Return what still writes an item, which is never cut in two."""
        self._is_ended = True
        self._settle(Cancelled(_ENDED))
        return self._writing

    @contextlib.contextmanager
    def sending(self, data: bytes) -> Iterator[None]:
        """It is a copy, which stays for as long as its reader takes."""
        with contextlib.ExitStack() as counted:
            try:
                counted.enter_context(self._call.claim.copy_of_result(len(data), is_made=True))
            except LimitExceeded as error:
                raise undeliverable(error) from None
            self._call.bytes_sent += len(data)
            yield

    def _start_writing(self, media_type: str, data: bytes) -> None:
        if self._is_ended:
            self.end()
        else:
            self._writing = self._loop.create_task(self._send(media_type, data))

    async def _send(self, media_type: str, data: bytes) -> None:
        error: PackcallError | None = Cancelled(_ENDED)
        try:
            with self.sending(data):
                await self._write(media_type, data)
            error = None
        except PackcallError as refusal:
            error = copy_error(refusal)
        finally:
            self._writing = None
            self._settle(error)

    def _settle(self, error: PackcallError | None) -> None:
        if not self._sent.done():
            self._sent.set_result(error)
