"""Classes that travel as themselves, and the plainer values that stand for them from JSON and from other languages."""

from __future__ import annotations

import datetime
import decimal
import os
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._values.problems import ValueProblem
from packcall_server._binding.converter import Converter, Scope, shown
from packcall_server._binding.scalars import Instance

# The classes of the values that a class can be made of, or a test for them; and how.
Sources = tuple[type, ...] | Callable[[Any], bool]


class Made(Instance):
    def __init__(self, text: str, cls: type, sources: Sources, make: Callable[[Any], Any]) -> None:
        super().__init__(text, cls)
        self._sources = sources
        self._make = make

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self._cls):
            return value
        is_source = self._sources(value) if callable(self._sources) else isinstance(value, self._sources)
        if scope.exact or not is_source or isinstance(value, bool):
            raise self.mismatch(value)
        try:
            made = self._make(value)
        except (ValueProblem, MemoryError):
            raise
        except Exception as error:  # Each library has its own.
            raise ValueProblem(f"cannot make a {self.text} of {shown(value)} ({str(error)[:200]})") from None
        return value if scope.is_result else made


def compile_class(cls: Any) -> Converter | None:
    package, name = cls.__module__.partition(".")[0], cls.__name__
    if cls in (datetime.datetime, datetime.date, datetime.time):
        # Python 3.10 does not read the Z that JavaScript writes.
        return Made(name, cls, (str,), lambda text: cls.fromisoformat(text.replace("Z", "+00:00")))
    if cls is datetime.timedelta:
        return Made(name, cls, (int, float), lambda seconds: cls(seconds=seconds))
    if cls is decimal.Decimal:
        return Made(name, cls, (str, int, float), lambda number: cls(repr(number) if type(number) is float else number))
    if cls is uuid.UUID:
        return Made(name, cls, (str,), cls)
    if cls is os.PathLike or issubclass(cls, pathlib.PurePath):
        return Made(name, cls, (str, pathlib.PurePath), pathlib.Path if cls is os.PathLike else cls)
    if cls in (bytes, bytearray):
        return Made(name, cls, (bytes, bytearray), cls)
    if (package, name) == ("PIL", "Image"):
        return Made("PIL.Image.Image", cls, (np.ndarray,), _image)
    if (package, name) == ("pandas", "Timestamp"):
        return Made("pandas.Timestamp", cls, (datetime.datetime, str), cls)
    if (package, name) == ("pandas", "Timedelta"):
        return Made("pandas.Timedelta", cls, (datetime.timedelta,), cls)
    if (package, name) in (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")):
        return Made(f"{package}.{name}", cls, _is_table, lambda value: _table(value, package))
    if (package, name) in (("pandas", "Series"), ("polars", "Series"), ("pyarrow", "Array")):
        make = sys.modules[package].array if package == "pyarrow" else cls
        return Made(f"{package}.{name}", cls, (np.ndarray, list), make)
    if cls.__module__.startswith("scipy.sparse") and hasattr(cls, "tocoo"):
        return Made(f"scipy.sparse.{name}", cls, sys.modules["scipy.sparse"].issparse, cls)
    return None


def _image(array: Any) -> Any:
    if array.dtype != np.uint8:
        raise ValueError("only an array of uint8 stands for an image")
    return sys.modules["PIL.Image"].fromarray(array)


def _is_table(value: Any) -> bool:
    """A dict of columns, a list of rows, or another library's table."""
    if isinstance(value, list):
        return all(isinstance(row, dict) for row in value)
    return isinstance(value, dict) or (hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"))


def _table(value: Any, package: str) -> Any:
    library = sys.modules[package]
    if isinstance(value, list):
        value = {name: [row[name] for row in value] for name in _column_names(value)}
    if package == "pyarrow":
        return library.table(value)
    if isinstance(value, dict):
        return library.DataFrame(value)
    return value.to_pandas() if package == "pandas" else library.DataFrame(value)


def _column_names(rows: list[dict[Any, Any]]) -> list[Any]:
    """Ragged rows could unfold into a table of the square of their size."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError("its rows do not all have the same keys")
    return list(rows[0]) if rows else []
