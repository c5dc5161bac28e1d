"""Received values as strict JSON, the same for the command line and for HTTP."""

from __future__ import annotations

import base64
import json
import math
from typing import Any

import numpy as np

from packcall._values.engine import Engine
from packcall._values.extensions import Extension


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
