"""Converters for classes with named fields: TypedDict, dataclass and NamedTuple."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packcall._values import extensions, fields
from packcall._values.problems import ValueProblem, quoted
from packcall_server._binding import contents, trees
from packcall_server._binding.containers import convert_columns, convert_each
from packcall_server._binding.converter import Converter, Preferred, Scope, WouldChange, changes_in, shown, suggestion
from packcall_server._binding.description import Kind


class Record(Converter):
    """A TypedDict. Its fields are added after it is built, since they may refer to it."""

    kind = Kind.TYPED_DICT
    is_settled = False
    # The names that its constructor takes.
    taken: frozenset[str] = frozenset()

    def __init__(self, cls: Any) -> None:
        super().__init__(cls.__name__, cls)
        self.fields: dict[str, Converter] = {}
        self.required: list[str] = []

    def finish(self) -> None:
        """Called once it has all its fields."""
        self.is_settled = all(each.is_settled for each in _all_within(self.fields.values()))

    def convert(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        return self._convert_fields(value, scope)

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        if self.kind is not Kind.TYPED_DICT or (converters := self._common_fields(values)) is None:
            return super().convert_all(values, scope)
        columns, is_changed = convert_columns(values, converters, scope)
        if not is_changed:
            return values
        changes = (zip(converters, row, strict=True) for row in zip(*columns, strict=True))
        return [value | dict(change) for value, change in zip(values, changes, strict=True)]

    def _common_fields(self, rows: Sequence[Any]) -> dict[str, Converter] | None:
        """Those that the rows have, if they are dicts that all have the same and may."""
        if not self.is_settled or set(map(type, rows)) != {dict}:
            return None
        names = set(itertools.chain.from_iterable(rows))
        are_alike = set(map(len, rows)) == {len(names)} and set(self.required) <= names <= self.fields.keys()
        return {name: each for name, each in self.fields.items() if name in names} if are_alike and names else None

    def _as_declared(self, instance: Any, scope: Scope) -> Any:
        """Of a result, pydantic sends only what the annotated class declares."""
        is_wider = scope.is_result and type(instance) is not self.cls and not extensions.registration_for(instance)
        declares = fields.is_pydantic(self.cls) and self.cls.__module__ != "pydantic.main"  # BaseModel means any.
        return fields.serialized(instance, self.cls) if is_wider and declares else instance

    def _convert_fields(self, value: Mapping[Any, Any], scope: Scope) -> Mapping[Any, Any]:
        # Known fields come first, so that a union can tell from a wrong tag that another record was meant.
        doubtful = {
            name: value[name]
            for name, converter in self.fields.items()
            if name in value and type(value[name]) not in converter.passes
        }
        changes = changes_in(doubtful.items(), map(self.fields.__getitem__, doubtful), scope) if doubtful else {}
        for key in value:
            if key not in self.fields:
                raise ValueProblem(f"{self.text} has no field {shown(key)}", suggestion(key, self.fields))
        for name in self.required:
            if name not in value:
                raise ValueProblem(f"missing the field {quoted(name)} of {self.text}")
        if changes and type(value) is fields.Fields:
            return fields.marked(value | changes, value.unset)
        return {**value, **changes} if changes else value

    def _build(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.cls(*args, **kwargs)
        except (Exception, SystemExit) as error:
            raise ValueProblem(f"cannot make a {self.text} ({type(error).__name__}: {error})") from None


class Dataclass(Record):
    kind = Kind.DATACLASS
    sent_fields: set[str]

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.sent_fields = {field.name for field in dataclasses.fields(cls)}
        # These travel with the rest, but the constructor sets them.
        self._derived = [field.name for field in dataclasses.fields(cls) if not field.init]
        self._is_plain = fields.plain_names(cls) is not None
        self._is_pydantic = fields.is_pydantic(cls)

    def finish(self) -> None:
        super().finish()
        if self.is_settled and not self._with_models:
            self.passes = frozenset([self.cls])

    @functools.cached_property
    def _with_models(self) -> dict[str, Converter]:
        """The fields that may hold a model, which is sent as its annotation declares it."""
        return {
            name: Preferred(converter)
            for name, converter in self.fields.items()
            if name in self.sent_fields and any(fields.is_pydantic(each.cls) for each in _all_within([converter]))
        }

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls):
            if not (scope.is_result and self._with_models) or self._is_pydantic:
                return self._as_declared(value, scope)
            own = [(name, getattr(value, name)) for name in self._with_models]
            changes = changes_in(own, self._with_models.values(), scope)
            return trees.rebuild(value, changes) if changes else value
        if scope.exact or not isinstance(value, Mapping):
            raise self.mismatch(value)
        if self._is_pydantic:
            with scope.for_pydantic():
                given = self._convert_fields(value, scope)
        else:
            given = self._convert_fields(value, scope)
        if scope.is_result:
            return given
        if self._is_plain or type(value) is not fields.Fields:
            return self._build(**{name: item for name, item in given.items() if name not in self._derived})
        # The constructor always runs, so that nobody skips its checks. It must then give the instance that was sent.
        sent = meanings(given)
        built = self._build(**{name: item for name, item in given.items() if name in self.taken})
        if problem := rebuilt_differently(given, sent, built):
            raise problem
        return built

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        converters = self._common_fields(values) if self._is_plain and not (scope.exact or scope.is_result) else None
        in_order = getattr(self.cls, "__match_args__", ())
        if converters is None or tuple(converters) != in_order or converters.keys() != self.taken:
            return super().convert_all(values, scope)
        return list(map(self.cls, *convert_columns(values, converters, scope)[0]))


class NamedTuple(Record):
    kind = Kind.NAMED_TUPLE

    def convert(self, value: Any, scope: Scope) -> Any:
        is_instance = isinstance(value, self.cls)
        if (scope.exact and not is_instance) or not isinstance(value, (list, tuple, Mapping)):
            raise self.mismatch(value)
        if isinstance(value, Mapping):
            return self._build(**self._convert_fields(value, scope))
        if not len(self.required) <= len(value) <= len(self.fields):
            what = f"expected {self.text}({', '.join(self.fields)}), got a {type(value).__name__} of {len(value)}"
            raise ValueProblem(what)
        items = convert_each(value, self.fields.values(), scope)
        return value if is_instance and items is value else self._build(*items)


def meanings(given: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: contents.meaning(item) for name, item in given.items()}


def rebuilt_differently(given: Mapping[Any, Any], sent: Mapping[Any, Any], built: Any) -> ValueProblem | None:
    """`given` is the caller's instance, or a result that pydantic serialized. `sent` is what it meant on arrival."""
    own = trees.children(built) or {}
    for name, meaning in sent.items():
        if name in own and contents.meaning(own[name]) == meaning:
            continue
        # Only its classes tell a serialized field from an instance's own, which a validator has now decoded twice.
        if fields.is_pydantic(type(built)) and (name not in own or _classes(own[name]) != _classes(given.get(name))):
            again = trees.children(fields.serialized(built, type(built))) or {}
            if name in again and contents.meaning(again[name]) == meaning:
                continue
        what = f"the constructor of {type(built).__name__} would change the field {shown(name)} of the instance"
        return WouldChange(what, "send a dict of the constructor's arguments, or use packcall.register_type")
    return None


def _all_within(converters: Iterable[Converter]) -> set[Converter]:
    found, pending = set(), list(converters)
    while pending:
        if (each := pending.pop().describe()) not in found:
            found.add(each)
            pending += (*each.parts, *each.fields.values())
    return found


def _classes(value: Any) -> list[type]:
    return list(map(type, trees.leaves(value)))
