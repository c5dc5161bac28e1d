"""Joining calls' arguments along axis 0, and splitting a result back."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from packcall._values import buffers, dtypes, interop
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall_server import _trees as trees


class CannotSplit(Exception):
    """The result does not have one row for each row of the arguments."""


def describe(arguments: Any, in_place: Collection[int]) -> tuple[Hashable, int]:
    """Return a key that is equal for calls that may share a batch, and this call's rows: 0 if it must run alone."""
    rows: set[int] = set()
    key = _key(arguments, in_place, rows)
    return key, rows.pop() if len(rows) == 1 else 0


def join(calls: Sequence[Any], in_place: Collection[int]) -> Any:
    """Join values whose keys are equal."""
    first = calls[0]
    if id(first) in in_place or _views_a_ref(first, in_place):
        return first
    if _has_rows(first):
        return sys.modules["torch"].cat(list(calls)) if interop.is_torch(first) else _concatenate(calls)
    if (children := trees.children(first)) is None:
        return first
    others = [trees.children(call) or {} for call in calls]
    return trees.rebuild(first, {name: join([other[name] for other in others], in_place) for name in children})


def split(result: Any, rows: Sequence[int], is_object: Callable[[Any], bool]) -> list[Any]:
    """Each piece is a copy, since the function may reuse its buffer for the next batch."""
    total = sum(rows)
    bounds = list(itertools.pairwise(itertools.accumulate(rows, initial=0)))
    if result is None:
        return [None] * len(rows)
    if is_object(result):
        raise CannotSplit
    if _has_rows(result) and len(result) == total:
        return [trees.copy_array(result[begin:end]) for begin, end in bounds]
    if _is_plain_list(result, is_object) and len(result) == total:
        return [result[begin:end] for begin, end in bounds]
    children = trees.children(result)
    # A list of as many tensors as rows could be meant either way.
    if children is None or (isinstance(result, list) and len(result) == total):
        raise CannotSplit
    pieces = {name: split(child, rows, is_object) for name, child in children.items()}
    return [trees.rebuild(result, {name: pieces[name][index] for name in pieces}) for index in range(len(rows))]


def has_other_rows(result: Any, rows: int, is_object: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether a tensor or plain list in it has another length. In a batch, that could be the batch's by chance."""
    if is_object(result) or depth > MAX_DEPTH:
        return False
    if _has_rows(result) or _is_plain_list(result, is_object):
        return len(result) != rows
    return any(has_other_rows(child, rows, is_object, depth + 1) for child in (trees.children(result) or {}).values())


def _is_plain_list(value: Any, is_object: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and not any(map(trees.is_array, trees.leaves(value, is_object)))


def _concatenate(arrays: Sequence[Array]) -> Array:
    """The result is aligned, as any tensor that a function receives."""
    first = arrays[0]
    if not dtypes.is_number(first.dtype):
        return np.concatenate(arrays)
    memory = buffers.allocate(sum(array.nbytes for array in arrays))
    return np.concatenate(arrays, out=memory.view(first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:]))


def _views_a_ref(value: Any, in_place: Collection[int]) -> bool:
    """An annotation may have turned a ref's array into a torch tensor, or the reverse."""
    return bool(in_place) and trees.is_array(value) and 0 not in value.shape and trees.address(value) in in_place


def _has_rows(value: Any) -> bool:
    return trees.is_array(value) and value.ndim > 0


def _key(value: Any, in_place: Collection[int], rows: set[int]) -> Any:
    if type(value) in (str, bytes, int, bool):
        return type(value), value
    if type(value) in (float, complex) or isinstance(value, np.generic | np.dtype):
        return type(value), repr(value)
    if id(value) in in_place:
        return id(value)
    if _views_a_ref(value, in_place):
        strides = value.stride() if interop.is_torch(value) else value.strides
        return trees.address(value), value.dtype, tuple(value.shape), strides
    if _has_rows(value):
        rows.add(len(value))
        # Strings of different widths join without loss.
        dtype = value.dtype.kind if getattr(value.dtype, "kind", "") in ("U", "S") else value.dtype
        return type(value), dtype, tuple(value.shape[1:]), interop.engine_of(value)
    if isinstance(value, np.ndarray):
        return value.dtype, repr(value.item())
    if (children := trees.children(value)) is None:
        return id(value)
    return type(value), tuple((type(name), name, _key(child, in_place, rows)) for name, child in children.items())
