"""Classes that travel as themselves, and the plainer values that stand for them from JSON and from other languages."""

from __future__ import annotations

import datetime
import decimal
import math
import os
import pathlib
import re
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._errors import PackcallError
from packcall._values.problems import ValueProblem
from packcall_server._binding import tables
from packcall_server._binding.converter import Converter, Scope, shown
from packcall_server._binding.scalars import Instance

# The classes of the values that a class can be made of, or a test for them.
Sources = tuple[type, ...] | Callable[[Any], bool]
# Of an entry, or of a row or column that a format keeps a place for.
_SPARSE_BYTES = {"lil": 128, "dok": 256}


class Made(Instance):
    def __init__(self, text: str, cls: type, sources: Sources, make: Callable[[Any, Scope], Any]) -> None:
        super().__init__(text, cls)
        self._sources = sources
        self._maker = make

    def _make(self, value: Any, scope: Scope) -> Any:
        is_source = self._sources(value) if callable(self._sources) else isinstance(value, self._sources)
        if not is_source or isinstance(value, bool):
            return None
        if scope.is_result and not isinstance(value, str):
            return value  # It travels as it is, so there is no need to take the memory.
        try:
            made = self._maker(value, scope)
        except (ValueProblem, PackcallError, MemoryError, KeyboardInterrupt):
            raise
        except BaseException as error:  # Each library has its own, and a panic of polars' is no Exception.
            raise ValueProblem(f"cannot make a {self.text} of {shown(value)} ({str(error)[:200]})") from None
        return value if scope.is_result else made


def compile_class(cls: Any) -> Converter | None:
    package, name = cls.__module__.partition(".")[0], cls.__name__
    if cls in (datetime.datetime, datetime.date, datetime.time):
        return Made(name, cls, (str,), lambda text, _: cls.fromisoformat(_iso(text, 6)))
    if cls is datetime.timedelta:
        return Made(name, cls, (int, float), _duration)
    if cls is decimal.Decimal:
        return Made(name, cls, (str, int, float), lambda given, _: cls(repr(given) if type(given) is float else given))
    if cls is uuid.UUID:
        return Made(name, cls, (str,), lambda text, _: cls(text))
    if cls is os.PathLike or issubclass(cls, pathlib.PurePath):
        path = pathlib.Path if cls is os.PathLike else cls
        return Made(name, cls, (str, pathlib.PurePath), lambda given, _: path(given))
    if cls in (bytes, bytearray):
        return Made(name, cls, (bytes, bytearray), lambda data, scope: scope.reserve(len(data)) or cls(data))
    if (package, name) == ("PIL", "Image"):
        return Made("PIL.Image.Image", cls, (np.ndarray,), _image)
    if (package, name) == ("pandas", "Timestamp"):
        return Made("pandas.Timestamp", cls, (datetime.datetime, str), _timestamp)
    if (package, name) == ("pandas", "Timedelta"):
        return Made("pandas.Timedelta", cls, (datetime.timedelta,), lambda duration, _: cls(duration))
    text = f"{package}.{name}"
    if text in ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table"):
        return Made(text, cls, tables.is_table, lambda table, scope: tables.make_table(table, package, scope))
    if text in ("pandas.Series", "polars.Series", "pyarrow.Array"):
        return Made(text, cls, (np.ndarray, list), lambda cells, scope: tables.make_column(cells, package, scope))
    if cls.__module__.startswith("scipy.sparse") and hasattr(cls, "tocoo"):
        is_sparse = sys.modules["scipy.sparse"].issparse
        return Made(f"scipy.sparse.{name}", cls, is_sparse, lambda given, scope: _sparse(cls, given, scope))
    return None


def _iso(text: str, digits: int) -> str:
    """Parsers drop the digits that they cannot hold, and Python 3.10's does not read the Z that JavaScript writes."""
    if re.search(rf"[.,]\d{{{digits}}}0*[1-9]", text):
        raise ValueError(f"it holds only {digits} digits of a second")
    return text.replace("Z", "+00:00")


def _duration(seconds: float, scope: Scope) -> datetime.timedelta:
    duration = datetime.timedelta(seconds=seconds)
    if not math.isclose(duration.total_seconds(), seconds, rel_tol=1e-12):
        raise ValueError("it holds only whole microseconds")
    return duration


def _timestamp(given: Any, scope: Scope) -> Any:
    pandas = sys.modules["pandas"]
    if not isinstance(given, str):
        return pandas.Timestamp(given)
    if not re.match(r"\d{4}", given):  # Even as ISO 8601, pandas takes "now" and "".
        raise ValueError("it is not ISO 8601")
    return pandas.to_datetime(_iso(given, 9), format="ISO8601")


def _image(array: Any, scope: Scope) -> Any:
    if array.dtype != np.uint8 or array.ndim < 2:
        raise ValueError("only rows and columns of uint8 stand for an image")
    scope.reserve(2 * array.size + 8 * len(array))  # Pillow keeps a pointer for each row.
    return sys.modules["PIL.Image"].fromarray(array)


def _sparse(cls: Any, given: Any, scope: Scope) -> Any:
    layout = cls.__name__.partition("_")[0]
    places = {"csc": given.shape[-1], "coo": 0, "dok": 0}.get(layout, given.shape[0])
    if layout == "dia":
        points = given.tocoo()
        places = len(np.unique(points.col.astype(np.int64) - points.row)) * given.shape[-1]
    scope.reserve((given.nnz + places) * _SPARSE_BYTES.get(layout, 32))
    return cls(given)
