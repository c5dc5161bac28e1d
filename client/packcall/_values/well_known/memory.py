"""The memory of well-known values that stay where they are: how much it is, and copies of it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from packcall._values.well_known import name_for

_MUTABLE = frozenset(f"packcall.{name}" for name in ("set", "bytearray", "dataframe", "image", "scipy_sparse"))


def is_mutable(value: Any) -> bool:
    """Whether it may be changed in place, though it is no array. Each of these has a `copy()`."""
    return name_for(value) in _MUTABLE


def canonical(value: Any) -> Any:
    """An equal value, laid out as every other that is equal to it."""
    match name_for(value):
        case "packcall.table":
            return value.combine_chunks()
        case "packcall.scipy_sparse" if not getattr(value, "has_sorted_indices", True):
            return value.sorted_indices()
    return value


def measure(value: Any) -> tuple[int, Iterable[Any]]:
    """The bytes that a well-known value takes itself, and the other values that it holds. Nothing large is copied."""
    match name_for(value):
        case "packcall.set" | "packcall.frozenset":
            return 0, value
        case "packcall.slice":
            return 0, (value.start, value.stop, value.step)
        case "packcall.path":
            return 0, [str(value)]
        case "packcall.jpeg":
            return len(value.data), ()
        case "packcall.table" | "packcall.record_batch":
            return value.get_total_buffer_size(), [value.schema.metadata]
        case "packcall.image":
            return value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4), [value.info]
        case "packcall.scipy_sparse" if value.format == "dok":
            return 0, value.items()
        case "packcall.scipy_sparse" if value.format == "lil":
            return 0, (*value.rows, *value.data)
        case "packcall.scipy_sparse":
            return 0, vars(value).values()
        case "packcall.dataframe":
            return _measure_frame(value)
    return sys.getsizeof(value), ()


def _measure_frame(frame: Any) -> tuple[int, Iterable[Any]]:
    """pandas' own deep count would miss what a list or a view in a cell holds."""
    columns = [frame.index, frame.columns, *(column for _, column in frame.items())]
    categories = [column.dtype.categories for column in columns if column.dtype.name == "category"]
    objects = [column for column in columns + categories if _holds_objects(column.dtype)]
    return sum(column.nbytes for column in columns), [frame.attrs, *(column.tolist() for column in objects)]


def _holds_objects(dtype: Any) -> bool:
    return dtype.name == "object" or getattr(dtype, "storage", None) == "python"
