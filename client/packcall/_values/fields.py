"""Instances that travel as a dict of their fields: dataclasses and pydantic models."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from packcall._values.problems import ValueProblem, type_name


class Fields(dict[Any, Any]):
    """The fields of an instance whose constructor may have changed them. It is sent on with `Dict.from_instance`."""

    # Those of a model that took their defaults.
    unset: Collection[str] = ()

    def copy(self) -> Fields:
        return marked(self, self.unset)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Fields:
        return marked(copy.deepcopy(dict(self), memo), self.unset)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())  # So that a saved result loads without packcall.


def marked(items: Mapping[Any, Any], unset: Collection[str] = ()) -> Fields:
    fields = Fields(items)
    if unset:
        fields.unset = unset
    return fields


def _plain_names(cls: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass whose constructor does nothing but store them. None for any other class."""
    if not dataclasses.is_dataclass(cls) or hasattr(cls, "__post_init__") or is_pydantic(cls):
        return None
    fields = dataclasses.fields(cls)
    code = getattr(inspect.getattr_static(cls, "__init__"), "__code__", None)
    is_frozen = getattr(cls, "__dataclass_params__").frozen  # noqa: B009
    defaults = (inspect.getattr_static(cls, field.name, None) for field in fields)
    has_setters = any(hasattr(each, "__set__") and not inspect.ismemberdescriptor(each) for each in defaults)
    # Only the generated constructor is compiled inside another function, from a string.
    is_generated = code is not None and code.co_filename == "<string>" and bool(code.co_flags & inspect.CO_NESTED)
    only_stores = is_generated and not has_setters and (is_frozen or cls.__setattr__ is object.__setattr__)
    return tuple(field.name for field in fields) if only_stores and all(field.init for field in fields) else None


plain_names: Callable[[type], tuple[str, ...] | None] = functools.lru_cache(maxsize=1024)(_plain_names)


def is_pydantic(cls: object) -> bool:
    """Whether it is a model or a dataclass of pydantic 2."""
    return hasattr(cls, "__pydantic_serializer__")


def is_model(value: object) -> bool:
    """Whether it is an instance of a pydantic model, of version 2 or 1."""
    return _is_instance(value, "pydantic.main", "BaseModel") or _is_instance(value, "pydantic.v1.main", "BaseModel")


def is_wrapper(value: object) -> bool:
    """Whether pydantic made it of one plain value, which its validation takes."""
    return _is_instance(value, "pydantic.root_model", "RootModel") or _is_url(value)


def own_fields(value: Any) -> dict[str, Any] | None:
    """All of them, by their names and never their aliases. None if it is no such instance."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not is_model(value):
        return None
    declared = getattr(type(value), "model_fields", None)
    # A cached property is kept among the fields.
    own = {name: item for name, item in vars(value).items() if declared is None or name in declared}
    return own | (getattr(value, "__pydantic_extra__", None) or {})


def has_plain_form(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or is_model(value) or _is_url(value)


def plain_form(value: Any, is_argument: bool = False) -> Any:
    """What travels for an instance. A model is whole as an argument, and otherwise as pydantic serializes it."""
    if _is_url(value):
        return str(value)
    if not is_argument and (is_pydantic(type(value)) or is_model(value)):
        return serialized(value, type(value))
    if _is_instance(value, "pydantic.root_model", "RootModel"):
        return value.root
    fields = own_fields(value) or {}
    return fields if plain_names(type(value)) is not None else _marked_as(value, fields)


def serialized(value: Any, cls: Any) -> Any:
    """`cls` is the class of the instance, or the base as which it is to be seen."""
    try:
        plain = cls.__pydantic_serializer__.to_python(value, warnings=False) if is_pydantic(cls) else value.dict()
    except Exception as error:  # A serializer is the user's code.
        raise ValueProblem(f"cannot serialize {type_name(value)} ({error})") from None
    return _marked_as(value, plain) if type(plain) is dict else plain


def _marked_as(instance: Any, fields: dict[str, Any]) -> Fields:
    given = getattr(instance, "__pydantic_fields_set__", None)
    declared = () if given is None else type(instance).model_fields
    return marked(fields, [name for name in declared if name in fields and name not in (given or ())])


def _is_url(value: object) -> bool:
    return _is_instance(value, "pydantic.networks", "AnyUrl") or _is_instance(value, "pydantic_core", "Url")


def _is_instance(value: object, module: str, name: str) -> bool:
    return getattr(sys.modules.get(module), name, None) in type(value).__mro__
