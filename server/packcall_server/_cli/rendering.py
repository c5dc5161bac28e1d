"""Values as text: strict JSON for programs, and a short form for people."""

from __future__ import annotations

import base64
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from packcall._values.engine import Engine
from packcall._values.extensions import Extension


def printable(text: str) -> str:
    """Escape whatever could end a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray):
        needs_no_help = value.dtype.kind in "biuU" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return value.tolist() if needs_no_help else _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        named = {_key_text(key): item for key, item in value.items()}
        # Keys such as 1 and "1" would overwrite each other.
        return (
            {key: _plain(item) for key, item in named.items()} if len(named) == len(value) else _plain([*value.items()])
        )
    if isinstance(value, Extension):
        return {"type": value.name, "value": _plain(value.value)}
    return str(value) if isinstance(value, np.dtype | Engine) else {"ref": repr(value)}


def _key_text(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def for_people(value: Any) -> str:
    """A whole result. Text is shown as it is, and a long tensor is abbreviated."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return f"{_tensor_type(value)}\n{np.array2string(value, separator=', ')}"
    return value if isinstance(value, str) else _one_line(value)


def item_for_people(item: Any) -> str:
    return printable(item) if isinstance(item, str) else _one_line(item)


def _one_line(value: Any) -> str:
    if value is None or isinstance(value, bool | int | float | str):
        return printable(json.dumps(value, ensure_ascii=False))
    if isinstance(value, np.ndarray):
        rows = np.array2string(value, max_line_width=sys.maxsize, separator=", ", threshold=100)
        return f"{_tensor_type(value)} {' '.join(filter(None, map(str.strip, rows.splitlines())))}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_one_line, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_one_line(key)}: {_one_line(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Extension):
        return f"{printable(value.name)}({_one_line(value.value)})"
    return printable(str(value))


def _tensor_type(array: np.ndarray[Any, Any]) -> str:
    return f"{'str' if array.dtype.kind == 'U' else array.dtype}{list(array.shape)}"
