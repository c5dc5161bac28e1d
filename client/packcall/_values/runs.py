"""Long lists of one kind of scalar, written and read with no Python step for each item. The wire is the same."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from packcall._values.elements import Array
from packcall.v1 import value_pb2 as pb

# A shorter list is quicker an item at a time.
SHORTEST = 128

_KINDS = ("int64", "float64", "text", "boolean")
_ITEMS_AT_ONCE = 1 << 15
# The tags of Sequence.items, Value.int64 and Value.float64.
_ITEM, _INT64, _FLOAT64 = 0x0A, 0x18, 0x29
_FLOAT_ITEM = np.dtype([("head", "u1", 3), ("number", "<f8")])


def write(items: Sequence[Any], message: pb.Sequence) -> bool:
    """Returns False, having written nothing, unless all are floats or all are ints within int64."""
    kind = type(items[0])
    if kind not in (int, float) or operator.countOf(map(type, items), kind) != len(items):
        return False
    try:
        numbers = np.fromiter(items, np.int64 if kind is int else np.float64, len(items))
    except OverflowError:
        return False
    serialize = _serialize_ints if kind is int else _serialize_floats
    for start in range(0, len(numbers), _ITEMS_AT_ONCE):
        message.MergeFromString(serialize(numbers[start : start + _ITEMS_AT_ONCE]))
    return True


def _serialize_floats(numbers: Array) -> bytes:
    items = np.empty(len(numbers), _FLOAT_ITEM)
    items["head"], items["number"] = (_ITEM, 9, _FLOAT64), numbers
    return items.tobytes()


def _serialize_ints(numbers: Array) -> bytes:
    """Each varint is as long as the longest. protobuf reads that, and writes them again at their own lengths."""
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    width = max(1, -(-int(zigzag.max()).bit_length() // 7))
    items = np.empty((len(numbers), 3 + width), np.uint8)
    items[:, :3] = _ITEM, 1 + width, _INT64
    for index in range(width):
        items[:, 3 + index] = (zigzag >> np.uint64(7 * index)).astype(np.uint8) | 0x80
    items[:, -1] &= 0x7F
    return items.tobytes()


def read(message: pb.Sequence) -> list[Any] | None:
    """The items, if all are of one kind."""
    column = _column(message)
    return None if column is None else column[:]


def is_run(message: pb.Sequence) -> bool:
    return _column(message) is not None


def _column(message: pb.Sequence) -> Any:
    items = message.items
    kind = items[0].WhichOneof("kind")
    if kind not in _KINDS or items[-1].WhichOneof("kind") != kind:
        return None
    column = getattr(_columns_class().FromString(message.SerializeToString()).items, kind)
    return column if len(column) == len(items) else None


@functools.cache
def _columns_class() -> Any:
    """Sequence, with `items` single and Value's fields repeated. Parsing merges the items, so gathers each kind."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="runs.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto
    value = file.message_type.add(name="Value")
    for kind in _KINDS:
        original: Any = pb.Value.DESCRIPTOR.fields_by_name[kind]
        value.field.add(name=kind, number=original.number, type=original.type, label=field.LABEL_REPEATED)
    file.message_type.add(name="Sequence").field.add(
        name="items", number=1, type=field.TYPE_MESSAGE, type_name=".Value"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Sequence"))
