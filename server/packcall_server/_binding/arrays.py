"""Arrays of a wanted dtype, made from nested lists or from other arrays, with nothing lost but a float's rounding."""

from __future__ import annotations

import decimal
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from packcall._values import dtypes
from packcall._values.dtypes import DType
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall_server._binding.converter import Scope, kind_of, shown

SCALARS = (int, float, complex, str, bytes, np.generic)

_MAX_RANK = 32
# Fixed-width strings are padded to the longest, so a small list could otherwise take a great deal of memory.
_FREE_PADDING = 16 << 20
_MAX_PADDING_RATIO = 64

# The dtype for each kind of Python scalar when the annotation leaves it open, narrowest first.
_NATURAL: dict[type, DType] = {
    bool: np.dtype(bool),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
    str: np.dtype(str),
    bytes: np.dtype(bytes),
}
_HOLDS: dict[type, tuple[type, ...]] = {float: (int, float), complex: (int, float, complex), object: (str, bytes)}


class WrongElement(ValueProblem):
    """An element is not of a kind that the dtype holds."""


class Elements:
    """The dtypes that an annotation allows, as NumPy scalar classes, which may be abstract. No class means any."""

    def __init__(self, classes: Sequence[type] = (), text_only: bool = False) -> None:
        self.classes = tuple(classes)
        self.text_only = text_only
        self.text = "text" if text_only else " | ".join(cls.__name__ for cls in classes)
        concrete = [dtype for dtype in map(_concrete, classes) if dtype is not None]
        self.only = concrete[0] if len(concrete) == len(classes) == 1 else None
        # What a value may be converted to, in order of preference.
        self.targets = concrete + [dtype for dtype in (*_NATURAL.values(), np.dtype(np.uint64)) if self.allows(dtype)]

    def allows(self, dtype: DType) -> bool:
        if not self.classes or issubclass(dtype.type, self.classes):
            return True
        if dtype.kind == "T":
            return np.str_ in self.classes
        # To NumPy, long long is not int64 and bfloat16 is not floating.
        family = {int: np.integer, float: np.floating}.get(python_kind(dtype))
        return family in self.classes or (self.only is not None and dtype == self.only)

    def can_hold(self, target: DType, kind: type) -> bool:
        holder = python_kind(target)
        return kind is str if self.text_only else kind in _HOLDS.get(holder, (holder,))


def _concrete(cls: type) -> DType | None:
    if cls in (np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger, np.inexact):
        return None
    return None if cls in (np.floating, np.complexfloating, np.flexible, np.character) else np.dtype(cls)


def python_kind(dtype: DType) -> type:
    """The class of Python scalar that a dtype's elements stand for."""
    if dtype.type.__module__ == "ml_dtypes":
        return float if "float" in dtype.name else int
    kinds = {"b": bool, "i": int, "u": int, "f": float, "c": complex, "U": str, "T": str, "S": bytes, "O": object}
    return kinds.get(dtype.kind, np.void)


ANY = Elements()


def is_a_float(number: int) -> bool:
    """Whether a float equals it, or prints as it: JavaScript writes 1.2e+20 with all its zeros."""
    try:
        return number == float(number) or number == decimal.Decimal(repr(float(number)))
    except OverflowError:
        return False


def from_lists(value: Any, elements: Elements, scope: Scope | None = None, floats: DType | None = None) -> Array:
    """Convert a scalar, or lists and tuples of them. `floats` is the dtype for floats, if `elements` allows any."""
    shape, items = _flatten(value)
    classes = set(map(type, items))
    kinds = {cls: _kind_of_class(cls) for cls in classes}
    if any(issubclass(cls, np.generic) for cls in classes):
        items = [item.item() if isinstance(item, np.generic) else item for item in items]
    present = set(kinds.values()) or {float}
    target = next((dtype for dtype in elements.targets if all(elements.can_hold(dtype, k) for k in present)), None)
    if not items and elements.targets:
        target = elements.targets[0] if target is None else target
    if target is None:
        raise _first_wrong(items, shape, elements)
    if not elements.classes:
        if target == np.int64 and max(items) >> 63 > 0:
            target = np.dtype(np.uint64)
        elif target == np.float64 and floats is not None:
            target = floats
    width = 4 * max(map(len, items), default=0) if python_kind(target) in (str, bytes) else target.itemsize
    (scope or Scope()).reserve(len(items) * width)
    array = _fill(items, shape, target)
    if int in present and python_kind(target) is not int:
        _check_ints(items, array, shape)
    return array.reshape(shape)


def cast(array: Array, elements: Elements, scope: Scope) -> Array | None:
    """A copy in an allowed dtype that holds exactly the same elements, if there is one."""
    if dtypes.is_string(dtypes.native(array.dtype)):
        try:
            return from_lists(array.reshape(-1).tolist(), elements, scope).reshape(array.shape)
        except WrongElement:
            return None
    for target in elements.targets:
        if dtypes.is_number(target) and np.can_cast(array.dtype, target):
            scope.reserve(array.size * target.itemsize)
            converted = array.astype(target)
            if array.dtype.kind == target.kind != "V" or _survives(array, converted):
                return converted
    return None


