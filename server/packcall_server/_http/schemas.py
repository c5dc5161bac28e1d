"""A function's annotations as JSON Schema."""

from __future__ import annotations

import contextlib
import datetime
import re
import uuid
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from packcall_server._binding import Converter, Description, Kind, TensorSpec
from packcall_server._binding.parameters import Parameters
from packcall_server._http.expectations import expectations_of, kind_of_class
from packcall_server._registry.served import Routine

Schema = dict[str, Any]

DEFINITIONS = "#/components/schemas/"


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


_NUMBER: Schema = {"type": "number"}
_FLOAT: Schema = {"anyOf": [_NUMBER, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
_BYTES = _object(base64={"type": "string", "contentEncoding": "base64"})
_BY_KIND: dict[str, Schema] = {
    "None": {"type": "null"},
    "bool": {"type": "boolean"},
    "int": {"type": "integer"},
    "float": _NUMBER,
    "complex": _object(real=_FLOAT, imag=_FLOAT),
    "str": {"type": "string"},
    "text": {"type": "string"},
    "bytes": _BYTES,
    "image": _BYTES | {"description": "The bytes of an image file."},
    "timedelta": {"type": "string", "format": "duration"},
    "decimal": {"type": "string", "format": "decimal"},
}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date", datetime.time: "time", uuid.UUID: "uuid"}
_ELEMENTS: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "O": str}
_RECORDS = (Kind.TYPED_DICT, Kind.DATACLASS, Kind.NAMED_TUPLE, Kind.MODEL, Kind.ROOT_MODEL)


@dataclass(frozen=True)
class Schemas:
    """Those of one function. `arguments` has one for each of `parameters.all`, by name."""

    parameters: Parameters
    arguments: dict[str, Schema]
    result: Schema
    # Of each item, if it is known to be a generator.
    item: Schema | None
    definitions: dict[str, Schema]

    def of_argument(self, key: int | str) -> Schema:
        """By position or keyword."""
        parameter = self.parameters.at(key)
        return self.arguments[parameter.name] if parameter else {}


_known: weakref.WeakKeyDictionary[Routine, Schemas] = weakref.WeakKeyDictionary()


def schemas_of(routine: Routine) -> Schemas:
    if (schemas := _known.get(routine)) is None:
        parameters, streams = routine.signature.parameters, expectations_of(routine).streams
        definitions: dict[str, Schema] = {}
        inputs, outputs = _Writer(routine.name, definitions, False), _Writer(routine.name, definitions, True)
        schemas = _known[routine] = Schemas(
            parameters,
            {each.name: inputs.write(each.converter) for each in parameters.all},
            {} if streams else outputs.write(parameters.result),
            outputs.write(parameters.item) if streams else None,
            definitions,
        )
    return schemas


def _component_name(text: str) -> str:
    """OpenAPI allows few characters there. Different texts keep different names."""
    return re.sub(r"[^A-Za-z0-9._]", lambda match: f"-{ord(match[0]):x}-", text)


class _Writer:
    def __init__(self, function: str, definitions: dict[str, Schema], is_result: bool) -> None:
        self._prefix = f"{_component_name(function)}.{'result.' if is_result else ''}"
        self._definitions = definitions
        self._is_result = is_result
        self._names: dict[Converter, str] = {}

    def write(self, converter: Converter) -> Schema:
        described = converter.describe()
        if described.kind is Kind.ALIAS:
            return self._define(described.parts[0])
        return self._define(converter) if described.kind in _RECORDS else self._inline(converter)

    def _define(self, converter: Converter) -> Schema:
        """By reference, since it may contain itself."""
        if converter not in self._names:
            name = self._prefix + _component_name(converter.text if converter.text.isidentifier() else "Alias")
            while name in self._definitions:
                name += "_"
            self._names[converter], self._definitions[name] = name, {}
            self._definitions[name] = self._inline(converter)
        return {"$ref": DEFINITIONS + self._names[converter]}

    def _inline(self, converter: Converter) -> Schema:
        described = converter.describe()
        parts = [self.write(part) for part in described.parts]
        match described.kind:
            case Kind.CLASS:
                return self._class(described.cls)
            case Kind.CHOICE:
                return _one_of(list(described.choices))
            case Kind.UNION | Kind.ALIAS:
                return {"anyOf": parts}
            case Kind.TENSOR:
                return self._tensor(described.spec) | {"description": converter.text}
            case Kind.ITEMS | Kind.STREAM:
                return {"type": "array", "items": parts[0]}
            case Kind.TUPLE:
                return _fixed(parts, len(parts))
            case Kind.DICT:
                keys = {"propertyNames": {"pattern": "^-?[0-9]+$"}} if parts[0] == _BY_KIND["int"] else {}
                return {"type": "object", "additionalProperties": parts[1], **keys}
            case Kind.MODEL | Kind.ROOT_MODEL:
                return self._model(converter, described)
        return self._record(converter.text, described) if described.kind in _RECORDS else {}

    def _class(self, cls: type) -> Schema:
        if (kind := kind_of_class(cls)) == "float" and self._is_result:
            return _FLOAT
        text_format = next(({"format": name} for base, name in _FORMATS.items() if base in cls.__mro__), {})
        return _BY_KIND.get(kind, {"description": cls.__name__}) | text_format

    def _tensor(self, spec: TensorSpec) -> Schema:
        if spec.shape is None:  # It is nested to any depth. A result may be a single element, too.
            return {} if self._is_result else {"type": "array", "items": {}}
        element = None if spec.dtype is None else _ELEMENTS.get(spec.dtype.kind)
        schema = self._class(element) if element else {}
        for size in reversed(spec.shape):
            sizes = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
            schema = {"type": "array", "items": schema, **sizes}
        return schema

    def _model(self, converter: Converter, model: Description) -> Schema:
        """pydantic knows the constraints of an argument. It has no schema for a tensor, nor for how results travel."""
        if not self._is_result:
            with contextlib.suppress(Exception):
                return _by_pydantic(model.cls, f"{self._names[converter]}.", self._definitions)
        if model.kind is Kind.ROOT_MODEL:
            return self.write(model.fields["root"])
        hidden = {name for name, field in model.cls.model_fields.items() if field.exclude and self._is_result}
        return self._record(converter.text, model, hidden) | {"additionalProperties": True}

    def _record(self, title: str, record: Description, hidden: Collection[str] = ()) -> Schema:
        fields = {name: self.write(field) for name, field in record.fields.items() if name not in hidden}
        required = [name for name in record.required if name in fields]
        named = {"type": "object", "properties": fields, "required": required, "additionalProperties": False}
        if record.kind is not Kind.NAMED_TUPLE:
            return {"title": title, **named}
        row = _fixed(list(fields.values()), len(required))
        return {"title": title, **(row if self._is_result else {"anyOf": [named, row]})}


def _by_pydantic(cls: Any, prefix: str, definitions: dict[str, Schema]) -> Schema:
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutDefaults(GenerateJsonSchema):
        """A default need not fit its field, but a validator insists that it fit its schema."""

        def default_schema(self, schema: Any) -> Schema:
            return self.generate_inner(schema["schema"])

    schema: Schema = cls.model_json_schema(True, f"{DEFINITIONS}{prefix}{{model}}", WithoutDefaults)
    definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
    return schema


def _fixed(items: list[Schema], fewest: int) -> Schema:
    return {"type": "array", **({"prefixItems": items} if items else {}), "minItems": fewest, "maxItems": len(items)}


def _one_of(values: list[Any]) -> Schema:
    are_plain = values and all(type(value) in (type(None), bool, int, str) for value in values)
    return {"enum": values} if are_plain else {}
