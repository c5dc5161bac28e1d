"""Converters for classes with named fields: TypedDict, dataclass and NamedTuple."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from packcall._values.problems import ValueProblem, quoted
from packcall_server._binding import contents
from packcall_server._binding.containers import convert_each
from packcall_server._binding.converter import Converter, Scope, WouldChange, shown, suggestion
from packcall_server._binding.description import Description, Kind


class Record(Converter):
    """A TypedDict. Its fields are added after it is built, since they may refer to it."""

    _kind = Kind.TYPED_DICT
    # What an instance travels with, for a class whose instances travel as dicts.
    sent_fields: set[str] | None = None
    # The names that its constructor takes.
    taken: frozenset[str] = frozenset()

    def __init__(self, cls: Any) -> None:
        super().__init__(cls.__name__)
        self.cls = cls
        self.fields: dict[str, Converter] = {}
        self.required: list[str] = []

    def convert(self, value: Any, scope: Scope) -> Any:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        return self._convert_fields(value, scope)

    def describe(self) -> Description:
        return Description(self._kind, self.cls, fields=self.fields, required=self.required)

    def _convert_fields(self, value: Mapping[Any, Any], scope: Scope) -> Mapping[Any, Any]:
        changes = {}
        # Known fields come first, so that a union can tell from a wrong tag that another record was meant.
        for name, converter in self.fields.items():
            if name in value and type(item := value[name]) not in converter.passes:
                try:
                    converted = converter.convert(item, scope)
                except ValueProblem as problem:
                    problem.within(name)
                    raise
                if converted is not item:
                    changes[name] = converted
        for key in value:
            if key not in self.fields:
                raise ValueProblem(f"{self.text} has no field {shown(key)}", suggestion(key, self.fields))
        for name in self.required:
            if name not in value:
                raise ValueProblem(f"missing the field {quoted(name)} of {self.text}")
        return {**value, **changes} if changes else value

    def _build(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.cls(*args, **kwargs)
        except (Exception, SystemExit) as error:
            raise self._cannot_make(error) from None

    def _cannot_make(self, error: BaseException) -> ValueProblem:
        return ValueProblem(f"cannot make a {self.text} ({type(error).__name__}: {error})")


class Dataclass(Record):
    _kind = Kind.DATACLASS

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.passes = frozenset([cls])
        self.sent_fields = {field.name for field in dataclasses.fields(cls)}
        # These travel with the rest, but the constructor sets them.
        self._derived = [field.name for field in dataclasses.fields(cls) if not field.init]
        self._is_plain = has_plain_constructor(cls) and not self._derived

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls):
            return value
        if scope.exact or not isinstance(value, Mapping):
            raise self.mismatch(value)
        fields = self._convert_fields(value, scope)
        if scope.is_result:
            return fields
        if self._is_plain or not scope.is_instance(value):
            return self._build(**{name: item for name, item in fields.items() if name not in self._derived})
        # The constructor always runs, so that nobody skips its checks. It must then give the instance that was sent.
        sent = {name: contents.meaning(item) for name, item in fields.items()}
        built = self._build(**{name: item for name, item in fields.items() if name in self.taken})
        if problem := rebuilt_differently(sent, built):
            raise problem
        return built


class NamedTuple(Record):
    _kind = Kind.NAMED_TUPLE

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


def has_plain_constructor(cls: Any) -> bool:
    """Whether it is a dataclass whose constructor does nothing but store its arguments."""
    if not dataclasses.is_dataclass(cls) or hasattr(cls, "__post_init__"):
        return False
    code = getattr(inspect.getattr_static(cls, "__init__"), "__code__", None)
    is_frozen = getattr(cls, "__dataclass_params__").frozen  # noqa: B009
    defaults = (inspect.getattr_static(cls, field.name, None) for field in dataclasses.fields(cls))
    has_setters = any(hasattr(each, "__set__") and not inspect.ismemberdescriptor(each) for each in defaults)
    # Only the generated constructor is compiled inside another function, from a string.
    is_generated = code is not None and code.co_filename == "<string>" and bool(code.co_flags & inspect.CO_NESTED)
    return is_generated and not has_setters and (is_frozen or cls.__setattr__ is object.__setattr__)


def rebuilt_differently(sent: Mapping[Any, Any], built: Any) -> ValueProblem | None:
    """`sent` has the meaning of each field of the caller's instance."""
    fields = contents.parts(built) or {}
    for name, meaning in sent.items():
        if name not in fields or contents.meaning(fields[name]) != meaning:
            what = f"the constructor of {type(built).__name__} would change the field {shown(name)} of the instance"
            return WouldChange(what, "send a dict of the constructor's arguments, or use packcall.register_type")
    return None
