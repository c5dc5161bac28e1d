"""A job's result: encoded once, owning its memory, and given to any number of callers over any service."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packcall._errors import PackcallError, Unavailable, undeliverable
from packcall._protocol import framing
from packcall._values import repeats
from packcall._values.elements import as_bytes
from packcall._values.encode import Encoder, Part
from packcall._values.problems import ValueProblem
from packcall.v1 import exchange_pb2
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload, Timings
from packcall_server._access.identity import Identity
from packcall_server._dispatch.conversation import Conversation
from packcall_server._formats.codec import Trusting, decoder_of
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.table import RefTable

_LENGTH = struct.Struct("<Q")
_PART_BYTES = 256


@dataclass(frozen=True, slots=True)
class Result:
    # A serialized packcall.v1.Result.
    message: bytes
    parts: Sequence[Part] = ()
    # The job's own, if it holds refs.
    lease: str = ""

    @classmethod
    def of_text(cls, text: str) -> Result:
        return cls(exchange_pb2.Result(payload=Payload(values=[pb.Value(text=text)])).SerializeToString())

    @classmethod
    def of_reply(cls, reply: Encoder, timings: Timings, versions: Iterable[pb.NamedVersion]) -> Result:
        reply.snapshot()
        reply.payload.body_size = reply.body_size
        message = exchange_pb2.Result(payload=reply.payload, timings=timings, versions=versions)
        parts = tuple(part if isinstance(part, bytes) else as_bytes(part) for part in reply.parts)
        return cls(message.SerializeToString(), parts)

    @classmethod
    def from_stored(cls, data: memoryview) -> Result:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
        result = cls(bytes(data[_LENGTH.size : end]), [np.frombuffer(data[end:], np.uint8)] if data[end:] else ())
        try:
            if end + framing.parse(exchange_pb2.Result, result.message).payload.body_size == len(data):
                return result
        except PackcallError:
            pass
        raise undeliverable(Unavailable("the job's result in the store is damaged"))

    def stored_form(self) -> list[Any]:
        return [_LENGTH.pack(len(self.message)), self.message, *self.parts]

    @property
    def size(self) -> int:
        return len(self.message) + memory_of(self.parts)

    def deliver(self, conversation: Conversation, exporter: ResultExporter, refs: RefTable, caller: Identity) -> Any:
        """Return the conversation's sealed reply. Each caller gets new refs, to what the job's own refs hold."""
        message = exchange_pb2.Result.FromString(self.message)
        payload, reply = message.payload, conversation.new_reply(exporter)
        try:
            if isinstance(reply, Encoder) and (conversation.is_duplex or not self.parts):
                for ref in _refs_in(payload.values) if self.lease else ():
                    self._share(ref, exporter, refs, caller)
                reply.payload.values.extend(payload.values)
                reply.parts, reply.body_size = list(self.parts), payload.body_size
            else:
                reply.add(decoder_of(payload, self.parts, _OwnResult()).only_value("result"), "result")
        except ValueProblem as problem:
            raise undeliverable(problem.at("result")) from None
        except PackcallError as error:
            raise undeliverable(error) from None
        conversation.versions = list(message.versions)
        return conversation.seal(reply, message.timings)

    def _share(self, ref: pb.Ref, exporter: ResultExporter, refs: RefTable, caller: Identity) -> None:
        objects: list[Any] = []
        if (entry := refs.borrow(caller, self.lease, ref.id, objects)) is not None:
            ref.Clear()
            exporter.mint(dataclasses.replace(entry, objects=objects, origin=None), ref)


class _OwnResult(Trusting):
    def import_ref(self, ref: pb.Ref) -> Any:
        raise ValueProblem("cannot send a ref this way", "ask for the result over packcall.v1.PackcallService/Exchange")


def memory_of(parts: Sequence[Part]) -> int:
    tied = repeats.find(parts)
    sizes = (len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    return sum(_PART_BYTES + (0 if index in tied else size) for index, size in enumerate(sizes))


def _refs_in(values: Iterable[pb.Value]) -> Iterator[pb.Ref]:
    for value in values:
        kind = value.WhichOneof("kind")
        if kind == "ref":
            yield value.ref
        elif kind == "list" or kind == "tuple":
            yield from _refs_in(getattr(value, kind).items)
        elif kind == "dict":
            yield from _refs_in(entry.value for entry in value.dict.entries)
        elif kind == "extension":
            yield from _refs_in([value.extension.value])
