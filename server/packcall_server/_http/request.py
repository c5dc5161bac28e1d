"""One request and its response, each at no less than `--min-upload-rate`."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from packcall._errors import BadArgument, Cancelled, LimitExceeded, PackcallError, copy_error
from packcall._values.problems import quoted
from packcall_server._dispatch.call import GONE
from packcall_server._http import errors, replies
from packcall_server._http.connection import IDLE_SECONDS, SCOPE_KEY, Connection
from packcall_server._settings import Settings

Headers = Iterable[tuple[bytes, bytes]]


_GRACE_SECONDS = 3.0
# The most that bytes which came early can pay for.
_BANKED_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20
_NO_SNIFFING = b"x-content-type-options", b"nosniff"
_TOO_SLOW = errors.TooSlow("the request is slower than --min-upload-rate")
_ERROR_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class HttpRequest:
    __slots__ = ("_receive", "_send", "_settings", "connection", "has_begun_reply", "headers", "scope")

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.scope = scope
        self.connection: Connection = scope[SCOPE_KEY]
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        self.has_begun_reply = False
        self._receive = receive
        self._send = send
        self._settings = settings
        self.connection.is_busy, self.connection.seconds_left = True, math.inf

    def close(self) -> None:
        connection = self.connection
        connection.is_busy, connection.on_lost, connection.seconds_left = False, None, IDLE_SECONDS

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
            raise errors.WrongMediaType("cannot read a compressed body; send it without Content-Encoding")
        return size

    async def read(self, on_progress: Callable[[int], None]) -> bytes:
        """`on_progress` is given the number of bytes so far, and may refuse them."""
        connection, rate = self.connection, self._settings.min_upload_rate
        pieces, size = [], 0
        connection.seconds_left, connection.if_late = _GRACE_SECONDS, _TOO_SLOW
        try:
            while True:
                message = await self._receive()
                if message["type"] != "http.request":
                    raise copy_error(_TOO_SLOW) if connection.seconds_left < 0 else Cancelled(GONE)
                pieces.append(piece := message["body"])
                size += len(piece)
                self._check_size(size)
                on_progress(size)
                if not message["more_body"]:
                    return b"".join(pieces)
                earned = connection.seconds_left + len(piece) / rate
                connection.seconds_left = min(earned, _GRACE_SECONDS + _BANKED_BYTES / rate)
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
        body = errors.body_of(error, self._settings.tracebacks, is_about_a_job=self.scope["path"].startswith("/jobs"))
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
            await self._send({"type": "http.response.body", "body": data[begin:end], "more_body": has_more})

    def expect_reader(self, size: int) -> None:
        """From now on the client must keep up. While a generator runs, it may take its time."""
        self.connection.seconds_left = _GRACE_SECONDS + (size + _BANKED_BYTES) / self._settings.min_upload_rate

    async def _begin(self, status: int, media_type: str, headers: Headers) -> None:
        lines = [(b"content-type", media_type.encode()), _NO_SNIFFING, *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": lines})
        self.has_begun_reply = True

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_message_bytes):
            raise LimitExceeded(f"the body has {size} bytes or more, past --max-message-bytes ({most})")
