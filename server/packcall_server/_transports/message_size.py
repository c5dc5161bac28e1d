"""Keeping what the server says of itself within one gRPC message."""

from __future__ import annotations

from collections.abc import Sequence

from google.protobuf.message import Message

from packcall._errors import LimitExceeded
from packcall._protocol.framing import MAX_FRAME_BYTES, M
from packcall.v1.service_pb2 import FunctionInfo, ListFunctionsRequest, ListFunctionsResponse

MOST_REPLY_BYTES = MAX_FRAME_BYTES - 64
_FIELD_BYTES = 8
_TEXT_LENGTHS = (1 << 18, 1 << 12, 1 << 8, 1 << 4)
_FOR_PEOPLE = frozenset(("doc", "description", "annotation", "default_text", "returns"))


def listing(functions: Sequence[FunctionInfo], request: ListFunctionsRequest) -> ListFunctionsResponse:
    if not request.HasField("after"):
        return fitted(ListFunctionsResponse(functions=functions))
    page, room = ListFunctionsResponse(), MOST_REPLY_BYTES
    for function in sorted(functions, key=lambda function: function.name):
        if function.name > request.after:
            room -= fitted(function, MOST_REPLY_BYTES - _FIELD_BYTES).ByteSize() + _FIELD_BYTES
            if room < 0:
                page.more = True
                break
            page.functions.append(function)
    return page


def fitted(message: M, most_bytes: int = MOST_REPLY_BYTES) -> M:
    """Cut the texts that are for people to read, no more than it takes."""
    for length in _TEXT_LENGTHS:
        if message.ByteSize() <= most_bytes:
            return message
        _cut_texts(message, length)
    if (size := message.ByteSize()) > most_bytes:
        raise LimitExceeded(f"the answer takes {size} bytes, more than a message holds; ask for less at a time")
    return message


def _cut_texts(message: Message, length: int) -> None:
    for field, value in message.ListFields():
        if isinstance(value, str):
            if field.name in _FOR_PEOPLE and len(value) > length:
                setattr(message, field.name, value[:length] + "…")
        elif field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                if isinstance(inner, Message):
                    _cut_texts(inner, length)
