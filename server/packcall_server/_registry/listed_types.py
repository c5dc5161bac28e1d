"""The types in a listing, for programs: what a caller may send for each parameter, and what it gets back."""

from __future__ import annotations

import collections.abc as abc
import enum
import os
import pathlib

import numpy as np

from packcall._values.engine import Engine
from packcall.v1 import service_pb2 as pb
from packcall.v1.value_pb2 import Value
from packcall_server._binding import Converter, Description, Kind, arrays
from packcall_server._binding.parameters import sendable
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.served import Routine, Served

# Protobuf parses 100 nested messages.
_MAX_DEPTH = 30
_COLLECTIONS = {list: "list", tuple: "tuple of", frozenset: "frozenset"}
_NAMED_OTHERWISE = {type(None): "None", os.PathLike: "Path", np.dtype: "dtype", Engine: "Engine"}


class ListedTypes:
    """Serves one function or class, and describes each of its records once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: set[str] = set()
        self._new_records: list[Description] = []

    def add_to(self, info: pb.FunctionInfo, routine: Routine, served: Served | None = None) -> None:
        parameters = routine.signature.parameters
        for message, parameter in zip(info.parameters, parameters.all, strict=True):
            message.type.CopyFrom(self._type(parameter.converter))
        if served is not None and served.is_class:
            info.is_class = True
            info.result.CopyFrom(pb.Type(kind="object", name=served.name))
            for name, method in served.methods.items():
                info.methods.append(method.signature.describe())
                info.methods[-1].name = name
                self.add_to(info.methods[-1], method)
        elif routine.is_generator:
            info.result.CopyFrom(pb.Type(kind="iterator", parts=[self._type(parameters.item)]))
        else:
            info.result.CopyFrom(self._type(parameters.result))
        while self._new_records:
            info.records.append(self._record(self._new_records.pop()))

    def _type(self, converter: Converter, outer: tuple[Converter, ...] = ()) -> pb.Type:
        if converter in outer or len(outer) > _MAX_DEPTH:
            return pb.Type()

        described = converter.describe()
        cls = described.cls

        def of(kind: str, names: abc.Iterable[str] = ()) -> pb.Type:
            parts = [self._type(part, (*outer, converter)) for part in described.parts or described.fields.values()]
            return pb.Type(kind=kind, parts=parts, values=_constants(names))

        if cls is not None and (served := self._catalog.class_of(cls)):
            return pb.Type(kind="object", name=served.name)
        match described.kind:
            case Kind.UNION | Kind.ALIAS | Kind.ROOT_MODEL:
                return of("union")
            case Kind.ITEMS:
                return of(_COLLECTIONS.get(cls, "set" if issubclass(cls, abc.Set) else "sequence"))
            case Kind.STREAM:
                return of("iterable" if cls is abc.Iterable else "iterator")
            case Kind.TUPLE | Kind.NAMED_TUPLE:
                return of("tuple", described.fields)
            case Kind.DICT:
                return of("dict")
            case Kind.FUNCTION:
                return of("function")
            case Kind.TYPED_DICT | Kind.DATACLASS | Kind.MODEL:
                return self._reference(described)
            case Kind.CHOICE if cls is None:
                return pb.Type(kind="literal", values=_constants(described.choices))
            case Kind.CHOICE:
                return pb.Type(kind="enum", values=_constants(() if issubclass(cls, enum.Flag) else described.choices))
            case Kind.CLASS:
                return pb.Type(kind=_kind_of_class(cls))
            case Kind.TENSOR:
                dtype = described.spec.dtype
                return pb.Type(kind="tensor", name="" if dtype is None or dtype.kind == "O" else dtype.name)
        return pb.Type()

    def _reference(self, record: Description) -> pb.Type:
        if (name := _full_name(record.cls)) not in self._known:
            self._known.add(name)
            self._new_records.append(record)
        return pb.Type(kind="record", name=name)

    def _record(self, record: Description) -> pb.RecordInfo:
        fields = [
            pb.RecordField(
                name=sendable(name),
                type=self._type(field),
                is_optional=name not in record.required,
                aliases=[pb.FieldAlias(steps=_constants(path)) for path in record.aliases.get(name, ())],
                result_name=record.result_names.get(name),
            )
            for name, field in record.fields.items()
        ]
        return pb.RecordInfo(name=_full_name(record.cls), fields=fields, is_class=record.kind is not Kind.TYPED_DICT)


def _full_name(cls: type) -> str:
    return sendable(f"{cls.__module__}.{cls.__qualname__}")


def _kind_of_class(cls: type) -> str:
    if issubclass(cls, pathlib.PurePath) or cls in _NAMED_OTHERWISE:
        return _NAMED_OTHERWISE.get(cls, "Path")
    if issubclass(cls, np.generic):
        only = arrays.Elements([cls]).only
        return "" if only is None else arrays.python_kind(only).__name__
    package = str(cls.__module__).partition(".")[0]
    return sendable(cls.__name__ if package == "builtins" else f"{package}.{cls.__name__}")


def _constants(choices: abc.Iterable[object]) -> list[Value]:
    """Empty, if any of them is more than a Literal can hold."""
    values = []
    for choice in choices:
        if choice is None:
            values.append(Value(none={}))
        elif isinstance(choice, bool):
            values.append(Value(boolean=choice))
        elif isinstance(choice, int) and choice.bit_length() < 64:
            values.append(Value(int64=choice))
        elif isinstance(choice, str) and sendable(choice) == choice:
            values.append(Value(text=choice))
        else:
            return []
    return values
