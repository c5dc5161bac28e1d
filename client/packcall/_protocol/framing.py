"""Chunk frames, written and read by hand so that protobuf never copies their data.

Both directions number `chunk` 1, so the bytes are the same: field 1 { field 1: Segment, field 2: data }.
A `first_chunk` is the same as field 15, after the frame that it goes with.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from packcall._errors import ProtocolError
from packcall.v1.exchange_pb2 import ExchangeRequest, Heartbeat, SharedAck
from packcall.v1.value_pb2 import Segment

MAX_FRAME_BYTES = 4 << 20

HEARTBEAT = ExchangeRequest(heartbeat=Heartbeat()).SerializeToString()
SHARED_ACK = ExchangeRequest(shared_ack=SharedAck()).SerializeToString()

_FIELD_1, _FIELD_2, _FIELD_15 = b"\x0a", b"\x12", b"\x7a"
_LENGTH_DELIMITED = 2

M = TypeVar("M", bound=Message)


def write_chunk(begin: int, end: int, pieces: Iterable[memoryview], after: bytes = b"") -> bytes:
    """Write a chunk frame or, given the frame that it comes `after`, that frame with its first chunk."""
    segment = Segment(begin=begin, end=end).SerializeToString()
    fields = _FIELD_1 + _varint(len(segment)) + segment + _FIELD_2 + _varint(end - begin)
    return b"".join((after, _FIELD_15 if after else _FIELD_1, _varint(len(fields) + end - begin), fields, *pieces))


def read_chunk(frame: bytes) -> tuple[int, int, memoryview] | None:
    """Read a chunk in its usual encoding. None leaves every other frame and encoding to protobuf."""
    return _read_chunk_field(frame, 0, _FIELD_1)


def split_first_chunk(frame: bytes) -> tuple[bytes, tuple[int, int, memoryview]] | None:
    """Read a frame of one field followed by a first chunk, in the usual encoding."""
    is_message_field = bool(frame) and frame[0] & 7 == _LENGTH_DELIMITED and frame[0] < _FIELD_15[0]
    header = _field(frame, 0, frame[:1]) if is_message_field else None
    chunk = _read_chunk_field(frame, header[1], _FIELD_15) if header else None
    return (frame[: header[1]], chunk) if header and chunk else None


def _read_chunk_field(frame: bytes, position: int, tag: bytes) -> tuple[int, int, memoryview] | None:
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
        raise ProtocolError(f"bytes that are no {message_class.__name__}, or nest over 100 messages deep") from None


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


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
