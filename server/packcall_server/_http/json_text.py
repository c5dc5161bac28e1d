"""JSON text into plain values. What Python's parser would change or drop without a word is refused."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from packcall._errors import BadArgument, LimitExceeded
from packcall._values.decode import Importer
from packcall._values.problems import quoted
from packcall._values.well_known.standard import MAX_INT_BITS

_SMALL_BYTES = 4 << 10
_MOST_DIGITS = math.ceil(MAX_INT_BITS * math.log10(2))
# A value is for a moment a Python object and a message at once, and its text is copied on the way.
_BYTES_PER_VALUE = 128
_COPIES_OF_TEXT = 3
# The closing quote is optional, so that a string with no end is scanned only once.
_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)


class NotJson(BadArgument): ...


class _Refused(Exception): ...


def parse(data: bytes, what: str, importer: Importer) -> Any:
    if len(data) > _SMALL_BYTES:
        _make_room(data, what, importer)
    try:
        return _decode(data.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise NotJson(f"{what} is not JSON: byte {error.start} is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise NotJson(f"{what} is not JSON: {error}") from None
    except RecursionError:
        raise LimitExceeded(f"{what} has nesting past --max-depth ({importer.limits.max_depth})") from None
    except _Refused as error:
        raise BadArgument(f"{what} has {error}") from None


def _make_room(data: bytes, what: str, importer: Importer) -> None:
    """The Decoder counts the values exactly, but by then a flood of them has taken its time and memory."""
    most = importer.limits.max_values
    if data.count(b",") > most and _STRING.sub(b"", data).count(b",") > most:
        raise LimitExceeded(f"{what} has values past --max-values ({most})")
    importer.reserve(_COPIES_OF_TEXT * len(data) + _BYTES_PER_VALUE * sum(map(data.count, b",:[{")))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise _Refused(f"the key {quoted(key)} twice in one object")
            seen.add(key)
    return entries


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise _Refused(f"the number {quoted(text)}, which is too large for a float")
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


_USUAL = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
_WITH_LONG_INTS = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, parse_int=_long_int)


def _decode(text: str) -> Any:
    try:
        return _USUAL.decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # An int has more digits than Python reads at once.
        return _WITH_LONG_INTS.decode(text)
