"""What a batched function's runs have shown about whether its calls may be joined.

A part of a result may have the batch's length by chance: the labels that every caller sent, say, or the top k. Calls
of one key differ only in their rows, so the part is known to follow them once two runs of that key, with different
numbers of rows, have had the same layout. Until then a batch is in doubt, and one of its calls runs alone to settle it.
"""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass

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


class Evidence:
    def __init__(self, name: str, has_named_rows: bool) -> None:
        self._name = name
        self._has_named_rows = has_named_rows
        self._lock = threading.Lock()
        self._kinds: dict[int, _Kind] = {}
        self._some_follow_rows = False
        self._some_run_alone = False
        self._warnings: set[str] = set()

    def may_join(self, call: Rows) -> bool:
        # One of several tensors might be a table that only happens to be as long as the others.
        is_ambiguous = len(call.lengths) > 1 and not self._has_named_rows
        return bool(call.count) and not is_ambiguous and not self._kind(call).runs_alone

    def note_alone(self, call: Rows, layout: Layout | None) -> None:
        """A call ran alone, and returned."""
        if not call.lengths:
            what = "has no list or tensor in the parameters of rows=" if self._has_named_rows else "has no tensor"
            self.warn(f"was called in a way that {what} to join", _NAME_THEM)
        elif len(call.lengths) > 1 and not self._has_named_rows:
            self.warn("takes several tensors, and nothing says which have rows", _NAME_THEM)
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
