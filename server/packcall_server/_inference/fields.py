"""Parting a message's bulk from the rest, without a copy.

protobuf would copy the bulk twice with the GIL held, and would make gigabytes of objects of a message of empty
inputs before any limit could be checked. So it is given only what is left once the bulk is taken out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from packcall._errors import LimitExceeded, ProtocolError
from packcall._protocol import framing
from packcall_server._inference import messages

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
LONGEST_VARINT = 10

# What is not tensor contents is read on the server's loop.
_MOST_FIELDS = 1 << 14
_MOST_HEADER_BYTES = 1 << 20

_INPUTS = messages.ModelInferRequest.INPUTS_FIELD_NUMBER
_RAW = messages.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_CONTENTS = messages.InferInputTensor.CONTENTS_FIELD_NUMBER


class Field(NamedTuple):
    number: int
    wire_type: int
    # Without tag and length, and with them.
    value: memoryview
    whole: memoryview


class SplitRequest:
    """A ModelInferRequest. `header` lacks all contents, which stay where they arrived."""

    def __init__(self, data: bytes) -> None:
        self.raw: list[memoryview] = []
        # For each input, its InferTensorContents. protobuf lets a message come in several pieces.
        self.typed: list[list[memoryview]] = []
        self._fields = self._header_bytes = 0
        header: list[bytes | memoryview] = []
        for field in self._counted(memoryview(data)):
            if field[:2] == (_RAW, DELIMITED):
                self.raw.append(field.value)
            elif field[:2] == (_INPUTS, DELIMITED):
                described = self._split_input(field.value)
                header += (prefix(_INPUTS, len(described)), described)
            else:
                header.append(self._in_header(field))
        self.header: Any = framing.parse(messages.ModelInferRequest, b"".join(header))

    def _split_input(self, data: memoryview) -> bytes:
        self.typed.append([])
        rest = []
        for field in self._counted(data):
            if field[:2] != (_CONTENTS, DELIMITED):
                rest.append(self._in_header(field))
            elif field.value:
                self.typed[-1].append(field.value)
        return b"".join(rest)

    def _counted(self, data: memoryview) -> Iterator[Field]:
        for field in scan(data):
            self._fields += 1
            if self._fields > _MOST_FIELDS:
                raise LimitExceeded(f"a request may have at most {_MOST_FIELDS} fields besides its tensors' elements")
            yield field

    def _in_header(self, field: Field) -> memoryview:
        self._header_bytes += len(field.whole)
        if self._header_bytes > _MOST_HEADER_BYTES:
            raise LimitExceeded(f"a request's names, shapes and parameters may take at most {_MOST_HEADER_BYTES} bytes")
        return field.whole


def scan(message: memoryview) -> Iterator[Field]:
    end = 0
    while end < len(message):
        start = end
        tag, begin = _read_varint(message, start)
        wire_type = tag & 7
        if wire_type == DELIMITED:
            length, begin = _read_varint(message, begin)
            end = begin + length
        elif wire_type == VARINT:
            end = _read_varint(message, begin)[1]
        elif wire_type in (FIXED32, FIXED64):
            end = begin + (4 if wire_type == FIXED32 else 8)
        else:
            raise _malformed()
        if end > len(message):
            raise _malformed()
        yield Field(tag >> 3, wire_type, message[begin:end], message[start:end])


def prefix(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a field."""
    return framing.varint(number << 3 | DELIMITED) + framing.varint(length)


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise _malformed()


def _malformed() -> ProtocolError:
    return ProtocolError("bytes that are no ModelInferRequest")
