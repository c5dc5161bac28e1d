"""One client's connection: uvicorn's, with the limits that uvicorn leaves to a proxy in front of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from packcall._errors import PackcallError
from packcall_server._http import errors

SCOPE_KEY = "packcall.connection"
# Longer than that of the usual load balancers, so that they are the ones to close.
IDLE_SECONDS = 75

_FIRST_REQUEST_SECONDS = 10.0
_MOST_HEAD_BYTES = 64 << 10
# Anyone can make uvicorn warn, and what it would say of the app is logged where it happens.
_SILENT = logging.Logger("uvicorn", logging.CRITICAL + 1)


class Connection(HttpToolsProtocol):
    # Counted down by `tick`, so that the time in which the server itself stood still is not held against a client.
    seconds_left = _FIRST_REQUEST_SECONDS
    is_busy = False
    # The answer if the time runs out. With none, the connection is just dropped.
    if_late: PackcallError | None = None
    on_lost: Callable[[], object] | None = None
    _unparsed = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logger = _SILENT
        self.access_log = False

    def tick(self, seconds: float) -> None:
        self.seconds_left -= seconds
        if self.seconds_left < 0:
            if self.if_late is None or self.transport.is_closing():
                self.transport.abort()
            else:
                self._refuse(self.if_late)

    def watch(self, on_lost: Callable[[], object]) -> None:
        """uvicorn stops reading after a large body, and would not notice that the client has left."""
        self.on_lost = on_lost
        self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.on_lost is not None:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > _MOST_HEAD_BYTES:
            self._refuse(errors.HeadTooLarge(f"the request's headers take over {_MOST_HEAD_BYTES} bytes"))

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        self.scope[SCOPE_KEY] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def _refuse(self, error: PackcallError) -> None:
        if self.is_busy and self.if_late is None:
            self.transport.abort()  # An answer now would pass for that of the call in progress.
        elif not self.transport.is_closing():
            status, body = HTTPStatus(errors.status_of(error)), errors.body_of(error)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: {len(body)}\r\n"
            self.transport.write(f"{head}content-type: application/json\r\nconnection: close\r\n\r\n".encode() + body)
            self.transport.close()
