"""What a function's parameters expect, and what it gives, from its annotations."""

from __future__ import annotations

import collections.abc as abc
import functools
import weakref
from typing import Any

from packcall_server._binding import Converter, Kind
from packcall_server._formats.expected import ANYTHING, KINDS_OF_CLASSES, Expected, Option
from packcall_server._registry.served import Routine

_KINDS = {
    Kind.CHOICE: "choice",
    Kind.TENSOR: "tensor",
    Kind.ITEMS: "list",
    Kind.STREAM: "list",
    Kind.TUPLE: "tuple",
    Kind.NAMED_TUPLE: "tuple",
    Kind.DICT: "dict",
    Kind.TYPED_DICT: "record",
    Kind.DATACLASS: "record",
    Kind.MODEL: "record",
}


class Expectations:
    def __init__(self, routine: Routine) -> None:
        self.parameters = routine.signature.parameters
        self._known: dict[Converter, Expected] = {}
        result = self.parameters.result.describe()
        self.streams = routine.is_generator or (result.kind is Kind.STREAM and result.cls is not abc.Iterable)
        self.has_decimals = any(self.of(each.converter).holds_decimals for each in self.parameters.all)

    def at(self, key: int | str) -> Expected:
        """By position or keyword. Binding refuses an argument that has no parameter, so that one may be anything."""
        parameter = self.parameters.at(key)
        return self.of(parameter.converter) if parameter else ANYTHING

    def of(self, converter: Converter) -> Expected:
        return self._known.get(converter) or self._known.setdefault(
            converter, Expected(lambda: self._options(converter))
        )

    def _options(self, converter: Converter) -> list[Option]:
        described = converter.describe()
        fields = {name: self.of(each) for name, each in described.fields.items()}
        parts = [self.of(each) for each in described.parts] or list(fields.values())
        if described.kind in (Kind.UNION, Kind.ALIAS, Kind.ROOT_MODEL):
            return [option for part in parts for option in part.options]
        if described.kind is Kind.CLASS:
            return [Option(kind_of_class(described.cls))]
        if described.kind is Kind.MODEL:
            return [_model(described.cls, fields)]
        is_text = described.spec.dtype is not None and described.spec.dtype.kind == "O"
        return [Option(_KINDS.get(described.kind, "any"), parts, fields, described.choices, is_text)]


def _model(cls: Any, fields: dict[str, Expected]) -> Option:
    """A field may come under its name, under any alias that pydantic reads, or under the one that a result has."""
    paths = [([name], expected) for name, expected in fields.items()]
    for name, field in cls.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        paths += [(getattr(alias, "path", [alias]), fields[name]) for alias in aliases if alias]
    read = _by_first_step(paths)
    written = cls.model_fields.items() if cls.model_config.get("serialize_by_alias") else ()
    names = {alias: name for name, field in written if (alias := field.serialization_alias) and alias not in read}
    return Option("record", fields=read | {alias: fields[name] for alias, name in names.items()}, names=names)


def _by_first_step(paths: list[tuple[list[Any], Expected]]) -> dict[Any, Expected]:
    def inside(step: Any) -> list[Option]:
        fields = _by_first_step([(path[1:], expected) for path, expected in paths if path[0] == step])
        count = 1 + max((key for key in fields if isinstance(key, int)), default=-1)
        return [Option("tuple", [fields.get(index, ANYTHING) for index in range(count)], fields)]

    deep = {path[0]: Expected(functools.partial(inside, path[0])) for path, _ in paths if len(path) > 1}
    return deep | {path[0]: expected for path, expected in paths if len(path) == 1}


def kind_of_class(cls: type) -> str:
    names = (
        f"{str(base.__module__).partition('.')[0]}.{base.__name__}".removeprefix("builtins.") for base in cls.__mro__
    )
    return next(filter(None, map(KINDS_OF_CLASSES.get, names)), "other")


_known: weakref.WeakKeyDictionary[Routine, Expectations] = weakref.WeakKeyDictionary()


def expectations_of(routine: Routine) -> Expectations:
    return _known.get(routine) or _known.setdefault(routine, Expectations(routine))
