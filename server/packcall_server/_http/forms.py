"""What the page needs to list a function and build its form."""

from __future__ import annotations

import json
from typing import Any

from packcall.v1 import service_pb2 as pb
from packcall_server._binding.parameters import Parameter
from packcall_server._http.arguments import item_of, kinds_of
from packcall_server._http.openapi import FILE_KINDS
from packcall_server._http.schemas import KIND, Schema, Schemas, schemas_of
from packcall_server._registry.served import Routine

_PASSING = {
    pb.PARAMETER_KIND_POSITIONAL_ONLY: "position",
    pb.PARAMETER_KIND_UNSPECIFIED: "either",
    pb.PARAMETER_KIND_VAR_POSITIONAL: "*",
    pb.PARAMETER_KIND_KEYWORD_ONLY: "keyword",
    pb.PARAMETER_KIND_VAR_KEYWORD: "**",
}
_SAMPLES = {"boolean": False, "integer": 0, "number": 0.0, "string": "", "array": [], "object": {}}


def describe(name: str, routine: Routine) -> dict[str, Any]:
    schemas = schemas_of(routine)
    return {
        "name": name,
        "signature": str(schemas.parameters),
        "doc": routine.signature.describe().doc,
        "streams": schemas.item is not None,
        "fields": [_field(parameter, schemas) for parameter in schemas.parameters.all],
    }


def _field(parameter: Parameter, schemas: Schemas) -> dict[str, Any]:
    passing = _PASSING[parameter.kind]
    field = {
        "name": parameter.name,
        "annotation": parameter.converter.text,
        "default": parameter.describe().default_text,
        "required": parameter.is_required,
        "passing": passing,
    }
    if passing in ("*", "**"):
        return field | {"input": "json", "kinds": [], "sample": "[]" if passing == "*" else "{}"}
    schema = schemas.arguments[parameter.name]
    choices = [each for each in schemas.choices(schema) if each.get("type") != "null"]
    kinds, item = kinds_of(schema, schemas), item_of(schema, schemas)
    takes_several = bool(item and kinds_of(item, schemas) & FILE_KINDS)
    field |= {
        "kinds": sorted(kinds_of(item, schemas) if item and takes_several else kinds),
        "takesFile": takes_several or not kinds or bool(kinds & FILE_KINDS) or _holds_tensors(choices, schemas),
        "takesSeveral": takes_several,
    }
    if choices and all("enum" in each or each.get("type") == "boolean" for each in choices):
        values = [value for each in choices for value in each.get("enum", (True, False))]
        return field | {"input": "choice", "choices": [json.dumps(value, ensure_ascii=False) for value in values]}
    if choices and all(each.get("type") == "string" for each in choices):
        return field | {"input": "text", "sample": choices[0].get("format", "")}
    sample = json.dumps(_sample(choices[0], schemas)) if kinds & {"array", "object"} else ""
    return field | {"input": "json" if kinds else "any", "sample": sample}


def _holds_tensors(choices: list[Schema], schemas: Schemas) -> bool:
    """Whether a safetensors file could be it."""
    values = [each.get("additionalProperties", False) for each in choices]
    return any(each is not False and kinds_of(each, schemas) <= {"tensor"} for each in values)


def _sample(schema: Schema, schemas: Schemas, depth: int = 0) -> Any:
    schema = schemas.choices(schema)[0]
    if "properties" in schema and KIND not in schema and depth < 3:
        return {name: _sample(each, schemas, depth + 1) for name, each in schema["properties"].items()}
    return next(iter(schema.get("enum", ())), _SAMPLES.get(str(schema.get("type"))))
