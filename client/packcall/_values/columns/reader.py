"""A Column into values. It is not trusted, and its items are counted before they are built.

A problem that leaves a column has the index of its item as its last step, or no step if it is the whole column's. The
outer column turns that into a step inside its own item, so a path is the same however the value was written.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any, Protocol

import numpy as np

from packcall._errors import LimitExceeded, ProtocolError
from packcall._values import buffers, dtypes, elements, fields, keys, well_known
from packcall._values.columns import LONG_TEXT
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

Items = list[Any]
# From an inner column's number and an index in it: the step inside the outer item, if any, and that item's index.
Locate = Callable[[int, int], list[Any]]

_BYTES_BESIDE_A_TENSOR = 512


class ValueReader(Protocol):
    """What a column needs of the Decoder."""

    depth: int

    def read_items(self, messages: Sequence[pb.Value]) -> Items: ...
    def read_vector(self, tensor: pb.Tensor) -> Array: ...
    def read_pieces(self, tensor: pb.Tensor, sizes: Sequence[int]) -> list[Array]: ...
    def check_rank(self, rank: int) -> None: ...
    def import_tensor(self, array: Array) -> Any: ...
    def unpack(self, name: str, value: Any) -> Any: ...
    def reserve(self, size: int) -> None: ...
    def descend(self, values: int) -> None: ...


class ColumnReader:
    def __init__(self, decoder: ValueReader) -> None:
        self._decoder = decoder

    def read_container(self, column: pb.Column) -> Any:
        _require(column.kind in _CONTAINERS, "is a value, but no list, tuple or dict")
        try:
            return self._read(column, 1)[0]
        except ValueProblem as problem:
            del problem.steps[-1:]
            raise

    def _read(self, column: pb.Column, count: int) -> Items:
        if (read := _READERS.get(column.kind)) is None:
            raise ValueProblem("cannot read a column of no known kind", "the other end is newer")
        _require(column.kind == pb.COLUMN_KIND_TENSORS or not column.pieces, "has pieces, but no tensors")
        return read(self, column, count)

    def _read_each(self, reads: Sequence[Callable[[], Any]], locate: Locate) -> list[Any]:
        """If several have a problem, raise the one that comes first in the value."""
        results, problems, depth = [], [], self._decoder.depth
        try:
            for number, read in enumerate(reads):
                try:
                    results.append(read())
                except ValueProblem as problem:
                    problem.steps[-1:] = locate(number, problem.steps[-1] if problem.steps else 0)
                    if problem.error_class in (ProtocolError, LimitExceeded):
                        raise
                    problems.append(problem)
                    self._decoder.depth = depth
            if problems:
                raise min(problems, key=lambda problem: problem.steps[-1])
            return results
        finally:
            problems.clear()  # Their tracebacks hold this frame.

    def _read_values(self, column: pb.Column, count: int) -> Items:
        _require(len(column.values) == count, "has the wrong count of values")
        return self._decoder.read_items(column.values)

    def _read_mixed(self, column: pb.Column, count: int) -> Items:
        if not column.HasField("data"):
            return self._read_values(column, count)
        choices, inner = self._bytes(column.data), column.columns[:]
        _require(len(choices) == count and choices.max(initial=0) <= len(inner) < 256, "has the wrong choices")
        _require(all(each.kind != pb.COLUMN_KIND_MIXED for each in inner), "is mixed, as is one inside it")
        items = np.empty(count, object)

        def fill(choice: int) -> None:
            kind = inner[choice - 1].kind if choice else pb.COLUMN_KIND_MIXED
            if kind == pb.COLUMN_KIND_NONES:
                return
            places = np.flatnonzero(choices == choice)
            if kind == pb.COLUMN_KIND_NUMBERS:
                items[places] = self._numbers(inner[choice - 1], len(places))
            else:
                found = self._read(inner[choice - 1], len(places)) if choice else self._read_values(column, len(places))
                items[places] = np.fromiter(found, object, len(places))

        reads = [partial(fill, choice) for choice in range(len(inner) + 1)]
        self._read_each(reads, lambda choice, index: np.flatnonzero(choices == choice)[index:][:1].tolist() or [0])
        return items.tolist()

    def _numbers(self, column: pb.Column, count: int) -> Array:
        numbers = self._decoder.read_vector(column.data)
        _require(numbers.dtype.kind in "biu" or numbers.dtype == np.float64, f"has numbers of {numbers.dtype}")
        _require(len(numbers) == count, "has the wrong count of numbers")
        return numbers

    def _read_texts(self, column: pb.Column, count: int) -> Items:
        data = self._bytes(column.data)
        _require(len(data) - np.count_nonzero(data) == count - 1, "has the wrong count of texts")
        if len(data) < LONG_TEXT * count:
            self._decoder.reserve(len(data) * 6)
            return elements.from_utf8(data.data).split("\0")
        self._decoder.reserve(len(data) * 2)
        joined, edges = data.data, [-1, *np.flatnonzero(data == 0).tolist(), len(data)]
        return [elements.from_utf8(joined[before + 1 : end]) for before, end in pairwise(edges)]

    def _read_binaries(self, column: pb.Column, count: int) -> Items:
        data, edges = self._bytes(column.data), _edges(self._lengths(column, count))
        _require(edges[-1] == len(data), "has the wrong count of bytes")
        self._decoder.reserve(2 * len(data))
        joined = data.tobytes()
        return [joined[begin:end] for begin, end in pairwise(edges)]

    def _read_tensors(self, column: pb.Column, count: int) -> Items:
        dtype, rank = dtypes.read_dtype(column.data.dtype), max(sum(column.lengths.shape), 0) // max(count, 1)
        self._decoder.check_rank(rank)
        self._decoder.reserve(count * (_BYTES_BESIDE_A_TENSOR + 64 * rank))
        dimensions = iter(self._lengths(column, count * rank))
        shapes = list(zip(*[dimensions] * rank, strict=True)) if rank else [()] * count
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        _require(all(sizes) or all(dtypes.can_have_shape(dtype, shape) for shape in shapes), "has an impossible shape")
        if column.pieces:
            _require(column.pieces[:] == sizes and dtypes.is_plain(dtype), "has the wrong pieces")
            _require(column.data.shape[:] == [sum(sizes) // dtype.itemsize], "has the wrong count of elements")
            pieces = self._decoder.read_pieces(column.data, sizes)
        else:
            joined = self._decoder.read_vector(column.data).view(np.uint8).data
            _require(sum(sizes) == len(joined), "has the wrong count of elements")
            self._decoder.reserve(len(joined))
            # Each has memory of its own, so that to keep one is not to keep all.
            pieces = [buffers.copy_of(joined[begin:end]) for begin, end in pairwise(_edges(sizes))]
        import_tensor = self._decoder.import_tensor
        return [import_tensor(np.ndarray(shape, dtype, piece)) for shape, piece in zip(shapes, pieces, strict=True)]

    def _read_sequences(self, column: pb.Column, count: int) -> Items:
        inner, are_lists = column.columns[:], column.kind == pb.COLUMN_KIND_LISTS
        if not column.HasField("lengths"):
            self._decoder.descend(count * len(inner))
            reads = [partial(self._read, each, count) for each in inner]
            places = self._read_each(reads, lambda place, index: [place, index])
            self._decoder.depth -= 1
            rows = zip(*places, strict=True) if places else repeat((), count)
            return list(map(list, rows) if are_lists else rows)
        _require(len(inner) == 1, "has lengths, but not one column")
        edges = _edges(self._lengths(column, count))
        self._decoder.descend(edges[-1])
        [flat] = self._read_each([partial(self._read, inner[0], edges[-1])], lambda _, index: _unflatten(edges, index))
        self._decoder.depth -= 1
        joined = flat if are_lists else tuple(flat)
        return [joined] if count == 1 else [joined[begin:end] for begin, end in pairwise(edges)]

    def _read_dicts(self, column: pb.Column, count: int) -> Items:
        dicts = (self._read_entries if column.HasField("lengths") else self._read_records)(column, count)
        self._decoder.depth -= 1
        return list(map(fields.marked, dicts, repeat(tuple(column.unset)))) if column.from_instance else dicts

    def _read_records(self, column: pb.Column, count: int) -> Items:
        names, inner = column.keys[:], column.columns[:]
        _require(len(names) == len(inner), "has not one column for each key")
        self._decoder.descend(2 * count * len(names))
        blank = dict.fromkeys(names)
        _require(len(blank) == len(names), "has a repeated key")
        reads = [partial(self._read, each, count) for each in inner]
        columns = self._read_each(reads, lambda place, index: [names[place], index])
        records = list(map(dict.copy, repeat(blank, count)))
        for name, values in zip(names, columns, strict=True):
            for record, value in zip(records, values, strict=True):
                record[name] = value
        return records

    def _read_entries(self, column: pb.Column, count: int) -> Items:
        inner, edges = column.columns[:], _edges(self._lengths(column, count))
        _require(len(inner) == 2, "has lengths, but not two columns")
        self._decoder.descend(2 * edges[-1])
        read_keys, read_values = (partial(self._read, each, edges[-1]) for each in inner)
        [names] = self._read_each([read_keys], lambda _, index: _unflatten(edges, index)[-1:])
        [values] = self._read_each(
            [read_values], lambda _, index: [*names[index : index + 1], _unflatten(edges, index)[-1]]
        )
        # Few texts or 64-bit numbers have any one hash.
        may_collide = inner[0].kind not in (pb.COLUMN_KIND_TEXTS, pb.COLUMN_KIND_NUMBERS)
        dicts: Items = []
        try:
            for begin, end in pairwise(edges):
                entries = (names, values) if count == 1 else (names[begin:end], values[begin:end])
                dicts.append(keys.make_dict(*entries, may_collide))
        except ValueProblem as problem:
            problem.within(len(dicts))
            raise
        return dicts

    def _read_extensions(self, column: pb.Column, count: int) -> Items:
        names, inner = column.keys[:], column.columns[:]
        _require(len(names) == len(inner) == 1 and names[0] in well_known.SMALL, "has the wrong name or columns")
        self._decoder.descend(0)
        try:
            packed = self._read(inner[0], count)
        except ValueProblem as problem:
            del problem.steps[:-1]  # They lead through our own form of it.
            raise
        self._decoder.depth -= 1
        items: Items = []
        try:
            for each in packed:
                items.append(self._decoder.unpack(names[0], each))
        except ValueProblem as problem:
            problem.within(len(items))
            raise
        return items

    def _lengths(self, column: pb.Column, count: int) -> list[int]:
        lengths = self._decoder.read_vector(column.lengths)
        _require(lengths.dtype.kind == "u" and lengths.itemsize <= 4 and len(lengths) == count, "has the wrong lengths")
        return lengths.tolist()  # type: ignore[no-any-return]

    def _bytes(self, tensor: pb.Tensor) -> Array:
        data = self._decoder.read_vector(tensor)
        _require(data.dtype == np.uint8, f"has {data.dtype} where uint8 belongs")
        return data


def _require(is_sound: object, fault: str) -> None:
    if not is_sound:
        raise ValueProblem(f"a column that {fault}", error_class=ProtocolError)


def _edges(lengths: list[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))


def _unflatten(edges: list[int], index: int) -> list[Any]:
    """An item's place in its container, and that container's index."""
    if index >= edges[-1]:
        return [0]
    outer = bisect.bisect_right(edges, index) - 1
    return [index - edges[outer], outer]


_CONTAINERS = (pb.COLUMN_KIND_LISTS, pb.COLUMN_KIND_TUPLES, pb.COLUMN_KIND_DICTS)

_READERS: dict[int, Callable[[ColumnReader, pb.Column, int], Items]] = {
    pb.COLUMN_KIND_MIXED: ColumnReader._read_mixed,
    pb.COLUMN_KIND_NONES: lambda reader, column, count: [None] * count,
    pb.COLUMN_KIND_NUMBERS: lambda reader, column, count: reader._numbers(column, count).tolist(),
    pb.COLUMN_KIND_TEXTS: ColumnReader._read_texts,
    pb.COLUMN_KIND_BINARIES: ColumnReader._read_binaries,
    pb.COLUMN_KIND_TENSORS: ColumnReader._read_tensors,
    pb.COLUMN_KIND_LISTS: ColumnReader._read_sequences,
    pb.COLUMN_KIND_TUPLES: ColumnReader._read_sequences,
    pb.COLUMN_KIND_DICTS: ColumnReader._read_dicts,
    pb.COLUMN_KIND_EXTENSIONS: ColumnReader._read_extensions,
}
