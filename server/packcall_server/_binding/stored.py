"""Keeping what a call writes to a stored value, when an annotation made the function a converted copy of it.

Changes to a copied list, dict or plain dataclass are made to the stored one. Any other change fails the call.
"""

from __future__ import annotations

import enum
import operator
import threading
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from packcall._errors import BadArgument, undeliverable
from packcall._values.fields import plain_names
from packcall._values.problems import ValueProblem
from packcall_server._binding import contents, trees
from packcall_server._binding.converter import kind_of

_ABSENT: Any = object()
_IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset, enum.Enum, np.generic)
_ADVICE = "store it as the annotation has it, or annotate it as it is stored"
# Makes looking for another call's write, and writing, one step. A worker's writes come back under it too.
writing = threading.RLock()


class StoredCopies:
    """The copies among one call's arguments."""

    def __init__(
        self, name: str, given: tuple[Any, Any], bound: tuple[Any, Any], in_place: Collection[int], has_validators: bool
    ) -> None:
        self._name = name
        self._in_place = in_place
        self._copies: dict[int, _Copy] = {}
        # By the id of each converted part: that part, which keeps the id its own, and what is stored in its place.
        self.originals: dict[int, tuple[Any, Any]] = {}
        for root, before, after in zip(("args", "kwargs"), given, bound, strict=True):
            self._find(before, after, (root,), is_stored=False, is_faithful=not has_validators)

    def write_back(self) -> None:
        """Raises if some write cannot stand. It may be called again, as for each item of a generator."""
        for copy in self._copies.values():
            try:
                copy.write_back(self.originals)
            except ValueProblem as problem:
                root, *path = copy.path
                problem.steps = path[::-1]
                self._copies = {}
                raise undeliverable(BadArgument(f"{self._name} {problem.describe(root)}")) from None

    def _find(self, given: Any, bound: Any, path: tuple[Any, ...], is_stored: bool, is_faithful: bool) -> None:
        """Below a constructor or validator of the user's, a part is not known to stand for the one in its place."""
        if given is bound or id(bound) in self._copies or id(bound) in self._in_place:
            return
        is_stored = is_stored or id(given) in self._in_place
        is_faithful = is_faithful and given is not _ABSENT
        if is_stored and is_faithful:
            self.originals[id(bound)] = bound, given
        if isinstance(bound, _IMMUTABLE) or trees.is_jax(bound) or _is_view(given, bound):
            return
        parts = trees.children(bound)
        if parts is not None and not isinstance(bound, Mapping | Collection):
            is_faithful = is_faithful and plain_names(type(bound)) is not None
        if is_stored:
            self._copies[id(bound)] = _Copy(given, bound, path, is_faithful)
        for key, item, bound_key, bound_item in _pairs(given, bound, parts or {}):
            if is_stored and is_faithful and key is not bound_key and isinstance(bound, Mapping):
                self.originals[id(bound_key)] = bound_key, key
            if is_stored or item is not _ABSENT:
                self._find(item, bound_item, (*path, key), is_stored, is_faithful)


class _Copy:
    def __init__(self, stored: Any, copy: Any, path: tuple[Any, ...], is_faithful: bool) -> None:
        self.path = path
        self._stored = stored
        self._copy = copy
        self._is_faithful = is_faithful
        self._seen = _state(copy)
        self._stored_then = dict(trees.children(stored) or {}) if isinstance(stored, list | dict) else None

    def write_back(self, originals: Mapping[int, tuple[Any, Any]]) -> None:
        then, now = self._seen, _state(self._copy)
        has_parts = isinstance(now, dict)
        if (list(then) == list(now) and _same(then.values(), now.values())) if has_parts else now == then:
            return
        if not (has_parts and self._is_faithful and self._stored_then is not None):
            what = f"wrote to the {kind_of(self._copy)} that its annotation made of a stored value, which is unchanged,"
            raise ValueProblem(what, _ADVICE)

        def as_stored(part: Any) -> Any:
            return originals[id(part)][1] if id(part) in originals else part

        is_list = isinstance(self._stored, list)
        seen, written = (
            {name if is_list else as_stored(name): as_stored(item) for name, item in each.items()}
            for each in (then, now)
        )
        if not write_items(self._stored, self._stored_then, seen, written):
            raise ValueProblem(
                "wrote to a converted copy of a stored value that another call changed meanwhile", _ADVICE
            )
        self._seen = now


def write_items(stored: Any, lent: dict[Any, Any], then: Mapping[Any, Any], now: Mapping[Any, Any]) -> bool:
    """Change a stored container as its copy changed from `then` to `now`, unless another call wrote to the same place.

    `lent` has the children that it had when the copy was last in step with it, and is brought up to date.
    """
    changed = [name for name in {**then, **now} if then.get(name, _ABSENT) is not now.get(name, _ABSENT)]
    with writing:
        current = trees.children(stored) or {}
        is_list = isinstance(stored, list)
        if is_list and then.keys().isdisjoint(changed):
            stored.extend(now[name] for name in changed)
        elif any(current.get(name, _ABSENT) is not lent.get(name, _ABSENT) for name in changed) or (
            is_list and len(current) != len(lent)
        ):
            return False
        elif is_list:
            stored[:] = [current[index] if then.get(index, _ABSENT) is item else item for index, item in now.items()]
        elif isinstance(stored, MutableMapping):
            _write_entries(stored, changed, then, now)
        else:
            for name in changed:
                object.__setattr__(stored, name, now[name])
    for name in changed:
        if name in now:
            lent[name] = now[name]
        else:
            lent.pop(name, None)
    return True


def _write_entries(stored: Any, changed: list[Any], then: Mapping[Any, Any], now: Mapping[Any, Any]) -> None:
    for key in changed:
        if key in now:
            stored[key] = now[key]
        else:
            del stored[key]
    if list(now) != [key for key in {**then, **now} if key in now]:
        for key in [key for key in now if key in stored]:
            stored[key] = stored.pop(key)


def _state(value: Any) -> Any:
    parts = trees.children(value)
    return contents.digest(value) if parts is None else dict(parts)


def _same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_view(given: Any, bound: Any) -> bool:
    return trees.is_array(given) and trees.is_array(bound) and trees.address(given) == trees.address(bound)


def _pairs(given: Any, bound: Any, parts: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Each of a converted container's keys and items, after those that they were made of."""
    sources = trees.children(given) or {}
    if isinstance(given, Mapping) and not isinstance(bound, Mapping):
        fields = getattr(type(bound), "model_fields", {})
        for name, (key, item) in zip(getattr(bound, "_fields", parts), parts.items(), strict=True):
            source = name if name in sources else getattr(fields.get(name), "alias", None) or name
            yield source, sources.get(source, _ABSENT), key, item
    else:
        each_source = iter(sources.items())
        for key, item in parts.items():
            yield (*next(each_source, (key, _ABSENT)), key, item)
