"""The OpenAPI 3.1 document for some of a server's functions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from packcall._version import __version__
from packcall_server._binding.parameters import Parameter
from packcall_server._formats.expected import FILE_KINDS, Expected
from packcall_server._http import replies
from packcall_server._http.arguments import FORM
from packcall_server._http.expectations import Expectations, expectations_of
from packcall_server._http.schemas import DEFINITIONS, Schema, Schemas, schemas_of
from packcall_server._registry.served import Routine

_FILE: Schema = {"type": "string", "format": "binary"}
_ERROR: Schema = {
    "type": "object",
    "properties": {
        "error": {"type": "string", "description": "The class, such as BadArgument or RemoteError."},
        "message": {"type": "string"},
        "ran": {"type": ["boolean", "null"], "description": "Whether the function ran. null means that it may have."},
        "reason": {"type": "string", "description": "Why it was refused, where the class does not say."},
        "kind": {"type": "string", "description": "The class of what the function raised."},
        "traceback": {"type": "string"},
    },
    "required": ["error", "message", "ran"],
}
_PARAMETERS = {
    "timeout": {
        "name": "timeout",
        "in": "query",
        "description": "Seconds after which the call is cancelled.",
        "schema": {"type": "number", "exclusiveMinimum": 0},
    },
    "key": {
        "name": "Idempotency-Key",
        "in": "header",
        "description": "The function runs at most once for this key, and a repeat gets the same answer.",
        "schema": {"type": "string"},
    },
    "wait": {
        "name": "timeout",
        "in": "query",
        "description": "The most seconds to wait. The job goes on afterwards.",
        "schema": {"type": "number", "exclusiveMinimum": 0},
    },
    "logs": {
        "name": "logs",
        "in": "query",
        "description": "Keep the end of its output.",
        "schema": {"type": "boolean"},
    },
    "job": {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
}
_JOB: Schema = {
    "type": "object",
    "properties": {
        **{name: {"type": "string"} for name in ("id", "function", "key", "logs")},
        "report": {"type": ["object", "null"]},
        "state": {"enum": ["waiting", "running", "done", "failed", "cancelled"]},
        **{name: {"type": "number", "description": "Unix time, or 0."} for name in ("created", "started", "ended")},
        "error": {"anyOf": [{"$ref": f"{DEFINITIONS}Error"}, {"type": "null"}]},
    },
}
_JOB_ID: Schema = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


def document(routines: Mapping[str, Routine], needs_token: bool) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    definitions = {"Error": _ERROR, "Job": _JOB}
    for name, routine in routines.items():
        schemas = schemas_of(routine)
        definitions |= schemas.definitions
        paths |= _function_paths(name, routine, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "packcall", "version": __version__},
        "paths": paths | _job_paths(),
        "security": [{"token": []}] if needs_token else [],
        "components": {
            "schemas": definitions,
            "parameters": _PARAMETERS,
            "responses": {"Error": _json("It failed.", {"$ref": f"{DEFINITIONS}Error"})},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(description: str, schema: Schema) -> dict[str, Any]:
    return {"description": description, "content": {replies.JSON: {"schema": schema}}}


def _operation(name: str, tag: str, parameters: Sequence[str], responses: dict[str, Any]) -> dict[str, Any]:
    return {
        "operationId": name,
        "tags": [tag],
        "parameters": [{"$ref": f"#/components/parameters/{each}"} for each in parameters],
        "responses": responses | {"default": {"$ref": "#/components/responses/Error"}},
    }


def _function_paths(name: str, routine: Routine, schemas: Schemas) -> dict[str, Any]:
    expected = expectations_of(routine)
    shared = {
        "summary": str(routine.signature),
        "description": routine.signature.describe().doc,
        "requestBody": _request_body(schemas, expected),
    }
    parameters = ("timeout", "key") if schemas.item is None else ("timeout",)
    operations = {"call": _operation(name, "functions", parameters, {"200": _result(schemas, expected)})}
    if schemas.item is None:
        # No function's name has this prefix, so the id is unique.
        spawned = {"202": _json("The job has been taken.", _JOB_ID)}
        operations["spawn"] = _operation(f"packcall.spawn.{name}", "jobs", (*parameters, "logs"), spawned)
    return {f"/{verb}/{quote(name, safe='')}": {"post": each | shared} for verb, each in operations.items()}


def _job_paths() -> dict[str, Any]:
    job = {"$ref": f"{DEFINITIONS}Job"}
    one, every = {"200": _json("The job.", job)}, {"200": _json("The caller's jobs.", {"type": "array", "items": job})}
    result = {"200": _json("Its result, once it has ended.", {})}
    return {
        "/jobs": {"get": _operation("packcall.jobs", "jobs", (), every)},
        "/jobs/{id}": {
            "get": _operation("packcall.job", "jobs", ["job"], one),
            "delete": _operation("packcall.job.cancel", "jobs", ["job"], one),
        },
        "/jobs/{id}/result": {"get": _operation("packcall.job.result", "jobs", ["job", "wait"], result)},
    }


def keywords_schema(schemas: Schemas) -> Schema:
    parameters = schemas.parameters
    return {
        "type": "object",
        "properties": {name: _with_default(each, schemas) for name, each in parameters.by_name.items()},
        "required": [name for name, each in parameters.by_name.items() if each.is_required],
        "additionalProperties": parameters.more_kwargs is not None and schemas.of_argument(""),
    }


def _request_body(schemas: Schemas, expected: Expectations) -> dict[str, Any]:
    parameters, keywords = schemas.parameters, keywords_schema(schemas)
    required = [each.name for each in parameters.all if each.is_required]
    row: Schema = {
        "type": "array",
        "items": parameters.more_args is not None and schemas.of_argument(len(parameters.positional)),
        "minItems": len(parameters.required_positional),
    }
    if parameters.positional:
        row["prefixItems"] = [schemas.arguments[each.name] for each in parameters.positional]
    # Tools make better clients of one object, so the array is described only where keywords cannot say everything.
    schema = keywords
    if parameters.more_args is not None or any(each.name not in parameters.by_name for each in parameters.positional):
        schema = {"anyOf": [keywords, row]} if keywords["required"] == required else row
    content: dict[str, Any] = {replies.JSON: {"schema": schema}}
    if uploads := {name: file for name in parameters.by_name if (file := _as_file(expected.at(name)))}:
        content[FORM] = {"schema": keywords | {"properties": keywords["properties"] | uploads}}
    return {"required": bool(required), "content": content}


def _with_default(parameter: Parameter, schemas: Schemas) -> Schema:
    schema, default = schemas.arguments[parameter.name], parameter.default
    # A default need not fit its annotation, but a validator insists that it fit its schema.
    json_type = {bool: "boolean", int: "integer", float: "number", str: "string"}.get(type(default))
    fits = schema.keys() == {"type"} and schema["type"] == json_type
    fits |= json_type is not None and any(
        type(each) is type(default) and each == default for each in schema.get("enum", ())
    )
    return schema | {"default": default} if fits and (json_type != "number" or math.isfinite(default)) else schema


def _as_file(expected: Expected) -> Schema | None:
    if expected.kinds & FILE_KINDS:
        return _FILE
    return {"type": "array", "items": _FILE} if expected.item and expected.item.kinds & FILE_KINDS else None


def _result(schemas: Schemas, expected: Expectations) -> dict[str, Any]:
    if schemas.item is not None:
        return {
            "description": "The items, as they come. The reply is cut short if the generator fails.",
            "content": {
                replies.NDJSON: {"schema": schemas.item},
                replies.EVENTS: {"schema": {"type": "string"}},
                replies.JSON: {"schema": {"type": "array", "items": schemas.item}},
            },
        }
    files = {"tensor": (replies.NPY, replies.SAFETENSORS), "image": (replies.PNG,), "bytes": (replies.BYTES,)}
    media_types = [
        each for kind in sorted(expected.of(schemas.parameters.result).kinds) for each in files.get(kind, ())
    ]
    content = {replies.JSON: {"schema": schemas.result}} | {each: {"schema": _FILE} for each in media_types}
    return {"description": "The result.", "content": content}
