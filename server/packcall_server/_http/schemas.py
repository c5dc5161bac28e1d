"""A function's annotations as JSON Schema. No other part of HTTP looks inside a converter.

Beside the standard keywords, `x-python` names the kind of value that JSON has to stand in for, such as a tensor.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import os
import pathlib
import re
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from packcall._values.engine import Engine
from packcall_server._binding import arrays, compiler, containers, models, records, scalars, tensors, unions
from packcall_server._binding import standard_types as everyday
from packcall_server._binding.converter import Converter, Preferred
from packcall_server._binding.parameters import Parameters
from packcall_server._registry.served import Routine

Schema = dict[str, Any]

KIND = "x-python"
DEFINITIONS = "#/components/schemas/"


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


_NUMBER: Schema = {"type": "number"}
_BASE64: Schema = {"type": "string", "contentEncoding": "base64"}
_BYTES = {**_object(base64=_BASE64), KIND: "bytes"}
_IMAGE = {**_object(base64=_BASE64), KIND: "image"}
_NOT_FINITE: Schema = {"enum": ["NaN", "Infinity", "-Infinity"]}
_BY_CLASS: dict[type, Schema] = {
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: _NUMBER,
    complex: {**_object(real=_NUMBER, imag=_NUMBER), KIND: "complex"},
    str: {"type": "string"},
    bytes: _BYTES,
    bytearray: _BYTES,
    np.dtype: {"type": "string", "examples": ["float32"]},
    Engine: {"type": "string", "examples": ["cpu:0"]},
    os.PathLike: {"type": "string"},
    pathlib.PurePath: {"type": "string"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
    datetime.timedelta: {"type": "string", "format": "duration", KIND: "timedelta"},
    decimal.Decimal: {"type": "string", "format": "decimal"},
    uuid.UUID: {"type": "string", "format": "uuid"},
}


@dataclass(frozen=True)
class Schemas:
    """Those of one function. `arguments` has one for each of `parameters.all`, by name."""

    parameters: Parameters
    arguments: dict[str, Schema]
    result: Schema
    # Of each item, if it is known to be a generator.
    item: Schema | None
    definitions: dict[str, Schema]
    argument_kinds: frozenset[str]

    def choices(self, schema: Schema | bool) -> list[Schema]:
        """The members of a union, or the schema alone, with references followed."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        while "$ref" in schema:
            schema = self.definitions[schema["$ref"].removeprefix(DEFINITIONS)]
        return [each for member in schema["anyOf"] for each in self.choices(member)] if "anyOf" in schema else [schema]

    def of_argument(self, key: int | str) -> Schema:
        """By position or keyword. Binding refuses an argument that has no parameter, so that one may be anything."""
        parameter = self.parameters.at(key)
        return self.arguments[parameter.name] if parameter else {}


_known: weakref.WeakKeyDictionary[Routine, Schemas] = weakref.WeakKeyDictionary()


def schemas_of(routine: Routine) -> Schemas:
    if (schemas := _known.get(routine)) is None:
        parameters = routine.signature._parameters()
        definitions: dict[str, Schema] = {}
        inputs, outputs = _Writer(routine.name, definitions, False), _Writer(routine.name, definitions, True)
        result = parameters.result
        streams = routine.is_generator or (isinstance(result, containers.Items) and not result._takes_lists)
        schemas = _known[routine] = Schemas(
            parameters,
            {each.name: inputs.write(each.converter) for each in parameters.all},
            {} if streams else outputs.write(result),
            outputs.write(parameters.item) if streams else None,
            definitions,
            frozenset(inputs.kinds),
        )
    return schemas


def _component_name(text: str) -> str:
    """OpenAPI allows few characters there. Different texts keep different names."""
    return re.sub(r"[^A-Za-z0-9._]", lambda match: f"-{ord(match[0]):x}-", text)


