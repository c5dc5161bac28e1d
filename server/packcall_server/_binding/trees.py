"""Walking the containers that values are made of: lists, tuples, deques, mappings, dataclasses and models."""

from __future__ import annotations

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from packcall._values import interop, well_known
from packcall._values.encode import MAX_DEPTH
from packcall._values.fields import own_fields
from packcall._values.scalars import SCALAR_TYPES
from packcall._values.well_known.memory import is_mutable

SCALARS = SCALAR_TYPES | {complex}
_LEAF_TYPES = SCALARS | {np.ndarray}
# A copy of one of these shares no storage with it, which is not so of every Mapping.
_COPYABLE = (list, dict, collections.deque, collections.UserDict)

Test = Callable[[Any], object]


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or interop.is_torch(value)


def is_jax(value: Any) -> bool:
    """A JAX array, which nothing can write to."""
    cls = getattr(sys.modules.get("jax"), "Array", None)
    return cls is not None and issubclass(type(value), cls)


def address(array: Any) -> int:
    """Where an array's first element is. Its NumPy and torch views agree on that."""
    if not interop.is_torch(array):
        return int(array.ctypes.data)
    try:
        return int(array.data_ptr())
    except RuntimeError:  # A sparse tensor has no such place, and no view either.
        return id(array)


def children(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by their index, key or field. None for a leaf."""
    if type(value) in _LEAF_TYPES:
        return None
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value if type(value) is dict or not well_known.name_for(value) else None
    return own_fields(value)


def rebuild(original: Any, items: Mapping[Any, Any]) -> Any:
    """A container of the class of `original`, with `items` in the places of its children.

    A class that cannot be given other items, such as a read-only Mapping, gives way to a list, tuple or dict.
    """
    cls, duplicate = type(original), original
    if not isinstance(original, list | tuple | collections.deque | Mapping):
        duplicate = copy.copy(original)
        extra = getattr(duplicate, "__pydantic_extra__", None) or {}
        for name, item in items.items():
            extra.__setitem__(name, item) if name in extra else object.__setattr__(duplicate, name, item)
        return duplicate
    if cls not in (list, tuple, dict):
        with contextlib.suppress(Exception):  # The class is the user's, and refuses as it likes.
            if isinstance(original, tuple):
                return cls(items.values()) if hasattr(cls, "n_fields") else tuple.__new__(cls, items.values())
            if isinstance(original, _COPYABLE) and (duplicate := copy.copy(original)) is not original:
                for name, item in items.items():
                    duplicate[name] = item
                return duplicate
    if isinstance(original, Mapping):
        return dict(items)
    return tuple(items.values()) if isinstance(original, tuple) else list(items.values())


def leaves(value: Any, is_leaf: Test = lambda value: False) -> Iterator[Any]:
    """Each container is entered once, so a cycle or a shared part costs nothing."""
    # The containers are held, since a Mapping may make them as it goes, and then their ids would come round again.
    pending, entered = [value], {}
    while pending:
        item = pending.pop()
        is_whole = (cls := type(item)) in _LEAF_TYPES or is_leaf(item)
        if is_whole or (inside := item if cls in (list, tuple, dict) else children(item)) is None:
            yield item
        elif id(item) not in entered:
            entered[id(item)] = item
            pending += inside if cls in (list, tuple) else inside.values()


def map_leaves(
    value: Any, change: Callable[[Any], Any], is_leaf: Test = lambda value: False, outer: tuple[int, ...] = ()
) -> Any:
    """Containers in which nothing changed are returned as they are. One inside itself, or too deep, is not entered."""
    inside = None if len(outer) > MAX_DEPTH or id(value) in outer or is_leaf(value) else children(value)
    if inside is None:
        return change(value)
    outer = (*outer, id(value))
    items = {name: map_leaves(item, change, is_leaf, outer) for name, item in inside.items()}
    return value if all(items[name] is item for name, item in inside.items()) else rebuild(value, items)


def copy_arrays(value: Any, is_leaf: Test = lambda value: False) -> Any:
    """A value that no later write to the original's arrays or containers can change."""
    return _copy(value, is_leaf, {})


def _copy(value: Any, is_leaf: Test, entered: dict[int, tuple[Any, Any]]) -> Any:
    if type(value) in SCALARS or is_leaf(value):
        return value
    if interop.is_torch(value):
        interop.wait_for_device(value)
        copy = value.detach().clone()
        interop.wait_for_device(copy)
        return copy
    if isinstance(value, np.ndarray) or is_mutable(value):
        return value.copy()
    if (inside := children(value)) is None:
        return value
    if id(value) not in entered:
        entered[id(value)] = value, value  # Stands while the copy is made, which ends a cycle.
        items = {name: _copy(item, is_leaf, entered) for name, item in inside.items()}
        entered[id(value)] = value, rebuild(value, items)
    return entered[id(value)][1]
