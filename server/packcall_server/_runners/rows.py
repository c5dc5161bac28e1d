"""Joining calls' arguments by their rows, and splitting a result back."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packcall._values import buffers, dtypes, interop
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall_server._binding import contents, trees

Arguments = tuple[list[Any], dict[str, Any]]
# The steps to a part of a value. In arguments the first is 0 or 1, and the second a position or a keyword.
Path = tuple[Any, ...]
# The id of the stored value that a part is, or was converted from.
StoredId = Callable[[Any], Hashable | None]
# Where a result has rows, and the shape of one row there: None for a list's items, and "absent" for a None.
Layout = tuple[tuple[Path, Any], ...]


@dataclass(frozen=True)
class Rows:
    """The rows in one call's arguments."""

    # The length of each part that has rows.
    lengths: Mapping[Path, int]
    # 0 if the call must run alone.
    count: int
    # Equal for the calls that may share a batch.
    key: Hashable = None


def describe(arguments: Arguments, named: Collection[Path] | None, stored_id: StoredId) -> Rows:
    """`named` has the arguments that `rows=` names. Without it, every tensor has rows and no list has."""
    lengths: dict[Path, int] = {}
    for path, value in each_argument(arguments):
        if named is None or path in named:
            lengths.update(_lengths(value, path, named is not None, stored_id))
    counts = set(lengths.values())
    count = counts.pop() if len(counts) == 1 else 0
    return Rows(lengths, count, _key(arguments, (), lengths, stored_id) if count else None)


def join(calls: Sequence[Any], paths: Sequence[Path], is_stored: Callable[[Any], object]) -> Any:
    """Join values whose keys are equal. All but what is stored is a copy, so that each call can still run alone."""
    first = calls[0]
    if not paths:
        return trees.copy_arrays(first, is_stored)
    if () not in paths:
        parts = [trees.children(call) or {} for call in calls]
        below = {name: [path[1:] for path in paths if path[0] == name] for name in parts[0]}
        joined = {name: join([each[name] for each in parts], below[name], is_stored) for name in below}
        return trees.rebuild(first, joined)
    if isinstance(first, list | tuple):
        return type(first)(trees.copy_arrays(item, is_stored) for call in calls for item in call)
    if trees.is_jax(first):
        return sys.modules["jax"].numpy.concatenate(calls)
    return sys.modules["torch"].cat(list(calls)) if interop.is_torch(first) else _concatenate(calls)


def layout(result: Any, count: int, any_items: bool, is_object: Callable[[Any], bool]) -> Layout | None:
    """None unless all of the result is rows, `count` of them. With `any_items`, a list's items are always rows."""
    found: list[tuple[Path, Any]] = []
    pending: list[tuple[Path, Any]] = [((), result)]
    while pending:
        path, part = pending.pop()
        if is_object(part) or len(path) > MAX_DEPTH:
            return None
        if part is None:
            found.append((path, "absent"))
        elif _is_tensor(part) or (isinstance(part, list) and (any_items or not _holds_tensors(part, is_object))):
            if len(part) != count:
                return None
            found.append((path, None if isinstance(part, list) else tuple(part.shape[1:])))
        elif (children := trees.children(part)) is None:
            return None
        else:
            pending += (((*path, name), child) for name, child in children.items())
    return tuple(found)


def split(result: Any, paths: Sequence[Path], counts: Sequence[int], is_object: Callable[[Any], bool]) -> list[Any]:
    """Each piece is a copy, since the function may reuse its buffer for the next batch."""
    if result is None:
        return [None] * len(counts)
    if () in paths:
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [trees.copy_arrays(result[begin:end], is_object) for begin, end in bounds]
    pieces = {
        name: split(child, [path[1:] for path in paths if path[0] == name], counts, is_object)
        for name, child in (trees.children(result) or {}).items()
    }
    return [trees.rebuild(result, {name: pieces[name][index] for name in pieces}) for index in range(len(counts))]


def each_argument(arguments: Arguments) -> Iterator[tuple[Path, Any]]:
    for half, values in enumerate((enumerate(arguments[0]), arguments[1].items())):
        yield from (((half, place), value) for place, value in values)


def _lengths(value: Any, path: Path, is_named: bool, stored_id: StoredId) -> Iterator[tuple[Path, int]]:
    if stored_id(value) is not None:
        # It is passed in place. So it is shared, or if it was named as rows, it cannot be joined.
        if is_named and (_is_tensor(value) or trees.children(value) is not None):
            yield path, 0
    elif _is_tensor(value) or (is_named and _is_list_of_rows(value)):
        yield path, len(value)
    else:
        for name, child in (trees.children(value) or {}).items():
            yield from _lengths(child, (*path, name), is_named, stored_id)


def _key(value: Any, path: Path, lengths: Mapping[Path, int], stored_id: StoredId) -> Any:
    if value is None or type(value) in (str, bytes):
        return value
    if type(value) in (bool, float, complex) or (type(value) is int and value.bit_length() <= 64):
        return type(value), repr(value)
    if (stored := stored_id(value)) is not None:
        return stored
    if path in lengths:
        if isinstance(value, list | tuple):
            return type(value)
        # Strings of different widths join without loss.
        dtype = value.dtype.kind if getattr(value.dtype, "kind", "") in ("U", "S") else value.dtype
        return type(value), dtype, tuple(value.shape[1:]), interop.engine_of(value)
    if (children := trees.children(value)) is None:
        return type(value), contents.digest(value)
    keys = ((type(name), name, _key(child, (*path, name), lengths, stored_id)) for name, child in children.items())
    return type(value), tuple(keys)


def _is_tensor(value: Any) -> bool:
    return (trees.is_array(value) or trees.is_jax(value)) and value.ndim > 0


def _is_list_of_rows(value: Any) -> bool:
    """A tuple of tensors, such as a recurrent state, has its rows inside them."""
    return type(value) is list or (type(value) is tuple and not any(map(_is_tensor, value)))


def _holds_tensors(value: Any, is_object: Callable[[Any], bool]) -> bool:
    return any(trees.is_array(leaf) or trees.is_jax(leaf) for leaf in trees.leaves(value, is_object))


def _concatenate(arrays: Sequence[Array]) -> Array:
    """The result is aligned, as any tensor that a function receives."""
    first = arrays[0]
    if not dtypes.is_number(first.dtype):
        return np.concatenate(arrays)
    memory = buffers.allocate(sum(array.nbytes for array in arrays))
    return np.concatenate(arrays, out=memory.view(first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:]))
