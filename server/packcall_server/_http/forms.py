"""What the page needs to list a function, build its form and write its snippets."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from packcall._errors import PackcallError
from packcall.v1 import service_pb2 as pb
from packcall_server._binding import Converter, Description, Kind
from packcall_server._binding.converter import brief
from packcall_server._formats.codec import as_received
from packcall_server._formats.expected import FILE_KINDS, Expected
from packcall_server._formats.json_form import to_json
from packcall_server._http import replies
from packcall_server._http.expectations import Expectations, expectations_of, once_for_each
from packcall_server._registry.served import Routine

_PASSING = {
    pb.PARAMETER_KIND_POSITIONAL_ONLY: "position",
    pb.PARAMETER_KIND_UNSPECIFIED: "either",
    pb.PARAMETER_KIND_VAR_POSITIONAL: "*",
    pb.PARAMETER_KIND_KEYWORD_ONLY: "keyword",
    pb.PARAMETER_KIND_VAR_KEYWORD: "**",
}
_HINTS = {
    "any": "JSON or text",
    "list": "[…]",
    "tuple": "[…]",
    "dict": "{…}",
    "record": "{…}",
    "tensor": "[[1, 2], [3, 4]]",
    "table": '{"column": [1, 2]}',
    "bytes": '{"base64": "aGk="}',
    "complex": '{"real": 1, "imag": 2}',
    "timedelta": "P1DT2H30.5S",
}
_SAVED_AS = {"image": (replies.PNG, ".png"), "bytes": (replies.BYTES, ".bin")}
_MOST_RECORD_DEPTH = 3
_UNKNOWN: Any = dataclasses.MISSING


def describe(routines: Mapping[str, Routine]) -> list[dict[str, Any]]:
    return [{"name": name, **_describe(routine)} for name, routine in routines.items()]


@once_for_each  # The page asks every few seconds.
def _describe(routine: Routine) -> dict[str, Any]:
    expected = expectations_of(routine)
    seen: set[Expected] = set()
    found = [inner for each in expected.parameters.all for inner in expected.of(each.converter).within(seen)]
    # Types may contain themselves, so the page gets them as a table.
    numbers = {each: number for number, each in enumerate(found)}
    fields = []
    for each in expected.parameters.all:
        passing, default = _PASSING[each.kind], each.describe().default_text
        field = _field(each.name, each.converter, default, each.default, each.is_required, expected, ())
        if passing in ("*", "**"):
            field |= {"input": "json", "specials": [], "takesFile": False, "fields": []}
        fields.append(field | {"passing": passing, "type": numbers[expected.of(each.converter)]})
    return {
        "signature": str(expected.parameters),
        "doc": routine.signature.describe().doc,
        "streams": expected.streams,
        "saveAs": _SAVED_AS.get(",".join(expected.of(expected.parameters.result).kinds)),
        "fields": fields,
        "types": [
            [
                {
                    "kind": option.kind,
                    "parts": [numbers[part] for part in option.parts],
                    "fields": {name: numbers[part] for name, part in option.fields.items()},
                    "isText": option.is_text or any(isinstance(value, str) for value in option.values),
                }
                for option in each.options
            ]
            for each in found
        ],
    }


def _field(
    name: str,
    converter: Converter,
    default_text: str,
    default: Any,
    is_required: bool,
    expectations: Expectations,
    outer: tuple[type, ...],
) -> dict[str, Any]:
    """`outer` has the records that it is a field of. Only an argument itself can be a file."""
    expected, members = expectations.of(converter), _members(converter)
    kinds, record = expected.kinds, members[0] if len(members) == 1 and expected.kinds == {"record"} else None
    takes_several = bool(expected.item and expected.item.kinds & FILE_KINDS)
    takes_tensors = any(each.kind == "dict" and each.parts[1].kinds <= {"tensor", "any"} for each in expected.options)
    field: dict[str, Any] = {
        "name": name,
        "annotation": converter.text,
        "default": default.name if isinstance(default, enum.Enum) and default.name else default_text,
        "required": is_required,
        "passing": "keyword",
        "specials": [["None", "null"]] if expected.takes_none and default is not None else [],
        "hint": _HINTS.get(",".join(kinds), ""),
        "takesFile": not outer and (takes_several or takes_tensors or bool(kinds & {*FILE_KINDS, "any"})),
        "takesSeveral": takes_several,
    }
    if is_required and (expected.takes_none or kinds == {"str"}):
        field |= {"ifEmpty": "null", "hint": "None", "specials": []} if expected.takes_none else {"ifEmpty": '""'}
    if kinds and kinds <= {"bool", "choice"} and all(choices := [_choices(each) for each in members]):
        nones = [["None", "null"]] if any(each.kind == "None" for each in expected.options) else []
        listed = [choice for each in choices for choice in each] + nones
        return field | {"input": "choice", "choices": listed, "specials": [], "ifEmpty": None}
    if record and record.fields and record.cls not in outer and len(outer) < _MOST_RECORD_DEPTH:
        return field | {"input": "record", "fields": _record_fields(record, default, expectations, outer)}
    if expected.takes_only_text:
        if "str" in kinds and field.get("ifEmpty") != '""' and default_text != "''":
            field["specials"].append(["empty", '""'])
        return field | {"input": "text"}
    if field["takesFile"] and kinds and kinds <= {"image", "bytes"}:
        return field | {"input": "file"}
    return field | {"input": "any" if kinds & {"any", "str", "text", "timedelta", "choice"} else "json"}


def _members(converter: Converter) -> list[Description]:
    """Those of a union, without None."""
    described = converter.describe()
    if described.kind in (Kind.UNION, Kind.ALIAS, Kind.ROOT_MODEL):
        return [each for part in (*described.parts, *described.fields.values()) for each in _members(part)]
    return [] if described.cls is type(None) else [described]


def _choices(member: Description) -> list[list[str]]:
    """Each one's label and JSON. There are none if any is more than JSON can say."""
    values = [True, False] if member.kind is Kind.CLASS else member.choices
    if not all(isinstance(each, str | int | float | None) for each in values):
        return []
    names = {each.value: each.name for each in member.cls} if member.kind is Kind.CHOICE and member.cls else {}
    return [[names.get(each) or str(each), json.dumps(each, ensure_ascii=False)] for each in values]


