"""Converters for pydantic's models and constraints. Pydantic validates and serializes, by its own rules."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Union, get_args, get_origin

from packcall._values.fields import Fields, is_model, own_fields
from packcall._values.problems import ValueProblem
from packcall_server._binding import contents, trees
from packcall_server._binding.converter import ANYTHING, Converter, Scope, Wrapper, changes_in
from packcall_server._binding.description import Kind
from packcall_server._binding.records import Record, meanings, rebuilt_differently
from packcall_server._binding.scalars import Instance
from packcall_server._binding.tensor_spec import TensorSpec
from packcall_server._binding.unions import cannot_tell

# Pydantic's names for a value of the wrong class where it has no conversion, or is told to use none.
_WRONG_CLASS = ("is_instance_of", "dataclass_exact_type")
_JSON_SCALARS = (type(None), bool, int, float, str)
# Notes in `Annotated` that take a value as it was sent, and those that say how to convert, which converters do.
_READS_INPUT = ("BeforeValidator", "WrapValidator", "PlainValidator", "Json")
_OURS_TO_DECIDE = ("Strict", "Discriminator")

Path = tuple[Any, ...]


def is_model_class(cls: type) -> bool:
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and issubclass(cls, base) and hasattr(cls, "model_validate")


def is_field(value: object) -> bool:
    """Whether pydantic 2's `Field` made it."""
    return isinstance(value, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ())) and hasattr(
        value, "metadata"
    )


def is_validator(note: object) -> bool:
    return hasattr(note, "__get_pydantic_core_schema__")


class Invalid(ValueProblem):
    # The kind and the place of each thing that pydantic found wrong.
    kinds: Sequence[tuple[str, Path]] = ()


class Constrained(Wrapper):
    """An annotation, held to one constraint or validator of pydantic's."""

    def __init__(self, inner: Converter, note: Any) -> None:
        from pydantic import TypeAdapter

        super().__init__(inner)
        self.sent_fields = inner.sent_fields
        self._note = note
        self._is_validator = is_validator(note)
        self._reads_input = type(note).__name__ in _READS_INPUT
        # Some notes need the class. The whole annotation would run the validators inside it again.
        described = inner.describe()
        cls = described.cls if described.kind is Kind.CLASS else Any
        annotation: Any = Annotated[cls, note]
        self._adapter = TypeAdapter[Any](annotation, config={"arbitrary_types_allowed": True})

    def narrowed(self, spec: TensorSpec) -> Converter:
        return Constrained(self._inner.narrowed(spec), self._note)

    def convert(self, value: Any, scope: Scope) -> Any:
        if scope.is_for_pydantic or (scope.is_result and self._is_validator):
            return self._inner.convert(value, scope)
        if self._reads_input:
            return self._inner.convert(_validated(self, self._adapter, value, scope), scope)
        converted = self._inner.convert(value, scope)
        if converted is None and not self._is_validator:
            return None
        return _validated(self, self._adapter, converted, scope)


class Validated(Instance):
    """A class that tells pydantic how to make it, such as `HttpUrl`, `SecretStr` or `AwareDatetime`."""

    def __init__(self, text: str, cls: type) -> None:
        from pydantic import TypeAdapter

        super().__init__(text, cls)
        self._adapter = TypeAdapter[Any](cls)

    def convert(self, value: Any, scope: Scope) -> Any:
        if scope.is_for_pydantic or isinstance(value, self.cls):
            return value
        return _validated(self, self._adapter, value, scope)


def _validated(converter: Converter, adapter: Any, value: Any, scope: Scope) -> Any:
    valid = _run(converter.text or "value", adapter.validate_python, value)
    if scope.is_result:
        return value
    if scope.exact and valid is not value:
        raise converter.mismatch(value)
    return valid


