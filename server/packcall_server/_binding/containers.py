"""Converters for lists, tuples, sets and dicts."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packcall._values.problems import ValueProblem
from packcall_server._binding import trees
from packcall_server._binding.converter import Converter, Scope, shown
from packcall_server._binding.description import Description, Kind

_MANY = 16


def convert_each(items: Sequence[Any], converters: Iterable[Converter], scope: Scope) -> Sequence[Any]:
    """Return `items` itself if none was converted, and otherwise a new list."""
    copy: list[Any] | None = None
    index = 0
    try:
        for index, (item, converter) in enumerate(zip(items, converters, strict=False)):
            if type(item) not in converter.passes and (converted := converter.convert(item, scope)) is not item:
                if copy is None:
                    copy = list(items)
                copy[index] = converted
    except ValueProblem as problem:
        problem.within(index)
        raise
    return items if copy is None else copy


def convert_columns(
    rows: Sequence[Any], converters: Mapping[Any, Converter], scope: Scope
) -> tuple[list[Sequence[Any]], bool]:
    """The column of each key or index, and whether any was converted."""
    given = [list(map(operator.itemgetter(name), rows)) for name in converters]
    columns = [each.convert_all(column, scope) for each, column in zip(converters.values(), given, strict=True)]
    return columns, any(map(operator.is_not, columns, given))


def _convert_many(items: Sequence[Any], converter: Converter, scope: Scope) -> Sequence[Any]:
    if len(items) >= _MANY and not scope.one_by_one:
        sizes = scope.sizes
        try:
            return converter.convert_all(items, scope)
        except ValueProblem:
            scope.one_by_one, scope.sizes = True, sizes
    return items if _all_pass(items, converter) else convert_each(items, itertools.repeat(converter), scope)


def _all_pass(items: Iterable[Any], converter: Converter) -> bool:
    return converter.accepts_anything or converter.passes.issuperset(map(type, items))


class Items(Converter):
    """list[T], tuple[T, ...], or an abstract collection of T. Lists and tuples stand for each other."""

    def __init__(self, text: str, cls: type, item: Converter) -> None:
        super().__init__(text)
        self._cls = cls
        self._item = item

    def convert(self, value: Any, scope: Scope) -> Any:
        is_instance = isinstance(value, self._cls)
        if is_instance and isinstance(value, (set, frozenset)):
            return Members(self.text, type(value), self._item).convert(value, scope)
        if not isinstance(value, (list, tuple)):
            # Looking inside any other iterable could use it up. A str in place of a list of them is a mistake.
            if is_instance and not isinstance(value, (str, bytes)):
                return value
            raise self.mismatch(value)
        if not is_instance and scope.exact:
            raise self.mismatch(value)
        items = _convert_many(value, self._item, scope)
        if is_instance and items is value:
            return value
        return tuple(items) if self._cls is tuple or (is_instance and isinstance(value, tuple)) else list(items)

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        cls = tuple if self._cls is tuple else list
        if set(map(type, values)) != {cls} or not issubclass(cls, self._cls):
            return super().convert_all(values, scope)
        items = list(itertools.chain.from_iterable(values))
        if (converted := self._item.convert_all(items, scope)) is items:
            return values
        each = iter(converted)
        return [cls(itertools.islice(each, len(row))) for row in values]

    def describe(self) -> Description:
        return Description(Kind.ITEMS, self._cls, [self._item])


class FixedTuple(Converter):
    def __init__(self, text: str, items: Sequence[Converter]) -> None:
        super().__init__(text)
        self._items = items

    def convert(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, tuple if scope.exact else (list, tuple)):
            raise self.mismatch(value)
        if len(value) != len(self._items):
            raise ValueProblem(f"expected {self.text}, got a {type(value).__name__} of {len(value)}")
        items = convert_each(value, self._items, scope)
        return items if isinstance(items, tuple) else tuple(items)

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        if set(map(type, values)) != {tuple} or set(map(len, values)) != {len(self._items)}:
            return super().convert_all(values, scope)
        columns, is_changed = convert_columns(values, dict(enumerate(self._items)), scope)
        return list(zip(*columns, strict=True)) if is_changed else values

    def describe(self) -> Description:
        return Description(Kind.TUPLE, parts=self._items)


class Entries(Converter):
    """dict[K, V] or Mapping[K, V]."""

    def __init__(self, text: str, key: Converter, item: Converter) -> None:
        super().__init__(text)
        self._key = key
        self._item = item

    def convert(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        if _all_pass(value, self._key) and _all_pass(value.values(), self._item):
            return value
        copy, changed = {}, False
        for key, item in value.items():
            new_key = key if type(key) in self._key.passes else self._convert_key(key, scope)
            if new_key in copy:
                raise ValueProblem(f"the key {shown(key)} equals another as {self._key.text}")
            try:
                copy[new_key] = new_item = self._item.convert(item, scope)
            except ValueProblem as problem:
                problem.within(key)
                raise
            changed = changed or new_key is not key or new_item is not item
        if not changed:
            return value
        keeps_class = type(value) is not dict and _all_pass(value, self._key)
        return trees.rebuild(value, copy) if keeps_class else copy  # A state_dict has an attribute too.

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        if set(map(type, values)) != {dict} or not _all_pass(itertools.chain.from_iterable(values), self._key):
            return super().convert_all(values, scope)
        if self._item.accepts_anything:
            return values
        items = list(itertools.chain.from_iterable(map(dict.values, values)))
        if (converted := self._item.convert_all(items, scope)) is items:
            return values
        each = iter(converted)
        return [dict(zip(row, each, strict=False)) for row in values]

    def _convert_key(self, key: Any, scope: Scope) -> Any:
        try:
            converted = self._key.convert(key, scope)
            hash(converted)
        except (ValueProblem, TypeError):
            raise ValueProblem(f"expected keys of {self._key.text}, got the key {shown(key)}") from None
        return converted

    def describe(self) -> Description:
        return Description(Kind.DICT, dict, [self._key, self._item])


class Members(Items):
    """set[T], frozenset[T] or an abstract set of T. Sets of both kinds, lists and tuples stand for each other."""

    def convert(self, value: Any, scope: Scope) -> Any:
        is_instance = isinstance(value, self._cls)
        if not is_instance and (scope.exact or not isinstance(value, (list, tuple, set, frozenset))):
            raise self.mismatch(value)
        if is_instance and _all_pass(value, self._item):
            return value
        given = list(value)
        items = convert_each(given, itertools.repeat(self._item), scope)
        if is_instance and items is given:
            return value
        if scope.is_result and isinstance(value, (list, tuple)):
            return items
        try:
            return frozenset(items) if self._cls is frozenset else set(items)
        except TypeError as error:
            raise ValueProblem(f"cannot make a {self.text} ({error})") from None


class Rebuilt(Converter):
    """A class that travels as a plainer one, such as an OrderedDict or a deque."""

    def __init__(self, text: str, cls: type, plain: Converter) -> None:
        super().__init__(text)
        self._cls = cls
        self._plain = plain

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self._cls):
            return self._plain.convert(value, scope) if isinstance(value, dict) else value
        if scope.exact:
            raise self.mismatch(value)
        try:
            plain = self._plain.convert(value, scope)
            return plain if scope.is_result else self._cls(plain)
        except TypeError as error:
            raise ValueProblem(f"cannot make a {self.text} ({error})") from None

    def describe(self) -> Description:
        return dataclasses.replace(self._plain.describe(), cls=self._cls)