def _survives(array: Array, converted: Array) -> bool:
    """NumPy calls int64 to float64 safe, and ml_dtypes several more casts that round."""
    with np.errstate(all="ignore"):
        back = (converted.real if converted.dtype.kind == "c" else converted).astype(array.dtype)
        return bool(np.all((back == array) | ((back != back) & (array != array))))


def _kind_of_class(cls: type) -> type:
    if issubclass(cls, np.generic):
        return python_kind(np.dtype(cls))
    return next((kind for kind in _NATURAL if issubclass(cls, kind)), cls)


def _flatten(value: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    first = value
    while isinstance(first, (list, tuple)):
        if len(shape) == _MAX_RANK:
            raise ValueProblem(f"cannot make an array of lists nested over {_MAX_RANK} deep")
        shape.append(len(first))
        first = first[0] if first else None
    items = [value]
    for depth, size in enumerate(shape):
        for index, row in enumerate(items):
            is_row = isinstance(row, (list, tuple))
            if not is_row or len(row) != size:
                got = f"one of {len(row)}" if is_row else kind_of(row)
                problem = ValueProblem(f"expected a row of {size}, got {got}", "an array cannot be ragged")
                raise _located(problem, index, shape[:depth])
        items = list(itertools.chain.from_iterable(items))
    return shape, items


def _first_wrong(items: list[Any], shape: list[int], elements: Elements) -> ValueProblem:
    candidates, seen = elements.targets, set()
    for index, item in enumerate(items):
        if type(item) not in seen:
            seen.add(type(item))
            candidates = [dtype for dtype in candidates if elements.can_hold(dtype, _kind_of_class(type(item)))]
            if not candidates:
                wanted = elements.text or (kind_of(items[0]) if index else "a number or a string")
                return _located(WrongElement(f"expected {wanted}, got {kind_of(item)}"), index, shape)
    return WrongElement(f"cannot make an array of {elements.text} from a list")


def _fill(items: list[Any], shape: list[int], target: DType) -> Array:
    kind = python_kind(target)
    if kind is int:
        limits = np.iinfo(target) if target.kind in "iu" else dtypes.load_ml_dtypes().iinfo(target)
        low, high = int(limits.min), int(limits.max)
        if items and not (low <= min(items) and max(items) <= high):
            index = next(index for index, item in enumerate(items) if not low <= item <= high)
            raise _out_of_range(items, index, shape, target)
    elif kind in (float, complex):
        return _fill_floats(items, shape, target)
    elif kind in (str, bytes):
        _check_fixed_width(items, shape)
    return np.array(items, target)


def _fill_floats(items: list[Any], shape: list[int], target: DType) -> Array:
    try:
        wide = np.array(items, _NATURAL[python_kind(target)])
    except OverflowError:
        raise ValueProblem(f"an int is out of range for {target}") from None
    if wide.dtype == target:
        return wide
    with np.errstate(all="ignore"):
        narrow = wide.astype(target)
        lost = (np.isfinite(wide) != np.isfinite(narrow)) | (np.isnan(wide) != np.isnan(narrow))
        if target.itemsize == 1:  # Some of these saturate instead of overflowing.
            limits = dtypes.load_ml_dtypes().finfo(target)
            lost |= np.isfinite(wide) & (np.abs(wide) > float(limits.max) * (1 + float(limits.eps) / 2))
    if lost.any():
        raise _out_of_range(items, int(lost.argmax()), shape, target)
    return narrow


def _check_ints(items: list[Any], array: Array, shape: list[int]) -> None:
    wide = (array.real if array.dtype.kind == "c" else array).astype(np.float64)
    always_exact = {"float64": 1 << 53, "float32": 1 << 24}.get(array.dtype.name, 0)
    for index in np.flatnonzero(np.abs(wide) >= always_exact).tolist():
        item = items[index]
        if isinstance(item, int) and not (float(item) == wide[index] and is_a_float(item)):
            raise _located(ValueProblem(f"{array.dtype} cannot hold all the digits of {shown(item)}"), index, shape)


def _check_fixed_width(items: list[Any], shape: list[int]) -> None:
    advice = "send an array of dtype object"
    lengths = list(map(len, items))
    if max(lengths, default=0) * len(items) > _FREE_PADDING + _MAX_PADDING_RATIO * sum(lengths):
        raise ValueProblem("strings too uneven in length for a fixed-width array", advice)
    for index, item in enumerate(items):
        if item[-1:] in ("\0", b"\0"):
            raise _located(ValueProblem("a fixed-width array would drop a trailing NUL", advice), index, shape)


def _out_of_range(items: list[Any], index: int, shape: list[int], target: DType) -> ValueProblem:
    item = items[index]
    number = "an int" if isinstance(item, int) and item.bit_length() > 128 else repr(item)
    return _located(ValueProblem(f"{number} is out of range for {target}"), index, shape)


def _located(problem: ValueProblem, flat_index: int, shape: list[int]) -> ValueProblem:
    for size in reversed(shape):
        flat_index, index = divmod(flat_index, size)
        problem.within(index)
    return problem
