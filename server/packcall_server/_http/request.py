"""One request and its response, each at no less than `--min-upload-rate`."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from packcall import _tracing
from packcall._errors import BadArgument, Cancelled, LimitExceeded, PackcallError, UnsupportedValue, copy_error
from packcall._values.problems import quoted
from packcall_server._access.identity import Identity
from packcall_server._dispatch.call import GONE, Call, Request
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http import errors, replies
from packcall_server._http.connection import IDLE_SECONDS, SCOPE_KEY, SLACK_BYTES, Connection
from packcall_server._registry.served import Routine
from packcall_server._transports.streams import Streams

Headers = Iterable[tuple[bytes, bytes]]

_PIECE_BYTES = 1 << 20
_NO_SNIFFING = b"x-content-type-options", b"nosniff"
_TOO_SLOW = errors.with_status(408, LimitExceeded("the request is slower than --min-upload-rate"))
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class HttpRequest:
    # Set unless its path needs no token.
    identity: Identity

    def __init__(self, scope: Scope, receive: Receive, send: Send, dispatcher: Dispatcher, streams: Streams) -> None:
        self.scope = scope
        self.connection: Connection = scope[SCOPE_KEY]
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.has_begun_reply = False
        self.receive = receive
        self.send = send
        self.dispatcher = dispatcher
        self.streams = streams
        self.settings = dispatcher.settings
        # The most bytes that the body may have, and what says so.
        self.limit = self.settings.max_message_bytes, "--max-message-bytes"
        self.connection.request, self.connection.seconds_left = self, math.inf

    def close(self) -> None:
        """The next request may have begun already, since MCP's SDK goes on for a moment after its reply."""
        if (connection := self.connection).request is self:
            connection.request, connection.on_lost, connection.seconds_left = None, None, IDLE_SECONDS

    def functions(self) -> dict[str, Routine]:
        """Those that the caller may call."""
        served = self.dispatcher.callees.served_for(self.identity).items()
        return {name: each.routine for name, each in served if not each.is_class}

    @contextlib.contextmanager
    def admitted(self, request: Request) -> Iterator[Call]:
        """A call of this caller's, which ends with the block."""
        request.identity, request.trace_context = self.identity, _tracing.context_in(self.headers.items())
        call = self.dispatcher.admit(request)
        try:
            yield call
        except BaseException as error:
            self.dispatcher.finish(call, error)
            raise
        self.dispatcher.finish(call, None)

    def parameter(self, name: str, *others: str) -> str | None:
        """Of the query, which may have only these. Another would be an argument, put in the wrong place."""
        if not self.scope["query_string"]:
            return None
        query = QueryParams(self.scope["query_string"])
        if unknown := query.keys() - {name, *others}:
            taken = " and ".join((name, *others))
            raise BadArgument(f"the query takes only {taken}, not {quoted(min(unknown))}; arguments go in the body")
        return query.get(name)

    def seconds(self, name: str, *others: str) -> float | None:
        if (text := self.parameter(name, *others)) is None:
            return None
        with contextlib.suppress(ValueError):
            if 0 < (seconds := float(text)) < math.inf:
                return seconds
        raise BadArgument(f"{name} takes a positive number of seconds, not {quoted(text)}")

    def declared_size(self) -> int:
        size = int(self.headers.get("content-length", 0))
        self._check_size(size)
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            why = "cannot read a compressed body; send it without Content-Encoding"
            raise errors.with_status(415, UnsupportedValue(why))
        return size

    async def read(self, on_piece: Callable[[int], None]) -> bytes:
        """`on_piece` may refuse each. It is given the bytes that `declared_size` left out, as of a chunked body."""
        connection, pieces, size = self.connection, [], 0
        connection.if_late = _TOO_SLOW
        connection.note_upload(0)
        try:
            while True:
                message = await self.receive()
                if message["type"] != "http.request":
                    raise copy_error(_TOO_SLOW) if connection.seconds_left < 0 else Cancelled(GONE)
                pieces.append(piece := message["body"])
                size += len(piece)
                self._check_size(size)
                on_piece(0 if "content-length" in self.headers else len(piece))
                if not message["more_body"]:
                    return b"".join(pieces)
                connection.note_upload(len(piece))
        finally:
            connection.seconds_left, connection.if_late = math.inf, None

    async def reply(self, status: int, media_type: str, body: bytes, headers: Headers = ()) -> None:
        self.expect_reader(len(body))
        await self._begin(status, media_type, [(b"content-length", b"%d" % len(body)), *headers])
        await self.write(body, is_last=True)

    async def reply_json(self, value: Any, status: int = 200, headers: Headers = ()) -> None:
        await self.reply(status, replies.JSON, json.dumps(value).encode(), [(b"cache-control", b"no-store"), *headers])

    async def refuse(self, error: PackcallError, headers: Headers = ()) -> None:
        status = errors.status_of(error)
        body = errors.body_of(error, self.settings.tracebacks, is_about_a_job=self.scope["path"].startswith("/jobs"))
        await self.reply(status, replies.JSON, body, [*_ERROR_HEADERS.get(status, ()), *headers])

    async def stream(self, media_type: str, data: bytes, is_last: bool = False) -> None:
        """The status waits for the first piece, so that an early failure can still have its own."""
        if not self.has_begun_reply:
            await self._begin(200, media_type, [(b"x-accel-buffering", b"no"), (b"cache-control", b"no-store")])
        await self.write(data, is_last)

    async def write(self, data: bytes, is_last: bool) -> None:
        for begin in range(0, len(data) or 1, _PIECE_BYTES):
            end = begin + _PIECE_BYTES
            has_more = not is_last or end < len(data)
            await self.send({"type": "http.response.body", "body": data[begin:end], "more_body": has_more})

    def expect_reader(self, size: int) -> None:
        """From now on the client must keep up. While a generator runs, it may take its time."""
        self.connection.seconds_left = self.connection.seconds_for(size + SLACK_BYTES)

    async def _begin(self, status: int, media_type: str, headers: Headers) -> None:
        lines = [(b"content-type", media_type.encode()), _NO_SNIFFING, *headers]
        await self.send({"type": "http.response.start", "status": status, "headers": lines})
        self.has_begun_reply = True

    def _check_size(self, size: int) -> None:
        if size > (most := self.limit[0]):
            raise LimitExceeded(f"the body has {size} bytes or more, past {self.limit[1]} ({most})")
