"""What an array-like would lose, or have changed, if it travelled as a bare array."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

# What is lost, and how to send the value whole.
Loss = tuple[str, str]

_NULLS = ("nulls", "fill them, or send a list")
_CATEGORIES = ("categories", "send its codes and categories, or a table")
_FIELDS = ("fields", "send a dict of them")
_ZONE = ("time zone", "send a list, or a table")

# An attribute that marks an array-like as meaning more than its elements.
_MARKS = {
    "columns": ("columns", "send a dict of columns, or .to_numpy()"),
    "iloc": ("index", "send .to_frame(), or .to_numpy()"),
    "categories": _CATEGORIES,
    "coords": ("coordinates", "send .to_dict(), or .to_numpy()"),
    "mask": ("mask", "send its data and mask, or .filled()"),
    "tz": _ZONE,
    "unit": ("unit", "send its value and unit"),
    "units": ("units", "send its magnitude and units"),
}


def loss_as_array(value: Any) -> Loss | None:
    if type(value) is np.recarray:  # Its attributes are its fields.
        return None
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(value, arrow.Array | arrow.ChunkedArray):
        return _arrow_loss(value)
    dtype = getattr(value, "dtype", None)
    for attribute, loss in _MARKS.items():
        # The unit of pandas' times is in their dtype, and travels.
        if getattr(value, attribute, None) is not None and not (attribute == "unit" and _is_time(dtype)):
            return loss
    if arrow and hasattr(dtype, "pyarrow_dtype"):
        return _arrow_loss(arrow.array(value))
    return None if isinstance(value, np.ndarray) else _column_loss(value)


def _is_time(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "Mm"


def _column_loss(column: Any) -> Loss | None:
    """Of polars or pandas, which would turn nulls into NaN, and so a column's ints into floats."""
    dtype: Any = getattr(column, "dtype", None)
    if getattr(dtype, "fields", None) and not isinstance(dtype, np.dtype):
        return _FIELDS
    if type(dtype).__name__ in ("Categorical", "Enum", "CategoricalDtype"):
        return _CATEGORIES
    if getattr(dtype, "time_zone", None):
        return _ZONE
    if hasattr(dtype, "na_value"):
        return _NULLS if column.isna().any() else None
    count = getattr(column, "null_count", 0)
    if count() if callable(count) else count:
        return _NULLS
    return _column_loss(column.explode()) if hasattr(dtype, "inner") else None


def _arrow_loss(column: Any) -> Loss | None:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_dictionary(kind):
        return _CATEGORIES
    if pa.types.is_struct(kind) or pa.types.is_union(kind) or pa.types.is_map(kind):
        return _FIELDS
    if pa.types.is_timestamp(kind) and kind.tz:
        return _ZONE
    if column.null_count:
        return _NULLS
    for chunk in getattr(column, "chunks", [column]):
        if isinstance(chunk, pa.ExtensionArray):
            inner = chunk.storage
        elif pa.types.is_run_end_encoded(kind):
            inner = chunk.values.slice(chunk.find_physical_offset(), chunk.find_physical_length())
        elif kind.num_fields:
            inner = chunk.flatten()
        else:
            return None
        if loss := _arrow_loss(inner):
            return loss
    return None