def constrained(inner: Converter, note: Any) -> Converter:
    """`note` is a `Field`, or anything else that `Annotated` holds."""
    if is_field(note):
        return functools.reduce(constrained, note.metadata, inner)
    packages = {base.__module__.partition(".")[0] for base in type(note).__mro__}
    is_known = is_validator(note) or packages & {"pydantic", "annotated_types"}
    if is_known and type(note).__name__ not in _OURS_TO_DECIDE:
        with contextlib.suppress(ImportError, RuntimeError):  # Such as a `union_mode`, which is no constraint.
            return Constrained(inner, note)
    return inner


class Model(Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.passes = frozenset([cls])
        self.sent_fields = set(cls.model_fields)
        self._is_root = cls.__pydantic_root_model__
        self.kind = Kind.ROOT_MODEL if self._is_root else Kind.MODEL
        self._knows_names = "by_name" in inspect.signature(cls.model_validate).parameters  # From pydantic 2.11.
        self._unsubscripted = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or ()
        self._names = {field.alias or name: name for name, field in cls.model_fields.items()}
        fields = cls.model_fields.items()
        self.aliases = {name: _alias_paths(field.validation_alias) for name, field in fields if field.validation_alias}
        written = fields if cls.model_config.get("serialize_by_alias") else ()
        self.result_names = {name: field.serialization_alias for name, field in written if field.serialization_alias}

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls):
            return self._as_declared(value, scope)
        if isinstance(value, self._unsubscripted) and not self._is_root:  # Page(...), for Page[User].
            value = own_fields(value)
        if scope.exact or not (self._is_root or isinstance(value, Mapping)):
            raise self.mismatch(value)
        # What the fields mean is noted before any validator has touched them.
        sent = [(path, each, meanings(each)) for path, each in _instances_in(value, ())]
        if any(each.unset for _, each, _ in sent):
            with contextlib.suppress(ValueProblem):  # A default may differ from call to call, or have been changed.
                return self._rebuild(_without_unset(value, lambda item: True), sent, scope)
            value = _without_unset(value, lambda item: item is None)  # `x: int = None` is common.
        return self._rebuild(value, sent, scope)

    def _rebuild(self, value: Any, sent: list[tuple[Path, Fields, dict[Any, Any]]], scope: Scope) -> Any:
        model = self._validate(value, scope)
        for path, given, meant in sent:
            built = _at(model, path)
            if problem := rebuilt_differently(given, meant, built) or _guessed_class(built):
                problem.steps = list(reversed(path))
                raise problem
            getattr(built, "model_fields_set", set()).difference_update(given.unset)
        return model

    def _validate(self, value: Any, scope: Scope) -> Any:
        options = {"by_name": True} if self._knows_names else {}
        if type(value) is Fields and not self._is_root:
            value = {name: item for name, item in value.items() if name not in self.cls.model_computed_fields}
            if options and not self.cls.model_config.get("serialize_by_alias"):
                options["by_alias"] = False
        try:
            return _run(self.text, self.cls.model_validate, value, **options)
        except Invalid as invalid:
            kinds = invalid.kinds
            may_be_strict = any(kind.endswith("_type") or kind in _WRONG_CLASS for kind, _ in kinds)
            if may_be_strict and (model := self._validate_as_json(value, options)) is not None:
                return model
            # Such as an array where a torch tensor belongs.
            keys = {where[0] for kind, where in kinds if kind in _WRONG_CLASS and where}
            if self._is_root or not keys & value.keys():
                raise
        wrong = {key: item for key, item in value.items() if key in keys}
        converters = [self.fields.get(self._names.get(key, key), ANYTHING) for key in wrong]
        with scope.for_pydantic():
            changes = changes_in(wrong.items(), converters, scope)
        return _run(self.text, self.cls.model_validate, {**value, **changes}, **options)

    def _validate_as_json(self, value: Any, options: dict[str, bool]) -> Any:
        """A strict model reads a date from a text, or a tuple from a list, only as JSON. None if that will not do."""
        others = [leaf for leaf in trees.leaves(value) if type(leaf) not in _JSON_SCALARS]
        try:
            text = sys.modules["pydantic_core"].to_json(value)
            model = _run(self.text, self.cls.model_validate_json, text, **options)
        except (ValueError, ValueProblem):
            return None
        # What JSON has no form for must have come back as itself, and not as its text.
        is_kept = not others or set(map(contents.meaning, others)) <= set(map(contents.meaning, trees.leaves(model)))
        return model if is_kept else None


