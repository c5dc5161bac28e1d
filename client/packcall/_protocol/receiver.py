"""The order of one direction's frames."""

from __future__ import annotations

from typing import Any

from packcall._errors import ProtocolError
from packcall._protocol import framing
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, Payload

_CHEAP_TO_COPY = 4096
_CONTROL_FRAMES = frozenset(("heartbeat", "credit", "shared_ack", "goodbye"))


class Receiver:
    """Reads frames, and routes chunks into the payload that announced them."""

    def __init__(self, frame_class: type[ExchangeRequest] | type[ExchangeResponse]) -> None:
        self._frame_class: Any = frame_class
        self.sink: Sink | None = None
        self.slots: Slots | None = None
        # Of the last frame: its size, and the chunk that it brought along, which is for `feed_first_chunk`.
        self.frame_size = 0
        self.first_chunk: tuple[int, int, memoryview] | None = None

    def feed(self, data: bytes) -> tuple[str, Any]:
        """Return a frame's kind and message. For either kind of chunk, the message is the Sink that it went to."""
        if len(data) > framing.MAX_FRAME_BYTES:
            raise ProtocolError(f"a frame of {len(data)} bytes; the most is {framing.MAX_FRAME_BYTES}")
        if self.sink is not None and (chunk := framing.read_chunk(data)):
            return "chunk", self._write(*chunk)
        self.frame_size = len(data)
        split = framing.split_first_chunk(data) if len(data) > _CHEAP_TO_COPY else None
        data, self.first_chunk = split or (data, None)
        frame = framing.parse(self._frame_class, data)
        if frame.HasField("first_chunk"):
            first = frame.first_chunk
            self.first_chunk = first.segment.begin, first.segment.end, memoryview(first.data)
        if self.first_chunk is not None:
            self.frame_size -= len(self.first_chunk[2])
            if frame.WhichOneof("frame") not in (*_PAYLOAD_FIELDS, "callback_return"):
                raise ProtocolError("a first chunk with a frame that has no payload")
        kind = frame.WhichOneof("frame")
        if kind is None:
            raise ProtocolError("a frame of no known kind")
        message = getattr(frame, kind)
        if kind == "chunk":
            return kind, self._write(message.segment.begin, message.segment.end, memoryview(message.data))
        if kind == "shared_chunk":
            if self.slots is None:
                raise ProtocolError("a shared chunk, but no shared mapping")
            sink = self._write(message.segment.begin, message.segment.end, self.slots.view(message))
            self.slots.confirm(message)
            return kind, sink
        if self.sink is not None and kind not in _CONTROL_FRAMES:
            raise ProtocolError(f"a {kind} frame while {self.sink.missing} bytes of a body are due")
        return kind, message

    def feed_first_chunk(self) -> Sink:
        """Once the payload of the frame that brought it has been expected and planned."""
        assert self.first_chunk is not None
        chunk, self.first_chunk = self.first_chunk, None
        return self._write(*chunk)

    def expect(self, payload: Payload, frame_size: int) -> Sink:
        """Begin the payload of the frame that was just read."""
        sink = Sink(payload, frame_size)
        if sink.missing:
            self.sink = sink
        return sink

    def _write(self, begin: int, end: int, data: memoryview) -> Sink:
        sink = self.sink
        if sink is None:
            raise ProtocolError("a chunk that belongs to no body")
        sink.write(begin, end, data)
        if not sink.missing:
            self.sink = None
        return sink


def payload_of(kind: str, message: Any) -> Payload:
    """The payload in a frame of a kind that has one."""
    if kind == "callback_return":
        payload: Payload = message.failure.full_text if message.HasField("failure") else message.result
    else:
        payload = getattr(message, _PAYLOAD_FIELDS[kind])
    return payload


_PAYLOAD_FIELDS = {
    "call": "arguments",
    "callback_call": "arguments",
    "result": "payload",
    "items": "payload",
    "failure": "full_text",
}