class _Writer:
    def __init__(self, function: str, definitions: dict[str, Schema], is_result: bool) -> None:
        self.kinds: set[str] = set()
        self._prefix = f"{_component_name(function)}.{'result.' if is_result else ''}"
        self._definitions = definitions
        self._is_result = is_result
        self._names: dict[int, str] = {}

    def write(self, converter: Converter) -> Schema:
        if isinstance(converter, compiler.Deferred):
            return self._define(converter.target) if not converter.target.accepts_anything else {}
        return self._define(converter) if isinstance(converter, records.Record) else self._inline(converter)

    def _define(self, converter: Converter) -> Schema:
        """By reference, since it may contain itself."""
        if id(converter) not in self._names:
            name = self._prefix + _component_name(converter.text if converter.text.isidentifier() else "Alias")
            while name in self._definitions:
                name += "_"
            self._names[id(converter)], self._definitions[name] = name, {}
            self._definitions[name] = self._inline(converter)
        return {"$ref": DEFINITIONS + self._names[id(converter)]}

    def _inline(self, converter: Converter) -> Schema:
        schema = self._schema(converter)
        if KIND in schema:
            self.kinds.add(schema[KIND])
        return schema

    def _schema(self, converter: Converter) -> Schema:
        match converter:
            case Preferred():
                return self.write(converter._inner)
            case scalars.Number() | scalars.Instance() | everyday.Made():
                return self._class(converter._cls)
            case scalars.NumpyScalar():
                return self._element(converter._elements)
            case scalars.DTypeName():
                return _BY_CLASS[np.dtype]
            case scalars.EngineName():
                return _BY_CLASS[Engine]
            case scalars.Choice():
                return _one_of([plain for _, plain in converter._choices])
            case scalars.Member():
                return _one_of([member.value for member in converter._cls])
            case unions.Union():
                return {"anyOf": [self.write(member) for member in converter._members]}
            case tensors.NumpyTensor():
                return self._tensor(converter.text, converter._shape, converter._elements)
            case containers.Items() | containers.Members():
                return {"type": "array", "items": self.write(converter._item)}
            case containers.FixedTuple():
                return _fixed([self.write(item) for item in converter._items], len(converter._items))
            case containers.Entries():
                schema = {"type": "object", "additionalProperties": self.write(converter._item)}
                has_int_keys = converter._key.passes == {int}
                return (
                    schema | {"propertyNames": {"pattern": "^-?[0-9]+$"}, KIND: "int keys"} if has_int_keys else schema
                )
            case containers.Rebuilt():
                return self.write(converter._plain)
            case models.Model():
                return self._model(converter)
            case records.Record():
                return self._record(converter)
        return {} if converter.tensor_spec() is None else self._tensor(converter.text, None, arrays.Elements())

    def _class(self, cls: type) -> Schema:
        if cls is float and self._is_result:
            return {"anyOf": [_NUMBER, _NOT_FINITE]}
        if any(f"{base.__module__}.{base.__name__}" == "PIL.Image.Image" for base in cls.__mro__):
            return _IMAGE
        known = (schema for base, schema in _BY_CLASS.items() if base in cls.__mro__)
        return _BY_CLASS.get(cls) or next(known, {"description": cls.__name__})

    def _element(self, elements: arrays.Elements) -> Schema:
        kind = arrays.python_kind(elements.only) if elements.only is not None else None
        return self._class(kind) if kind in (bool, int, float, str) else {}

    def _tensor(self, text: str, shape: tensors.Shape | None, elements: arrays.Elements) -> Schema:
        # With no shape it is nested to any depth. A result may be a single element, too.
        schema: Schema = {} if self._is_result else {"type": "array", "items": {}}
        if shape is not None:
            schema = self._element(elements)
            for size in reversed(shape):
                sizes = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
                schema = {"type": "array", "items": schema, **sizes}
        return schema | {"description": text, KIND: "tensor"}

    def _model(self, model: models.Model) -> Schema:
        """pydantic knows the constraints of an argument. It has no schema for a tensor, nor for how results travel."""
        if not self._is_result:
            with contextlib.suppress(Exception):
                return _by_pydantic(model.cls, f"{self._names[id(model)]}.", self._definitions)
        if model._is_root:
            return self.write(model.fields["root"])
        return self._record(model) | {"additionalProperties": True}

    def _record(self, record: records.Record) -> Schema:
        fields = {name: self.write(field) for name, field in record.fields.items()}
        named = {"type": "object", "properties": fields, "required": record.required, "additionalProperties": False}
        if not isinstance(record, records.NamedTuple):
            return {"title": record.text, **named}
        row = _fixed(list(fields.values()), len(record.required))
        return {"title": record.text, **(row if self._is_result else {"anyOf": [named, row]})}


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
