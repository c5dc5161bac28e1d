"""pandas DataFrames, as Arrow tables.

pyarrow's own conversion turns a column of lists into arrays, of ints and None into floats, and mixed labels into text.
So each column goes by itself, with a note of what Arrow does not say, and what Arrow would change goes beside it.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from packcall._values import buffers
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall._values.well_known.arrow_memory import own_rows
from packcall._values.well_known.cells import pack_cells
from packcall._values.well_known.parts import NONE, SEQUENCE, Reserve, entries, items, matched
from packcall._values.well_known.tables import unpack_table, write_stream
from packcall._values.well_known.times import zone_parts

Note = dict[str, Any]

_NAMED_DTYPES = r"(U?Int|Float)\d\d?|boolean|object|str|string\[(python|pyarrow)\]"
_OBJECT_TYPES = {str: pa.large_string(), bytes: pa.large_binary()}
_NUMBER_BYTES, _OBJECT_BYTES = 8, 96
# pandas warns of a frame that is in more blocks than this.
_MOST_BLOCKS = 64

# Converting one is what makes pandas tell Arrow of its periods and intervals.
pa.array(pd.array([], dtype="period[D]"))


def pack_dataframe(frame: Any) -> dict[str, Any]:
    return {
        "data": _pack_columns([column.array for _, column in frame.items()], list(map(str, frame.columns))),
        "index": _pack_axis(frame.index),
        "columns": _pack_axis(frame.columns),
        "attrs": frame.attrs,
    }


def unpack_dataframe(packed: Any, reserve: Reserve) -> Any:
    axis = (dict, NONE)
    data, index, labels, attrs = entries(packed, data=dict, index=axis, columns=axis, attrs=axis)
    columns, names = _unpack_columns(data, reserve)
    rows = None if index is None else _unpack_axis(index, reserve)
    if rows is not None and any(len(column) != len(rows) for column in columns):
        raise ValueError("its index and its columns differ in length")
    frame = pd.DataFrame(dict(enumerate(columns)), copy=len(columns) > _MOST_BLOCKS)
    if rows is not None:
        reserve(0 if columns else len(rows) * _NUMBER_BYTES)  # A range alone may be of any length.
        frame.index = rows
    frame.columns = names if labels is None else _unpack_axis(labels, reserve)
    frame.attrs = attrs or {}
    return frame


def steps_in_dataframe(frame: Any, path: list[Any]) -> list[Any]:
    match path:
        case ["data", "notes", column, "cells", row, *_]:
            return [frame.columns[column], *frame.index[row : row + 1].tolist()]
        case ["data", "notes", column, *_]:
            return [frame.columns[column]]
    return path if path[:1] == ["attrs"] else path[:1]


def _pack_axis(axis: Any) -> dict[str, Any]:
    if isinstance(axis, pd.RangeIndex):
        return {"names": [axis.name], "range": (axis.start, axis.stop, axis.step)}
    levels = [_level(axis, number) for number in range(axis.nlevels)]
    packed: dict[str, Any] = {"names": list(axis.names), "levels": _pack_columns(levels, list(map(str, axis.names)))}
    if isinstance(axis, pd.MultiIndex):
        packed["multi"] = True
    elif isinstance(axis, pd.DatetimeIndex | pd.TimedeltaIndex) and _has_a_name(axis.freq):
        packed["freq"] = axis.freqstr
    return packed


def _level(axis: Any, number: int) -> Any:
    values = axis.get_level_values(number).array
    if isinstance(axis, pd.MultiIndex) and values.dtype.kind == "f" and axis.levels[number].dtype.kind in "iu":
        # pandas has made floats of the ints, to hold a gap.
        return axis.levels[number].astype(object).array.take(axis.codes[number], allow_fill=True)
    return values


def _has_a_name(frequency: Any) -> bool:
    try:
        return frequency is not None and pd.tseries.frequencies.to_offset(frequency.freqstr) == frequency
    except ValueError:
        return False


def _unpack_axis(packed: Any, reserve: Reserve) -> Any:
    names, bounds, levels, is_multi, frequency = entries(
        packed, names=SEQUENCE, range=(*SEQUENCE, NONE), levels=(dict, NONE), multi=(bool, NONE), freq=(str, NONE)
    )
    if bounds is not None:
        return pd.RangeIndex(*items(bounds, int, int, int)).set_names(names)
    columns = [_as_index(column) for column in _unpack_columns(levels, reserve)[0]]
    if is_multi:
        return pd.MultiIndex.from_arrays(columns, names=names)
    [axis] = columns
    return (type(axis)(axis, freq=frequency) if frequency else axis).set_names(names)


def _as_index(column: Any) -> Any:
    return pd.Index(column, dtype=column.dtype, tupleize_cols=False).rename(None)


def _pack_columns(columns: Sequence[Any], names: list[str]) -> dict[str, Any]:
    arrays, notes = [], []
    for column, name in zip(columns, names, strict=True):
        try:
            array, note = _to_arrow(column)
        except (pa.ArrowException, TypeError, ValueError) as error:
            problem = ValueProblem(f"cannot send a column of dtype {column.dtype} ({error})", "convert it with astype")
            problem.within(name)
            raise problem from None
        except ValueProblem as problem:
            problem.steps = [name]
            raise
        arrays.append(array)
        notes.append(note)
    return {"table": write_stream(pa.table(arrays, names=names)), "notes": notes}


def _unpack_columns(packed: Any, reserve: Reserve) -> tuple[list[Any], list[str]]:
    stream, notes = entries(packed, table=(bytes, np.ndarray), notes=(*SEQUENCE, NONE))
    table = unpack_table(stream, reserve)
    pairs = zip(table.columns, notes or [None] * table.num_columns, strict=True)
    return [_from_arrow(column, note, reserve) for column, note in pairs], table.column_names


def _to_arrow(column: Any) -> tuple[Any, Note | None]:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _pack_columns([dtype.categories.array], ["categories"])
        return pa.array(column.codes, mask=column.codes < 0), {"categories": categories, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.ArrowDtype):
        return _in_one_piece(column), {"dtype": "arrow"}
    if isinstance(dtype, pd.StringDtype):
        return _in_one_piece(column), {"dtype": f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"}
    if isinstance(column, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        # A value that was masked is still there. pandas' own filler takes its place.
        return pa.array(column.to_numpy(dtype.numpy_dtype, na_value=1), mask=column.isna()), {"dtype": dtype.name}
    if isinstance(dtype, pd.DatetimeTZDtype):
        zone, label = _portable_zone(dtype.tz)
        return pa.array(column.tz_convert(zone)), None if label is None else {"label": label}
    if isinstance(dtype, pd.IntervalDtype) and (zone := getattr(dtype.subtype, "tz", None)) and _portable_zone(zone)[1]:
        raise TypeError("its offset has a name")
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        return pa.array(column), None
    if not isinstance(column, pd.arrays.NumpyExtensionArray | pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        raise TypeError("it has no portable form")
    values = np.asarray(column)
    if values.dtype.kind == "O":
        return _objects_to_arrow(values)
    if values.dtype.kind in "biufMm" and values.dtype.isnative:
        return pa.array(values), None
    return pa.nulls(len(values)), {"cells": values}


def _in_one_piece(column: Any) -> Any:
    array = pa.array(column)
    # The offsets of a larger one could overflow.
    can_join = isinstance(array, pa.ChunkedArray) and array.get_total_buffer_size() < 1 << 31
    return own_rows(array.combine_chunks() if can_join else array)


def _portable_zone(zone: Any) -> tuple[Any, str | None]:
    """A zone that Arrow can name, and the label of a fixed offset, which Arrow would take for a zone's key."""
    if (offset := zone.utcoffset(None)) is None and hasattr(zone, "_filename"):  # dateutil's, which Arrow knows.
        return zone, None
    key, _, label = zone_parts(datetime.time(tzinfo=zone))
    return (zone, None) if key else (datetime.timezone(offset), label)


