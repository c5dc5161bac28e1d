"""A request's body into a call's arguments. It is JSON, a form, or one file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from packcall._errors import BadArgument, LimitExceeded
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem, quoted
from packcall_server._http import files, json_text, multipart
from packcall_server._http import json_values as spellings
from packcall_server._http.errors import WrongMediaType
from packcall_server._http.multipart import Part
from packcall_server._http.payloads import as_arguments
from packcall_server._http.replies import BYTES, JSON, NPY, SAFETENSORS, TEXT
from packcall_server._http.schemas import KIND, Schema, Schemas, schemas_of
from packcall_server._registry.served import Routine

FORM = "multipart/form-data"

# The last is what `curl -d` and urllib call any body.
_READ_AS_JSON = frozenset((JSON, "", TEXT, "application/x-www-form-urlencoded"))
# A file is cut out of the body, read, and copied to where the function gets it.
_COPIES_OF_FILES = 2

# Each argument by its position or its keyword.
Arguments = dict[int | str, Any]


class Body:
    __slots__ = ("_content_type", "_media_type", "data", "is_json")

    def __init__(self, content_type: str) -> None:
        self.data = b""
        self._content_type = content_type
        self._media_type = media_type = content_type.partition(";")[0].strip().lower()
        self.is_json = media_type in _READ_AS_JSON or media_type.endswith("+json")
        if not (self.is_json or media_type in (FORM, NPY, SAFETENSORS, BYTES) or media_type.startswith("image/")):
            raise WrongMediaType(f"cannot read a body of {quoted(media_type)}; send {JSON} or {FORM}")

    def read(self, routine: Routine, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        """Only once, so that the bytes live no longer than they must."""
        schemas = schemas_of(routine)
        try:
            args, kwargs = self._read_json(schemas, importer) if self.is_json else self._read_files(schemas, importer)
        except RecursionError:
            raise LimitExceeded(f"the body has nesting past --max-depth ({importer.limits.max_depth})") from None
        self.data = b""
        return as_arguments(args, kwargs, importer)

    def _read_json(self, schemas: Schemas, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        value = json_text.parse(self.data, "the body", importer) if self.data else []
        if not isinstance(value, list | dict):
            raise BadArgument("the body must be a JSON object of keywords, or an array of positional arguments")
        if not schemas.argument_kinds.isdisjoint(spellings.KINDS):
            given: Arguments = dict(enumerate(value) if isinstance(value, list) else value)
            return _each(given, schemas, lambda item, schema: spellings.read(item, schema, schemas, importer))
        return (value, {}) if isinstance(value, list) else ([], value)

    def _read_files(self, schemas: Schemas, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        importer.reserve(_COPIES_OF_FILES * len(self.data))
        is_form = self._media_type == FORM
        parts = multipart.read_parts(self.data, self._content_type) if is_form else [self._as_part()]
        self.data = b""
        given: Arguments = {}
        for part in parts:
            is_position = part.name.isascii() and part.name.isdigit() and len(part.name) < 10
            is_position &= part.name not in schemas.parameters.by_name
            given.setdefault(int(part.name) if is_position else part.name, []).append(part)
        return _each(given, schemas, lambda its_parts, schema: _read_parts(its_parts, schema, schemas, importer))

    def _as_part(self) -> Part:
        return Part("0", "", self._media_type, self.data)


def _each(given: Arguments, schemas: Schemas, read: Callable[[Any, Schema], Any]) -> tuple[list[Any], dict[str, Any]]:
    for key, item in given.items():
        try:
            given[key] = read(item, schemas.of_argument(key))
        except ValueProblem as problem:
            problem.within(key)
            raise problem.at("args" if isinstance(key, int) else "kwargs") from None
    kwargs = {key: item for key, item in given.items() if isinstance(key, str)}
    positions = range(len(given) - len(kwargs))
    if any(position not in given for position in positions):
        raise BadArgument("the parts of a form that are named by position must count from 0, with no gap")
    return [given[position] for position in positions], kwargs


def kinds_of(schema: Schema, schemas: Schemas) -> set[str]:
    """The kinds of value that it allows besides None, or none if it allows any."""
    kinds: set[Any] = {
        "choice" if "enum" in each else each.get(KIND, each.get("type", "")) for each in schemas.choices(schema)
    }
    return set() if "" in kinds else kinds - {"null"}


def item_of(schema: Schema, schemas: Schemas) -> Schema | None:
    """The schema of the items, if this is of nothing but a list."""
    lists = [each for each in schemas.choices(schema) if each.get("type") != "null"]
    return lists[0].get("items") if len(lists) == 1 and KIND not in lists[0] else None


def _read_parts(parts: list[Part], schema: Schema, schemas: Schemas, importer: Importer) -> Any:
    item = item_of(schema, schemas)
    if len(parts) > 1 and item is None and kinds_of(schema, schemas) - {"array"}:
        raise ValueProblem(f"{len(parts)} parts of one name", "only a list can have several", BadArgument)
    is_one_file_of_a_list = item is not None and parts[0].filename is not None and _format_of(parts[0]) != JSON
    if len(parts) > 1 or is_one_file_of_a_list:
        return [_read_part(part, item or {}, schemas, importer) for part in parts]
    return _read_part(parts[0], schema, schemas, importer)


def _format_of(part: Part) -> str | None:
    return files.format_of(part.filename or "", part.media_type, part.data)


def _read_part(part: Part, schema: Schema, schemas: Schemas, importer: Importer) -> Any:
    wanted, file_format = kinds_of(schema, schemas), _format_of(part)
    is_field = part.filename is None and file_format is None
    if is_field and wanted != {"bytes"}:
        value = _read_field(part, schema, schemas, importer)
    elif file_format == JSON and not (part.filename and wanted in ({"bytes"}, {"string"})):
        value = json_text.parse(part.data, f"the part {quoted(part.name)}", importer)
    else:
        return files.read(part.data, file_format, wanted, importer)
    return spellings.read(value, schema, schemas, importer)


def _read_field(part: Part, schema: Schema, schemas: Schemas, importer: Importer) -> Any:
    """Text where the annotation takes nothing else. Otherwise JSON, or else text, as on the command line."""
    choices = [each for each in schemas.choices(schema) if each.get("type") != "null"]
    if not all(each.get("type") == "string" or {*map(type, each.get("enum", [0]))} == {str} for each in choices):
        try:
            return json_text.parse(part.data, f"the field {quoted(part.name)}", importer)
        except json_text.NotJson:
            if part.data.lstrip().startswith((b"[", b"{")):
                raise
    try:
        return part.data.decode()
    except UnicodeDecodeError:
        raise ValueProblem("a field that is not UTF-8", "send it as a file", BadArgument) from None
