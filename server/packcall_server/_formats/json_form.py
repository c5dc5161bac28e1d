"""Received values as strict JSON, the same for the command line and for HTTP."""

from __future__ import annotations

import base64
import contextlib
import datetime
import decimal
import json
import math
import pathlib
import re
import secrets
import uuid
from collections.abc import Collection
from typing import Any

import numpy as np

from packcall._values import well_known
from packcall._values.elements import Array
from packcall._values.engine import Engine
from packcall._values.extensions import Extension, registration_for
from packcall_server._formats import images
from packcall_server._formats.codec import as_received
from packcall_server._formats.tensor_files import DoesNotFit

# Python may refuse to write an int of over 640 digits. Such a one goes in as marked text, and then loses its quotes.
_LONG_INT_BITS = 2048
_MARK = secrets.token_hex(16)
_MARKED = re.compile(rf'"{_MARK}(-?\d+)"')

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def to_json(value: Any) -> str:
    plain = _plain(value)
    if type(plain) is int:
        return str(plain)
    text = _encode(plain)
    return _MARKED.sub(r"\1", text) if _MARK in text else text


def _plain(value: Any) -> Any:
    if isinstance(value, int):
        return value if value.bit_length() < _LONG_INT_BITS else f"{_MARK}{decimal.Decimal(value)}"
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and (type(value) is dict or not well_known.name_for(value)):
        return _entries(value.items())
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, bytes):
        return _plain_array(np.asarray(value))
    return _spelled(value)


def _entries(pairs: Collection[tuple[Any, Any]]) -> Any:
    named = {_key_text(key): item for key, item in pairs}
    # Keys such as 1 and "1" would overwrite each other.
    return {key: _plain(item) for key, item in named.items()} if len(named) == len(pairs) else _plain([*pairs])


def _key_text(key: Any) -> str:
    plain = _plain(key)
    return plain.removeprefix(_MARK) if isinstance(plain, str) else to_json(key)


def _plain_array(array: Array) -> Any:
    kind = array.dtype.kind
    if array.dtype.names is not None:
        return {name: _plain_array(array[name]) for name in array.dtype.names}
    if kind in "Mm":
        return np.where(np.isnat(array), np.array(None), array.astype("U64")).tolist()
    needs_no_help = kind in "biuU" or (kind == "f" and np.isfinite(array).all())
    return array.tolist() if needs_no_help else _plain(array.tolist())


def _spelled(value: Any) -> Any:
    if isinstance(value, complex):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, bytes | bytearray):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Extension):
        return {"type": value.name, "value": _plain(value.value)}
    if registration := registration_for(value):
        return _spelled(Extension(registration.name, as_received(registration.pack(value))))
    if isinstance(value, np.dtype | Engine | decimal.Decimal | uuid.UUID | pathlib.PurePath):
        return str(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return _duration(value)
    if isinstance(value, set | frozenset):
        return _plain(sorted(value) if set(map(type, value)) in ({str}, {int}, {float}) else list(value))
    if name := well_known.name_for(value):
        return _of_a_library(name, value)
    # What else arrives is a ref, or a table's cell such as a Period or an Interval.
    return {"ref": repr(value)} if type(value).__module__.startswith("packcall") else str(value)


def _duration(span: datetime.timedelta) -> str:
    size = abs(span)
    fraction = f"{size.microseconds:06}{getattr(size, 'nanoseconds', 0):03}"  # pandas has a finer kind.
    seconds = f"{size.seconds}.{fraction}".rstrip("0").rstrip(".")
    return f"{'' if span == size else '-'}P{f'{size.days}D' if size.days else ''}T{seconds}S"


def _of_a_library(name: str, value: Any) -> Any:
    if name == "packcall.image":
        with contextlib.suppress(DoesNotFit):
            file_format, data = images.to_exact_file(value)
            return {"type": f"image/{file_format}", **_spelled(data)}
    if name == "packcall.dataframe":
        is_numbered = value.index.names == [None] and list(map(repr, value.index)) == list(map(repr, range(len(value))))
        frame = value if is_numbered else value.reset_index(allow_duplicates=True)
        return _entries(
            [(label, each.astype(object).where(each.notna(), None).tolist()) for label, each in frame.items()]
        )
    if name in ("packcall.table", "packcall.record_batch"):
        return _entries([*zip(value.column_names, map(_arrow_cells, value.columns), strict=True)])
    return _spelled(Extension(name, as_received(well_known.pack(name, value))))


def _arrow_cells(column: Any) -> Any:
    # Python's time would drop the nanoseconds.
    if str(column.type) == "time64[ns]":
        texts = column.cast("string").to_pylist()
        if any(text and not text.endswith("000") for text in texts):
            return texts
    return column.to_pylist()
