"""Where an annotation asks for a value that JSON lacks, the spelling that results have is read as that value.

The annotation alone decides: what looks like such a spelling stays as it is wherever that would do. Dates, and
others that binding itself makes of text, are left to it.
"""

from __future__ import annotations

import base64
import datetime
import re
from collections.abc import Callable
from typing import Any

from packcall._errors import BadArgument
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem
from packcall_server._http import files
from packcall_server._http.schemas import KIND, Schema, Schemas

_JSON_TYPES: dict[type, str] = {str: "string", list: "array", dict: "object"}
_DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)W)?(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,6}))?S)?)?", re.ASCII
)


def _bytes(value: dict[str, Any]) -> bytes:
    if value.keys() != {"base64"}:
        raise ValueError
    return base64.b64decode(value["base64"], validate=True)


def _complex(value: dict[str, Any]) -> complex:
    if value.keys() != {"real", "imag"}:
        raise ValueError
    return complex(value["real"], value["imag"])


def _timedelta(text: str) -> datetime.timedelta:
    if (match := _DURATION.fullmatch(text)) is None:
        raise ValueError
    sign, *counts, fraction = match.groups("0")
    units = dict(zip(("weeks", "days", "hours", "minutes", "seconds"), map(int, counts), strict=True))
    span = datetime.timedelta(**units, microseconds=int(fraction.ljust(6, "0")))
    return -span if sign else span


def _int_keys(value: dict[str, Any]) -> dict[int, Any]:
    if any(str(int(key)) != key for key in value):
        raise ValueError
    return {int(key): item for key, item in value.items()}


# For each kind: how to read it, and an example.
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "bytes": (_bytes, '{"base64": "aGk="}'),
    "image": (_bytes, '{"base64": "..."}, with the bytes of its file'),
    "complex": (_complex, '{"real": 1, "imag": 2}'),
    "timedelta": (_timedelta, '"P1DT2H30.5S"'),
    "int keys": (_int_keys, '{"1": ...}'),
}
KINDS = frozenset(_READERS)


def read(value: Any, schema: Schema, schemas: Schemas, importer: Importer) -> Any:
    """What does not fit the schema is left as it is, for binding to refuse."""
    json_type = _JSON_TYPES.get(type(value))
    if json_type is None:
        return value
    candidates = [each for each in schemas.choices(schema) if each.get("type", json_type) == json_type]
    if len(candidates) != 1 or "type" not in candidates[0] or candidates[0].get(KIND) == "tensor":
        return value
    [schema] = candidates
    if (kind := schema.get(KIND)) is not None:
        value = _read_kind(value, kind)
        if kind == "image":
            return files.read_image(value, importer)
        if kind != "int keys":
            return value
    if isinstance(value, list):
        first, rest = dict(enumerate(schema.get("prefixItems", ()))), schema.get("items")
    elif isinstance(value, dict):
        first, rest = schema.get("properties", {}), schema.get("additionalProperties")
    else:
        return value
    for key in range(len(value)) if isinstance(value, list) else value:
        try:
            value[key] = read(value[key], first.get(key) or rest or {}, schemas, importer)
        except ValueProblem as problem:
            problem.within(key)
            raise
    return value


def _read_kind(value: Any, kind: str) -> Any:
    reader, example = _READERS[kind]
    try:
        return reader(value)
    except (ValueError, TypeError, ArithmeticError):
        raise ValueProblem(f"expected {kind}", f"write it like {example}", BadArgument) from None
