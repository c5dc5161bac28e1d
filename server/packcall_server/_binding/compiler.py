"""From an annotation to its converter."""

from __future__ import annotations

import collections
import collections.abc as abc
import contextlib
import dataclasses
import enum
import functools
import inspect
import logging
import re
import sys
import typing
from typing import Any, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from typing_inspection import typing_objects
from typing_inspection.introspection import UNKNOWN, AnnotationSource, inspect_annotation, is_union_origin

from packcall._values.engine import Engine
from packcall_server._binding import (
    arrays,
    containers,
    libraries,
    models,
    records,
    scalars,
    standard_types,
    streams,
    tensors,
    unions,
)
from packcall_server._binding.converter import ANYTHING, Converter, Preferred, Scope, brief
from packcall_server._binding.description import Kind
from packcall_server._binding.namespaces import Namespace
from packcall_server._binding.reading import annotations_of, signature_of
from packcall_server._binding.tensor_spec import TensorSpec
from packcall_server._binding.wrappers import Hint

logger = logging.getLogger("packcall.binding")

_SEQUENCES = (list, tuple, collections.deque, abc.Sequence, abc.MutableSequence, abc.Collection)
_SETS = (set, frozenset, abc.Set, abc.MutableSet)
_ITERATORS = (abc.Iterable, abc.Iterator, abc.Generator, abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, abc.Mapping, abc.MutableMapping)
_AWAITABLES = (abc.Awaitable, abc.Coroutine)
# A function that asks for one of these converts the value itself.
_NUMPY_ALIASES = {id(ArrayLike): "ArrayLike", id(DTypeLike): "DTypeLike"}


class Deferred(Converter):
    """A string annotation or an alias that is still being compiled, because it refers to itself."""

    is_settled = False

    def settle(self, target: Converter) -> Converter:
        self.kind, self.parts = Kind.ANY if target.accepts_anything else Kind.ALIAS, [target]
        self.is_settled = True
        return target

    def convert(self, value: Any, scope: Scope) -> Any:
        return self.parts[0].convert(value, scope)


class Unresolved(Deferred):
    """A string annotation with a name that is missing. It accepts anything until that name is defined."""

    def __init__(self, text: str, namespace: Namespace, missing: str, compiler: Compiler) -> None:
        super().__init__(text)
        self._tensors = compiler.tensors
        self._meanwhile = self.settle(compiler.anything(text))
        self._namespace = namespace
        self._missing = missing

    def convert(self, value: Any, scope: Scope) -> Any:
        if self.parts[0] is self._meanwhile and self._missing in self._namespace.module:
            self.settle(Compiler(self._tensors).compile(self.text, self._namespace))
        return super().convert(value, scope)


