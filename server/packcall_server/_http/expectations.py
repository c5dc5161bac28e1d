"""What a function's parameters expect, and what it gives, from its annotations."""

from __future__ import annotations

import collections.abc as abc
import weakref
from typing import TypeVar

from packcall_server._binding import Converter, Kind
from packcall_server._formats.expected import ANYTHING, KINDS_OF_CLASSES, Expected, Option, record
from packcall_server._registry.served import Routine

T = TypeVar("T")

_KINDS = {
    Kind.CHOICE: "choice",
    Kind.TENSOR: "tensor",
    Kind.ITEMS: "list",
    Kind.STREAM: "list",
    Kind.TUPLE: "tuple",
    Kind.NAMED_TUPLE: "tuple",
    Kind.DICT: "dict",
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
        if described.kind in (Kind.TYPED_DICT, Kind.DATACLASS, Kind.MODEL):
            return [record(fields, described.aliases, described.result_names)]
        is_text = described.spec.dtype is not None and described.spec.dtype.kind == "O"
        return [Option(_KINDS.get(described.kind, "any"), parts, fields, described.choices, is_text)]


def kind_of_class(cls: type) -> str:
    names = (
        f"{str(base.__module__).partition('.')[0]}.{base.__name__}".removeprefix("builtins.") for base in cls.__mro__
    )
    return next(filter(None, map(KINDS_OF_CLASSES.get, names)), "other")


def once_for_each(make: abc.Callable[[Routine], T]) -> abc.Callable[[Routine], T]:
    """Keep what it makes of a routine for as long as that lives."""
    known: weakref.WeakKeyDictionary[Routine, T] = weakref.WeakKeyDictionary()
    return lambda routine: known.get(routine) or known.setdefault(routine, make(routine))


expectations_of = once_for_each(Expectations)
