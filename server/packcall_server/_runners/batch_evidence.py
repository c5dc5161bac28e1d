"""What a batched function's runs have shown about whether its calls may be joined.

A part of a result may have the batch's length by chance: the labels that every caller sent, say, or the top k. Calls
of one key differ only in their rows, so the part is known to follow them once two runs of that key, with different
numbers of rows, have had the same layout. Until then a batch is in doubt, and one of its calls runs alone to settle it.
"""

from __future__ import annotations

import logging
import math
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packcall._values import interop
from packcall_server._binding import contents, trees
from packcall_server._runners import rows
from packcall_server._runners.rows import Arguments, Layout, Rows

logger = logging.getLogger("packcall.calls")

_REMEMBERED_KEYS = 256
_NAME_THEM = 'name the parameters that have one item for each row, as in rows=("inputs",)'


@dataclass
class _Kind:
    """What is known of the calls of one key."""

    layout: Layout | None = None
    first_count: int = 0
    follows_rows: bool = False
    runs_alone: bool = False
    # Each is a set of tensor arguments that differed among the calls of a batch which gave the right values.
    may_differ: set[frozenset[rows.Path]] = field(default_factory=set)


class Evidence:
    def __init__(self, name: str, has_named_rows: bool) -> None:
        self._name = name
        self._has_named_rows = has_named_rows
        self._lock = threading.Lock()
        self._kinds: dict[int, _Kind] = {}
        self._some_follow_rows = False
        self._some_run_alone = False
        self._has_shared_tensor = False
        self._warnings: set[str] = set()

    def may_join(self, call: Rows) -> bool:
        is_ambiguous = self._has_shared_tensor and len(call.lengths) > 1
        return bool(call.count) and not is_ambiguous and not self._kind(call).runs_alone

    def note_alone(self, call: Rows, layout: Layout | None) -> None:
        """A call ran alone, and returned."""
        if not call.lengths:
            what = "has no list or tensor in the parameters of rows=" if self._has_named_rows else "has no tensor"
            self.warn(f"was called in a way that {what} to join", _NAME_THEM)
        elif len(set(call.lengths.values())) > 1 and not self._has_named_rows:
            self._has_shared_tensor = True
            self.warn("takes tensors of different lengths, and nothing says which have rows", _NAME_THEM)
        elif call.count:
            self.note(call, layout, call.count)

    def note(self, call: Rows, layout: Layout | None, count: int) -> None:
        kind = self._kind(call)
        if layout is None:
            kind.runs_alone = self._some_run_alone = True
            self.warn_of_result()
        elif kind.layout is None:
            kind.layout, kind.first_count = layout, count
        elif dict(layout) != dict(kind.layout):
            kind.runs_alone = self._some_run_alone = True
            fix = "name its joined parameters with rows=, and return a list with one item for each row"
            self.warn("returns rows whose shape is not the same from one call to the next", fix)
        elif count != kind.first_count:
            kind.follows_rows = self._some_follow_rows = True

    def trusts_lengths(self, call: Rows, arguments: Arguments, layout: Layout, count: int) -> bool:
        """Whether a batch's result can be shared out by its lengths."""
        if self._kind(call).follows_rows or all(shape == "absent" for _, shape in layout):
            return True
        (path, shape), *others = layout
        if path or others or self._some_run_alone:
            return False
        if not self._has_named_rows:
            return shape is not None and self._some_follow_rows
        # The whole result was promised to be rows. It is doubted only for a length that could be another's.
        shared = [each for path, each in rows.each_argument(arguments) if path not in call.lengths]
        return count not in (*(shape or ()), *(len(each) for each in shared if isinstance(each, list | tuple)))

    def untried_difference(self, call: Rows, first: Arguments, last: Arguments) -> frozenset[rows.Path] | None:
        """If one of several tensor arguments might be no rows at all, such as a table, those in which calls differ."""
        if self._has_named_rows or len({path[:2] for path in call.lengths}) < 2:
            return None
        differing = frozenset(path for path in call.lengths if not _is_equal(rows.at(first, path), rows.at(last, path)))
        return None if differing in self._kind(call).may_differ else differing

    def compare(self, call: Rows, differing: frozenset[rows.Path], joined: Any, alone: Any) -> None:
        kind = self._kind(call)
        if is_close(joined, alone):
            kind.may_differ.add(differing)
        else:
            kind.runs_alone = True
            self.warn("gave a call another result in a batch than alone", _NAME_THEM)

    def warn_of_result(self) -> None:
        self.warn("does not return one row for each row of its arguments", "return only rows, or drop batch=")

    def warn(self, what: str, fix: str) -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            logger.warning("%s %s, so such calls run one by one; %s", self._name, what, fix)

    def _kind(self, call: Rows) -> _Kind:
        # Not the key itself, which may hold a long text.
        hashed = hash(call.key)
        with self._lock:
            kind = self._kinds[hashed] = self._kinds.pop(hashed) if hashed in self._kinds else _Kind()
            if len(self._kinds) > _REMEMBERED_KEYS:
                del self._kinds[next(iter(self._kinds))]
        return kind


def is_close(joined: Any, alone: Any) -> bool:
    """Equal, but for the rounding that comes of adding in another order."""
    if isinstance(joined, float) and isinstance(alone, float):
        return math.isclose(joined, alone, rel_tol=1e-3, abs_tol=1e-6) or (joined != joined and alone != alone)
    if interop.is_tensor(joined) and interop.is_tensor(alone):
        these, those = interop.to_numpy(joined), interop.to_numpy(alone)
        if these.shape != those.shape or not ("float" in these.dtype.name or these.dtype.kind == "c"):
            return np.array_equal(these, those)
        tolerance = 1e-4 if these.dtype.itemsize > 2 else 3e-2
        these, those = these.astype(complex), those.astype(complex)
        scale = np.abs(those[np.isfinite(those)]).max(initial=0)
        return np.allclose(these, those, rtol=0, atol=tolerance * scale, equal_nan=True)
    parts, others = trees.children(joined), trees.children(alone)
    if parts is None or others is None:
        return contents.meaning(joined) == contents.meaning(alone)
    return parts.keys() == others.keys() and all(is_close(parts[name], others[name]) for name in parts)


def _is_equal(these: Any, those: Any) -> bool:
    return np.array_equal(interop.to_numpy(these), interop.to_numpy(those))
