"""One client's connection: uvicorn's, with the limits that uvicorn leaves to a proxy in front of it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from packcall._errors import BadArgument, LimitExceeded, PackcallError
from packcall_server._http import errors

SCOPE_KEY = "packcall.connection"
# Longer than that of the usual load balancers, so that they are the ones to close.
IDLE_SECONDS = 75
# Anyone can make a protocol's library warn, and what it would say of the app is logged where it happens.
SILENT = logging.Logger("silent", logging.CRITICAL + 1)
# What may be on its way at any moment. A client gets time for it, and bytes that came early pay for no more.
SLACK_BYTES = 1 << 20

_GRACE_SECONDS = 3.0
_FIRST_REQUEST_SECONDS = 10.0
_LINGER_SECONDS = 30.0
_MOST_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """Responses are written to its `write`, `is_closing` and `close`, in place of the transport's."""

    # Counted down by `tick`, so that the time in which the server itself stood still is not held against a client.
    seconds_left = _FIRST_REQUEST_SECONDS
    # The request that is being answered.
    request: object | None = None
    # The answer if the time runs out. With none, the connection is just dropped.
    if_late: PackcallError | None = None
    on_lost: Callable[[], object] | None = None
    # A second such clock, for a client that has only to read, or to leave.
    _seconds_to_read = math.inf
    _unparsed = 0
    _is_amid_request = _is_lingering = False
    _other_protocol: Callable[[bytes], None] | None = None

    def __init__(self, least_rate: int, *args: Any) -> None:
        super().__init__(*args)
        self._least_rate = least_rate
        self.logger = SILENT
        self.access_log = False

    def tick(self, seconds: float) -> None:
        self.seconds_left -= seconds
        self._seconds_to_read -= seconds
        if min(self.seconds_left, self._seconds_to_read) < 0:
            if self.if_late is None or self.is_closing():
                self.transport.abort()
            else:
                self._refuse(self.if_late)
                self.transport.close()

    def seconds_for(self, size: float) -> float:
        return _GRACE_SECONDS + size / self._least_rate

    def note_upload(self, size: int) -> None:
        """Start the clock if it stands, and give the client the time that these bytes have earned."""
        left = _GRACE_SECONDS if self.seconds_left == math.inf else self.seconds_left
        self.seconds_left = min(left + size / self._least_rate, self.seconds_for(SLACK_BYTES))

    def watch(self, on_lost: Callable[[], object]) -> None:
        """uvicorn stops reading after a large body, and would not notice that the client has left."""
        self.on_lost = on_lost
        self.flow.resume_reading()

    def hand_over(self, on_data: Callable[[bytes], None], on_lost: Callable[[], object]) -> None:
        """From here on the connection speaks another protocol, and its request gets no response."""
        self.cycle.disconnected = True
        self._other_protocol = on_data
        self.watch(on_lost)

    def write(self, data: bytes) -> None:
        if not self.is_closing():
            self.transport.write(data)

    def expect_reading(self, size: float) -> None:
        """Drop the client unless it has read all, or left, in the time for so many bytes."""
        self._seconds_to_read = self.seconds_for(size)

    def is_closing(self) -> bool:
        return self._is_lingering or self.transport.is_closing()

    def close(self) -> None:
        if self._is_amid_request:
            self.linger()
        else:
            self.transport.close()

    def linger(self) -> None:
        """Closing with input unread resets the connection, and the client loses our answer: RFC 9112, section 9.6."""
        if not self.is_closing():
            self._is_lingering, self._seconds_to_read = True, _LINGER_SECONDS
            self.flow.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        on_lost, self.on_lost, self._other_protocol = self.on_lost, None, None
        if on_lost is not None:
            on_lost()
        if self.cycle is not None:
            self.cycle.transport = self.transport  # Leaves no cycle of references.

    def data_received(self, data: bytes) -> None:
        if self._is_lingering:
            return
        if self._other_protocol is not None:
            return self._other_protocol(data)
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        while data:
            data = self._parse(data)
        if self._unparsed > _MOST_HEAD_BYTES:
            error = LimitExceeded(f"the request's headers take over {_MOST_HEAD_BYTES} bytes")
            self._refuse(errors.with_status(431, error))

    def on_headers_complete(self) -> None:
        self._unparsed, self._is_amid_request = 0, True
        if not self._declines_upgrade():
            self.scope[SCOPE_KEY] = self  # type: ignore[literal-required]
            super().on_headers_complete()
            self.cycle.transport = self  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._declines_upgrade():
            self._is_amid_request = False
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_amid_request and self.expect_100_continue and self.cycle.response_complete:
            self.linger()  # The body may never come, and the next request would be taken for it.

    def _parse(self, data: bytes) -> bytes:
        """Return what is left to parse."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(BadArgument("the request is not valid HTTP/1.1"))
        except httptools.HttpParserUpgrade as offer:
            if self._declines_upgrade():
                # The parser has taken the body for another protocol's, so a new one gets the request without the offer.
                start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
                lines = [start, *(b"%s: %s" % each for each in self.headers if each[0] != b"upgrade"), b""]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.
                return b"\r\n".join([*lines, data[offer.args[0] :]])
        return b""

    def _declines_upgrade(self) -> bool:
        """Any offer but a WebSocket's handshake, as RFC 9110, section 7.8, allows."""
        if not self.parser.should_upgrade():
            return False
        headers = dict(self.headers)
        has_body = b"transfer-encoding" in headers or int(headers.get(b"content-length", 0))
        return b"upgrade" in headers and bool(has_body or headers[b"upgrade"].lower() != b"websocket")

    def _refuse(self, error: PackcallError) -> None:
        if self.request and self.if_late is None:
            self.transport.abort()  # An answer now would pass for that of the call in progress.
        else:
            status, body = HTTPStatus(errors.status_of(error)), errors.body_of(error)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: {len(body)}\r\n"
            self.write(f"{head}content-type: application/json\r\nconnection: close\r\n\r\n".encode() + body)
            self.linger()
