"""A job's arguments. They are read at once, so that it holds its refs from the start, and digested if it has a key."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from blake3 import blake3

from packcall._errors import UnsupportedValue
from packcall._values.elements import as_bytes
from packcall._values.encode import Encoder
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.resources import Resources

# Python may share one of these between a ref and a plain argument, so they count by value wherever they came from.
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


class JobImporter(ArgumentImporter):
    def __init__(self, resources: Resources, call: Call) -> None:
        super().__init__(resources, call, call.claim)
        # By the id of each stored value: what named it, and the value.
        self._references: dict[int, tuple[str, Any]] = {}

    def import_ref(self, ref: pb.Ref) -> Any:
        value = super().import_ref(ref)
        if not (type(value) in _SCALARS or (type(value) is tuple and not value)):
            self._references[id(value)] = f"{own_part(ref.id)} {ref.named.number} {ref.named.name}", value
        return value

    def import_callback(self, callback: pb.Callback) -> NoReturn:
        raise UnsupportedValue(
            "a job or a keyed call outlives its connection, so it cannot take a callback; "
            "make a plain call, or have the function keep its progress where another call can read it"
        )

    def digest(self, value: Any) -> bytes:
        """The same for equal values, whatever their encoding and the order of their keys."""
        if id(value) in self._references:
            return _hash(b"ref", [self._references[id(value)][0].encode()])
        if isinstance(value, dict):
            return _hash(b"dict", sorted(self.digest(key) + self.digest(item) for key, item in value.items()))
        if type(value) in (set, frozenset):
            return _hash(b"set", sorted(map(self.digest, value)))
        if type(value) in (list, tuple) and not _SCALARS.issuperset(map(type, value)):
            return _hash(type(value).__name__.encode(), map(self.digest, value))
        encoder = Encoder(Payload())
        encoder.add(value, "the arguments of a keyed call")
        return _hash(b"value", [encoder.payload.SerializeToString(), *map(as_bytes, encoder.parts)])


def own_part(ref: str) -> str:
    """Another process writes the same ref as LEASE/ID."""
    return ref.rpartition("/")[2]


def _hash(kind: bytes, pieces: Iterable[Any]) -> bytes:
    hasher = blake3(kind + b":")
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()