class Compiler:
    """Compiles the annotations of one signature. `tensors` names the library for tensors that none of them covers."""

    def __init__(self, tensors: str = "numpy") -> None:
        self.tensors = tensors
        self.has_validators = False
        self._seen: dict[object, Converter] = {}

    def anything(self, text: str = "") -> Converter:
        if self.tensors == "torch":
            return libraries.TorchLeaves(text)
        return Converter(text) if text else ANYTHING

    def compile(self, annotation: Any, namespace: Namespace) -> Converter:
        try:
            return self._compile(annotation, namespace)
        except Exception as error:  # An annotation may be any object at all.
            _warn_once(namespace.owner, brief(annotation), f"{type(error).__name__}: {error}")
            return self.anything()

    def _compile(self, annotation: Any, namespace: Namespace) -> Converter:
        if annotation is inspect.Parameter.empty or annotation is UNKNOWN:
            return self.anything()
        if isinstance(annotation, Hint):
            inner = self.compile(annotation.annotation, namespace)
            return inner if inner.accepts_anything or isinstance(inner, Preferred) else Preferred(inner)
        if "torch" in sys.modules and annotation is sys.modules["torch"].tensor:  # The function, a common slip.
            annotation = sys.modules["torch"].Tensor
        if annotation is None or annotation is type(None):
            return scalars.NONE
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            return self._compile_text(annotation, namespace)
        bare, qualifiers, notes = inspect_annotation(annotation, annotation_source=AnnotationSource.ANY)
        if qualifiers or notes:
            self.has_validators |= any(map(models.is_validator, notes))
            return functools.reduce(_noted, notes, self.compile(bare, namespace))
        if isinstance(annotation, typing.TypeVar):
            limits = annotation.__constraints__ or (annotation.__bound__ or Any,)
            return self._compile_union(limits, namespace)
        if isinstance(annotation, typing.NewType):
            return self.compile(annotation.__supertype__, namespace)
        if name := _NUMPY_ALIASES.get(id(annotation)):
            return Converter(name)
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if typing_objects.is_typealiastype(origin):
            return self._compile_alias(origin, arguments, namespace)
        if is_union_origin(origin):
            return self._compile_union(arguments, namespace)
        if arguments and typing_objects.is_literal(origin):
            return scalars.Choice(arguments)
        if typing_objects.is_any(origin) or origin is object or not isinstance(origin, type):
            return self.anything(_spell(annotation))
        if origin in (*_SEQUENCES, *_SETS, *_ITERATORS, *_MAPPINGS, *_AWAITABLES):
            return self._compile_container(annotation, origin, namespace)
        return self._compile_class(annotation, origin, namespace)

    def _compile_text(self, text: str, namespace: Namespace) -> Converter:
        try:
            annotation = namespace.evaluate(text)
        except Exception as error:
            _warn_once(namespace.owner, text, f"{type(error).__name__}: {error}")
            missing = error.name if isinstance(error, NameError) else None
            return Unresolved(text, namespace, missing, self) if missing else self.anything(text)
        return self._compile_recursive((text, namespace.owner), text, annotation, namespace)

    def _compile_alias(self, alias: Any, arguments: tuple[Any, ...], namespace: Namespace) -> Converter:
        try:
            annotation = alias.__value__[arguments] if arguments else alias.__value__
        except (NameError, TypeError) as error:
            _warn_once(namespace.owner, alias.__name__, f"{type(error).__name__}: {error}")
            return Converter(alias.__name__)
        return self._compile_recursive((alias, repr(arguments)), alias.__name__, annotation, namespace)

    def _compile_recursive(self, key: object, text: str, annotation: Any, namespace: Namespace) -> Converter:
        if key not in self._seen:
            self._seen[key] = deferred = Deferred(text)
            self._seen[key] = deferred.settle(self.compile(annotation, namespace))
        return self._seen[key]

    def _compile_union(self, members: abc.Sequence[Any], namespace: Namespace) -> Converter:
        converters = [self.compile(member, namespace) for member in members]
        return converters[0] if len(converters) == 1 else unions.Union(converters)

    def _compile_container(self, annotation: Any, cls: type, namespace: Namespace) -> Converter:
        arguments = get_args(annotation)
        inner = [Converter("...") if each is ... else self.compile(each, namespace) for each in arguments]
        text = f"{cls.__name__}[{', '.join(each.text for each in inner)}]" if inner else cls.__name__
        first, second, *_ = (*inner, self.anything(), self.anything())
        if cls in _AWAITABLES:
            return Converter(text)
        if cls in _ITERATORS:
            return streams.Stream(text, cls, first)
        if cls in _MAPPINGS:
            return containers.Entries(text, cls if issubclass(cls, dict) else dict, [first, second])
        if cls is tuple and repr(annotation).endswith("[()]"):
            return containers.FixedTuple("tuple[()]")
        if cls is tuple and arguments and arguments[-1] is not ...:
            return containers.FixedTuple(text, parts=inner)
        return containers.Items(text, cls, first)

    def _compile_class(self, annotation: Any, cls: type, namespace: Namespace) -> Converter:
        if cls in (bool, int, float, complex):
            return scalars.Number(cls.__name__, cls)
        if cls is np.ndarray:
            return _compile_ndarray(get_args(annotation))
        if known := libraries.compile_class(cls, lambda inner: self.compile(inner, namespace)):
            return known
        if cls is np.dtype:
            return scalars.DTypeName("dtype", cls)
        if cls is Engine:
            return scalars.EngineName("Engine", cls)
        if cls is abc.Callable:  # type: ignore[comparison-overlap]
            return scalars.Function(_spell(annotation))
        if issubclass(cls, np.generic):
            return scalars.NumpyScalar(cls)
        if issubclass(cls, enum.Enum):
            return scalars.Member(cls)
        if known := self._seen.get(cls) or standard_types.compile_class(cls):
            return known
        if record := self._compile_record(cls, namespace):
            record.finish()
            return record
        if cls.__module__.startswith("pydantic") and models.is_validator(cls):
            self.has_validators = True
            with contextlib.suppress(ImportError):  # EmailStr needs a package. Without it, no text passes unchecked.
                return models.Validated(_spell(annotation), cls)
        try:
            isinstance(None, cls)
        except TypeError:  # A Protocol that is not runtime_checkable.
            return Converter(_spell(annotation))
        return scalars.Instance(_spell(annotation), cls)

    def _compile_record(self, cls: Any, namespace: Namespace) -> records.Record | None:
        record: records.Record
        if hasattr(cls, "__required_keys__"):
            record = self._seen[cls] = records.Record(cls)
            for name, annotation in annotations_of(cls).items():
                where = namespace.for_class(cls, getattr(annotation, "__forward_module__", None))
                record.fields[name] = self.compile(annotation, where)
                if _is_required(annotation, name in cls.__required_keys__):
                    record.required.append(name)
            return record
        if models.is_model_class(cls):
            record = self._seen[cls] = models.Model(cls)
            for name, field in cls.model_fields.items():
                record.fields[name] = self.compile(field.annotation, namespace.for_class(cls))
                record.required += [name] if field.is_required() else []
            return record
        if dataclasses.is_dataclass(cls) and isinstance(cls, type):
            record = records.Dataclass(cls)
            names = [field.name for field in dataclasses.fields(cls)]
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            record, names = records.NamedTuple(cls), list(cls._fields)
        else:
            return None
        self._seen[cls] = record
        parameters = [
            parameter
            for parameter in signature_of(cls).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        record.taken = frozenset(parameter.name for parameter in parameters)
        record.required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        for name in dict.fromkeys([*names, *(parameter.name for parameter in parameters)]):
            record.fields[name] = self.compile_field(cls, name, namespace)
        return record

    def compile_field(self, cls: type, name: str, namespace: Namespace) -> Converter:
        """A field's annotation means what it does in the module of the base class that declares it."""
        for base in cls.__mro__:
            if name in (annotations := annotations_of(base)):
                return self.compile(annotations[name], namespace.for_class(base))
        return self.anything()


def _noted(inner: Converter, note: object) -> Converter:
    return inner.narrowed(note) if isinstance(note, TensorSpec) else models.constrained(inner, note)


def _is_required(annotation: Any, by_class: bool) -> bool:
    # A TypedDict cannot see its own Required and NotRequired in string annotations.
    text = getattr(annotation, "__forward_arg__", "")
    marked = re.match(r"(?:[\w.]+\[)*?(?:\w+\.)?(Not)?Required\[", text)
    return by_class if marked is None else marked[1] is None


def _compile_ndarray(arguments: tuple[Any, ...]) -> Converter:
    shape, dtype, *_ = (*arguments, Any, Any)
    scalar = next(iter(get_args(dtype)), Any)
    members = get_args(scalar) if is_union_origin(get_origin(scalar)) else (scalar,)
    classes = [get_origin(member) or member for member in members]
    classes = [np.dtype(cls).type if cls in (bool, int, float, complex, str, bytes) else cls for cls in classes]
    is_known = all(isinstance(cls, type) and issubclass(cls, np.generic) for cls in classes)
    elements = arrays.Elements(classes if is_known else ())
    converter = tensors.NumpyTensor(f"NDArray[{elements.text}]" if is_known else "ndarray", elements=elements)
    sizes = get_args(shape)
    if get_origin(shape) is not tuple or not sizes or ... in sizes:
        return converter
    fixed = [get_args(size)[0] if len(get_args(size)) == 1 else None for size in sizes]
    return converter.narrowed(TensorSpec(None, tuple(size if type(size) is int else None for size in fixed)))


def _spell(annotation: Any) -> str:
    if isinstance(annotation, type) and not get_args(annotation):
        return annotation.__name__
    return re.sub(r"(?:(?:[A-Za-z_]\w*|<locals>)\.)+(?=[A-Za-z_])", "", repr(annotation)).replace("NoneType", "None")


@functools.lru_cache(maxsize=4096)
def _warn_once(owner: str, annotation: str, reason: str) -> None:
    logger.warning("the annotation %r of %s does not resolve (%s), so it accepts any value", annotation, owner, reason)
