"""The types in a listing, for programs: what a caller may send for each parameter, and what it gets back."""

from __future__ import annotations

import collections
import collections.abc as abc
import enum
import os
import pathlib

from packcall._values.engine import Engine
from packcall.v1 import service_pb2 as pb
from packcall.v1.value_pb2 import Value
from packcall_server._binding import arrays, compiler, containers, records, scalars, unions
from packcall_server._binding import standard_types as everyday
from packcall_server._binding.converter import Converter, Preferred
from packcall_server._binding.parameters import sendable
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.served import Routine, Served

# Protobuf parses 100 nested messages.
_MAX_DEPTH = 30
_COLLECTIONS: dict[type, str] = {list: "list", tuple: "tuple of", abc.Iterable: "iterable"}
_NAMED_OTHERWISE = {type(None): "None", os.PathLike: "Path", pathlib.PurePath: "Path", Engine: "Engine"}


class ListedTypes:
    """Serves one function or class, and describes each of its records once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: set[str] = set()
        self._new_records: list[records.Record] = []

    def add_to(self, info: pb.FunctionInfo, routine: Routine, served: Served | None = None) -> None:
        parameters = routine.signature._parameters()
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

        def of(kind: str, *parts: Converter) -> pb.Type:
            return pb.Type(kind=kind, parts=[self._type(part, (*outer, converter)) for part in parts])

        cls = getattr(converter, "cls", None) or getattr(converter, "_cls", None)
        if cls is not None and (served := self._catalog.class_of(cls)):
            return pb.Type(kind="object", name=served.name)
        match converter:
            case compiler.Deferred():
                return of("union", converter.target)
            case Preferred():
                return of("union", converter._inner)
            case unions.Union():
                return of("union", *converter._members)
            case containers.Items():
                is_collection = converter._takes_lists and cls is not abc.Iterable
                kind = _COLLECTIONS.get(converter._cls)
                return of(kind or ("sequence" if is_collection else "iterator"), converter._item)
            case containers.FixedTuple():
                return of("tuple", *converter._items)
            case containers.Members():
                return of("frozenset" if cls is frozenset else "set", converter._item)
            case containers.Entries():
                return of("dict", converter._key, converter._item)
            case containers.Rebuilt():
                return pb.Type() if cls is collections.deque else of("union", converter._plain)
            case records.NamedTuple():
                return of("tuple", *converter.fields.values())
            case records.Record():
                is_root = getattr(converter, "_is_root", False)
                return of("union", *converter.fields.values()) if is_root else self._reference(converter)
            case scalars.Choice():
                return _literal("literal", [plain for _, plain in converter._choices])
            case scalars.Member():
                is_flag = issubclass(converter._cls, enum.Flag)
                return pb.Type(kind="enum") if is_flag else _literal("enum", [each.value for each in converter._cls])
            case scalars.NumpyScalar():
                only = converter._elements.only
                return pb.Type(kind="" if only is None else arrays.python_kind(only).__name__)
            case scalars.DTypeName():
                return of("dtype")
            case scalars.EngineName():
                return of("Engine")
            case scalars.Function():
                return of("function")
            case scalars.Number() | scalars.Instance() | everyday.Made():
                return pb.Type(kind=_kind_of_class(converter._cls))
        spec = converter.tensor_spec()
        dtype = "" if spec is None or spec.dtype is None or spec.dtype.kind == "O" else spec.dtype.name
        return pb.Type() if spec is None else pb.Type(kind="tensor", name=dtype)

    def _reference(self, record: records.Record) -> pb.Type:
        if (name := _full_name(record.cls)) not in self._known:
            self._known.add(name)
            self._new_records.append(record)
        return pb.Type(kind="record", name=name)

    def _record(self, record: records.Record) -> pb.RecordInfo:
        fields = [
            pb.RecordField(name=sendable(name), type=self._type(field), is_optional=name not in record.required)
            for name, field in record.fields.items()
        ]
        return pb.RecordInfo(name=_full_name(record.cls), fields=fields, is_class=record.sent_fields is not None)


def _full_name(cls: type) -> str:
    return sendable(f"{cls.__module__}.{cls.__qualname__}")


def _kind_of_class(cls: type) -> str:
    if issubclass(cls, pathlib.PurePath) or cls in _NAMED_OTHERWISE:
        return _NAMED_OTHERWISE.get(cls, "Path")
    package = str(cls.__module__).partition(".")[0]
    return sendable(cls.__name__ if package == "builtins" else f"{package}.{cls.__name__}")


def _literal(kind: str, choices: list[object]) -> pb.Type:
    """With no values, if any of them is more than a Literal can hold."""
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
            return pb.Type(kind=kind)
    return pb.Type(kind=kind, values=values)
