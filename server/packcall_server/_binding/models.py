"""The converter for pydantic's models. Pydantic validates, by its own rules."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from packcall._values.problems import ValueProblem
from packcall_server._binding import contents
from packcall_server._binding.converter import Scope
from packcall_server._binding.description import Kind
from packcall_server._binding.records import Record, rebuilt_differently

# Pydantic's names for a value of the wrong class where it has no conversion, or is told to use none.
_WRONG_CLASS = ("is_instance_of", "dataclass_exact_type")


class Model(Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.passes = frozenset([cls])
        self.sent_fields = set(cls.model_fields)
        self._is_root = cls.__pydantic_root_model__
        self._kind = Kind.ROOT_MODEL if self._is_root else Kind.MODEL
        self._knows_names = "by_name" in inspect.signature(cls.model_validate).parameters  # From pydantic 2.11.
        self._names = {field.alias or name: name for name, field in cls.model_fields.items()}
        self._none_by_default = {name for name, field in cls.model_fields.items() if field.default is None}

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls):
            return value
        if scope.exact or not (self._is_root or isinstance(value, Mapping)):
            raise self.mismatch(value)
        sent = _instances_in(value, scope, ())
        model = self._validate(value, scope)
        for path, meanings in sent:
            self._check_unchanged(model.root if self._is_root else model, path, meanings)
        return value if scope.is_result else model

    def _validate(self, value: Any, scope: Scope) -> Any:
        options = {}
        if scope.is_instance(value) and not self._is_root:
            # A default is not validated, and `x: int = None` is common.
            value = {name: item for name, item in value.items() if not (item is None and name in self._none_by_default)}
            options = {"by_alias": False}
        options = {**options, "by_name": True} if self._knows_names else {}
        errors = self._attempt(value, options)
        if isinstance(errors, list) and isinstance(value, Mapping) and not self._is_root:
            # Such as an array where a torch tensor belongs.
            keys = {error["loc"][0] for error in errors if error["type"] in _WRONG_CLASS and error["loc"]}
            if changes := {key: self._convert_field(key, value[key], scope) for key in keys & value.keys()}:
                errors = self._attempt({**value, **changes}, options)
        if not isinstance(errors, list):
            return errors
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        problem = ValueProblem(f"not a valid {self.text}: {errors[0]['msg'][:200]}{more}")
        problem.steps = list(reversed(errors[0]["loc"]))
        raise problem

    def _attempt(self, value: Any, options: dict[str, bool]) -> Any:
        """The model, or a list of what is wrong."""
        try:
            return self.cls.model_validate(value, **options)
        except sys.modules["pydantic_core"].ValidationError as error:
            return error.errors(include_url=False, include_context=False, include_input=False)
        except (Exception, SystemExit) as error:
            raise self._cannot_make(error) from None

    def _convert_field(self, key: str, item: Any, scope: Scope) -> Any:
        converter = self.fields.get(self._names.get(key, key))
        try:
            return converter.convert(item, scope) if converter else item
        except ValueProblem as problem:
            problem.within(key)
            raise

    def _check_unchanged(self, built: Any, path: tuple[Any, ...], sent: dict[Any, Any]) -> None:
        for step in path:
            inside = contents.parts(built) or {}
            built = inside.get(step, inside.get(_field_with_alias(built, step)))
        if problem := rebuilt_differently(sent, built):
            problem.steps = list(reversed(path))
            raise problem


def _field_with_alias(model: Any, alias: object) -> str | None:
    fields = type(model).model_fields if contents.is_model_class(type(model)) else {}
    return next((name for name, field in fields.items() if field.alias == alias), None)


def _instances_in(value: Any, scope: Scope, path: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], dict[Any, Any]]]:
    """Where the caller had instances, and what their fields mean before any validator has touched them."""
    if scope.is_instance(value):
        return [(path, {name: contents.meaning(item) for name, item in value.items()})]
    if not isinstance(value, dict | list | tuple):
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [found for name, item in items for found in _instances_in(item, scope, (*path, name))]
