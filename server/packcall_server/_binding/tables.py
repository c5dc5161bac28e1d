"""Tables and columns, made of lists or of another library's. Each constructor guesses, so what it made is checked."""

from __future__ import annotations

import datetime
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packcall._values.problems import ValueProblem
from packcall_server._binding.converter import Scope, kind_of, shown

_NONE = type(None)
# Every library holds a column of just one of these exactly, or refuses it.
_SAFE = (bool, int, float, str, bytes)
# Of a number in a column, and at most of any other element once it is a Python object.
_NUMBER_BYTES, _OBJECT_BYTES = 16, 256


def is_table(value: Any) -> bool:
    """A dict of columns, a list of rows, or another library's table."""
    if isinstance(value, list):
        return all(isinstance(row, dict) for row in value)
    return isinstance(value, dict) or (hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"))


def make_table(value: Any, package: str, scope: Scope) -> Any:
    library = sys.modules[package]
    if not isinstance(value, list | dict):
        return _from_arrow(_to_arrow(value, scope), package, scope)
    index = None
    if isinstance(value, list):
        value = {name: [row[name] for row in value] for name in _common_keys(value, "rows")}
    elif package == "pandas" and value and all(isinstance(column, dict) for column in value.values()):
        index = _common_keys(list(value.values()), "columns")  # As DataFrame.to_dict writes it.
        value = {name: [column[label] for label in index] for name, column in value.items()}
    columns = {}
    for name, cells in value.items():
        try:
            columns[name] = make_column(cells, package, scope)
        except ValueProblem as problem:
            raise ValueProblem(f"{problem.what}, in the column {shown(name)},", problem.advice) from None
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError("its columns differ in length")
    table = library.table(columns) if package == "pyarrow" else library.DataFrame(columns)
    return table if index is None else table.set_axis(index)


def make_column(cells: Any, package: str, scope: Scope) -> Any:
    library = sys.modules[package]
    make = library.array if package == "pyarrow" else library.Series
    if not (isinstance(cells, list | tuple) or (isinstance(cells, np.ndarray) and cells.ndim)):
        raise ValueProblem(f"expected a list or an array, got {kind_of(cells)}")
    if isinstance(cells, np.ndarray):
        is_number = cells.dtype.kind in "biufc" or cells.dtype.name.endswith(("[s]", "[ms]", "[us]", "[ns]", "[D]"))
        scope.reserve(max(cells.size, len(cells)) * (2 * cells.itemsize + (0 if is_number else _OBJECT_BYTES)))
        if cells.dtype.kind in "Mm" and not is_number:
            return _checked(make(cells), list(cells), lambda column: list(column.to_numpy()))
        if cells.dtype.kind not in "OSUT":
            return make(cells)
        cells = cells.tolist()
    cells, kinds = list(cells), set(map(type, cells))
    if kinds - {_NONE} == {int, float} and all(type(cell) is not int or abs(cell) <= 1 << 53 for cell in cells):
        cells, kinds = [cell if cell is None else float(cell) for cell in cells], kinds - {int}
    if package == "pandas" and int in kinds and len(kinds) > 1:
        fits = kinds == {int, _NONE} and all(cell is None or -(1 << 63) <= cell < 1 << 63 for cell in cells)
        return make(cells, dtype="Int64" if fits else object)
    if package == "pyarrow" and kinds - {_NONE} == {int} and max(filter(None, cells), default=0) >= 1 << 63:
        return make(cells, "uint64")
    try:
        column = make(cells)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueProblem(f"its cells have no one type ({str(error)[:200]})") from None
    is_safe = any(kinds <= {kind, _NONE} for kind in _SAFE) or (package == "pandas" and column.dtype == object)
    return column if is_safe else _checked(column, cells)


def _common_keys(parts: Sequence[Mapping[Any, Any]], what: str) -> list[Any]:
    """Ragged ones could unfold into a table of the square of their size."""
    if any(part.keys() != parts[0].keys() for part in parts):
        raise ValueError(f"its {what} do not all have the same keys")
    return list(parts[0]) if parts else []


def _to_arrow(table: Any, scope: Scope) -> Any:
    import pyarrow as pa

    if not type(table).__module__.startswith("pandas"):
        return pa.table(table)
    scope.reserve(2 * int(table.memory_usage(deep=True).sum()))
    # Of evenly spaced ids `set_index` makes a range, which would be left out.
    index = table.index
    made = pa.Table.from_pandas(table, preserve_index=None if index.names == [None] else True)
    levels = zip(index.names, map(index.get_level_values, range(index.nlevels)), strict=True)
    for column, (name, cells) in zip(made.columns, [*table.items(), *levels], strict=False):
        if cells.dtype == object or hasattr(cells.dtype, "tz"):
            _checked(column, cells.tolist(), name=name)
    return made


def _from_arrow(table: Any, package: str, scope: Scope) -> Any:
    if package == "pyarrow":
        return table
    scope.reserve(sum(_converted_size(chunk) for column in table.columns for chunk in column.chunks))
    for field in table.schema if package == "polars" else ():
        if "decimal256(" in str(field.type):
            raise ValueProblem(f"polars has no decimal256, in the column {shown(field.name)},", "cast it to decimal128")
    made = _to_pandas(table) if package == "pandas" else sys.modules[package].DataFrame(table)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if package == "polars" and "tz=" in str(column.type):  # It has no fixed offsets.
            _checked(made[name], column.to_pylist(), name=name)
    return made


def _to_pandas(table: Any) -> Any:
    pandas, types = sys.modules["pandas"], sys.modules["pyarrow"].types

    def dtype_for(kind: Any) -> Any:
        if kind in with_nulls:
            return pandas.api.types.pandas_dtype(str(kind).replace("uint", "UInt").replace("int", "Int"))
        # As Python objects, nanoseconds would become ints, and what is repeated would unfold.
        stays = kind.num_fields and any(word in str(kind) for word in ("[ns", "list_view<", "run_end", "dictionary<"))
        return pandas.ArrowDtype(kind) if stays else None

    def is_stale(note: dict[str, Any]) -> bool:
        """pandas' note on a column outlives a cast, and would make text of numbers, or bring back the old zone."""
        kind = str(kinds.get(note.get("field_name")))
        is_doubtful = kind.startswith("timestamp") or (note["numpy_type"] in ("str", "string") and "string" not in kind)
        return is_doubtful and note.get("field_name") not in notes["index_columns"]

    if notes := table.schema.pandas_metadata:
        kinds = {field.name: field.type for field in table.schema}
        notes["columns"] = [note for note in notes["columns"] if not is_stale(note)]
        table = table.replace_schema_metadata({**table.schema.metadata, b"pandas": json.dumps(notes)})
    with_nulls = {column.type for column in table.columns if types.is_integer(column.type) and column.null_count}
    return table.to_pandas(integer_object_nulls=True, types_mapper=dtype_for)


def _converted_size(array: Any) -> int:
    from packcall._values.well_known.arrow_memory import children_of, unfolded_size

    is_number = str(array.type).startswith(("int", "uint", "float", "double", "bool", "timestamp", "dictionary"))
    inside = sum(map(_converted_size, children_of(array))) if is_number or children_of(array) else unfolded_size(array)
    return inside + len(array) * (_NUMBER_BYTES if is_number else _OBJECT_BYTES)


def _checked(column: Any, cells: list[Any], read: Any = None, name: object = None) -> Any:
    made = read(column) if read else column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    for row, (given, got) in enumerate(zip(cells, made, strict=True)):
        if not _is_kept(given, got):
            where = f"row {row}" if name is None else f"row {row} of the column {shown(name)}"
            raise ValueProblem(f"the {kind_of(given)} in {where} would change", "give its cells one type and zone")
    return column


def _is_kept(given: Any, got: Any) -> bool:
    given, got = (each.tolist() if isinstance(each, np.ndarray) else each for each in (given, got))
    if isinstance(given, dict):
        return isinstance(got, dict) and given.keys() == got.keys() and all(_is_kept(given[k], got[k]) for k in given)
    if isinstance(given, list | tuple):
        return isinstance(got, list | tuple) and len(given) == len(got) and all(map(_is_kept, given, got))
    if _is_missing(given) or _is_missing(got):
        return _is_missing(given) and _is_missing(got)
    if isinstance(given, datetime.datetime | datetime.time):
        return isinstance(got, datetime.datetime | datetime.time) and given.isoformat() == got.isoformat()
    return isinstance(given, bool) == isinstance(got, bool) and bool(given == got)


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)
