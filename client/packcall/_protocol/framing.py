"""How frames and chunks become a link's messages, and gRPC's way to do it.

There, chunk frames are written and read by hand, so that protobuf never copies their data. Both directions number
`chunk` 1, so the bytes are the same: field 1 { field 1: Segment, field 2: data }. A `first_chunk` is the same as field
15, after the frame that it goes with.
"""

from __future__ import annotations

import abc
import collections
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import DecodeError, Message

from packcall._errors import ProtocolError
from packcall.v1.exchange_pb2 import ExchangeRequest, Heartbeat, SharedAck
from packcall.v1.value_pb2 import Segment

if TYPE_CHECKING:
    from packcall._protocol.sink import Sink

MAX_FRAME_BYTES = 4 << 20

HEARTBEAT = ExchangeRequest(heartbeat=Heartbeat()).SerializeToString()
SHARED_ACK = ExchangeRequest(shared_ack=SharedAck()).SerializeToString()

_FIELD_1, _FIELD_2, _FIELD_15 = b"\x0a", b"\x12", b"\x7a"
_LENGTH_DELIMITED = 2

_CHEAP_TO_COPY = 4096

M = TypeVar("M", bound=Message)
# The pieces of one message.
Buffers = list[bytes | memoryview]
# Its begin, end and data.
RawChunk = tuple[int, int, memoryview]


class Framing(abc.ABC):
    # Whether the peer reads a chunk in the same message as its frame.
    joins_first_chunk = False
    has_heartbeats = True
    # Whether the frame that was read last came with such a chunk.
    brings_chunk = False
    # If set, `read` has nothing to return.
    is_drained = False

    @abc.abstractmethod
    def write(self, frame: bytes) -> Buffers: ...

    @abc.abstractmethod
    def write_chunk(self, frame: bytes, begin: int, end: int, pieces: Iterable[memoryview]) -> Buffers:
        """A chunk, after its payload's frame unless that is empty."""

    @abc.abstractmethod
    def read(self, sink: Sink | None) -> bytes | RawChunk | bool | None:
        """Return the next frame or chunk, True for bytes that it has put in `sink`, or None until more comes."""

    @abc.abstractmethod
    def ignore_input(self) -> None:
        """Drop all that has come, and all that will."""


class GrpcFraming(Framing):
    def __init__(self) -> None:
        self._received: collections.deque[bytes | RawChunk] = collections.deque()

    def write(self, frame: bytes) -> Buffers:
        return [frame]

    def write_chunk(self, frame: bytes, begin: int, end: int, pieces: Iterable[memoryview]) -> Buffers:
        return [write_chunk(begin, end, pieces, frame)]

    def receive(self, message: bytes) -> None:
        self._received.append(message)

    def read(self, sink: Sink | None) -> bytes | RawChunk | None:
        if not self._received:
            return None
        message = self._received.popleft()
        if isinstance(message, tuple):
            return message
        if len(message) > MAX_FRAME_BYTES:
            raise ProtocolError(f"a frame of {len(message)} bytes; the most is {MAX_FRAME_BYTES}")
        if sink is not None and (chunk := read_chunk(message)):
            return chunk
        split = split_first_chunk(message) if len(message) > _CHEAP_TO_COPY else None
        self.brings_chunk = split is not None
        if split is None:
            return message
        self._received.appendleft(split[1])
        return split[0]

    def ignore_input(self) -> None:
        self._received = collections.deque(maxlen=0)


def write_chunk(begin: int, end: int, pieces: Iterable[memoryview], after: bytes = b"") -> bytes:
    """Write a chunk frame or, given the frame that it comes `after`, that frame with its first chunk."""
    segment = Segment(begin=begin, end=end).SerializeToString()
    fields = _FIELD_1 + varint(len(segment)) + segment + _FIELD_2 + varint(end - begin)
    return b"".join((after, _FIELD_15 if after else _FIELD_1, varint(len(fields) + end - begin), fields, *pieces))


def read_chunk(frame: bytes) -> RawChunk | None:
    """Read a chunk in its usual encoding. None leaves every other frame and encoding to protobuf."""
    return _read_chunk_field(frame, 0, _FIELD_1)


def split_first_chunk(frame: bytes) -> tuple[bytes, RawChunk] | None:
    """Read a frame of one field followed by a first chunk, in the usual encoding."""
    is_message_field = bool(frame) and frame[0] & 7 == _LENGTH_DELIMITED and frame[0] < _FIELD_15[0]
    header = _field(frame, 0, frame[:1]) if is_message_field else None
    chunk = _read_chunk_field(frame, header[1], _FIELD_15) if header else None
    return (frame[: header[1]], chunk) if header and chunk else None


def _read_chunk_field(frame: bytes, position: int, tag: bytes) -> RawChunk | None:
    chunk = _field(frame, position, tag)
    if chunk is None or chunk[1] != len(frame):
        return None
    segment = _field(frame, chunk[0], _FIELD_1)
    data = segment and _field(frame, segment[1], _FIELD_2)
    if not segment or not data or data[1] != len(frame):
        return None
    try:
        span = Segment.FromString(frame[segment[0] : segment[1]])
    except DecodeError:
        return None
    return span.begin, span.end, memoryview(frame)[data[0] :]


def parse(message_class: type[M], data: bytes) -> M:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise unparsable(message_class) from None


def unparsable(message_class: type[Message]) -> ProtocolError:
    return ProtocolError(f"bytes that are no {message_class.__name__}, or nest over 100 messages deep")


def _field(frame: bytes, position: int, tag: bytes) -> tuple[int, int] | None:
    """Where the content of the length-delimited field at `position` begins and ends."""
    if not frame.startswith(tag, position):
        return None
    length = 0
    for index, byte in enumerate(frame[position + 1 : position + 5]):
        length |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            begin = position + index + 2
            return begin, begin + length
    return None


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
