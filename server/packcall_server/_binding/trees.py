"""Walking the containers that values are made of: lists, tuples, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from packcall._values import interop, well_known
from packcall._values.encode import MAX_DEPTH
from packcall._values.extensions import registration_for
from packcall._values.fields import Fields, fields_of, is_model
from packcall._values.well_known.memory import is_mutable

_LEAF_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes, np.ndarray))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or interop.is_torch(value)


def is_jax(value: Any) -> bool:
    """A JAX array, which nothing can write to."""
    cls = getattr(sys.modules.get("jax"), "Array", None)
    return cls is not None and issubclass(type(value), cls)


def copy_array(array: Any) -> Any:
    return array.detach().clone() if interop.is_torch(array) else array.copy()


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
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value if type(value) is dict or not well_known.name_for(value) else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(original: Any, items: Mapping[Any, Any]) -> Any:
    """A container like `original` that holds `items`."""
    duplicate: Any
    if type(original) not in (list, dict) and isinstance(original, list | dict) and registration_for(original):
        # Its class is what makes it travel as an extension type.
        duplicate = copy.copy(original)
        for name, item in items.items():
            duplicate[name] = item
        return duplicate
    if isinstance(original, list):
        return list(items.values())
    if isinstance(original, tuple):
        return getattr(original, "_make", tuple)(items.values())
    if isinstance(original, Mapping):
        return Fields(items) if type(original) is Fields else dict(items)
    duplicate = copy.copy(original)
    for name, item in items.items():
        object.__setattr__(duplicate, name, item)
    return duplicate


def leaves(value: Any, is_leaf: Callable[[Any], object] = lambda value: False) -> Iterator[Any]:
    """Each container is entered once, so a cycle or a shared part costs nothing."""
    # The containers are held, since a Mapping may make them as it goes, and then their ids would come round again.
    pending, entered = [value], {}
    while pending:
        item = pending.pop()
        inside = None if type(item) in _LEAF_TYPES or is_leaf(item) else children(item)
        if inside is None:
            yield item
        elif id(item) not in entered:
            entered[id(item)] = item
            pending += inside.values()


def map_leaves(
    value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], object] = lambda value: False, depth: int = 0
) -> Any:
    """Containers in which nothing changed are returned as they are. What is too deep to send is left alone."""
    inside = None if depth > MAX_DEPTH or is_leaf(value) else children(value)
    if inside is None:
        return change(value)
    items = {name: map_leaves(item, change, is_leaf, depth + 1) for name, item in inside.items()}
    return value if all(items[name] is item for name, item in inside.items()) else rebuild(value, items)


def copy_arrays(value: Any, is_leaf: Callable[[Any], object] = lambda value: False) -> Any:
    """A value that no later write to the original's arrays or containers can change."""
    return _copy(value, is_leaf, {})


def _copy(value: Any, is_leaf: Callable[[Any], object], entered: dict[int, tuple[Any, Any]]) -> Any:
    if is_leaf(value):
        return value
    if is_array(value):
        return copy_array(value)
    if type(value) not in _LEAF_TYPES and is_mutable(value):
        return value.copy()
    own_fields = None if type(value) in _LEAF_TYPES or not is_model(value) else fields_of(value)
    inside = own_fields or children(value)
    if inside is None:
        return value
    if id(value) not in entered:
        entered[id(value)] = value, value  # Stands while the copy is made, which ends a cycle.
        items = {name: _copy(item, is_leaf, entered) for name, item in inside.items()}
        entered[id(value)] = value, _model_with(value, items) if own_fields else rebuild(value, items)
    return entered[id(value)][1]


def _model_with(model: Any, items: Mapping[str, Any]) -> Any:
    changed = {name: item for name, item in items.items() if item is not getattr(model, name)}
    return model.model_copy(update=changed) if hasattr(model, "model_copy") else model.copy(update=changed)
