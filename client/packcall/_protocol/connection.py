"""What both ends of a stream do alike: queue payloads and cut them into messages, and put arriving ones together.

A link moves the bytes, and one owner at a time drives it all:

    while (message := connection.outgoing()) is not None: ...    # write all of it before asking again
    connection.framing.receive(message)                          # gRPC; a lane has `buffer` and `filled`
    while (event := connection.next_event()) is not None: ...
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from packcall._errors import ProtocolError
from packcall._protocol import framing as frames
from packcall._protocol.framing import Buffers, Framing, RawChunk
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots, SlotsInFlight
from packcall._protocol.source import Source
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, Payload

# (kind, message, sink). The kind is a frame's, or UNPLANNED.
Event = tuple[str, Any, Any]
# The sink needs `plan` or `discard` before anything more is read.
UNPLANNED = "unplanned"

Tag = TypeVar("Tag")

_PROGRESS_STEP_BYTES = 1 << 20
_BODY_FRAMES = frozenset(("chunk", "shared_chunk", "shared_ack"))
_CONTROL_FRAMES = frozenset(("heartbeat", "credit", "reading", "goodbye"))


class Connection(Generic[Tag]):
    def __init__(self, frame_class: type[ExchangeRequest] | type[ExchangeResponse], framing: Framing) -> None:
        self.framing = framing
        # The mapping of the current call.
        self.slots: Slots | None = None
        # The payload whose body is due.
        self.sink: Sink | None = None
        # The tags of the payloads that the link has written whole, and so borrows from no more.
        self.gone: collections.deque[Tag] = collections.deque()
        # If set, gets ("send" or "receive", bytes done, bytes in all) as a body moves.
        self.progress: list[tuple[str, int, int]] | None = None
        # If not set, `outgoing` has nothing to do.
        self.has_output = False
        # Set by a subclass, until a payload's last message is about to go to the link.
        self.is_sending = False
        self._frame_class: Any = frame_class
        self._arriving: tuple[str, Any] = ("", None)
        self._first_chunk: RawChunk | None = None
        self._frame_size = self._noted = 0
        self._controls: collections.deque[bytes] = collections.deque()
        self._outbox: collections.deque[tuple[bytes, Source, Tag | None]] = collections.deque()
        self._messages: Iterator[tuple[Buffers, int] | None] | None = None
        self._unsent = 0
        self._with_link: Tag | None = None
        self._in_flight = SlotsInFlight()

    def outgoing(self) -> Buffers | None:
        """The next message, which borrows from its payload. Asking for it says that the last one has been written."""
        if self._with_link is not None:
            self.gone.append(self._with_link)
            self._with_link = None
        if self._controls:
            return self.framing.write(self._controls.popleft())
        if not self._outbox:
            self.has_output = False
            return None
        frame, source, tag = self._outbox[0]
        if not source.size:
            message = self.framing.write(frame)
        else:
            if self._messages is None:
                self._messages = source.messages(frame, self.framing, self.slots, self._in_flight)
            if (step := next(self._messages)) is None:
                return None
            message, done = step
            self._unsent = source.size - done
            if done and self.progress is not None:
                self.progress.append(("send", done, source.size))
            if self._unsent:
                return message
            self._messages = None
        self._outbox.popleft()
        self._with_link = tag
        self.has_output = tag is not None or bool(self._outbox)
        self.is_sending = False
        return message

    def send_control(self, frame: bytes) -> None:
        """It may go between a body's chunks."""
        self._controls.append(frame)
        self.has_output = True

    def next_event(self) -> Event | None:
        """Act on what has been received, up to the next thing that the owner must know."""
        while True:
            if (sink := self.sink) is not None:
                if self.progress is not None:
                    self._note_received(self.progress, sink)
                if sink.unplanned:
                    return UNPLANNED, self._arriving[0], sink
                if not sink.missing:
                    (kind, message), self._arriving, self.sink = self._arriving, ("", None), None
                    return self._on_payload(kind, message, sink)
            if (item := self._first_chunk) is not None:
                self._first_chunk = None
                self._write_chunk(item)
            elif (received := self.framing.read(sink)) is None:
                return None
            elif type(received) is bytes:
                if (event := self._read_frame(received)) is not None:
                    return event
            elif isinstance(received, tuple):
                self._write_chunk(received)

    def _read_frame(self, data: bytes) -> Event | None:
        try:
            frame = self._frame_class.FromString(data)
        except DecodeError:
            raise frames.unparsable(self._frame_class) from None
        self._frame_size = len(data)
        kind = frame.WhichOneof("frame")
        brings_chunk = self.framing.brings_chunk
        if frame.HasField("first_chunk"):
            brings_chunk, self._first_chunk = True, _raw(frame.first_chunk)
            self._frame_size -= len(self._first_chunk[2])
        if brings_chunk:
            _check_has_body(kind, frame)
        if kind is None:
            raise ProtocolError("a frame of no known kind")
        message = getattr(frame, kind)
        if kind in _BODY_FRAMES:
            self._on_body_frame(kind, message)
            return None
        if self.sink is not None and kind not in _CONTROL_FRAMES:
            raise ProtocolError(f"a {kind} frame while {self.sink.missing} bytes of a body are due")
        return self._on_frame(kind, message)

    def _on_body_frame(self, kind: str, message: Any) -> None:
        if kind == "chunk":
            self._write_chunk(_raw(message))
        elif kind == "shared_chunk":
            if self.slots is None:
                raise ProtocolError("a shared chunk, but no shared mapping")
            self._write_chunk((message.segment.begin, message.segment.end, self.slots.view(message)))
            self.slots.confirm(message)
            self.send_control(frames.SHARED_ACK)
        else:
            self._in_flight.acknowledge()

    def _expect(self, kind: str, message: Any, payload: Payload) -> Sink:
        """Begin the payload of the frame that was just read. If it has a body, `_on_payload` follows."""
        sink = Sink(payload, self._frame_size)
        if sink.missing:
            self.sink, self._arriving, self._noted = sink, (kind, message), 0
        return sink

    def _write_chunk(self, chunk: RawChunk) -> None:
        if self.sink is None:
            raise ProtocolError("a chunk that belongs to no body")
        self.sink.write(*chunk)

    def _note_received(self, progress: list[tuple[str, int, int]], sink: Sink) -> None:
        done = sink.size - sink.missing
        if done - self._noted >= _PROGRESS_STEP_BYTES or not sink.missing:
            self._noted = done
            progress.append(("receive", done, sink.size))

    def _stop_receiving(self) -> None:
        self.sink = self._first_chunk = None
        self._arriving = ("", None)

    def _stop_sending(self) -> list[Tag]:
        """Borrow nothing more. Return the tags of the payloads that did not leave whole."""
        tags = [self._with_link, *(tag for _, _, tag in self._outbox)]
        self._outbox.clear()
        self._controls.clear()
        self._messages = self._with_link = self.slots = None
        self._unsent, self.has_output = 0, False
        self._in_flight.close()
        return [tag for tag in tags if tag is not None]

    def _on_frame(self, kind: str, message: Any) -> Event | None:
        raise NotImplementedError

    def _on_payload(self, kind: str, message: Any, sink: Sink) -> Event:
        raise NotImplementedError


def _raw(chunk: Any) -> RawChunk:
    return chunk.segment.begin, chunk.segment.end, memoryview(chunk.data)


def _check_has_body(kind: str | None, frame: Any) -> None:
    if kind not in _PAYLOAD_FIELDS:
        raise ProtocolError("a first chunk with a frame that has no payload")
    payload = payload_of(kind, getattr(frame, kind))
    if not (payload.body_size or payload.tree_size):
        raise ProtocolError("a first chunk that belongs to no body")


def payload_of(kind: str, message: Any) -> Payload:
    if kind == "callback_return" and message.HasField("failure"):
        kind, message = "failure", message.failure
    payload: Payload = getattr(message, _PAYLOAD_FIELDS[kind])
    return payload


_PAYLOAD_FIELDS = {
    "call": "arguments",
    "callback_call": "arguments",
    "callback_return": "result",
    "result": "payload",
    "items": "payload",
    "stream_items": "payload",
    "failure": "full_text",
}
