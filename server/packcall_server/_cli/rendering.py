"""Values as text: a short form for people, and `to_json` for programs."""

from __future__ import annotations

import decimal
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from packcall._text import printable as printable
from packcall._values import well_known
from packcall._values.extensions import Extension
from packcall_server._formats.json_form import to_json as to_json

_SHOWN_IN_ROWS = [f"packcall.{name}" for name in ("dataframe", "table", "record_batch", "scipy_sparse", "torch_sparse")]


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def for_people(value: Any) -> str:
    """A whole result. Text is shown as it is, and a long tensor is abbreviated."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return f"{_tensor_type(value)}\n{np.array2string(value, separator=', ')}"
    if well_known.name_for(value) in _SHOWN_IN_ROWS:
        return printable_lines(str(value).expandtabs())
    return value if isinstance(value, str) else _one_line(value)


def item_for_people(item: Any) -> str:
    return printable(item) if isinstance(item, str) else _one_line(item)


def _one_line(value: Any) -> str:
    if type(value) is int:
        return str(decimal.Decimal(value))  # str() stops at 4300 digits.
    if value is None or isinstance(value, bool | float | str):
        return printable(json.dumps(value, ensure_ascii=False))
    if isinstance(value, np.ndarray):
        rows = np.array2string(value, max_line_width=sys.maxsize, separator=", ", threshold=100)
        return f"{_tensor_type(value)} {' '.join(filter(None, map(str.strip, rows.splitlines())))}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_one_line, value))}]"
    if isinstance(value, dict) and not well_known.name_for(value):
        return "{" + ", ".join(f"{_one_line(key)}: {_one_line(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_one_line, value)))}}}"
    if isinstance(value, Extension):
        return f"{printable(value.name)}({_one_line(value.value)})"
    name = well_known.name_for(value)
    if name in _SHOWN_IN_ROWS:
        return f"{type(value).__name__}{list(value.shape)}"
    if name == "packcall.image":
        return f"{value.mode} image of {value.width}x{value.height}"
    return printable(str(value))


def _tensor_type(array: np.ndarray[Any, Any]) -> str:
    return f"{'str' if array.dtype.kind == 'U' else array.dtype}{list(array.shape)}"
