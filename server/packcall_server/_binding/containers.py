"""Converters for lists, tuples, sets and dicts."""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from packcall._values.problems import ValueProblem
from packcall_server._binding import trees
from packcall_server._binding.converter import Converter, Scope, changes_in, shown
from packcall_server._binding.description import Kind

_MANY = 16
_PLAIN = (list, tuple, set, frozenset)


def convert_each(items: Sequence[Any], converters: Iterable[Converter], scope: Scope) -> Sequence[Any]:
    """Return `items` itself if none was converted, and otherwise a new list."""
    changes = changes_in(enumerate(items), converters, scope)
    return list(map(changes.get, itertools.count(), items)) if changes else items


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
    return items if converter.passes_all(items) else convert_each(items, itertools.repeat(converter), scope)


class Items(Converter):
    """list[T], tuple[T, ...], set[T], deque[T], or an abstract collection of T.

    A list or tuple stands for any of them, and each kind of set for the other.
    """

    kind = Kind.ITEMS

    def __init__(self, text: str, cls: type, item: Converter) -> None:
        super().__init__(text, cls, [item])
        is_set = issubclass(cls, Set)
        self._item = item
        self._sources = _PLAIN if is_set else (list, tuple)
        self._concrete: type = cls if not inspect.isabstract(cls) else set if is_set else list

    def convert(self, value: Any, scope: Scope) -> Any:
        is_instance = isinstance(value, self.cls)
        if not is_instance and (scope.exact or not isinstance(value, self._sources)):
            raise self.mismatch(value)
        if not isinstance(value, _PLAIN):
            if self.cls is Set and scope.is_result:  # Such as a dict's keys.
                return self.convert(set(value), scope)
            if isinstance(value, (str, bytes)):  # In place of a list of them, it is a mistake.
                raise self.mismatch(value)
            return value  # Looking inside any other iterable could use it up.
        given = value if isinstance(value, (list, tuple)) else list(value)
        items = _convert_many(given, self._item, scope)
        if is_instance and items is given:
            return value
        cls = next(each for each in _PLAIN if isinstance(value, each)) if is_instance else self._concrete
        if scope.is_result and given is value and not issubclass(cls, tuple):
            return list(items)  # A row travels as one, with its order and its repeats.
        try:
            return cls(items)
        except TypeError as error:
            raise ValueProblem(f"cannot make a {self.text} ({error})") from None

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        cls = tuple if self.cls is tuple else list
        if set(map(type, values)) != {cls} or not issubclass(cls, self.cls):
            return super().convert_all(values, scope)
        items = list(itertools.chain.from_iterable(values))
        if (converted := self._item.convert_all(items, scope)) is items:
            return values
        each = iter(converted)
        return [cls(itertools.islice(each, len(row))) for row in values]


class FixedTuple(Converter):
    kind = Kind.TUPLE

    def convert(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, tuple if scope.exact else (list, tuple)):
            raise self.mismatch(value)
        if len(value) != len(self.parts):
            raise ValueProblem(f"expected {self.text}, got a {type(value).__name__} of {len(value)}")
        items = convert_each(value, self.parts, scope)
        return items if isinstance(items, tuple) else tuple(items)

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        if set(map(type, values)) != {tuple} or set(map(len, values)) != {len(self.parts)}:
            return super().convert_all(values, scope)
        columns, is_changed = convert_columns(values, dict(enumerate(self.parts)), scope)
        return list(zip(*columns, strict=True)) if is_changed else values


class Entries(Converter):
    """A dict, OrderedDict or Counter, from `parts[0]` to `parts[1]`. Any Mapping passes for a dict."""

    kind = Kind.DICT

    def convert(self, value: Any, scope: Scope) -> Any:
        wanted = Mapping if self.cls is dict else self.cls
        if not isinstance(value, wanted if scope.exact else Mapping):
            raise self.mismatch(value)
        key, item = self.parts
        keys = {} if key.passes_all(value) else self._convert_keys(value, scope)
        changes = {} if item.passes_all(value.values()) else changes_in(value.items(), itertools.repeat(item), scope)
        if keys:
            value = {new: changes.get(old, value[old]) for new, old in keys.items()}
        elif changes:
            value = trees.rebuild(value, {**value, **changes})  # A state_dict has an attribute too.
        return value if scope.is_result or isinstance(value, wanted) else self.cls(value)

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        key, item = self.parts
        are_plain = self.cls is dict and set(map(type, values)) == {dict}
        if not are_plain or not key.passes_all(itertools.chain.from_iterable(values)):
            return super().convert_all(values, scope)
        if item.accepts_anything:
            return values
        items = list(itertools.chain.from_iterable(map(dict.values, values)))
        if (converted := item.convert_all(items, scope)) is items:
            return values
        each = iter(converted)
        return [dict(zip(row, each, strict=False)) for row in values]

    def _convert_keys(self, value: Mapping[Any, Any], scope: Scope) -> dict[Any, Any]:
        """Each key, by what it has become. Empty if none was converted."""
        converter = self.parts[0]
        sources: dict[Any, Any] = {}
        for key in value:
            try:
                is_taken = (converted := converter.convert(key, scope)) in sources
            except (ValueProblem, TypeError):
                raise ValueProblem(f"expected keys of {converter.text}, got the key {shown(key)}") from None
            if is_taken:
                raise ValueProblem(f"the key {shown(key)} equals another as {converter.text}")
            sources[converted] = key
        return {} if all(map(operator.is_, sources, sources.values())) else sources