def _objects_to_arrow(values: Any) -> tuple[Any, Note]:
    """Text or bytes, with None or NaN for what is missing. Any other cells go as packcall's own values."""
    kinds = set(map(type, values))
    kind = bytes if bytes in kinds else str
    has_nan = kinds == {kind, float} and all(type(cell) is kind or math.isnan(cell) for cell in values)
    if has_nan or kinds <= {kind, NONE}:
        array = pa.array(values, _OBJECT_TYPES[kind], from_pandas=True)
        return array, {"dtype": "object", "missing": math.nan if has_nan else None}
    return pa.nulls(len(values)), {"cells": pack_cells(values.tolist())}


def _from_arrow(column: Any, note: Any, reserve: Reserve) -> Any:
    """A Series or an array, which may be written to."""
    kind = column.type
    if note is None and (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not column.null_count:
        return _numbers(column, reserve)
    name, missing, cells, categories, is_ordered, label = entries(
        {} if note is None else note,
        dtype=(str, NONE),
        missing=(float, NONE),
        cells=(list, np.ndarray, NONE),
        categories=(dict, NONE),
        ordered=(bool, NONE),
        label=(str, NONE),
    )
    if name == "arrow" or not _is_flat(kind):
        return pd.arrays.ArrowExtensionArray(column)
    dtype = name and pd.api.types.pandas_dtype(matched(_NAMED_DTYPES, name, "a dtype of pandas")[0])
    is_text_in_arrow = getattr(dtype, "storage", None) == "pyarrow" and kind == pa.large_string()
    reserve(0 if is_text_in_arrow else column.nbytes + len(column) * _bytes_per_row(kind))
    if cells is not None:
        if len(cells) != len(column):
            raise ValueError(f"a column of {len(column)} rows has {len(cells)} cells")
        values = np.fromiter(cells, object, len(cells)) if type(cells) is list else cells
        return pd.Series(values, dtype=values.dtype)
    if categories is not None:
        [labels] = _unpack_columns(categories, reserve)[0]
        codes = column.fill_null(-1).to_numpy().copy()
        return pd.Categorical.from_codes(codes, _as_index(labels), ordered=bool(is_ordered))
    if name == "object":
        values = column.to_numpy().astype(object)
        values[column.is_null().to_numpy()] = missing
        return pd.Series(values, dtype=object, copy=False)
    if name in ("Float32", "Float64"):  # pandas' own way would make each NaN a null.
        return pd.arrays.FloatingArray(column.to_numpy().astype(name.lower()), column.is_null().to_numpy().copy())
    if label is not None:
        times = column.to_pandas()
        return times.dt.tz_convert(datetime.timezone(times.dt.tz.utcoffset(None), label)).copy()
    # Before pandas 3, "str" names no dtype of its own.
    return (dtype.__from_arrow__(column) if hasattr(dtype, "__from_arrow__") else column.to_pandas()).copy()


def _numbers(column: Any, reserve: Reserve) -> Array:
    dtype = np.dtype(column.type.to_pandas_dtype())
    reserve(size := len(column) * dtype.itemsize)
    values: Array = np.ndarray(len(column), dtype, buffers.allocate(size))
    return np.concatenate([chunk.to_numpy() for chunk in column.chunks], out=values) if size else values


def _bytes_per_row(kind: Any) -> int:
    checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
        pa.types.is_timestamp,
        pa.types.is_duration,
    )
    return _NUMBER_BYTES if any(check(kind) for check in checks) else _OBJECT_BYTES


def _is_flat(kind: Any) -> bool:
    """Whether its size in pandas follows from its size in Arrow. Any other column stays in Arrow's memory."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name in ("pandas.period", "pandas.interval")
    return bool(pa.types.is_primitive(kind)) or kind in (pa.null(), pa.string(), pa.binary(), *_OBJECT_TYPES.values())
