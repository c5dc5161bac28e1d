"""Where an annotation asks for a value that JSON lacks, the spelling that results have is read as that value.

The annotation alone decides: what looks like such a spelling stays as it is wherever that would do. Dates, and others
that binding itself makes of text, are left to it. So is whatever does not fit, for binding to refuse.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from packcall._errors import BadArgument, PackcallError
from packcall._values import keys
from packcall._values.decode import Importer
from packcall._values.extensions import Extension
from packcall._values.problems import ValueProblem
from packcall_server._formats import images, json_text
from packcall_server._formats.expected import Expected, Option
from packcall_server._formats.json_text import Digits

# These stand for themselves, whatever is expected.
PLAIN = frozenset((type(None), bool, int, float))

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)W)?(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,6}))?S)?)?", re.ASCII
)
# As people and a browser's number field write one.
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?\d)0{0,9}(\d*)(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
_EXAMPLES = {
    "bytes": '{"base64": "aGk="}',
    "image": '{"base64": "..."}, with the bytes of its file',
    "complex": '{"real": 1, "imag": 2}',
    "timedelta": '"P1DT2H30.5S"',
    "dict": '{"1": ...}, with each key once',
}
# The kinds that can take each class of JSON's. In a union, the first that may be meant is.
_TAKERS: dict[type, tuple[str, ...]] = {
    str: ("any", "str", "choice", "float", "timedelta", "decimal", "text"),
    Digits: ("any", "float", "decimal"),
    list: ("any", "list", "tuple", "tensor", "dict"),
    dict: ("any", "dict", "record", "tuple", "bytes", "image", "complex", "other", "table", "tensor"),
}


class _Misspelt(ValueProblem): ...


def parse(data: bytes, what: str, expected: Expected, importer: Importer) -> Any:
    return read(json_text.parse(data, what, importer, expected.holds_decimals), expected, importer)


def read_field(text: str, what: str, expected: Expected, importer: Importer) -> Any:
    """A form's field or a command's word. For a list it is the only item, unless it is a JSON array."""
    if (item := expected.item) is None or (text == "null" and expected.takes_none):
        return _read_text(text, what, expected, importer)
    if text.lstrip().startswith("["):
        try:
            return _read_text(text, what, expected, importer)
        except json_text.NotJson:
            if "str" not in item.kinds:
                raise
    return [_read_text(text, what, item, importer)]


def _read_text(text: str, what: str, expected: Expected, importer: Importer) -> Any:
    """Text where nothing else is taken, and otherwise JSON, or else text."""
    if expected.takes_only_text or any(text in each.values for each in expected.options):
        return read(text, expected, importer)
    if expected.kinds == {"bool"} and text == "on":  # A ticked box.
        return True
    spelling = text
    if expected.kinds <= {"int", "float", "complex", "decimal"} and (number := _NUMBER.fullmatch(text)):
        sign, whole, fraction, exponent = number.groups("")
        spelling = f"{sign}{whole or 0}{'.0' if fraction == '.' else fraction}{exponent}"
    try:
        return parse(spelling.encode(errors="surrogatepass"), what, expected, importer)
    except json_text.NotJson:
        if text.lstrip().startswith(("[", "{")) and not expected.kinds & {"str", "any"}:
            raise
    return read(text, expected, importer)


def read(value: Any, expected: Expected, importer: Importer) -> Any:
    takers = _TAKERS.get(type(value), ())
    options = [each for each in expected.besides_none if each.kind in takers]
    if len(expected.besides_none) > 1:
        options = sorted((each for each in options if _may_be(value, each)), key=lambda each: takers.index(each.kind))
    if not options or (reader := _READERS.get(options[0].kind)) is None:
        return value
    try:
        return reader(value, options[0], importer)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        if isinstance(error, PackcallError):
            raise
        kind = options[0].kind
        advice = f"write it like {_EXAMPLES[kind]}" if kind in _EXAMPLES else ""
        raise _Misspelt(f"cannot read this {kind}", advice, BadArgument) from None


def _may_be(value: Any, option: Option, depth: int = 2) -> bool:
    """Whether a union's member may be meant. It looks only a little way in, so that reading takes linear time."""

    def may_be(item: Any, expected: Expected) -> bool:
        takers = _TAKERS.get(type(item))
        return not (takers and depth) or any(
            each.kind in takers and _may_be(item, each, depth - 1) for each in expected.options
        )

    match option.kind, value:
        case "choice", _:
            return value in option.values
        case "float", str():
            return value in _NOT_FINITE
        case "timedelta", _:
            return bool(_DURATION.fullmatch(value))
        case "bytes" | "image" | "complex" | "other" | "tensor", dict():
            names = {"complex": {"real", "imag"}, "other": {"value"}, "tensor": {"value"}}.get(option.kind, {"base64"})
            return value.keys() - {"type"} == names
        case "list", [first, *_]:
            return may_be(first, option.parts[0])
        case "dict", _:
            return isinstance(value, dict) and may_be(next(iter(value.values()), None), option.parts[1])
        case "record" | "tuple", dict():
            return all(name in option.fields and may_be(item, option.fields[name]) for name, item in value.items())
    return True


def _each(items: Iterable[tuple[Any, Any, Expected]], importer: Importer) -> Iterable[Any]:
    for key, item, expected in items:
        try:
            yield item if type(item) in PLAIN else read(item, expected, importer)
        except ValueProblem as problem:
            problem.within(key)
            raise


