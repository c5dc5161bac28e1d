"""What a value holds, in a form that can be compared after the value has changed."""

from __future__ import annotations

import collections
import enum
import hashlib
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from packcall._errors import PackcallError
from packcall._values.elements import as_bytes
from packcall._values.encode import MAX_DEPTH, Encoder
from packcall.v1.exchange_pb2 import Payload
from packcall_server._binding import trees


def is_model_class(cls: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and issubclass(cls, base) and hasattr(cls, "model_validate")


def parts(value: Any) -> Mapping[Any, Any] | None:
    """A container's items, by their index, key or field. None for a leaf."""
    if isinstance(value, collections.deque):
        return dict(enumerate(value))
    if is_model_class(type(value)):
        return {name: getattr(value, name, None) for name in type(value).model_fields} | (value.model_extra or {})
    return trees.children(value)


def digest(value: Any) -> Hashable:
    """Equal for values that travel as the same bytes. One that cannot travel equals only itself."""
    encoder = Encoder(Payload())
    try:
        encoder.add(value, "value")
    except PackcallError:
        return id(value)
    hashed = hashlib.sha256(encoder.payload.SerializeToString())
    for part in encoder.parts:
        hashed.update(as_bytes(part).data)
    return hashed.digest()


def meaning(value: Any, depth: int = 0) -> Hashable:
    """Equal for values that differ at most as annotations make them: 1 and 1.0, a record and its dict, and so on."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return value if value == value else "nan"
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, set | frozenset):
        return frozenset(meaning(item, depth + 1) for item in value)
    if depth > MAX_DEPTH or (items := parts(value)) is None:
        return digest(value)
    return frozenset((meaning(name, depth + 1), meaning(item, depth + 1)) for name, item in items.items())
