"""A job's arguments. They are read at once, so that it holds its refs from the start, and digested if it has a key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from packcall._errors import UnsupportedValue
from packcall._values.scalars import SCALAR_TYPES
from packcall.v1 import value_pb2 as pb
from packcall_server._binding import contents, trees
from packcall_server._dispatch.arguments import ArgumentImporter
from packcall_server._dispatch.call import Call

T = TypeVar("T")


@dataclass(eq=False)
class _NamedScalar:
    """Python may share a scalar between a name and a plain argument, so this marks its place until it is digested."""

    value: Any


class JobImporter(ArgumentImporter):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # What named each stored value, by its id. The values are held, so that no other comes to have one of those.
        self._names: dict[int, str] = {}
        self._stored: list[Any] = []
        self._marks: set[_NamedScalar] = set()

    def import_ref(self, ref: pb.Ref) -> Any:
        value = super().import_ref(ref)
        if type(value) in SCALAR_TYPES or (type(value) is tuple and not value):
            if not ref.HasField("named"):
                return value  # What is behind a ref never changes, so it may count by value.
            self._marks.add(value := _NamedScalar(value))
        self._names[id(value)] = f"{own_part(ref.id)} {ref.named.tag or ref.named.number} {ref.named.name}"
        self._stored.append(value)
        return value

    def unmark(self, arguments: T) -> T:
        def unmark(leaf: Any) -> Any:
            if type(leaf) is not _NamedScalar:
                return leaf
            self._marks.discard(leaf)
            return leaf.value

        if self._marks:
            arguments = trees.map_leaves(arguments, unmark, lambda part: id(part) in self._names)
        if self._marks:
            raise UnsupportedValue("a job or a keyed call takes a named scalar only in a list, tuple, dict or record")
        return arguments

    def import_stream(self, stream: pb.Stream) -> NoReturn:
        raise UnsupportedValue("a job or a keyed call outlives its connection, so it cannot take a stream; send a list")

    def import_callback(self, callback: pb.Callback) -> NoReturn:
        raise UnsupportedValue(
            "a job or a keyed call outlives its connection, so it cannot take a callback; "
            "make a plain call, or use current_call().report for progress"
        )

    def digest(self, value: Any) -> bytes:
        return contents.fingerprint(value, "the arguments of a keyed call", lambda part: self._names.get(id(part)))


def own_part(ref: str) -> str:
    """Another process writes the same ref as LEASE/ID."""
    return ref.rpartition("/")[2]
