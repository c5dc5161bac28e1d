"""Values into a Column. What no kind of column holds exactly is left to the Encoder, an item at a time."""

from __future__ import annotations

import array
import contextlib
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import chain, compress, groupby, islice
from operator import attrgetter, iadd, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._values import dtypes, keys, well_known
from packcall._values.columns import LONG_TEXT
from packcall._values.elements import Array
from packcall._values.fields import Fields, plain_names
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

if TYPE_CHECKING:
    from packcall._values.encode import Encoder

Items = Sequence[Any]

# Fewer items than this are quicker one at a time, and so are fewer scalars than the second.
FEWEST = 12
_FEWEST_SCALARS = 32
# Longer texts, bytes and tensors gain less than the copy that joins them costs.
_MOST_BYTES_EACH = 8 << 10
# Longer tensors are borrowed, up to this mean length. A receiver may take a column's in one allocation.
_LONGEST_PIECE = 256 << 10
_MOST_IN_PIECES = 1 << 30
_MOST_GROUPS = 16
_MOST_UNCHECKED_ITEMS = 1 << 20

_LAYOUTS: dict[type, Callable[[Any], object]] = {
    dict: tuple,
    Fields: lambda fields: (tuple(fields), tuple(fields.unset)),
    np.ndarray: attrgetter("dtype", "ndim"),
}
_CONTAINERS = (list, tuple, dict, Fields)
# By the count of bytes that a number needs.
_UNSIGNED = [np.dtype(f"u{size}") for size in (1, 1, 2, 4, 4, 8, 8, 8, 8)]


