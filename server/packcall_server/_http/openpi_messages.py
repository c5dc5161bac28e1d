"""openpi's msgpack, in which an array is a map with the keys `__ndarray__`, `data`, `dtype` and `shape`."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sized
from typing import Any, TypeVar

import msgpack  # type: ignore[import-untyped]
import numpy as np

from packcall._errors import BadArgument, LimitExceeded, PackcallError, UnsupportedValue
from packcall._values import dtypes
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall._values.scalars import SCALAR_TYPES

_ARRAY, _SCALAR = b"__ndarray__", b"__npgeneric__"
# NumPy would also read objects, records and subarrays from a dtype's text.
_DTYPE = re.compile(r"[<>|=]?[biufcSUmM][1-9]\d{0,8}(\[\w{1,12}\])?", re.ASCII)
_SCALAR_DATA = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float), "S": (bytes,), "U": (str,)}
# What one byte of msgpack can become: an empty dict, and its place in a list. Small containers are not worth a claim.
_BYTES_PER_VALUE = 72

Container = TypeVar("Container", bound=Sized)


def read(message: bytes, importer: Importer) -> Any:
    """Its arrays are writable and in native byte order, as every argument's are."""
    most, count = importer.limits.max_values, 0

    def counted(container: Container) -> Container:
        nonlocal count
        count += len(container)
        if count > most:
            raise LimitExceeded(f"the observation has more values than --max-values ({most})")
        if len(container) > 1024:
            importer.reserve(len(container) * _BYTES_PER_VALUE)
        return container

    try:
        plain = msgpack.unpackb(message, list_hook=counted, object_hook=counted, max_array_len=most, max_map_len=most)
        return _with_arrays(plain, importer.limits.max_depth, importer.limits.max_rank)
    except ValueProblem as problem:
        raise problem.at("observation") from None
    except PackcallError:
        raise
    except (RecursionError, msgpack.StackError):
        raise _too_deep().at("observation") from None
    except (ValueError, OverflowError) as error:
        raise BadArgument(f"the observation is not valid msgpack: {str(error) or type_name(error)}") from None


def write(value: Any) -> bytes:
    try:
        return bytes(msgpack.packb(value, default=_as_map))
    except (OverflowError, UnicodeError) as error:
        raise UnsupportedValue(f"msgpack cannot carry the result: {error}") from None


def _with_arrays(value: Any, depth_left: int, max_rank: int) -> Any:
    if type(value) in SCALAR_TYPES:
        return value
    if type(value) is dict and _ARRAY in value:
        return _array(value, max_rank)
    if type(value) is dict and _SCALAR in value:
        return _scalar(value)
    if type(value) not in (dict, list):
        raise ValueProblem("a msgpack extension type", "send arrays as openpi_client.msgpack_numpy does")
    if depth_left <= 0:
        raise _too_deep()
    for key, item in value.items() if type(value) is dict else enumerate(value):
        try:
            value[key] = _with_arrays(item, depth_left - 1, max_rank)
        except ValueProblem as problem:
            problem.within(key)
            raise
    return value


def _too_deep() -> ValueProblem:
    return ValueProblem("nesting past --max-depth", error_class=LimitExceeded)


def _dtype(fields: dict[Any, Any]) -> dtypes.DType:
    text = fields.get(b"dtype")
    if isinstance(text, str) and _DTYPE.fullmatch(text):
        with contextlib.suppress(TypeError, ValueError):
            return np.dtype(text)
    named = quoted(text) if isinstance(text, str) else "that is not text"
    raise ValueProblem(f"the dtype {named}", "an array holds numbers, bools, strings or times, never objects")


def _array(fields: dict[Any, Any], max_rank: int) -> Any:
    dtype, shape, data = _dtype(fields), fields.get(b"shape"), fields.get(b"data")
    if not (type(data) is bytes and type(shape) is list and all(type(size) is int and size >= 0 for size in shape)):
        raise ValueProblem("a malformed array", "its data must be bytes, and its shape a list of sizes", BadArgument)
    if len(shape) > max_rank:
        raise ValueProblem(f"an array of {len(shape)} dimensions, past --max-rank ({max_rank})", "", LimitExceeded)
    if (size := math.prod(shape) * dtype.itemsize) != len(data):
        what = f"an array with {len(data)} bytes of data"
        raise ValueProblem(what, f"the shape {shape} of {dtype.name} takes {size}", BadArgument)
    try:
        array = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype).reshape(shape)
    except ValueError:
        raise ValueProblem(f"an array of the shape {shape}", "NumPy cannot hold it", BadArgument) from None
    return array.astype(dtype.newbyteorder("="))


def _scalar(fields: dict[Any, Any]) -> Any:
    dtype, data = _dtype(fields), fields.get(b"data", ...)
    if type(data) in _SCALAR_DATA.get(dtype.kind, ()):
        with contextlib.suppress(ArithmeticError), np.errstate(over="raise"):
            # NumPy 1 would wrap an int that is out of range.
            if dtype.kind not in "iu" or np.iinfo(dtype).min <= data <= np.iinfo(dtype).max:
                return dtype.type(data)
    raise ValueProblem(f"a scalar whose data is no {dtype.name}", error_class=BadArgument)


def _as_map(value: Any) -> dict[bytes, Any]:
    if type(value) is not np.ndarray:
        raise UnsupportedValue(f"openpi's protocol cannot carry this {type_name(value)}")
    # The text of a dtype that is not NumPy's own, such as bfloat16, names another.
    if value.dtype.isbuiltin == 2 or not _DTYPE.fullmatch(value.dtype.str):
        raise UnsupportedValue(f"openpi's protocol cannot carry {value.dtype}; convert it, as to float32")
    return {_ARRAY: True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
