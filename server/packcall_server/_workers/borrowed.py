"""A worker's copies of stored values, and what its functions have changed in them. `loans.py` is the server's side.

A stored value comes inside a call, wrapped in extension types. Each tensor, container and other mutable part of it
has a key. A copy is watched for as long as anything holds it, so an object's later writes count too.
"""

from __future__ import annotations

import functools
import operator
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from packcall._values import interop
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall._values.engine import CPU, Engine
from packcall._values.extensions import Extension, register_type, registration_for
from packcall_server._binding import contents, trees
from packcall_server._context import current_state
from packcall_server._hosting import engines

# [key, array, engine, is writable]
TENSOR = "packcall.lent.tensor"
# [value, [[key, the path to a part, whether that is a container that can be written back], ...]]
VALUE = "packcall.lent.value"
# The key of something that the other end already has.
KNOWN = "packcall.lent.known"


@dataclass
class _Copy:
    value: Any
    # As it was when the server last heard of it: an array, a container's fingerprints, or one fingerprint.
    before: Any = None
    is_container: bool = False


class Borrowed:
    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self._keys: dict[int, int] = {}
        self._addresses: set[int] = set()

    def register_types(self) -> None:
        unpackers: dict[str, Callable[[Any], Any]] = {
            TENSOR: lambda fields: self._take_tensor(*fields),
            VALUE: lambda fields: self._take_value(*fields),
            KNOWN: lambda key: self._copies[key].value,
        }
        for name, unpack in unpackers.items():
            register_type(name, type("Lent", (), {}), repr, unpack)

    def changes(self) -> tuple[dict[int, Any], list[int]]:
        """What has changed, by key, and the keys of the copies that something still holds."""
        changes = {key: change for key in sorted(self._copies) if (change := self._change(self._copies[key]))}
        # A part's key is above its container's, which lets go of it first.
        for key in sorted(self._copies):
            if _holders(self._copies[key]) <= _holders(_Copy(object())):
                self._forget(self._copies.pop(key))
        return changes, list(self._copies)

    def _take_tensor(self, key: int, array: Array, engine: Engine, is_writable: bool) -> Any:
        # A copy owns its memory, so every view of it holds it.
        tensor = array.copy() if engine == CPU else engines.place(array, engine)
        if not is_writable:
            tensor.flags.writeable = False
        self._watch(key, _Copy(tensor, array))
        self._addresses.add(trees.address(tensor))
        _mark_stored(trees.address(tensor))
        return tensor

    def _take_value(self, value: Any, parts: list[tuple[int, list[Any], bool]]) -> Any:
        copies = []
        for key, path, is_container in parts:
            copies.append(_Copy(functools.reduce(operator.getitem, path, value), None, is_container))
            self._watch(key, copies[-1])
        for copy in copies:
            copy.before = self._state(copy)
        _mark_stored(id(value))
        return value

    def _watch(self, key: int, copy: _Copy) -> None:
        self._copies[key] = copy
        self._keys[id(copy.value)] = key
        _mark_stored(id(copy.value))

    def _forget(self, copy: _Copy) -> None:
        self._keys.pop(id(copy.value), None)
        if isinstance(copy.before, np.ndarray):
            self._addresses.discard(trees.address(copy.value))

    def _change(self, copy: _Copy) -> Any:
        before = copy.before
        if isinstance(before, np.ndarray):
            after = interop.to_numpy(copy.value)
            is_alike = (after.shape, after.dtype) == (before.shape, before.dtype)
            changed = np.asarray(not is_alike or _bits(after) != _bits(before))
            if not changed.any():
                return None
            copy.before = after.copy()
            return ("tensor", changed, after, checksum(before, changed)) if is_alike else ("other",)
        copy.before = after = self._state(copy)
        if not copy.is_container:
            return ("other",) if after != before else None
        kept = [name for name in before if name in after]
        if kept != list(after)[: len(kept)]:
            kept = []  # Its order has changed, so all of it is put back.
        unchanged = {name for name in kept if after[name] == before[name]}
        written = {name: self._for_server(copy.value[name]) for name in after if name not in unchanged}
        removed = list(before.keys() - kept)
        return ("container", removed, written) if removed or written else None

    def _state(self, copy: _Copy) -> Any:
        if not copy.is_container:
            return self._contents(copy.value, 0)
        return {name: self._fingerprint(item, 0) for name, item in (trees.children(copy.value) or {}).items()}

    def _fingerprint(self, value: Any, depth: int) -> Any:
        if type(value) in trees.SCALARS:
            return type(value), repr(value) if value == 0 else value  # -0.0 equals 0.0.
        return self._keys[id(value)] if id(value) in self._keys else self._contents(value, depth)

    def _contents(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            return None
        if trees.is_array(value) and trees.address(value) in self._addresses:
            return trees.address(value), value.shape, value.dtype  # Its elements are watched under its own key.
        if registration := registration_for(value):
            return registration.name, self._fingerprint(registration.pack(value), depth + 1)
        if (inside := trees.children(value)) is not None:
            return type(value), [(name, self._fingerprint(item, depth + 1)) for name, item in inside.items()]
        return type(value), contents.digest(value)

    def _for_server(self, value: Any) -> Any:
        def known(leaf: Any) -> Any:
            return Extension(KNOWN, self._keys[id(leaf)]) if id(leaf) in self._keys else leaf

        return trees.map_leaves(value, known, lambda part: id(part) in self._keys or is_packed(part))


def is_packed(value: Any) -> bool:
    return isinstance(value, Extension) or registration_for(value) is not None


def checksum(array: Array, where: Array) -> int:
    elements = _bits(array)[where]
    return zlib.crc32(elements.data if elements.dtype.kind == "u" else ascii(elements.tolist()).encode())


def _mark_stored(identity: int) -> None:
    """So that annotations treat it as they do in the server."""
    cast("set[int]", current_state().in_place).add(identity)


def _bits(array: Array) -> Array:
    """So that a NaN equals itself, and -0.0 differs from 0.0."""
    if array.dtype.hasobject or array.dtype.kind in "SUT":
        return array
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _holders(copy: _Copy) -> int:
    """Lists and dicts have no weak references."""
    return sys.getrefcount(copy.value)