def _record_fields(
    record: Description, default: Any, expectations: Expectations, outer: tuple[type, ...]
) -> list[dict[str, Any]]:
    fields = []
    for name, converter in record.fields.items():
        declared = getattr(record.cls, "__dataclass_fields__", {}).get(name)
        if declared is not None and not declared.init:
            continue
        is_required = name in record.required
        own = _UNKNOWN if is_required else _default_of(record, name)
        # Where the record as a whole has a default, a field that is left empty keeps its value from that.
        value = getattr(default, name, own) if type(default) is record.cls else own
        text = "..." if value is _UNKNOWN else brief(value)
        is_required &= value is _UNKNOWN
        field = _field(name, converter, text, value, is_required, expectations, (*outer, record.cls))
        if value is not own:
            with contextlib.suppress(PackcallError):
                field["ifEmpty"] = to_json(as_received(value))
        fields.append(field)
    return fields


def _default_of(record: Description, name: str) -> Any:
    """Of the factories, only those are called that are sure to give the same each time."""
    fields = record.cls.model_fields if record.kind is Kind.MODEL else getattr(record.cls, "__dataclass_fields__", {})
    if (declared := fields.get(name)) is None:
        return _UNKNOWN
    if declared.default_factory in (None, dataclasses.MISSING):
        return declared.default
    return declared.default_factory() if declared.default_factory in (list, dict, set, tuple) else _UNKNOWN