class ColumnWriter:
    """Each `_write_KIND` takes items of one class. If it returns False, it has written and exported nothing."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def write_container(self, value: Any, column: pb.Column) -> bool:
        """Returns False if it is better written as usual. A problem that it raises has no true path."""
        if type(value) not in _CONTAINERS:
            value = convert(value) if (convert := self._encoder.converter_for(value)) else None
        if not value:
            return False
        first = next(iter(value.values() if isinstance(value, dict) else value))
        if type(first) is np.ndarray:
            gains = first.nbytes <= _LONGEST_PIECE or isinstance(value, dict)
        elif type(first) in _WRITERS:
            gains = type(first) in _CONTAINERS or len(value) >= _FEWEST_SCALARS
        else:
            gains = self._encoder.converter_for(first) is not None
        return gains and self._write_alike([value], column)

    def _write(self, items: Items, column: pb.Column) -> None:
        if len(items) < FEWEST:
            pass
        elif not _are_alike(items):
            # An array of objects holds their addresses, which NumPy compares far quicker than the objects.
            classes = np.fromiter(map(type, items), object, len(items))
            items = self._write_groups(items, np.frombuffer(classes.tobytes(), np.uintp), column)
        elif type(items[0]) is dict and self._write_table(items, column):
            return
        elif (labels := _few_layouts(items)) is not None:
            items = self._write_groups(items, labels, column)
        elif self._write_alike(items, column):
            return
        self._encoder.write_items(items, column.values)

    def _write_groups(self, items: Items, labels: Array, column: pb.Column) -> Items:
        """Write a column for each common label, and return the items that are left."""
        choices, unseen = np.zeros(len(items), np.uint8), np.ones(len(items), bool)
        for _ in range(_MOST_GROUPS):
            if not unseen[first := int(unseen.argmax())]:
                break
            is_alike = labels == labels[first]
            unseen ^= is_alike
            if np.count_nonzero(is_alike) < FEWEST:
                continue
            group = [None] if items[first] is None else list(compress(items, is_alike.tobytes()))
            if self._write_alike(group, column.columns.add()):
                choices += is_alike * np.uint8(len(column.columns))
            else:
                del column.columns[-1]
        if column.columns:
            self._encoder.write_tensor(choices, column.data)
        return () if choices.all() else list(compress(items, (choices == 0).tobytes()))

    def _write_alike(self, items: Items, column: pb.Column) -> bool:
        first = items[0]
        if write := _WRITERS.get(type(first)):
            return write(self, items, column)
        if (convert := self._encoder.converter_for(first)) is None:
            return False
        if name := well_known.name_for(first):
            column.kind = pb.COLUMN_KIND_EXTENSIONS
            column.keys.append(name)
            self._write_inside(items, [list(map(convert, items))], column)
            return True
        if (names := plain_names(first.__class__)) is not None and type(convert(first)) is dict:
            return self._write_records(items, names, attrgetter, column)
        items = list(map(convert, items))
        return type(items[0]) in _WRITERS and _are_alike(items) and self._write_alike(items, column)

    def _write_nones(self, items: Items, column: pb.Column) -> bool:
        column.kind = pb.COLUMN_KIND_NONES
        return True

    def _write_bools(self, items: Items, column: pb.Column) -> bool:
        return self._write_data(pb.COLUMN_KIND_NUMBERS, np.frombuffer(bytes(items), bool), column)

    def _write_floats(self, items: Items, column: pb.Column) -> bool:
        return self._write_data(pb.COLUMN_KIND_NUMBERS, _packed(items, "d"), column)

    def _write_ints(self, items: Items, column: pb.Column) -> bool:
        with contextlib.suppress(OverflowError):
            return self._write_data(pb.COLUMN_KIND_NUMBERS, _unsigned(items), column)
        try:
            numbers = _packed(items, "q")
        except struct.error:
            return False
        narrowest = np.min_scalar_type(min(int(numbers.min()), ~int(numbers.max())))
        return self._write_data(pb.COLUMN_KIND_NUMBERS, numbers.astype(narrowest), column)

    def _write_texts(self, items: Items, column: pb.Column) -> bool:
        if (mean := sum(map(len, items)) / len(items)) > _MOST_BYTES_EACH:
            return False
        try:
            joined = "\0".join(items).encode() if mean < LONG_TEXT else b"\0".join(map(str.encode, items))
        except UnicodeEncodeError:
            return False
        data = np.frombuffer(joined, np.uint8)
        separators = len(data) - np.count_nonzero(data)
        return bool(separators == len(items) - 1) and self._write_data(pb.COLUMN_KIND_TEXTS, data, column)

    def _write_binaries(self, items: Items, column: pb.Column) -> bool:
        lengths = list(map(len, items))
        if max(lengths) > _MOST_BYTES_EACH:
            return False
        self._encoder.write_tensor(_unsigned(lengths), column.lengths)
        return self._write_data(pb.COLUMN_KIND_BINARIES, np.frombuffer(b"".join(items), np.uint8), column)

    def _write_tensors(self, items: Items, column: pb.Column) -> bool:
        dtype, rank = items[0].dtype, items[0].ndim
        if dtypes.element_bits(dtype) < 8:
            return False
        if list(map(_LAYOUTS[np.ndarray], items)).count((dtype, rank)) != len(items):
            return False
        sizes, shapes = list(map(attrgetter("nbytes"), items)), _unsigned(_joined(map(attrgetter("shape"), items)))
        are_small = max(sizes) <= _MOST_BYTES_EACH
        are_pieces = (
            dtypes.is_plain(dtype) and all(sizes) and sum(sizes) <= min(_MOST_IN_PIECES, _LONGEST_PIECE * len(sizes))
        )
        if shapes.itemsize > 4 or not (are_small or are_pieces):
            return False
        self._encoder.write_tensor(shapes, column.lengths)
        if are_small:
            data = b"".join(map(np.ndarray.tobytes, items))
            return self._write_data(pb.COLUMN_KIND_TENSORS, np.frombuffer(data, dtype), column)
        column.kind = pb.COLUMN_KIND_TENSORS
        column.pieces.extend(sizes)
        self._encoder.write_pieces(items, sum(sizes), column.data)
        return True

    def _write_data(self, kind: pb.ColumnKind, data: Array, column: pb.Column) -> bool:
        column.kind = kind
        self._encoder.write_tensor(data, column.data)
        return True

    def _write_sequences(self, items: Items, column: pb.Column) -> bool:
        lengths = list(map(len, items))
        if _may_explode(items, lengths):
            return False
        flat, width = _joined(items), lengths[0]
        if len(flat) != sum(lengths):  # Another thread has changed one.
            return False
        column.kind = pb.COLUMN_KIND_LISTS if type(items[0]) is list else pb.COLUMN_KIND_TUPLES
        is_table = len(items) >= max(FEWEST, width) and lengths.count(width) == len(items)
        if is_table and (width <= FEWEST or not _are_alike(flat[:width])):
            self._write_inside(items, (flat[place::width] for place in range(width)), column)
        else:
            self._encoder.write_tensor(_unsigned(lengths), column.lengths)
            self._write_inside(items, [flat], column)
        return True

    def _write_dicts(self, items: Items, column: pb.Column) -> bool:
        first = items[0]
        if type(first) is Fields and len({tuple(item.unset) for item in items}) > 1:
            return False
        if not (self._write_table(items, column) or self._write_entries(items, column)):
            return False
        if type(first) is Fields:
            column.from_instance = True
            column.unset.extend(first.unset)
        return True

    def _write_table(self, items: Items, column: pb.Column) -> bool:
        """For dicts with the same texts as keys, in the same order."""
        width = len(items[0])
        if len(items) < max(FEWEST, width) or sum(map(len, items)) != width * len(items):
            return False
        names, all_keys = list(items[0]), list(chain.from_iterable(items))
        is_table = all(map(_is_name, names)) and _are_alike(all_keys) and all_keys == names * len(items)
        return is_table and self._write_records(items, names, itemgetter, column)

    def _write_entries(self, items: Items, column: pb.Column) -> bool:
        lengths = list(map(len, items))
        if _may_explode(items, lengths):
            return False
        all_keys, values = _joined(items), _joined(map(dict.values, items))
        if not len(values) == len(all_keys) == sum(lengths):
            return False
        column.kind = pb.COLUMN_KIND_DICTS
        self._encoder.write_tensor(_unsigned(lengths), column.lengths)
        self._write_inside(items, [all_keys, values], column)
        if not keys.can_be_keys(column.columns[0]):
            raise ValueProblem("cannot send a key")
        return True

    def _write_records(self, items: Items, names: Sequence[str], getter: Any, column: pb.Column) -> bool:
        column.kind = pb.COLUMN_KIND_DICTS
        column.keys.extend(names)
        self._write_inside(items, (list(map(getter(name), items)) for name in names), column)
        return True

    def _write_inside(self, containers: Items, columns: Iterable[Items], outer: pb.Column) -> None:
        self._encoder.enter(containers)
        for items in columns:
            self._write(items, outer.columns.add())
        self._encoder.leave()


def _are_alike(items: Items) -> bool:
    return next(islice(groupby(items, type), 1, None), None) is None


def _few_layouts(items: Items) -> Array | None:
    """A label for each, if they are records with a few sets of keys, or tensors of a few dtypes and ranks."""
    if (layout := _LAYOUTS.get(type(items[0]))) is None:
        return None
    labels = list(map(hash, map(layout, items)))
    return np.array(labels) if 1 < len(set(labels)) <= min(_MOST_GROUPS, len(items) // FEWEST) else None


def _is_name(key: object) -> bool:
    """Whether it can be among a column's `keys`, which a lone surrogate cannot."""
    return type(key) is str and key.isprintable() and len(key) <= _MOST_BYTES_EACH


