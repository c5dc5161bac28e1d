"""What all converters share. A converter is one annotation, compiled.

A converter never changes the value that it is given, and returns that very object unless something in it had to
be converted. Containers rely on this to tell whether they need a copy.
"""

from __future__ import annotations

import contextlib
import difflib
import operator
import reprlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from packcall._values.problems import ValueProblem, quoted, type_name
from packcall._values.well_known.parts import Reserve
from packcall_server._binding.description import Description, Kind
from packcall_server._binding.tensor_spec import TensorSpec


class Scope:
    """The state of converting one call's arguments, or one result."""

    # Set within what pydantic will validate, so that no validator runs twice.
    is_for_pydantic = False

    def __init__(self, in_place: Collection[int] = (), reserve: Reserve | None = None, is_result: bool = False) -> None:
        self.in_place = in_place
        # Called with the bytes that a conversion is about to take. It may refuse.
        self.reserve: Callable[[int], Any] = reserve or _allow
        self.is_result = is_result
        # Set while a union looks for a member that takes the value as it is.
        self.exact = False
        # `convert_all` may copy rows in which nothing changed, and does not say where a problem is.
        self.one_by_one = bool(in_place)
        # Of named dimensions. Replaced and never changed, so that a union can take back a failed member's.
        self.sizes: dict[str, int] = {}
        self.verdicts: dict[object, Any] = {}

    @contextlib.contextmanager
    def for_pydantic(self) -> Iterator[None]:
        was, self.is_for_pydantic = self.is_for_pydantic, not self.is_result
        try:
            yield
        finally:
            self.is_for_pydantic = was


def _allow(size: int) -> None: ...


class Mismatch(ValueProblem):
    """The value is not even of the right kind."""


class WouldChange(ValueProblem):
    """The value is an instance that may well be of this class, but it cannot be rebuilt as it was."""


class Converter(Description):
    """Accepts anything. Its subclasses are stricter."""

    # Instances of exactly these classes are right as they are, so a caller may skip `convert`.
    passes: frozenset[type] = frozenset()
    # What an instance travels with, for a class whose instances travel as dicts.
    sent_fields: set[str] | None = None
    # False while it is being compiled, and for good in a record that holds such a one, since it may hold itself.
    is_settled = True

    def __init__(self, text: str, cls: Any = None, parts: Sequence[Converter] = ()) -> None:
        self.text = text
        self.cls = cls
        self.parts = parts

    def describe(self) -> Converter:
        """Itself, unless it only wraps the converter of what the annotation says."""
        return self

    def convert(self, value: Any, scope: Scope) -> Any:
        return value

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        """Return `values` itself if none was converted. Containers take theirs apart, and convert them by columns."""
        if self.passes_all(values):
            return values
        converted = [self.convert(value, scope) for value in values]
        return values if all(map(operator.is_, converted, values)) else converted

    def passes_all(self, values: Iterable[Any]) -> bool:
        return self.accepts_anything or self.passes.issuperset(map(type, values))

    def fits(self, value: Any, scope: Scope | None = None) -> bool:
        """Whether it is of this type. This settles no named dimension."""
        scope = scope or Scope()
        sizes = scope.sizes
        try:
            self.convert(value, scope)
        except ValueProblem as problem:
            return isinstance(problem, WouldChange)
        finally:
            scope.sizes = sizes
        return True

    @property
    def accepts_anything(self) -> bool:
        return type(self) is Converter

    def narrowed(self, spec: TensorSpec) -> Converter:
        """This converter, with any tensor that it takes held to `spec`."""
        return self

    def tensor_spec(self) -> TensorSpec | None:
        """None unless it takes tensors and, None apart, nothing else."""
        described = self._describe_besides_none()
        return described.spec if described.kind is Kind.TENSOR else None

    def named_parts(self) -> dict[str, Converter] | None:
        """The outputs that a result of this type consists of, or None if their names are not known."""
        described = self._describe_besides_none()
        if described.kind in (Kind.TUPLE, Kind.NAMED_TUPLE):  # A named one travels as a plain one.
            return {f"output_{index}": part for index, part in enumerate(described.parts or described.fields.values())}
        if described.kind in (Kind.TYPED_DICT, Kind.DATACLASS, Kind.MODEL) or described.cls is type(None):
            return dict(described.fields)
        is_open = self.accepts_anything or described.kind in (Kind.DICT, Kind.UNION) or described.cls is tuple
        return None if is_open else {"output": self}

    def yielded(self) -> Converter | None:
        """The converter for each item, if this annotates a generator."""
        described = self.describe()
        return described.parts[0] if described.kind in (Kind.ITEMS, Kind.STREAM) else None

    def mismatch(self, value: object) -> Mismatch:
        advice = "send a list, or annotate the parameter as an Iterator" if _is_stream(value) else ""
        return Mismatch(f"expected {self.text}, got {kind_of(value)}", advice)

    def _describe_besides_none(self) -> Description:
        described = self.describe()
        others = [each for each in described.parts if each.passes != {type(None)}]
        return others[0].describe() if described.kind is Kind.UNION and len(others) == 1 else described


ANYTHING = Converter("")


class Wrapper(Converter):
    """Is described as the converter inside it."""

    def __init__(self, inner: Converter) -> None:
        super().__init__(inner.text)
        self._inner = inner

    def describe(self) -> Converter:
        return self._inner.describe()


class Preferred(Wrapper):
    """Converts a value that fits, and lets any other pass."""

    def __init__(self, inner: Converter) -> None:
        super().__init__(inner)
        self.passes = inner.passes

    def convert(self, value: Any, scope: Scope) -> Any:
        try:
            return self._inner.convert(value, scope)
        except WouldChange:
            raise
        except ValueProblem:
            return value

    def yielded(self) -> Converter | None:
        item = self._inner.yielded()
        return item and Preferred(item)


def changes_in(items: Iterable[tuple[Any, Any]], converters: Iterable[Converter], scope: Scope) -> dict[Any, Any]:
    """Give each item to its converter, and return those that changed. `items` has each after its index or key."""
    changes = {}
    for (step, item), converter in zip(items, converters, strict=False):
        try:
            if type(item) not in converter.passes and (converted := converter.convert(item, scope)) is not item:
                changes[step] = converted
        except ValueProblem as problem:
            problem.within(step)
            raise
    return changes


def _is_stream(value: object) -> bool:
    return isinstance(value, Iterator) and isinstance(value, AsyncIterator)


def kind_of(value: object) -> str:
    if value is None:
        return "None"
    if _is_stream(value):
        return "a stream"
    if type(value) is np.ndarray:
        return f"{value.dtype}{list(value.shape)}"
    return type_name(value)


def shown(value: object) -> str:
    """A short value itself, or else its kind."""
    if isinstance(value, str):
        return quoted(value)
    is_short = type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 128)
    return repr(value) if is_short else kind_of(value)


def brief(value: object) -> str:
    """A short repr on one line, whatever the value's own does."""
    try:
        return " ".join(reprlib.repr(value).split())
    except Exception:
        return f"<{type_name(value)}>"


def suggestion(name: object, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name[:80], list(known), n=1) if isinstance(name, str) else []
    return f"did you mean {quoted(near[0])}?" if near else ""
