"""One call whose arguments are an HTTP body, and whose reply is another."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from packcall._errors import Cancelled, PackcallError
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.budget import Budget, Claim
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Conversation, Signal
from packcall_server._http import replies
from packcall_server._http.arguments import Body
from packcall_server._http.payloads import as_received
from packcall_server._refs.exporter import ResultExporter

_LARGE_BYTES = 32 << 10

_GO_ON: Signal = concurrent.futures.Future()
_GO_ON.set_result(None)


class HttpReply:
    """It is written as it is added, so it borrows nothing."""

    body_size = 0
    media_type = ""
    data = b""

    def __init__(self, conversation: HttpConversation, exporter: Exporter) -> None:
        self._conversation = conversation
        self._exporter = exporter

    def add(self, value: Any, root: str) -> None:
        value = as_received(value, root, self._exporter)
        conversation = self._conversation
        with contextlib.closing(Claim(conversation.budget)) as claim:
            if (stream := conversation.stream) is not None:
                replies.make_room(value, stream.media_type, claim.add)
                self.data = stream.item(value)
            else:
                self.media_type, self.data = replies.write(value, conversation.forms, claim.add)

    def snapshot(self) -> None:
        pass


class HttpConversation(Conversation):
    """`write` sends a piece of a stream, given the stream's media type. It runs on the loop."""

    is_duplex = True
    # Set once the result has turned out to be a generator's items.
    stream: replies.Stream | None = None
    _writing: concurrent.futures.Future[None] | None = None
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
        self.budget = budget
        self.forms = forms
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

    def new_reply(self, exporter: Exporter) -> HttpReply:
        return HttpReply(self, exporter)

    def seal(self, reply: HttpReply, timings: Timings) -> tuple[str, bytes, Timings]:
        if self.stream is not None:
            return self.stream.media_type, self.stream.end(timings), timings
        return reply.media_type, reply.data, timings

    def begin_iteration(self) -> None:
        self.stream = replies.stream_for(self.forms)

    def await_credit(self) -> Signal:
        """The socket is the credit: `send_items` waits while the client is behind."""
        return _GO_ON

    def send_items(self, reply: HttpReply, exporter: ResultExporter, cut_short: bool = False) -> Signal:
        self._call.mark_sent(exporter, 0)
        sent: Signal = concurrent.futures.Future()
        sent.set_running_or_notify_cancel()

        def settle(writing: concurrent.futures.Future[None]) -> None:
            error: PackcallError | None = None
            if writing.cancelled() or writing.exception() is not None:
                error = Cancelled("the call has ended")
            sent.set_result(error)

        sending = self._send(reply.data)
        try:
            self._writing = asyncio.run_coroutine_threadsafe(sending, self._loop)
        except RuntimeError:
            sending.close()
            sent.set_result(Cancelled("the server has stopped"))
        else:
            self._writing.add_done_callback(settle)
        return sent

    def end(self) -> None:
        """On the loop. Nothing more goes out for the function, and it waits no longer."""
        self._is_ended = True
        if self._writing is not None:
            self._writing.cancel()

    async def _send(self, data: bytes) -> None:
        if self.stream is not None and not self._is_ended:
            self._call.bytes_sent += len(data)
            await self._write(self.stream.media_type, data)