def _may_explode(containers: Items, lengths: list[int]) -> bool:
    """A list that holds itself many times would multiply at each level, long before the depth limit showed it up."""
    return sum(lengths) > _MOST_UNCHECKED_ITEMS and len(set(map(id, containers))) < len(containers)


def _joined(sequences: Iterable[Iterable[Any]]) -> list[Any]:
    return reduce(iadd, sequences, [])


def _packed(numbers: Items, code: str) -> Array:
    return np.frombuffer(struct.Struct(f"{len(numbers)}{code}").pack(*numbers), code)


def _unsigned(numbers: Items) -> Array:
    """In the narrowest dtype that holds them."""
    wide = np.frombuffer(array.array("Q", numbers), np.uint64)
    greatest = int(wide.max()) if len(wide) > _FEWEST_SCALARS else max(numbers, default=0)
    return wide.astype(_UNSIGNED[(greatest.bit_length() + 7) // 8])


_WRITERS: dict[type, Callable[[ColumnWriter, Items, pb.Column], bool]] = {
    type(None): ColumnWriter._write_nones,
    bool: ColumnWriter._write_bools,
    int: ColumnWriter._write_ints,
    float: ColumnWriter._write_floats,
    str: ColumnWriter._write_texts,
    bytes: ColumnWriter._write_binaries,
    np.ndarray: ColumnWriter._write_tensors,
    list: ColumnWriter._write_sequences,
    tuple: ColumnWriter._write_sequences,
    dict: ColumnWriter._write_dicts,
    Fields: ColumnWriter._write_dicts,
}
