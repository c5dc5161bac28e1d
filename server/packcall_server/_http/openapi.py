"""The OpenAPI 3.1 document for some of a server's functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from packcall._version import __version__
from packcall_server._formats.expected import FILE_KINDS, Expected
from packcall_server._http import replies
from packcall_server._http.arguments import FORM
from packcall_server._http.expectations import Expectations, expectations_of, once_for_each
from packcall_server._http.schemas import Schema, Schemas
from packcall_server._registry.served import Routine

_DEFINITIONS = "#/components/schemas/"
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
_SECONDS: Schema = {"name": "timeout", "in": "query", "schema": {"type": "number", "exclusiveMinimum": 0}}
_PARAMETERS = {
    "timeout": _SECONDS | {"description": "Seconds after which the call is cancelled."},
    "wait": _SECONDS | {"description": "The most seconds to wait. The job goes on afterwards."},
    "key": {
        "name": "Idempotency-Key",
        "in": "header",
        "description": "The function runs at most once for this key, and a repeat gets the same answer.",
        "schema": {"type": "string"},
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
        "error": {"anyOf": [{"$ref": f"{_DEFINITIONS}Error"}, {"type": "null"}]},
    },
}
_JOB_ID: Schema = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


def document(routines: Mapping[str, Routine], needs_token: bool) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    definitions = {"Error": _ERROR, "Job": _JOB}
    for name, routine in routines.items():
        shared, result, own_definitions = _describe(routine)
        definitions |= own_definitions
        paths |= _function_paths(name, shared, result, expectations_of(routine).streams)
    return {
        "openapi": "3.1.0",
        "info": {"title": "packcall", "version": __version__},
        "paths": paths | _job_paths(),
        "security": [{"token": []}] if needs_token else [],
        "components": {
            "schemas": definitions,
            "parameters": _PARAMETERS,
            "responses": {"Error": _json("It failed.", {"$ref": f"{_DEFINITIONS}Error"})},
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


@once_for_each
def _describe(routine: Routine) -> tuple[Schema, Schema, Schema]:
    """What its operations share, its result, and the definitions that those need."""
    expected = expectations_of(routine)
    inputs, outputs = Schemas(routine, _DEFINITIONS), Schemas(routine, _DEFINITIONS, is_result=True)
    shared = {
        "summary": str(routine.signature),
        "description": routine.signature.describe().doc,
        "requestBody": _request_body(inputs, expected),
    }
    return shared, _result(outputs, expected), inputs.definitions | outputs.definitions


def _function_paths(name: str, shared: Schema, result: Schema, streams: bool) -> dict[str, Any]:
    parameters = ("timeout",) if streams else ("timeout", "key")
    operations = {"call": _operation(name, "functions", parameters, {"200": result})}
    if not streams:
        # No function's name has this prefix, so the id is unique.
        spawned = {"202": _json("The job has been taken.", _JOB_ID)}
        operations["spawn"] = _operation(f"packcall.spawn.{name}", "jobs", (*parameters, "logs"), spawned)
    return {f"/{verb}/{quote(name, safe='')}": {"post": each | shared} for verb, each in operations.items()}


def _job_paths() -> dict[str, Any]:
    job = {"$ref": f"{_DEFINITIONS}Job"}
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


def _request_body(schemas: Schemas, expected: Expectations) -> dict[str, Any]:
    parameters, keywords = expected.parameters, schemas.keywords()
    required = [each.name for each in parameters.all if each.is_required]
    # Tools make better clients of one object, so the array is described only where keywords cannot say everything.
    schema = keywords
    if parameters.more_args is not None or any(each.name not in parameters.by_name for each in parameters.positional):
        schema = {"anyOf": [keywords, schemas.row()]} if keywords["required"] == required else schemas.row()
    content: dict[str, Any] = {replies.JSON: {"schema": schema}}
    if uploads := {name: file for name in parameters.by_name if (file := _as_file(expected.at(name)))}:
        content[FORM] = {"schema": keywords | {"properties": keywords["properties"] | uploads}}
    return {"required": bool(required), "content": content}


def _as_file(expected: Expected) -> Schema | None:
    if expected.kinds & FILE_KINDS:
        return _FILE
    return {"type": "array", "items": _FILE} if expected.item and expected.item.kinds & FILE_KINDS else None


def _result(schemas: Schemas, expected: Expectations) -> dict[str, Any]:
    if expected.streams:
        item = schemas.write(expected.parameters.item)
        return {
            "description": "The items, as they come. The reply is cut short if the generator fails.",
            "content": {
                replies.NDJSON: {"schema": item},
                replies.EVENTS: {"schema": {"type": "string"}},
                replies.JSON: {"schema": {"type": "array", "items": item}},
            },
        }
    files = {"tensor": (replies.NPY, replies.SAFETENSORS), "image": (replies.PNG,), "bytes": (replies.BYTES,)}
    result = expected.parameters.result
    media_types = [each for kind in sorted(expected.of(result).kinds) for each in files.get(kind, ())]
    content = {replies.JSON: {"schema": schemas.write(result)}} | {each: {"schema": _FILE} for each in media_types}
    return {"description": "The result.", "content": content}
