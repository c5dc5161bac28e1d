"""Large ints, decimals, UUIDs, paths, sets, slices and byte arrays."""

from __future__ import annotations

import decimal
import os
import uuid
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from packcall._values import buffers, keys
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall._values.well_known.parts import SEQUENCE, Reserve, items, matched, of_kind, raw_bytes

MAX_INT_BITS = 1 << 20

_DECIMAL = r"[+-]?((\d+(\.\d*)?|\.\d+)([Ee][+-]?\d+)?|Infinity|s?NaN\d*)"
# The thread's own context might turn an error into NaN.
_STRICT = decimal.Context(capitals=1, traps=[decimal.InvalidOperation])
_FLAVOURS = {"posix": PurePosixPath, "windows": PureWindowsPath}
_OWN_FLAVOUR = "windows" if os.name == "nt" else "posix"


def pack_int(value: int) -> str:
    return f"{_within_limit(value):x}"


def unpack_int(packed: Any, reserve: Reserve) -> int:
    return _within_limit(int(matched("-?[0-9a-f]+", packed, "hexadecimal")[0], 16))


def _within_limit(value: int) -> int:
    if value.bit_length() > MAX_INT_BITS:
        raise ValueProblem(f"an int of {value.bit_length()} bits, past the most ({MAX_INT_BITS})", "send it as bytes")
    return value


def pack_decimal(value: decimal.Decimal) -> str:
    return _STRICT.to_sci_string(value)


def unpack_decimal(packed: Any, reserve: Reserve) -> decimal.Decimal:
    try:
        return decimal.Decimal(matched(_DECIMAL, packed, "a decimal number")[0], _STRICT)
    except decimal.InvalidOperation:
        raise ValueError("its exponent is out of range") from None


def pack_uuid(value: uuid.UUID) -> str:
    return uuid.UUID.__str__(value)


def unpack_uuid(packed: Any, reserve: Reserve) -> uuid.UUID:
    return uuid.UUID(matched("(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", packed, "a UUID")[0])


def pack_path(value: PurePath) -> tuple[str, str, bool]:
    flavour, text = "windows" if isinstance(value, PureWindowsPath) else "posix", str(value)
    if str(_FLAVOURS[flavour](text)) != text:  # A subclass for URLs, say.
        raise ValueProblem(f"cannot send {type_name(value)} as a path", "send it as str")
    return text, flavour, isinstance(value, Path)


def unpack_path(packed: Any, reserve: Reserve) -> PurePath:
    text, flavour, is_concrete = items(packed, str, str, bool)
    if flavour not in _FLAVOURS:
        raise ValueError(f"{quoted(flavour)} is neither posix nor windows")
    return Path(text) if is_concrete and flavour == _OWN_FLAVOUR else _FLAVOURS[flavour](text)


def pack_set(value: set[Any] | frozenset[Any]) -> tuple[Any, ...]:
    """In order where that is cheap, so that equal sets have equal bytes in every process."""
    return tuple(sorted(value) if set(map(type, value)) in ({str}, {bytes}, {int}) else value)


def unpack_set(packed: Any, reserve: Reserve) -> set[Any]:
    keys.check_spread(of_kind(packed, SEQUENCE))
    members = set(packed)
    if len(members) != len(packed):
        raise ValueError("two of its members are equal")
    return members


pack_frozenset = pack_set


def unpack_frozenset(packed: Any, reserve: Reserve) -> frozenset[Any]:
    return frozenset(unpack_set(packed, reserve))


def pack_slice(value: slice) -> tuple[Any, Any, Any]:
    return value.start, value.stop, value.step


def unpack_slice(packed: Any, reserve: Reserve) -> slice:
    start, stop, step = of_kind(packed, SEQUENCE)
    return slice(start, stop, step)


def pack_bytearray(value: bytearray) -> Array:
    """A copy, since its owner could not resize it while it was borrowed."""
    copy = buffers.allocate(len(value))
    copy[:] = np.frombuffer(value, np.uint8)
    return copy


def unpack_bytearray(packed: Any, reserve: Reserve) -> bytearray:
    data = raw_bytes(packed)
    reserve(len(data))
    return bytearray(data.data)
