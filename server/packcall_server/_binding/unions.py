"""The converter for unions.

A member that takes the value as it is wins. Failing that, the first member that can convert it does. A dataclass
travels with all of its fields and without its name, so those that have just a dict's keys come first, and only one of
them may fit. Nested unions would try a value once for each way down to it, so each remembers its verdicts, which keeps
the time linear.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from packcall._values.problems import ValueProblem
from packcall_server._binding.converter import Converter, Mismatch, Scope, WouldChange
from packcall_server._binding.description import Kind
from packcall_server._binding.scalars import WrongChoice
from packcall_server._binding.tensor_spec import TensorSpec


def cannot_tell(one: str, other: str) -> WouldChange:
    what = f"cannot tell {one} from {other}, which has the same fields,"
    return WouldChange(what, "give each a field whose type is a Literal of its own")


class Union(Converter):
    kind = Kind.UNION

    def __init__(self, members: Sequence[Converter]) -> None:
        # `A | B | None` is flat already, but an alias or a default of None makes a union of unions.
        parts = [inner for member in members for inner in (member.parts if isinstance(member, Union) else [member])]
        super().__init__(" | ".join(member.text for member in members), parts=parts)
        self._besides_none = [member for member in self.parts if member.passes != {type(None)}]
        self.passes = frozenset().union(*(member.passes for member in members))

    def convert(self, value: Any, scope: Scope) -> Any:
        if type(value) in self.passes:
            return value
        if isinstance(value, (list, tuple, Mapping)):
            key = (id(self), id(value), id(scope.sizes), scope.exact)
            if key not in scope.verdicts:
                # The entry holds what its key names, so that no id is used again.
                scope.verdicts[key] = (value, scope.sizes, self._choose(value, scope), scope.sizes)
            _, _, carried, scope.sizes = scope.verdicts[key]
        else:
            carried = self._choose(value, scope)
        if issubclass(type(carried), ValueProblem):
            raise _copy(carried)
        return carried

    def convert_all(self, values: Sequence[Any], scope: Scope) -> Sequence[Any]:
        others = [value for value in values if type(value) not in self.passes]
        was_exact, sizes, scope.exact = scope.exact, scope.sizes, True
        try:
            for member in self._besides_none:
                with contextlib.suppress(ValueProblem):
                    if member.convert_all(others, scope) is others:
                        return values
                scope.sizes = sizes
        finally:
            scope.exact = was_exact
        return super().convert_all(values, scope)

    def _choose(self, value: Any, scope: Scope) -> Any:
        """Returns the converted value, or else the problem."""
        was_exact, sizes = scope.exact, scope.sizes
        refusals: list[ValueProblem] = []
        for exact in (True, False) if len(self._besides_none) > 1 and not was_exact else (was_exact,):
            refusals.clear()
            namesakes = [] if exact else self._dataclasses_with_the_keys_of(value, scope)
            for member in dict.fromkeys((*namesakes, *self._besides_none)) if namesakes else self._besides_none:
                scope.exact = exact
                try:
                    converted = member.convert(value, scope)
                    rivals = namesakes[namesakes.index(member) + 1 :] if member in namesakes else ()
                    if rival := next((each for each in rivals if each.fits(value, scope)), None):
                        raise cannot_tell(member.text, rival.text)
                    return converted
                except ValueProblem as problem:
                    scope.sizes = sizes
                    if isinstance(problem, WouldChange):  # Another member would make yet another value of it.
                        return _copy(problem)
                    if problem.steps or not isinstance(problem, Mismatch):
                        refusals.append(_copy(problem))
                finally:
                    scope.exact = was_exact
        return max(refusals, key=_relevance, default=self.mismatch(value))

    def _dataclasses_with_the_keys_of(self, value: Any, scope: Scope) -> list[Converter]:
        if scope.is_result or not isinstance(value, Mapping):
            return []
        keys = set(value)
        return [each for each in dict.fromkeys(self._besides_none) if each.sent_fields == keys]

    def narrowed(self, spec: TensorSpec) -> Converter:
        return Union([member.narrowed(spec) for member in self.parts])

    def yielded(self) -> Converter | None:
        items = [item for member in self.parts if (item := member.yielded()) is not None]
        return Union(items) if len(items) > 1 else next(iter(items), None)


def _copy(problem: ValueProblem) -> ValueProblem:
    """Without its traceback, which would tie the call's tensors into a cycle."""
    copy = type(problem)(problem.what, problem.advice)
    copy.steps = list(problem.steps)
    return copy


def _relevance(problem: ValueProblem) -> tuple[bool, int]:
    """The member that got furthest into the value is likely the one that was meant."""
    return not isinstance(problem, WrongChoice), len(problem.steps)
