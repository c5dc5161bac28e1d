"""Stored values, lent to a worker. They stay ours, so they survive its crash. `borrowed.py` is the worker's side.

What a function changes in its copy is written back, or its call fails.
"""

from __future__ import annotations

import enum
import secrets
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from packcall._calls.handles import Referring
from packcall._errors import remote_error
from packcall._values import dtypes, fields, interop
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall._values.engine import CPU
from packcall._values.extensions import Extension, registration_for
from packcall._values.problems import type_name
from packcall_server._binding import trees
from packcall_server._binding.stored import write_items, writing
from packcall_server._context import CallState
from packcall_server._workers.borrowed import KNOWN, TENSOR, VALUE, checksum, is_packed


@dataclass
class _Loan:
    stored: Any
    # A container's items, as the worker knows them.
    items: dict[Any, Any]


class _Lost(Exception):
    """Why a write cannot stand."""


class Loans:
    """All that one worker has borrowed."""

    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}
        # A caller may send an extension of our names, but cannot name a loan with it.
        self._last_key = secrets.randbits(60)

    def __bool__(self) -> bool:
        return bool(self._loans)

    def add(self, stored: Any, items: dict[Any, Any] | None = None) -> int:
        self._last_key += 1
        self._loans[self._last_key] = _Loan(stored, items or {})
        return self._last_key

    def collect(self, changes: dict[int, Any], still_held: list[int]) -> None:
        lost = []
        with writing:
            for key, (kind, *change) in changes.items():
                if (loan := self._loans.get(key)) is None:
                    continue
                try:
                    if kind == "tensor":
                        _write_tensor(loan.stored, *change)
                    elif kind == "container":
                        _write_items(loan, change[0], trees.map_leaves(change[1], self._known, is_packed))
                    else:
                        raise _Lost("it cannot be changed in place from there; return the new value, with keep=True")
                except _Lost as reason:
                    lost.append(f"its write to a stored {type_name(loan.stored)} did not stand: {reason}")
        self._loans = {key: self._loans[key] for key in still_held if key in self._loans}
        if lost:
            message = f"the function ran in a worker process, and {lost[0]}"
            raise remote_error("RuntimeError", message, builtin="RuntimeError")

    def _known(self, leaf: Any) -> Any:
        return self._loans[leaf.value].stored if isinstance(leaf, Extension) and leaf.name == KNOWN else leaf


class Lender:
    """Wraps the stored values in one call's arguments, and in its callbacks' results."""

    def __init__(self, loans: Loans, call: CallState) -> None:
        self._loans = loans
        self._call = call
        self._keys: dict[int, int] = {}

    def lend(self, value: Any) -> Any:
        if not (self._call.in_place or self._call.has_callbacks):
            return value
        return trees.map_leaves(value, self._lend_leaf, lambda part: self._is_stored(part) or is_packed(part))

    def _is_stored(self, value: Any) -> bool:
        return id(value) in self._call.in_place

    def _lend_leaf(self, leaf: Any) -> Any:
        if self._is_stored(leaf):
            if id(leaf) in self._keys:
                return Extension(KNOWN, self._keys[id(leaf)])
            parts: list[tuple[int, list[Any], bool]] = []
            lent = self._lend_stored(leaf, [], parts)
            if parts and not parts[0][1]:
                self._keys[id(leaf)] = parts[0][0]
            return Extension(VALUE, [lent, parts]) if parts else lent
        if is_packed(leaf):
            return _repacked(leaf, self.lend)
        if callable(leaf) and not isinstance(leaf, type | Referring):
            return lambda *args, **kwargs: self.lend(leaf(*args, **kwargs))
        return leaf

    def _lend_stored(self, value: Any, path: list[Any], parts: list[tuple[int, list[Any], bool]]) -> Any:
        if type(value) in trees.SCALARS or isinstance(value, _NOT_COPIED) or len(path) > MAX_DEPTH:
            return value
        if _is_dense(value):
            return self._lend_tensor(value)
        inside = None if is_packed(value) or fields.is_model(value) else trees.children(value)
        if inside is None or not all(map(_arrives_as_it_is, inside)):
            if is_packed(value) or not callable(value):
                parts.append((self._loans.add(value), path, False))
            return self._lend_memory_of(value)
        items = dict(inside)
        if not isinstance(value, tuple):
            parts.append((self._loans.add(value, items), path, True))
        lent = {name: self._lend_stored(item, [*path, name], parts) for name, item in items.items()}
        return trees.rebuild(value, lent)

    def _lend_memory_of(self, value: Any) -> Any:
        """Only the tensors that are its own memory: a write to one that `pack` has just made would be lost."""
        own = {trees.address(leaf): leaf for leaf in trees.leaves(_packed(value)) if _is_dense(leaf)}

        def lend(leaf: Any) -> Any:
            if _is_dense(leaf):
                return self._lend_tensor(leaf) if trees.address(leaf) in own else leaf
            return self._lend_memory_of(leaf) if is_packed(leaf) else leaf

        def lend_all(packed: Any) -> Any:
            return trees.map_leaves(packed, lend, is_packed)

        return _repacked(value, lend_all) if is_packed(value) else lend_all(value)

    def _lend_tensor(self, tensor: Any) -> Extension:
        if id(tensor) in self._keys:
            return Extension(KNOWN, self._keys[id(tensor)])
        self._keys[id(tensor)] = key = self._loans.add(tensor)
        is_writable = not isinstance(tensor, np.ndarray) or tensor.flags.writeable
        return Extension(TENSOR, [key, tensor, interop.engine_of(tensor), is_writable])


_NOT_COPIED = (Referring, enum.Enum, np.generic, int, float, complex, str, bytes)


def _is_dense(value: Any) -> bool:
    return trees.is_array(value) and str(getattr(value, "layout", "torch.strided")) == "torch.strided"


def _packed(value: Any) -> Any:
    if registration := registration_for(value):
        return registration.pack(value)
    return value.value if isinstance(value, Extension) else value


def _repacked(value: Any, change: Callable[[Any], Any]) -> Extension:
    return Extension((registration_for(value) or value).name, change(_packed(value)))


def _arrives_as_it_is(key: Any) -> bool:
    return all(map(_arrives_as_it_is, key)) if type(key) is tuple else type(key) in trees.SCALARS and key == key


def _write_tensor(stored: Any, changed: Array, after: Array, checksum_before: int) -> None:
    """Only the elements that changed, so that others' writes to the rest stand."""
    now = interop.to_numpy(stored)
    if (
        now.shape != after.shape
        or checksum(now.astype(dtypes.native(now.dtype), copy=False), changed) != checksum_before
    ):
        raise _overtaken()
    if interop.engine_of(stored) != CPU:
        mask = interop.to_torch(changed).to(stored.device)
        stored.detach().copy_(interop.to_torch(after).to(stored.device).where(mask, stored))
    elif now.flags.writeable:
        np.copyto(now, after, casting="unsafe", where=changed)
    else:
        raise _Lost("it is read-only")


def _write_items(loan: _Loan, removed: list[Any], written: dict[Any, Any]) -> None:
    then, gone = dict(loan.items), set(removed)
    now = {name: item for name, item in then.items() if name not in gone} | written
    if not isinstance(loan.stored, list | MutableMapping) and (
        isinstance(loan.stored, Mapping) or now.keys() != then.keys()
    ):
        raise _Lost("it cannot take that change")
    if not write_items(loan.stored, loan.items, then, now):
        raise _overtaken()
    loan.items = now


def _overtaken() -> _Lost:
    return _Lost("another call wrote to the same place since the worker got its copy; run such calls in turn")
