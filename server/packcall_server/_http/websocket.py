"""A request that becomes a WebSocket. `websockets` has the protocol, and the connection keeps its clock and limits."""

from __future__ import annotations

import asyncio
import collections
import math
from collections.abc import Callable

from websockets.datastructures import Headers
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import OPEN
from websockets.server import ServerProtocol

from packcall._errors import BadArgument, ProtocolError
from packcall._io.loop import settle
from packcall_server._http.connection import SILENT, SLACK_BYTES
from packcall_server._http.request import HttpRequest

_HANDSHAKE_HEADERS = ("connection", "upgrade", "sec-websocket-key", "sec-websocket-version")
_REASON_BYTES = 123


class WebSocket:
    """Making one answers the handshake. It offers no compression, which would cost tensors far more than it saves."""

    # Called once nothing more can come or go.
    on_closed: Callable[[], object] | None = None
    # Given the size of each piece of a message as it comes.
    on_arriving: Callable[[int], object] | None = None

    def __init__(self, http: HttpRequest, most_bytes: int, subprotocol: str = "") -> None:
        handshake = Headers((name, http.headers[name]) for name in _HANDSHAKE_HEADERS if name in http.headers)
        checker = ServerProtocol(logger=SILENT)
        response = checker.accept(Request("/", handshake))
        if checker.handshake_exc is not None:
            raise BadArgument(f"this path is for a WebSocket, and the request opens none: {checker.handshake_exc}")
        if subprotocol:
            response.headers["Sec-WebSocket-Protocol"] = subprotocol
        self._connection = connection = http.connection
        self._protocol = ServerProtocol(state=OPEN, max_size=most_bytes, logger=SILENT)
        self._fragments = bytearray()
        self._is_text = self._is_amid_fragments = False
        # None stands for a text message.
        self._messages: collections.deque[bytes | None] = collections.deque()
        self._changed: asyncio.Future[None] | None = None
        # Past this, the client is leaving our pongs unread.
        self._most_unsent = SLACK_BYTES
        connection.hand_over(self._take, self._lose)
        connection.write(response.serialize())

    @property
    def is_open(self) -> bool:
        return self._protocol.state is OPEN and not self._connection.is_closing()

    async def receive(self) -> bytes | None:
        """The next message, or None once the socket is closing."""
        while self.is_open and not self._messages:
            self._changed = asyncio.get_running_loop().create_future()
            await self._changed
        if not self.is_open:
            return None
        message = self._messages.popleft()
        if not self._messages:
            self._connection.flow.resume_reading()
        if message is None:
            raise ProtocolError("a text message; this WebSocket takes only binary ones")
        return message

    async def send(self, message: bytes) -> None:
        """It waits for a client that is behind, and drops one that reads slower than --min-upload-rate."""
        if not self.is_open:
            raise ConnectionError("the WebSocket is closed")
        connection = self._connection
        self._protocol.send_binary(message)
        self._flush()
        self._most_unsent = connection.transport.get_write_buffer_size() + SLACK_BYTES
        if connection.flow.write_paused:
            connection.expect_reading(self._most_unsent)
            await connection.flow.drain()
            if self.is_open:
                connection.expect_reading(math.inf)
        elif len(message) >= SLACK_BYTES // 4:
            await asyncio.sleep(0)  # Or a quick reader of a large tensor would have the loop to itself.

    def close(self, code: int = CloseCode.NORMAL_CLOSURE, reason: str = "", last_words: str = "") -> None:
        """`last_words` go first, as a text message."""
        if self.is_open:
            if last_words:
                self._protocol.send_text(last_words.encode(errors="backslashreplace"))
            self._protocol.send_close(code, reason.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore"))
            self._flush()
            self._connection.expect_reading(self._most_unsent)
            self._connection.flow.resume_reading()
        self._lose()

    def _take(self, data: bytes) -> None:
        connection = self._connection
        self._protocol.receive_data(data)
        frames = [event for event in self._protocol.events_received() if isinstance(event, Frame)]
        self._flush()
        if connection.transport.get_write_buffer_size() > self._most_unsent:
            connection.transport.abort()
        if not self.is_open:
            return self._lose()
        for frame in frames:
            if frame.opcode in (Opcode.BINARY, Opcode.TEXT, Opcode.CONT):
                self._assemble(frame)
        if self._messages or (frames and not self._is_amid_fragments):
            connection.seconds_left = math.inf
        else:
            connection.note_upload(len(data))
            if self.on_arriving is not None:
                self.on_arriving(len(data))
        if self._messages:
            if self._changed is None or self._changed.done():  # Nobody waits for it.
                connection.flow.pause_reading()
            self._wake()

    def _assemble(self, frame: Frame) -> None:
        data = frame.data
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        if self._is_amid_fragments or not frame.fin:
            self._fragments += data
            data = self._fragments
        self._is_amid_fragments = not frame.fin
        if frame.fin:
            self._messages.append(None if self._is_text else bytes(data))
            self._fragments.clear()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self._connection.write(data)
            elif self._protocol.close_rcvd is not None:
                self._connection.transport.close()
            else:  # The protocol has failed, and the client may be in the middle of a message.
                self._connection.linger()

    def _lose(self) -> None:
        on_closed, self.on_closed = self.on_closed, None
        self._messages.clear()
        self._wake()
        if on_closed is not None:
            on_closed()

    def _wake(self) -> None:
        if self._changed is not None:
            settle(self._changed)