def _alias_paths(alias: Any) -> list[list[str | int]]:
    return [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias])]


def _run(text: str, validate: Callable[..., Any], value: Any, **options: bool) -> Any:
    try:
        return validate(value, **options)
    except sys.modules["pydantic_core"].ValidationError as error:
        errors = error.errors(include_url=False, include_context=False, include_input=False)
    except (Exception, SystemExit) as error:
        raise ValueProblem(f"cannot make a {text} ({type(error).__name__}: {error})") from None
    raise _invalid(text, errors)


def _invalid(text: str, errors: list[Any]) -> Invalid:
    more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
    invalid = Invalid(f"not a valid {text}: {errors[0]['msg'][:200]}{more}")
    invalid.steps, invalid.kinds = list(reversed(errors[0]["loc"])), [(each["type"], each["loc"]) for each in errors]
    return invalid


def _alike_in(annotation: Any) -> Iterator[tuple[Any, Any]]:
    parts = get_args(annotation)
    if get_origin(annotation) in (Union, types.UnionType):
        for one, other in itertools.permutations((each for each in parts if hasattr(each, "model_fields")), 2):
            if one.model_fields.keys() == other.model_fields.keys():
                yield one, other
    for part in parts:
        yield from _alike_in(part)


@functools.lru_cache(maxsize=1024)
def _twins(cls: Any) -> list[tuple[str, Any, Any]]:
    """The fields that have a union of two models with the same fields, and those two."""
    fields = cls.model_fields.items() if is_model_class(cls) else ()
    return [(name, *pair) for name, field in fields if not field.discriminator for pair in _alike_in(field.annotation)]


def _guessed_class(model: Any) -> ValueProblem | None:
    """An instance travels without its class, and pydantic has taken the first that fits."""
    for name, cls, twin in _twins(model.__class__):
        for each in trees.leaves(getattr(model, name), is_model):
            if type(each) is cls:
                with contextlib.suppress(ValueProblem):
                    _run("", twin.model_validate, own_fields(each), strict=True)
                    return cannot_tell(cls.__name__, twin.__name__)
    return None


def _instances_in(value: Any, path: Path) -> Iterator[tuple[Path, Fields]]:
    if type(value) is Fields:
        yield path, value
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in trees.SCALARS:
                yield from _instances_in(item, (*path, name))


def _without_unset(value: Any, should_go: Callable[[Any], bool]) -> Any:
    if not isinstance(value, dict | list | tuple):
        return value
    inside = trees.children(value) or {}
    rebuilt = trees.rebuild(value, {name: _without_unset(item, should_go) for name, item in inside.items()})
    for name in value.unset if type(value) is Fields else ():
        if name in rebuilt and should_go(rebuilt[name]):
            del rebuilt[name]
    return rebuilt


def _at(built: Any, path: Path) -> Any:
    """The part of a model that was made of the part of its input at `path`."""
    while getattr(built, "__pydantic_root_model__", False):
        built = built.root
    if not path:
        return built
    fields = type(built).model_fields if is_model_class(type(built)) else {}
    alias = next((name for name, field in fields.items() if field.alias == path[0]), None)
    inside = trees.children(built) or {}
    if isinstance(built, Mapping) and path[0] not in inside:  # Its keys were converted.
        inside = {contents.meaning(key): item for key, item in inside.items()}
    return _at(inside.get(path[0], inside.get(alias)), path[1:])
