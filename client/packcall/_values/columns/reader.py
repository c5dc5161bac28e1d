"""A Column into values. It is not trusted, and its items are counted before they are built.

A problem that leaves a column has the index of its item as its last step, or no step if it is the whole column's. The
outer column turns that into a step inside its own item, so a path is the same however the value was written.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._errors import LimitExceeded, ProtocolError
from packcall._values import buffers, dtypes, elements, fields, interop, keys, well_known
from packcall._values.columns import LONG_TEXT
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

if TYPE_CHECKING:
    from packcall._values.decode import Decoder, Span

Items = list[Any]
# From an inner column's number and an index in it: the step inside the outer item, if any, and that item's index.
Locate = Callable[[int, int], list[Any]]

_BYTES_BESIDE_A_TENSOR = 512


class ColumnReader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._reserve = decoder.importer.reserve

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

    def _read_inside(self, columns: Sequence[pb.Column], count: int, values: int, locate: Locate) -> list[Items]:
        """The columns of a container, each of `count` items. `values` is what they count as against the limit."""
        self._decoder.descend(values)
        results = self._read_each([partial(self._read, column, count) for column in columns], locate)
        self._decoder.depth -= 1
        return results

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
        numbers = self._vector(column.data)
        _require(numbers.dtype.kind in "biu" or numbers.dtype == np.float64, f"has numbers of {numbers.dtype}")
        _require(len(numbers) == count, "has the wrong count of numbers")
        return numbers

    def _read_texts(self, column: pb.Column, count: int) -> Items:
        data = self._bytes(column.data)
        _require(len(data) - np.count_nonzero(data) == count - 1, "has the wrong count of texts")
        if len(data) < LONG_TEXT * count:
            self._reserve(len(data) * 6)
            return elements.from_utf8(data.data).split("\0")
        self._reserve(len(data) * 2)
        joined, edges = data.data, [-1, *np.flatnonzero(data == 0).tolist(), len(data)]
        return [elements.from_utf8(joined[before + 1 : end]) for before, end in pairwise(edges)]

    def _read_binaries(self, column: pb.Column, count: int) -> Items:
        data, edges = self._bytes(column.data), _edges(self._lengths(column, count))
        _require(edges[-1] == len(data), "has the wrong count of bytes")
        self._reserve(2 * len(data))
        return _cut(data.tobytes(), edges)

    def _read_tensors(self, column: pb.Column, count: int) -> Items:
        dtype, rank = dtypes.read_dtype(column.data.dtype), max(sum(column.lengths.shape), 0) // max(count, 1)
        _require(dtypes.is_number(dtype), f"has tensors of {dtype}")
        self._decoder.check_rank(rank)
        self._reserve(count * (_BYTES_BESIDE_A_TENSOR + 64 * rank))
        dimensions = iter(self._lengths(column, count * rank))
        shapes = list(zip(*[dimensions] * rank, strict=True)) if rank else [()] * count
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        _require(all(sizes) or all(dtypes.can_have_shape(dtype, shape) for shape in shapes), "has an impossible shape")
        if column.pieces:
            _require(column.pieces[:] == sizes and dtypes.is_plain(dtype), "has the wrong pieces")
            _require(column.data.shape[:] == [sum(sizes) // dtype.itemsize], "has the wrong count of elements")
            pieces: Items = list(map(self._decoder.parts.get, spans_of_pieces(column.data.segment, sizes)))
            _require(set(map(type, pieces)) == {np.ndarray}, "has pieces outside the body")
        else:
            joined = self._vector(column.data).view(np.uint8).data
            _require(sum(sizes) == len(joined), "has the wrong count of elements")
            self._reserve(len(joined))
            # Each has memory of its own, so that to keep one is not to keep all.
            pieces = [buffers.copy_of(joined[begin:end]) for begin, end in pairwise(_edges(sizes))]
        arrays: Iterable[Any] = map(np.ndarray, shapes, repeat(dtype), pieces)
        return list(map(interop.torch_if_able, arrays) if self._decoder.wants_torch else arrays)

    def _read_sequences(self, column: pb.Column, count: int) -> Items:
        inner, are_lists = column.columns[:], column.kind == pb.COLUMN_KIND_LISTS
        if not column.HasField("lengths"):
            places = self._read_inside(inner, count, count * len(inner), lambda place, index: [place, index])
            rows = zip(*places, strict=True) if places else repeat((), count)
            return list(map(list, rows) if are_lists else rows)
        _require(len(inner) == 1, "has lengths, but not one column")
        edges = _edges(self._lengths(column, count))
        [flat] = self._read_inside(inner, edges[-1], edges[-1], lambda _, index: _unflatten(edges, index))
        return _cut(flat if are_lists else tuple(flat), edges)

    def _read_dicts(self, column: pb.Column, count: int) -> Items:
        dicts = (self._read_entries if column.HasField("lengths") else self._read_records)(column, count)
        return list(map(fields.marked, dicts, repeat(tuple(column.unset)))) if column.from_instance else dicts

    def _read_records(self, column: pb.Column, count: int) -> Items:
        names, inner = column.keys[:], column.columns[:]
        _require(len(set(names)) == len(names) == len(inner), "has a repeated key, or not one column for each")
        columns = self._read_inside(inner, count, 2 * count * len(names), lambda place, index: [names[place], index])
        records = list(map(dict.copy, repeat(dict.fromkeys(names), count)))
        for name, values in zip(names, columns, strict=True):
            for record, value in zip(records, values, strict=True):
                record[name] = value
        return records

    def _read_entries(self, column: pb.Column, count: int) -> Items:
        inner, edges = column.columns[:], _edges(self._lengths(column, count))
        _require(len(inner) == 2, "has lengths, but not two columns")
        total = edges[-1]
        [names] = self._read_inside(inner[:1], total, 2 * total, lambda _, index: _unflatten(edges, index)[-1:])
        [values] = self._read_inside(
            inner[1:], total, 0, lambda _, index: [*names[index : index + 1], _unflatten(edges, index)[-1]]
        )
        # Few texts or 64-bit numbers have any one hash.
        may_collide = inner[0].kind not in (pb.COLUMN_KIND_TEXTS, pb.COLUMN_KIND_NUMBERS)
        return _gather(map(keys.make_dict, _cut(names, edges), _cut(values, edges), repeat(may_collide)))

    def _read_extensions(self, column: pb.Column, count: int) -> Items:
        names, inner = column.keys[:], column.columns[:]
        _require(len(names) == len(inner) == 1 and names[0] in well_known.SMALL, "has the wrong name or columns")
        try:
            [packed] = self._read_inside(inner, count, 0, lambda _, index: [index])
        except ValueProblem as problem:
            del problem.steps[:-1]  # They lead through our own form of it.
            raise
        return _gather(map(self._decoder.unpack, repeat(names[0]), packed))

    def _vector(self, tensor: pb.Tensor) -> Array:
        """Its elements, where they lie. The caller checks their dtype."""
        _require(len(tensor.shape) == 1 and tensor.dtype.bits >= 8, "has a tensor of the wrong rank or dtype")
        data = self._decoder.part(tensor.segment) if tensor.HasField("segment") else elements.as_bytes(tensor.data)
        return self._decoder.build(data, (tensor.shape[0],), tensor.dtype)

    def _lengths(self, column: pb.Column, count: int) -> list[int]:
        lengths = self._vector(column.lengths)
        _require(lengths.dtype.kind == "u" and lengths.itemsize <= 4 and len(lengths) == count, "has the wrong lengths")
        return lengths.tolist()  # type: ignore[no-any-return]

    def _bytes(self, tensor: pb.Tensor) -> Array:
        data = self._vector(tensor)
        _require(data.dtype == np.uint8, f"has {data.dtype} where uint8 belongs")
        return data


def spans_of_pieces(segment: pb.Segment, sizes: Sequence[int]) -> list[Span]:
    _require(sum(sizes) == segment.end - segment.begin, "has pieces which are not its segment")
    return list(pairwise(accumulate(sizes, initial=segment.begin)))


def _gather(built: Iterable[Any]) -> Items:
    """As `list`, but a problem gets the index of its item."""
    items: Items = []
    try:
        for item in built:
            items.append(item)
    except ValueProblem as problem:
        problem.within(len(items))
        raise
    return items


def _require(is_sound: object, fault: str) -> None:
    if not is_sound:
        raise ValueProblem(f"a column that {fault}", error_class=ProtocolError)


def _edges(lengths: list[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))


def _cut(joined: Any, edges: list[int]) -> Items:
    return [joined] if len(edges) == 2 else [joined[begin:end] for begin, end in pairwise(edges)]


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
