"""Converters for values that hold no others."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from packcall._values import dtypes, extensions, interop
from packcall._values.engine import Engine
from packcall._values.problems import ValueProblem, quoted
from packcall.v1 import value_pb2
from packcall_server._binding import arrays
from packcall_server._binding.converter import Converter, Scope, shown
from packcall_server._binding.description import Kind

_WIDENS_FROM: dict[type, tuple[type, ...]] = {bool: (), int: (), float: (int,), complex: (int, float)}


class WrongChoice(ValueProblem):
    """The value is not one of a Literal's. In a union of records, that means that another record was meant."""


class Instance(Converter):
    """Takes an instance of its class. Its subclasses make one of other values too."""

    kind = Kind.CLASS

    def __init__(self, text: str, cls: type) -> None:
        super().__init__(text, cls)
        self.passes = frozenset([cls])

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls):
            return value
        if scope.exact or (made := self._make(value, scope)) is None:
            raise self.mismatch(value)
        return made

    def _make(self, value: Any, scope: Scope) -> Any:
        """None for a value that does not stand for an instance."""


NONE = Instance("None", type(None))


class Function(Converter):
    kind = Kind.FUNCTION

    def convert(self, value: Any, scope: Scope) -> Any:
        if callable(value):
            return value
        raise self.mismatch(value)


class Number(Instance):
    """bool, int, float or complex. An int widens, nothing narrows, and a bool is no number."""

    def convert(self, value: Any, scope: Scope) -> Any:
        number = value.item() if isinstance(value, np.generic) and dtypes.is_number(value.dtype) else value
        if isinstance(number, bool) == (self.cls is bool):
            if isinstance(number, self.cls):
                return number
            if isinstance(number, _WIDENS_FROM[self.cls]) and not scope.exact:
                if isinstance(number, int) and not arrays.is_a_float(number):
                    raise ValueProblem(f"{self.text} cannot hold all the digits of {shown(number)}", "send a float")
                return self.cls(number)
        raise self.mismatch(value)


class NumpyScalar(Instance):
    def __init__(self, cls: type[np.generic]) -> None:
        super().__init__(cls.__name__, cls)
        self._elements = arrays.Elements([cls])

    def _make(self, value: Any, scope: Scope) -> Any:
        with contextlib.suppress(arrays.WrongElement):
            return arrays.from_lists(value, self._elements, scope)[()] if isinstance(value, arrays.SCALARS) else None


class DTypeName(Instance):
    def _make(self, value: Any, scope: Scope) -> Any:
        return parse_dtype(value) if isinstance(value, str) else interop.as_dtype(value)


def parse_dtype(name: str) -> dtypes.DType:
    # NumPy parses a whole language of records and subarrays, so it sees nothing but one short word.
    word = name.removeprefix("<")
    if len(word) <= 24 and word.isascii() and word.isidentifier():
        with contextlib.suppress(TypeError, ValueError, ValueProblem, Warning):
            dtype = dtypes.named(word)
            message = value_pb2.DType()
            dtypes.write_dtype(dtype, message)
            return dtypes.read_dtype(message)
    raise ValueProblem(f"expected dtype, got {quoted(name)}", 'name a portable one, such as "float32"')


class EngineName(Instance):
    def _make(self, value: Any, scope: Scope) -> Any:
        try:
            return Engine(value) if isinstance(value, str) else None
        except ValueError:
            raise ValueProblem(f"expected Engine, got {quoted(value)}", 'name one such as "cuda:0"') from None


class Choice(Converter):
    """A Literal. An Enum member in it is chosen by its value."""

    kind = Kind.CHOICE

    def __init__(self, choices: Sequence[Any]) -> None:
        self._choices = [(choice, choice.value if isinstance(choice, enum.Enum) else choice) for choice in choices]
        self.choices = [plain for _, plain in self._choices]
        super().__init__(f"Literal[{', '.join(map(repr, self.choices))}]")

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        texts = {choice for choice, _ in self._choices if type(choice) is str}
        all_pass = set(map(type, values)) == {str} and texts >= set(values)
        return values if all_pass else super().convert_all(values, scope)

    def convert(self, value: Any, scope: Scope) -> Any:
        given = value.item() if isinstance(value, np.generic) else value
        for choice, plain in self._choices:
            if value is choice or _same(given, plain):
                converted = plain if scope.is_result else choice
                if type(converted) is type(value):
                    return value
                if not scope.exact:
                    return converted
        raise WrongChoice(f"expected {self.text}, got {shown(value)}")


class Member(Converter):
    """An Enum, whose members travel as their values."""

    kind = Kind.CHOICE
    cls: type[enum.Enum]

    def __init__(self, cls: type[enum.Enum]) -> None:
        super().__init__(cls.__name__, cls)
        self.choices = [member.value for member in cls]

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self.cls) and not scope.is_result:
            return value
        if scope.exact:
            raise self.mismatch(value)
        member = value if isinstance(value, self.cls) else self._find(value)
        return member.value if scope.is_result and extensions.registration_for(member) is None else member

    def _find(self, value: Any) -> enum.Enum:
        for member in self.cls.__members__.values():
            if _same(value, member.value):
                return member
        if isinstance(value, str) or type(value) is int:
            # Combined flags, and whatever the class's own `_missing_` knows.
            with contextlib.suppress(Exception):
                member = self.cls(value)
                if type(member.value) is not bool:
                    return member
        choices = ", ".join(map(shown, self.choices[:20]))
        raise ValueProblem(f"expected {self.text}, got {shown(value)}", f"its values are {choices}")


def _same(given: object, wanted: object) -> bool:
    """Equality under which True, 1 and 1.0 differ."""
    try:
        return (
            isinstance(given, type(wanted)) and isinstance(given, bool) == isinstance(wanted, bool) and given == wanted
        )
    except (ValueError, RuntimeError):  # A tensor inside a tuple has no single truth.
        return False
