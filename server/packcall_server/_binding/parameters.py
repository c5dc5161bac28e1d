"""A callable's parameters and result, each with its converter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, get_args, get_origin

from typing_inspection import typing_objects

from packcall._errors import UnsupportedValue
from packcall._values.encode import Encoder
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall_server._binding import models, records, scalars, unions
from packcall_server._binding.compiler import Compiler
from packcall_server._binding.converter import ANYTHING, Converter, brief
from packcall_server._binding.namespaces import Namespace, namespace_of
from packcall_server._binding.reading import as_called, body_of, signature_of
from packcall_server._binding.wrappers import Hint

_Source = inspect.Parameter

_KINDS = {
    _Source.POSITIONAL_ONLY: pb.PARAMETER_KIND_POSITIONAL_ONLY,
    _Source.POSITIONAL_OR_KEYWORD: pb.PARAMETER_KIND_UNSPECIFIED,
    _Source.VAR_POSITIONAL: pb.PARAMETER_KIND_VAR_POSITIONAL,
    _Source.KEYWORD_ONLY: pb.PARAMETER_KIND_KEYWORD_ONLY,
    _Source.VAR_KEYWORD: pb.PARAMETER_KIND_VAR_KEYWORD,
}
_STARS = {pb.PARAMETER_KIND_VAR_POSITIONAL: "*", pb.PARAMETER_KIND_VAR_KEYWORD: "**"}
_SHORT_TEXT = 200


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    kind: pb.ParameterKind
    converter: Converter
    default: Any = _Source.empty
    # Makes the default of a `Field(...)`, which the function would otherwise get itself.
    make_default: Callable[[], Any] | None = None

    @property
    def is_required(self) -> bool:
        return self.default is _Source.empty and self.kind not in _STARS

    def describe(self) -> pb.Parameter:
        message = pb.Parameter(name=self.name, kind=self.kind, annotation=sendable(self.converter.text))
        if self.default is not _Source.empty:
            message.default_text = sendable(self._default_text())
            if type(self.default) in (type(None), bool, int, float, complex) or self._default_is_short_text():
                with contextlib.suppress(UnsupportedValue):
                    payload = Payload()
                    Encoder(payload).add(self.default, "default")
                    if not payload.values[0].HasField("extension"):
                        message.default_value.CopyFrom(payload.values[0])
        return message

    def __str__(self) -> str:
        annotation = self.converter.text
        text = _STARS.get(self.kind, "") + self.name + (f": {annotation}" if annotation else "")
        if self.default is _Source.empty:
            return text
        return text + (" = " if annotation else "=") + self._default_text()

    def _default_is_short_text(self) -> bool:
        return type(self.default) is str and len(self.default) <= _SHORT_TEXT

    def _default_text(self) -> str:
        if self.default is ...:
            return "..."
        return repr(self.default) if self._default_is_short_text() else brief(self.default)


class Parameters:
    """Laid out so that binding a call needs no search."""

    def __init__(self, function: Callable[..., Any], is_method: bool, tensors: str) -> None:
        served, function = function, body_of(function)
        signature = signature_of(as_called(function))
        sources = list(signature.parameters.values())
        if is_method and sources and sources[0].kind <= _Source.POSITIONAL_OR_KEYWORD:
            del sources[0]
        compiler, namespace = Compiler(tensors), namespace_of(function)
        self.all = [each for source in sources for each in _compile(source, function, compiler, namespace)]
        self.has_validators = compiler.has_validators
        if isinstance(function, type):
            self.result = Converter(function.__name__)
        else:
            # A module's hooks may change its result, and a library's wrong annotation is not the user's to mend.
            is_own = not namespace.is_installed or (inspect.isfunction(function) and not is_method)
            is_binding = function is served and is_own
            annotation = signature.return_annotation
            self.result = Compiler().compile(annotation if is_binding else Hint(annotation), namespace)
        self.item = self.result.yielded() or ANYTHING

        self.positional = self._of_kind(pb.PARAMETER_KIND_POSITIONAL_ONLY, pb.PARAMETER_KIND_UNSPECIFIED)
        self.converters = [each.converter for each in self.positional]
        by_name = self._of_kind(pb.PARAMETER_KIND_UNSPECIFIED, pb.PARAMETER_KIND_KEYWORD_ONLY)
        self.by_name = {each.name: each for each in by_name}
        self.keywords = {each.name: each.converter for each in by_name}
        self.positions = {each.name: index for index, each in enumerate(self.positional) if each.name in self.by_name}
        self.more_args = next((each.converter for each in self._of_kind(pb.PARAMETER_KIND_VAR_POSITIONAL)), None)
        self.more_kwargs = next((each.converter for each in self._of_kind(pb.PARAMETER_KIND_VAR_KEYWORD)), None)
        self._starred = {each.kind: each for each in self._of_kind(*_STARS)}
        self.required_positional = [each for each in self.positional if each.is_required]
        self.required_keywords = [each for each in self._of_kind(pb.PARAMETER_KIND_KEYWORD_ONLY) if each.is_required]
        self.supplied = [each for each in self.all if each.make_default]

        # For a call with no keywords: how many arguments it may have, and which classes need no closer look.
        self.fewest = sys.maxsize if self.required_keywords or self.supplied else len(self.required_positional)
        self.most = sys.maxsize if self.more_args and self.more_args.accepts_anything else len(self.positional)
        self.checks = [(index, each.passes) for index, each in enumerate(self.converters) if not each.accepts_anything]

    def __str__(self) -> str:
        words = [str(each) for each in self.all]
        if self._of_kind(pb.PARAMETER_KIND_KEYWORD_ONLY) and self.more_args is None:
            words.insert(len(self.positional), "*")
        if positional_only := self._of_kind(pb.PARAMETER_KIND_POSITIONAL_ONLY):
            words.insert(len(positional_only), "/")
        return f"({', '.join(words)})" + (f" -> {self.result.text}" if self.result.text else "")

    def at(self, place: int | str) -> Parameter | None:
        """The parameter that takes the argument of this position or keyword."""
        if isinstance(place, str):
            return self.by_name.get(place) or self._starred.get(pb.PARAMETER_KIND_VAR_KEYWORD)
        is_named = place < len(self.positional)
        return self.positional[place] if is_named else self._starred.get(pb.PARAMETER_KIND_VAR_POSITIONAL)

    def _of_kind(self, *kinds: pb.ParameterKind) -> list[Parameter]:
        return [each for each in self.all if each.kind in kinds]


def sendable(text: str) -> str:
    """Protobuf refuses a lone surrogate."""
    return text.encode(errors="backslashreplace").decode()


def _compile(source: _Source, function: object, compiler: Compiler, namespace: Namespace) -> list[Parameter]:
    if source.kind is _Source.VAR_KEYWORD and (record := _unpacked(source.annotation, compiler, namespace)):
        return [
            Parameter(name, pb.PARAMETER_KIND_KEYWORD_ONLY, field, _Source.empty if name in record.required else ...)
            for name, field in record.fields.items()
        ]
    field = getattr(function, "__dataclass_fields__", {}).get(source.name)
    if isinstance(function, type) and field is not None and field.type == source.annotation:
        converter = compiler.compile_field(function, source.name, namespace)
    else:
        converter = compiler.compile(source.annotation, namespace)
    default, make_default = source.default, None
    if models.is_field(info := default):
        converter = models.constrained(converter, info)
        default = _Source.empty if info.is_required() else ... if info.default_factory else info.default
        make_default = None if info.is_required() else functools.partial(info.get_default, call_default_factory=True)
    if default is None and not converter.accepts_anything and type(None) not in converter.passes:
        converter = unions.Union([converter, scalars.NONE])
    return [Parameter(source.name, _KINDS[source.kind], converter, default, make_default)]


def _unpacked(annotation: Any, compiler: Compiler, namespace: Namespace) -> records.Record | None:
    """The TypedDict of `**kwargs: Unpack[TypedDict]`."""
    if isinstance(annotation, str):
        with contextlib.suppress(Exception):  # Compiling it gives the warning.
            annotation = namespace.evaluate(annotation)
    if not typing_objects.is_unpack(get_origin(annotation)):
        return None
    converter = compiler.compile(get_args(annotation)[0], namespace)
    return converter if isinstance(converter, records.Record) else None
