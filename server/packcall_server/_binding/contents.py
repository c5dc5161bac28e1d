"""What a value holds, in a form that can be compared after the value has changed."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from blake3 import blake3

from packcall._errors import PackcallError
from packcall._values import fields
from packcall._values.elements import as_bytes
from packcall._values.encode import MAX_DEPTH, Encoder
from packcall._values.scalars import SCALAR_TYPES
from packcall._values.well_known.memory import canonical
from packcall.v1.exchange_pb2 import Payload
from packcall_server._binding import trees


def fingerprint(value: Any, root: str = "value", name_of: Callable[[Any], str | None] = lambda part: None) -> bytes:
    """The same for equal values, however they lie in memory and whatever the order of their keys.

    A part for which `name_of` gives a name counts by that. Stores keep these, so they must never change.
    """
    return _Fingerprints(root, name_of).of(value)


class _Fingerprints:
    def __init__(self, root: str, name_of: Callable[[Any], str | None]) -> None:
        self._root, self._name_of = root, name_of
        # Keys and small ints come again and again.
        self._known: dict[str | int, bytes] = {}

    def of(self, part: Any) -> bytes:
        if (name := self._name_of(part)) is not None:
            return _hash(b"ref", [name.encode()])
        if (cls := type(part)) is str or cls is int:
            return self._known.get(part) or self._known.setdefault(part, self._of_a_leaf(part))
        if isinstance(part, dict):
            return _hash(b"dict", sorted([self.of(key) + self.of(item) for key, item in part.items()]))
        if cls in (set, frozenset):
            return _hash(b"set", sorted(map(self.of, part)))
        if cls in (list, tuple) and not SCALAR_TYPES.issuperset(map(type, part)):
            return _hash(cls.__name__.encode(), map(self.of, part))
        return self._of_a_leaf(part)

    def _of_a_leaf(self, value: Any) -> bytes:
        encoder = Encoder(Payload())
        encoder.add(value if type(value) in SCALAR_TYPES else canonical(value), self._root)
        return _hash(b"value", [encoder.payload.SerializeToString(), *map(as_bytes, encoder.parts)])


def digest(leaf: Any) -> Hashable:
    """Its fingerprint. One that cannot travel equals only itself."""
    try:
        return fingerprint(leaf)
    except PackcallError:
        return id(leaf)


def meaning(value: Any, depth: int = 0) -> Hashable:
    """Equal for values that differ at most as annotations make them: 1 and 1.0, a record and its dict, and so on."""
    if isinstance(value, enum.Enum):
        value = value.value
    if fields.is_wrapper(value):
        return meaning(fields.plain_form(value, is_argument=True), depth + 1)
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return value if value == value else "nan"
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, set | frozenset):
        return frozenset(meaning(item, depth + 1) for item in value)
    if depth > MAX_DEPTH or (items := trees.children(value)) is None:
        return digest(value)
    return frozenset((meaning(name, depth + 1), meaning(item, depth + 1)) for name, item in items.items())


def _hash(kind: bytes, pieces: Iterable[Any]) -> bytes:
    hasher = blake3(kind + b":")
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()
