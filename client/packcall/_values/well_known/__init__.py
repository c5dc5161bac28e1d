"""Extension types that need no registration. docs/well-known-types.md specifies their encodings.

Each family is a module with `pack_NAME(value)` and `unpack_NAME(packed, reserve)` for each of its `packcall.NAME`s.
It is imported, and its library with it, when one of its values is first met.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from typing import Any

import numpy as np

from packcall._errors import PackcallError
from packcall._values import interop
from packcall._values.extensions import Extension
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall._values.well_known.parts import Reserve

PREFIX = "packcall."

# A name's family, and the classes that travel by it. Those with no class are told by their value, in `name_for`.
_TYPES: dict[str, tuple[str, ...]] = {
    "missing": ("cells", "pandas.api.typing.NAType", "pandas.api.typing.NaTType"),  # NaT is a datetime too.
    "objects": ("cells",),
    "datetime": ("times", "datetime.datetime"),
    "date": ("times", "datetime.date"),
    "time": ("times", "datetime.time"),
    "timedelta": ("times", "datetime.timedelta"),
    "int": ("standard",),
    "decimal": ("standard", "decimal.Decimal"),
    "uuid": ("standard", "uuid.UUID"),
    "path": ("standard", "pathlib.PurePath"),
    "set": ("standard", "builtins.set"),
    "frozenset": ("standard", "builtins.frozenset"),
    "slice": ("standard", "builtins.slice"),
    "bytearray": ("standard", "builtins.bytearray"),
    "datetime64": ("arrays", "numpy.datetime64"),
    "timedelta64": ("arrays", "numpy.timedelta64"),
    "records": ("arrays",),
    "table": ("tables", "pyarrow.Table"),
    "record_batch": ("tables", "pyarrow.RecordBatch"),
    "dataframe": ("frames", "pandas.DataFrame"),
    "image": ("images", "PIL.Image.Image"),
    "jpeg": ("images", "packcall.Jpeg"),
    "scipy_sparse": ("scipy_sparse", "scipy.sparse.sparray", "scipy.sparse.spmatrix"),
    "torch_sparse": ("torch_sparse",),
}
NAMES = frozenset(PREFIX + name for name in _TYPES)
# Each is a few scalars, so that many of them can be a column.
SMALL = frozenset(PREFIX + name for name in ("datetime", "date", "time", "timedelta", "decimal", "uuid", "path"))
# Their bulk is copied, checked or decompressed.
SLOW_TO_BUILD = frozenset(
    PREFIX + name
    for name, (family, *_) in _TYPES.items()
    if family not in ("times", "standard", "arrays", "cells") or name in ("bytearray", "records")
)


def name_for(value: Any) -> str | None:
    """The well-known type that a value other than an int travels as, unless the user has registered its class."""
    if type(value) is np.ndarray or isinstance(value, np.void):
        return name_for_dtype(value.dtype)
    return PREFIX + "torch_sparse" if interop.is_sparse_torch(value) else _name_for_class(type(value))  # type: ignore[arg-type]


def name_for_dtype(dtype: np.dtype[Any]) -> str | None:
    if dtype.names is not None:
        return PREFIX + "records"
    return PREFIX + dtype.type.__name__ if dtype.kind in "Mm" else None


@functools.lru_cache(maxsize=1024)
def _name_for_class(cls: type) -> str | None:
    if dataclasses.is_dataclass(cls):
        return None
    for name, (_, *paths) in _TYPES.items():
        for module, _, base in (path.rpartition(".") for path in paths):
            # If its library has not been imported, no value can be of that class.
            if getattr(sys.modules.get(module), base, None) in cls.__mro__:
                return PREFIX + name
    return None


def pack(name: str, value: Any) -> Any:
    try:
        return _function("pack", name)(value)
    except (ValueProblem, MemoryError):
        raise
    except ImportError as error:
        raise ValueProblem(f"cannot send {type_name(value)} ({error})", "install that library") from None
    except Exception as error:  # Each library has its own.
        raise ValueProblem(f"cannot send {type_name(value)} ({_reason(error)})") from None


def users_steps(name: str, value: Any, steps: list[object]) -> list[object]:
    """The steps of a problem inside a packed value, innermost first, as its owner would take them."""
    if name == PREFIX + "dataframe":
        return list(_function("steps_in", name)(value, steps[::-1]))[::-1]
    return steps[:-1] if name == PREFIX + "records" else []


def unpack(name: str, packed: Any, reserve: Reserve) -> Any:
    """An Extension, if this end lacks the name or its library."""
    if name not in NAMES:
        return Extension(name, packed)
    try:
        build = _function("unpack", name)
    except ImportError:
        return Extension(name, packed)
    try:
        return build(packed, reserve)
    except (ValueProblem, PackcallError):
        raise
    except Exception as error:
        raise ValueProblem(f"cannot read a {name} ({_reason(error)})") from None


@functools.cache
def _function(verb: str, name: str) -> Any:
    short = name.removeprefix(PREFIX)
    return getattr(importlib.import_module(f"{__name__}.{_TYPES[short][0]}"), f"{verb}_{short}")


def _reason(error: Exception) -> str:
    """A library's message may repeat what a peer sent."""
    text = str(error) or type(error).__name__
    return text if len(text) <= 200 and text.isprintable() else quoted(text)
