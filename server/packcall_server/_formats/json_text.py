"""JSON text into plain values. What Python's parser would change or drop without a word is refused."""

from __future__ import annotations

import collections
import functools
import json
import math
from typing import Any

import numpy as np

from packcall._errors import BadArgument, LimitExceeded
from packcall._values.decode import Importer
from packcall._values.problems import quoted
from packcall._values.well_known.standard import MAX_INT_BITS

_SMALL_BYTES = 4 << 10
_MOST_DIGITS = math.ceil(MAX_INT_BITS * math.log10(2))
# A value is for a moment a Python object and a message at once.
_BYTES_PER_VALUE = 160
_PIECE_BYTES = 1 << 18


class NotJson(BadArgument): ...


class Digits(float):
    """A number with its text, which a Decimal can hold whole."""

    __slots__ = ("text",)
    text: str


class _Refused(Exception): ...


def parse(data: bytes, what: str, importer: Importer, keeps_digits: bool = False) -> Any:
    try:
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            importer.reserve(4 * len(data))
            data = data.decode(encoding).encode()
        if len(data) > _SMALL_BYTES:
            _make_room(data, what, importer)
        return _decode(data.decode().removeprefix("\ufeff"), keeps_digits)
    except UnicodeDecodeError as error:
        raise NotJson(f"{what} is not JSON: byte {error.start} is not {error.encoding.upper()}") from None
    except json.JSONDecodeError as error:
        raise NotJson(f"{what} is not JSON: {error}") from None
    except RecursionError:
        raise LimitExceeded(f"{what} has nesting past --max-depth ({importer.limits.max_depth})") from None
    except _Refused as error:
        raise BadArgument(f"{what} has {error}") from None


def _make_room(data: bytes, what: str, importer: Importer) -> None:
    """The Decoder counts the values exactly, but by then a flood of them has taken its time and memory."""
    # Its text is copied on the way, and one wide character makes each of a str's take four bytes.
    importer.reserve(len(data) * (3 if data.isascii() and b"\\u" not in data else 9))
    if (count := sum(map(data.count, b",:[{"))) > _SMALL_BYTES:
        count = _count_marks(data)
    if count > 2 * (most := importer.limits.max_values):
        raise LimitExceeded(f"{what} has values past --max-values ({most})")
    importer.reserve(_BYTES_PER_VALUE * count)


def _count_marks(data: bytes) -> int:
    """The commas, colons and opening brackets outside strings. There are at most two for each value."""
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, is_in_string = 0, np.False_
    for begin in range(0, len(codes), _PIECE_BYTES):
        piece = codes[begin : begin + _PIECE_BYTES]
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ is_in_string
        count += sum(map(piece[~in_string].tobytes().count, b",:[{"))
        is_in_string = in_string[-1]
    return count


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise _Refused(f"the key {quoted(key)} twice in one object")
    return entries


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise _Refused(f"the number {quoted(text)}, which is too large for a float")
    return number


def _digits(text: str) -> Digits:
    number = Digits(_float(text))
    number.text = text
    return number


def _long_int(text: str) -> int:
    """By halves, which is quick at any size and never meets Python's own limit."""
    if len(text) > _MOST_DIGITS:
        raise _Refused(f"an int of over {_MOST_DIGITS} digits")
    if len(text) <= 600:
        return int(text)
    half = len(text) // 2
    low = _long_int(text[-half:])
    return _long_int(text[:-half]) * int(10**half) + (-low if text[0] == "-" else low)


@functools.cache
def _decoder(keeps_digits: bool, has_long_ints: bool) -> json.JSONDecoder:
    floats, ints = _digits if keeps_digits else _float, _long_int if has_long_ints else None
    return json.JSONDecoder(object_pairs_hook=_object, parse_float=floats, parse_int=ints)


def _decode(text: str, keeps_digits: bool) -> Any:
    try:
        return _decoder(keeps_digits, False).decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # An int has more digits than Python reads at once.
        return _decoder(keeps_digits, True).decode(text)
