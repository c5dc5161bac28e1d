"""The converter for unions.

A member that takes the value as it is wins. Failing that, the first member that can convert it does. Nested unions
would try a value once for each way down to it, so each remembers its verdicts, which keeps the time linear.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from packcall._values.problems import ValueProblem
from packcall_server._binding.converter import Converter, Mismatch, Scope
from packcall_server._binding.scalars import WrongChoice
from packcall_server._binding.tensor_spec import TensorSpec


class _Refusal(NamedTuple):
    """A problem without its traceback, which would tie the call's tensors into a cycle."""

    relevance: tuple[bool, int]
    cls: type[ValueProblem]
    what: str
    advice: str
    steps: list[object]

    def problem(self) -> ValueProblem:
        problem = self.cls(self.what, self.advice)
        problem.steps = list(self.steps)
        return problem


class Union(Converter):
    def __init__(self, members: Sequence[Converter]) -> None:
        super().__init__(" | ".join(member.text for member in members))
        self._members = members
        self._besides_none = [member for member in members if member.passes != {type(None)}]
        self.passes = frozenset().union(*(member.passes for member in members))

    def convert(self, value: Any, scope: Scope) -> Any:
        if type(value) in self.passes:
            return value
        if isinstance(value, (list, tuple, Mapping)):
            key = (id(self), id(value), id(scope.sizes), scope.exact)
            if key not in scope.verdicts:
                # The entry holds what its key names, so that no id is used again.
                scope.verdicts[key] = (value, scope.sizes, self._choose(value, scope), scope.sizes)
            _, _, verdict, scope.sizes = scope.verdicts[key]
        else:
            verdict = self._choose(value, scope)
        if type(verdict) is _Refusal:
            raise verdict.problem()
        return verdict

    def _choose(self, value: Any, scope: Scope) -> Any:
        was_exact, sizes = scope.exact, scope.sizes
        refusals: list[_Refusal] = []
        for exact in (True, False) if len(self._besides_none) > 1 and not was_exact else (was_exact,):
            refusals.clear()
            for member in self._besides_none:
                scope.exact = exact
                try:
                    return member.convert(value, scope)
                except ValueProblem as problem:
                    scope.sizes = sizes
                    if problem.steps or not isinstance(problem, Mismatch):
                        relevance = (not isinstance(problem, WrongChoice), len(problem.steps))
                        refusals.append(_Refusal(relevance, type(problem), problem.what, problem.advice, problem.steps))
                finally:
                    scope.exact = was_exact
        # The member that got furthest into the value is likely the one that was meant.
        none_fits = _Refusal((False, 0), Mismatch, self.mismatch(value).what, "", [])
        return max(refusals, key=lambda refusal: refusal.relevance, default=none_fits)

    def narrowed(self, spec: TensorSpec) -> Converter:
        return Union([member.narrowed(spec) for member in self._members])

    def tensor_spec(self) -> TensorSpec | None:
        return self._besides_none[0].tensor_spec() if len(self._besides_none) == 1 else None

    def named_parts(self) -> dict[str, Converter] | None:
        return self._besides_none[0].named_parts() if len(self._besides_none) == 1 else None

    def yielded(self) -> Converter | None:
        items = [item for member in self._members if (item := member.yielded()) is not None]
        return Union(items) if len(items) > 1 else next(iter(items), None)
