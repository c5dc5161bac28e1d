"""Users' own types, carried by value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from packcall._values.engine import Engine

T = TypeVar("T")

_NATIVE_TYPES = (object, type(None), bool, int, float, complex, str, bytes, list, tuple, dict, np.ndarray, Engine)


@dataclass(frozen=True)
class Extension:
    """A value of a type that this end has not registered. It can be sent on unchanged."""

    name: str
    value: Any


@dataclass(frozen=True)
class Registration:
    name: str
    cls: type
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


by_name: dict[str, Registration] = {}
_by_class: dict[type, Registration] = {}


def register_type(name: str, cls: type[T], pack: Callable[[T], Any], unpack: Callable[[Any], T]) -> None:
    """Carry instances of `cls` as the value that `pack` returns. Register the same name on both ends."""
    if not isinstance(name, str) or not name:
        raise ValueError("register_type needs a name, such as 'geometry.Pose'")
    if not isinstance(cls, type) or cls in _NATIVE_TYPES:
        raise TypeError(f"register_type needs a class that packcall does not carry itself, not {cls!r}")
    earlier = by_name.get(name)
    # The same class defined again, as in a notebook, takes the name over.
    if earlier and (earlier.cls.__module__, earlier.cls.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"the type name {name!r} is already registered, for {earlier.cls.__qualname__}")
    by_name[name] = _by_class[cls] = Registration(name, cls, pack, unpack)


def registration_for(value: object) -> Registration | None:
    if not _by_class:
        return None
    return next((_by_class[base] for base in type(value).__mro__ if base in _by_class), None)
