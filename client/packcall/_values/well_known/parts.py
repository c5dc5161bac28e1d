"""Checks on the parts of a packed value, which is not trusted. Each raises ValueError."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._values.elements import Array
from packcall._values.problems import quoted, type_name

# Called with the bytes that are about to be taken. It may refuse.
Reserve = Callable[[int], None]

NONE = type(None)
SEQUENCE = (list, tuple)
Kinds = type | tuple[type, ...]


def of_kind(value: Any, kinds: Kinds, what: str = "its value") -> Any:
    allowed = kinds if isinstance(kinds, tuple) else (kinds,)
    if type(value) not in allowed:
        raise ValueError(f"{what} is {type_name(value)}, not {' or '.join(kind.__name__ for kind in allowed)}")
    return value


def items(packed: Any, *kinds: Kinds) -> list[Any]:
    if tuple(map(type, of_kind(packed, SEQUENCE))) not in _rows_of(kinds):
        if len(packed) != len(kinds):
            raise ValueError(f"it has {len(packed)} items, not {len(kinds)}")
        for index, (item, kind) in enumerate(zip(packed, kinds, strict=True)):
            of_kind(item, kind, f"item {index}")
    return list(packed)


@functools.cache
def _rows_of(kinds: tuple[Kinds, ...]) -> frozenset[tuple[type, ...]]:
    return frozenset(itertools.product(*(kind if isinstance(kind, tuple) else (kind,) for kind in kinds)))


def entries(packed: Any, **kinds: Kinds) -> list[Any]:
    """A missing entry counts as None. An unknown one may change the meaning, so it is refused."""
    if unknown := of_kind(packed, dict).keys() - kinds.keys():
        raise ValueError(f"it has the unknown key {quoted(str(unknown.pop()))}")
    return [of_kind(packed.get(key), kind, key) for key, kind in kinds.items()]


def sizes(packed: Any, what: str) -> tuple[int, ...]:
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in of_kind(packed, SEQUENCE, what)):
        raise ValueError(f"{what} holds something other than sizes")
    return tuple(packed)


def matched(pattern: str, text: Any, what: str) -> re.Match[str]:
    match = _compiled(pattern).fullmatch(of_kind(text, str))
    if match is None:
        raise ValueError(f"{quoted(text)} is not {what}")
    return match


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """`re` has a cache too, but takes longer to look in it than to match."""
    return re.compile(pattern, re.ASCII)


def raw_bytes(packed: Any) -> Array:
    """Bulk bytes are sent as a tensor, which is received into reused memory. Either form is read."""
    if type(packed) is bytes:
        return np.frombuffer(packed, np.uint8)
    array: Array = of_kind(packed, (bytes, np.ndarray))
    if array.dtype != np.uint8 or array.ndim != 1:
        raise ValueError(f"its bytes are {array.dtype}{list(array.shape)}, not a row of uint8")
    return array


def indices(array: Array, what: str) -> Array:
    if array.dtype not in (np.int32, np.int64):
        raise ValueError(f"{what} has dtype {array.dtype}, not int32 or int64")
    return array


def check_offsets(offsets: Array, count: int) -> None:
    """Sparse libraries read memory by these, some of them before checking."""
    rows = indices(offsets, "offsets")
    if rows[..., 0].any() or (rows[..., -1] != count).any() or (rows[..., 1:] < rows[..., :-1]).any():
        raise ValueError(f"its offsets do not rise from 0 to {count}")