def _list(value: list[Any], option: Option, importer: Importer) -> list[Any]:
    if PLAIN.issuperset(map(type, value)):
        return value
    return list(_each(((index, item, option.parts[0]) for index, item in enumerate(value)), importer))


def _tuple(value: Any, option: Option, importer: Importer) -> Any:
    if isinstance(value, dict):
        return _record(value, option, importer)
    read_items = list(_each(zip(range(len(value)), value, option.parts, strict=False), importer))
    return read_items + value[len(read_items) :]


def _record(value: dict[str, Any], option: Option, importer: Importer) -> dict[str, Any]:
    fields = dict(value)
    for name in value.keys() & option.fields.keys():
        try:
            [fields[name]] = _each([(name, value[name], option.fields[name])], importer)
        except _Misspelt:
            continue  # pydantic has spellings of its own.
    for alias, name in option.names.items():
        if alias in fields and name not in fields:
            fields[name] = fields.pop(alias)
    return fields


def _dict(value: Any, option: Option, importer: Importer) -> Any:
    key, item = option.parts
    has_text_keys = bool(key.kinds & {"str", "any"})
    if isinstance(value, dict):
        names = [name if has_text_keys else _read_text(name, "a key", key, importer) for name in value]
        items = value.values()
    elif key.kinds != {"str"} and len(value) > 1 and all(type(pair) is list and len(pair) == 2 for pair in value):
        # Keys such as 1 and "1" come back as pairs.
        names, items = [read(name, key, importer) for name, _ in value], [each for _, each in value]  # type: ignore[assignment]
    else:
        return value
    names = [_hashable(name) for name in names]
    keys.check_spread(names)
    read_items = _each(((name, each, item) for name, each in zip(names, items, strict=True)), importer)
    if len(entries := dict(zip(names, read_items, strict=True))) < len(names):
        raise ValueError
    return entries


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _elements(value: Any) -> Any:
    """Nested lists with their NaNs, complex numbers and bytes read. It raises LookupError if they hold real text."""
    if isinstance(value, list):
        return value if PLAIN.issuperset(map(type, value)) else [_elements(item) for item in value]
    if isinstance(value, dict):
        return _bytes(value) if "base64" in value else _complex(value)
    if isinstance(value, str) and value not in _NOT_FINITE:
        raise LookupError
    return float(value) if isinstance(value, str) else value


def _tensor(value: Any, option: Option, importer: Importer) -> Any:
    if isinstance(value, dict):
        return _other(value, option, importer)
    try:
        return value if option.is_text else _elements(value)
    except (LookupError, ValueError, TypeError):
        return value


def _table(value: dict[str, Any], option: Option, importer: Importer) -> dict[str, Any]:
    def is_not_text(cell: Any) -> bool:
        if isinstance(cell, list):
            return any(map(is_not_text, cell))
        return isinstance(cell, float) or (isinstance(cell, dict) and cell.keys() == {"base64"})

    spelled = {name for name, cells in value.items() if isinstance(cells, list) and is_not_text(cells)}
    return value | {name: _tensor(value[name], option, importer) for name in spelled}


def _other(value: dict[str, Any], option: Option, importer: Importer) -> Any:
    """A registered type or a sparse tensor, which the decoder builds."""
    if value.keys() != {"type", "value"} or not isinstance(value["type"], str):
        return value
    packed = value["value"]
    if value["type"].endswith("_sparse") and value["type"].startswith("packcall."):
        packed = dict(packed)
        for name in packed.keys() & {"values", "indices", "offsets"}:
            packed[name] = np.array(_tensor(packed[name], option, importer), None if name == "values" else np.int64)
    return Extension(value["type"], packed)


def _bytes(value: dict[str, Any], *_: object) -> bytes:
    if value.keys() - {"type"} != {"base64"}:
        raise ValueError
    return base64.b64decode(value["base64"], validate=True)


def _image(value: dict[str, Any], option: Option, importer: Importer) -> Any:
    return images.read(_bytes(value), importer.reserve)


def _float(value: Any, *_: object) -> Any:
    return float(value) if value in _NOT_FINITE else value


def _complex(value: dict[str, Any], *_: object) -> complex:
    if value.keys() != {"real", "imag"}:
        raise ValueError
    return complex(_float(value["real"]), _float(value["imag"]))


def _decimal(value: Any, *_: object) -> Any:
    return decimal.Decimal(value.text) if isinstance(value, Digits) else value


def _timedelta(text: str, *_: object) -> datetime.timedelta:
    if (match := _DURATION.fullmatch(text)) is None:
        raise ValueError
    sign, *counts, fraction = match.groups("0")
    units = dict(zip(("weeks", "days", "hours", "minutes", "seconds"), map(int, counts), strict=True))
    span = datetime.timedelta(**units, microseconds=int(fraction.ljust(6, "0")))
    return -span if sign == "-" else span


_READERS: dict[str, Callable[[Any, Option, Importer], Any]] = {
    "list": _list,
    "tuple": _tuple,
    "record": _record,
    "dict": _dict,
    "tensor": _tensor,
    "table": _table,
    "other": _other,
    "bytes": _bytes,
    "image": _image,
    "float": _float,
    "complex": _complex,
    "decimal": _decimal,
    "timedelta": _timedelta,
}
