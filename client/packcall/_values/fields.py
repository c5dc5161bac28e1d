"""Instances that travel as a dict of their fields: dataclasses and pydantic models."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any


class Fields(dict[Any, Any]):
    """An instance's fields, as its constructor left them. It is sent on with `Dict.from_instance`."""


def is_model(value: object) -> bool:
    """Whether it is an instance of a pydantic model, of version 2 or 1."""
    return _is_instance(value, "pydantic.main", "BaseModel") or _is_instance(value, "pydantic.v1.main", "BaseModel")


def is_wrapper(value: object) -> bool:
    """Whether pydantic made it of one plain value, which `unwrap` gives and its validation takes."""
    return _is_instance(value, "pydantic.root_model", "RootModel") or _is_url(value)


def unwrap(value: Any) -> Any:
    return str(value) if _is_url(value) else value.root


def fields_of(value: Any) -> Fields | None:
    """By their names, never their aliases. None if it is no such instance."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Fields({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if not is_model(value):
        return None
    declared = getattr(type(value), "model_fields", None)
    # A cached property is kept among the fields.
    own = {name: item for name, item in vars(value).items() if declared is None or name in declared}
    return Fields(own | (getattr(value, "__pydantic_extra__", None) or {}))


def _is_url(value: object) -> bool:
    return _is_instance(value, "pydantic.networks", "AnyUrl") or _is_instance(value, "pydantic_core", "Url")


def _is_instance(value: object, module: str, name: str) -> bool:
    return getattr(sys.modules.get(module), name, None) in type(value).__mro__
