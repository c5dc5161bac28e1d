"""A function's annotations as JSON Schema."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import uuid
from collections.abc import Collection
from typing import Any

from packcall_server._binding import Converter, Description, Kind, TensorSpec
from packcall_server._binding.parameters import Parameter
from packcall_server._http.expectations import kind_of_class
from packcall_server._registry.served import Routine

Schema = dict[str, Any]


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


def _component_name(text: str) -> str:
    """OpenAPI allows few characters there. Different texts keep different names."""
    return re.sub(r"[^A-Za-z0-9._]", lambda match: f"-{ord(match[0]):x}-", text)


class Schemas:
    """Those of one function's arguments, or of its result. They expect to find `definitions` at `place`."""

    def __init__(self, routine: Routine, place: str, is_result: bool = False) -> None:
        self.definitions: dict[str, Schema] = {}
        self._parameters = routine.signature.parameters
        self._place = place
        self._prefix = f"{_component_name(routine.name)}.{'result.' if is_result else ''}"
        self._is_result = is_result
        self._names: dict[Converter, str] = {}

    def keywords(self) -> Schema:
        """The arguments as one object."""
        by_name, others = self._parameters.by_name, self._parameters.more_kwargs
        return {
            "type": "object",
            "properties": {name: self._with_default(each) for name, each in by_name.items()},
            "required": [name for name, each in by_name.items() if each.is_required],
            "additionalProperties": others is not None and self.write(others),
        }

    def row(self) -> Schema:
        """The arguments as one array."""
        parameters = self._parameters
        others = parameters.more_args is not None and self.write(parameters.more_args)
        named = [self.write(each.converter) for each in parameters.positional]
        return _row(named, len(parameters.required_positional)) | {"items": others}

    def write(self, converter: Converter) -> Schema:
        described = converter.describe()
        if described.kind is Kind.ALIAS:
            return self._define(described.parts[0])
        return self._define(converter) if described.kind in _RECORDS else self._inline(converter)

    def _with_default(self, parameter: Parameter) -> Schema:
        schema, default = self.write(parameter.converter), parameter.default
        # A default need not fit its annotation, but a validator insists that it fit its schema.
        if type(default) not in (bool, int, float, str) or (type(default) is float and not math.isfinite(default)):
            return schema
        is_listed = any(type(each) is type(default) and each == default for each in schema.get("enum", ()))
        return schema | {"default": default} if is_listed or schema == self._class(type(default)) else schema

    def _define(self, converter: Converter) -> Schema:
        """By reference, since it may contain itself."""
        if converter not in self._names:
            name = self._prefix + _component_name(converter.text if converter.text.isidentifier() else "Alias")
            while name in self.definitions:
                name += "_"
            self._names[converter], self.definitions[name] = name, {}
            self.definitions[name] = self._inline(converter)
        return {"$ref": self._place + self._names[converter]}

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
                return _row(parts, len(parts)) | {"maxItems": len(parts)}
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
                return _by_pydantic(model.cls, self._place, f"{self._names[converter]}.", self.definitions)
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
        row = _row(list(fields.values()), len(required)) | {"maxItems": len(fields)}
        return {"title": title, **(row if self._is_result else {"anyOf": [named, row]})}


def _by_pydantic(cls: Any, place: str, prefix: str, definitions: dict[str, Schema]) -> Schema:
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutDefaults(GenerateJsonSchema):
        """A default need not fit its field, but a validator insists that it fit its schema."""

        def default_schema(self, schema: Any) -> Schema:
            return self.generate_inner(schema["schema"])

    schema: Schema = cls.model_json_schema(True, f"{place}{prefix}{{model}}", WithoutDefaults)
    definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
    return schema


def _row(items: list[Schema], fewest: int) -> Schema:
    return {"type": "array", **({"prefixItems": items} if items else {}), "minItems": fewest}


def _one_of(values: list[Any]) -> Schema:
    are_plain = values and all(type(value) in (type(None), bool, int, str) for value in values)
    return {"enum": values} if are_plain else {}
