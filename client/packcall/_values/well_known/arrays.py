"""NumPy's times and structured arrays."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from packcall._values import buffers, dtypes
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted
from packcall._values.well_known.parts import NONE, SEQUENCE, Reserve, entries, items, matched, of_kind, sizes

_UNIT = r"([1-9]\d{0,8})?([YMWDhms]|[munpfa]s)|generic"
_NOT_A_TIME = -(1 << 63)


def pack_datetime64(value: Any) -> tuple[str, Array | int]:
    unit, count = np.datetime_data(value.dtype)
    ticks = np.asarray(value).view(np.dtype(np.int64).newbyteorder(value.dtype.byteorder))
    return f"{count if count != 1 else ''}{unit}", ticks if isinstance(value, np.ndarray) else int(ticks)


def _unpack_times(kind: str, packed: Any, reserve: Reserve) -> Any:
    unit, ticks = items(packed, str, (np.ndarray, int))
    matched(_UNIT, unit, "a unit of time")
    array = np.array(ticks, np.int64) if type(ticks) is int else ticks
    if array.dtype != np.int64:
        raise ValueError(f"its ticks are {array.dtype}, not int64")
    if (kind, unit) == ("M", "generic") and (array != _NOT_A_TIME).any():
        raise ValueError("a date needs a unit")
    times = array.view(f"{kind}8[{unit}]")
    return times[()] if type(ticks) is int else times


pack_timedelta64 = pack_datetime64
unpack_datetime64 = functools.partial(_unpack_times, "M")
unpack_timedelta64 = functools.partial(_unpack_times, "m")


def pack_records(value: Any) -> dict[str, Any]:
    """A tensor for each field, which any language can read, and which leaves the padding behind."""
    array, dtype = np.asarray(value), value.dtype
    if len(dtype.fields) != len(dtype.names):
        raise ValueProblem(f"cannot send the titles of dtype {dtype}", "send a dict with an array for each field")
    return {
        "shape": array.shape if isinstance(value, np.ndarray) else None,
        "fields": {name: array[name] for name in dtype.names},
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def unpack_records(packed: Any, reserve: Reserve) -> Any:
    stated_shape, fields, offsets, itemsize = entries(
        packed, shape=(*SEQUENCE, NONE), fields=dict, offsets=(*SEQUENCE, NONE), itemsize=(int, NONE)
    )
    shape = sizes(stated_shape or (), "shape")
    formats = []
    for name, field in fields.items():
        what = f"the field {quoted(of_kind(name, str, 'a name'))}"
        if of_kind(field, np.ndarray, what).shape[: len(shape)] != shape:
            raise ValueError(f"{what} has the shape {field.shape}, in records of the shape {shape}")
        formats.append((field.dtype, field.shape[len(shape) :]) if field.ndim > len(shape) else field.dtype)
    layout: Any = {"names": list(fields), "formats": formats}
    if offsets is not None:
        layout |= {"offsets": sizes(offsets, "offsets"), "itemsize": itemsize}
    dtype: dtypes.DType = np.dtype(layout)
    size = math.prod(shape) * dtype.itemsize
    reserve(size)
    if dtype.hasobject or not size:
        records = np.zeros(shape, dtype)
    else:
        memory = buffers.allocate(size)
        memory.fill(0)  # Its padding would show another call's bytes.
        records = np.ndarray(shape, dtype, memory)
    for name, field in fields.items():
        if field.nbytes:
            records[name] = field
    return records[()] if stated_shape is None else records
