"""A job's arguments. They are read at once, so that it holds its refs from the start, and digested if it has a key."""

from __future__ import annotations

from typing import Any, NoReturn

from packcall._errors import UnsupportedValue
from packcall.v1 import value_pb2 as pb
from packcall_server._binding import contents
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call

# Python may share one of these between a ref and a plain argument, so they count by value wherever they came from.
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


class JobImporter(ArgumentImporter):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # What named each stored value, by its id. The values are held, so that no other comes to have one of those.
        self._names: dict[int, str] = {}
        self._stored: list[Any] = []

    def import_ref(self, ref: pb.Ref) -> Any:
        value = super().import_ref(ref)
        if not (type(value) in _SCALARS or (type(value) is tuple and not value)):
            self._names[id(value)] = f"{own_part(ref.id)} {ref.named.tag or ref.named.number} {ref.named.name}"
            self._stored.append(value)
        return value

    def import_stream(self, stream: pb.Stream) -> NoReturn:
        raise UnsupportedValue("a job or a keyed call outlives its connection, so it cannot take a stream; send a list")

    def import_callback(self, callback: pb.Callback) -> NoReturn:
        raise UnsupportedValue(
            "a job or a keyed call outlives its connection, so it cannot take a callback; "
            "make a plain call, or have the function keep its progress where another call can read it"
        )

    def digest(self, value: Any) -> bytes:
        return contents.fingerprint(value, "the arguments of a keyed call", lambda part: self._names.get(id(part)))


def own_part(ref: str) -> str:
    """Another process writes the same ref as LEASE/ID."""
    return ref.rpartition("/")[2]
