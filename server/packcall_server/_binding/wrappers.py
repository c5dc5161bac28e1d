"""What a `functools.wraps` decorator does to a signature.

`wraps` claims that the wrapper is called as the wrapped function is, but many supply an argument, take one of their
own, or change the result. Only the wrapper's source tells. Where it shows no such thing, the claim is believed.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from inspect import Parameter
from types import FunctionType
from typing import Any

_EMPTY = Parameter.empty
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_DICT_WRITERS = ("pop", "popitem", "setdefault", "update", "clear")


@dataclasses.dataclass(frozen=True)
class Hint:
    """An annotation that may not hold at the wrapper. A value is converted if it fits, and otherwise left alone."""

    annotation: Any


class _Source:
    """What a wrapper's body does. With no source, it does nothing."""

    def __init__(self, wrapper: FunctionType) -> None:
        self.nodes: list[ast.AST] = []
        with contextlib.suppress(OSError, SyntaxError, TypeError):
            text = inspect.getsource(wrapper.__code__)
            self.nodes = list(ast.walk(ast.parse(f"if True:\n{text}" if text[0].isspace() else text)))
        self._globals = wrapper.__globals__
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
        names = {name for name, cell in cells if cell.cell_contents is vars(wrapper)["__wrapped__"]}
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call) and _name(node.func) in names]

    def assigned_to(self, name: str) -> list[ast.expr]:
        return [value for target, value in self._assignments() if _name(target) == name]

    def changes(self, name: str) -> bool:
        """Whether it binds the name anew, or writes to the dict of that name."""
        for node in self.nodes:
            is_written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if is_written and _name(node.value if isinstance(node, ast.Subscript) else node) == name:
                return True
            if isinstance(node, ast.Attribute) and node.attr in _DICT_WRITERS and _name(node.value) == name:
                return True
        return False

    def annotation(self, name: str) -> Any:
        """The wrapper's own, which `wraps` has overwritten."""
        node = next((node.annotation for node in self.nodes if isinstance(node, ast.arg) and node.arg == name), None)
        with contextlib.suppress(Exception):
            return _EMPTY if node is None else eval(ast.unparse(node), self._globals)
        return _EMPTY

    def result(self, annotation: Any) -> Any:
        """What is left of the wrapped function's return annotation."""
        if annotation is _EMPTY or not self.calls:
            return annotation
        holders = {_name(target) for target, value in self._assignments() if _unawaited(value) in self.calls} - {""}
        returned = [node.value for node in self.nodes if isinstance(node, ast.Return)]
        returned += [value for node in returned for value in self.assigned_to(_name(node))]
        others = [node for node in map(_unawaited, returned) if node not in self.calls and _name(node) not in holders]
        parts = (part for node in others if node is not None for part in ast.walk(node))
        if any(part in self.calls or _name(part) in holders for part in parts):
            return _EMPTY
        return annotation if returned and not others else Hint(annotation)

    def _assignments(self) -> Iterator[tuple[ast.expr, ast.expr]]:
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                yield from ((target, node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
                yield node.target, node.value


def seen_through(wrapper: FunctionType, own: inspect.Signature, inner: inspect.Signature) -> inspect.Signature:
    source = _Source(wrapper)
    call = source.calls[0] if source.calls else _passing_all_on(own, inner)
    named = [each for each in own.parameters.values() if each.kind not in _STARRED]
    stars = {each.kind: each.replace(annotation=_EMPTY) for each in own.parameters.values() if each.kind in _STARRED}

    # Which of the wrapped function's parameters the call fills itself, and with what.
    positional = [each for each in inner.parameters.values() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    first_star = next((i for i, node in enumerate(call.args) if isinstance(node, ast.Starred)), len(call.args))
    filled = {each.name: node for each, node in zip(positional, call.args[:first_star], strict=False)}
    filled |= {str(keyword.arg): keyword.value for keyword in call.keywords if keyword.arg in inner.parameters}

    parameters = [each.replace(annotation=_annotation(each.name, filled, inner, source)) for each in named]
    spread: dict[Any, list[ast.expr]] = {
        Parameter.VAR_POSITIONAL: [getattr(node, "value", node) for node in call.args[first_star:]],
        Parameter.VAR_KEYWORD: [keyword.value for keyword in call.keywords if keyword.arg is None],
    }
    passed = {kind: star for kind, star in stars.items() if spread[kind]}
    rest = _left_to_fill(inner, {*filled, *(each.name for each in named)}, call, passed)
    is_exact = len({ast.dump(each) for each in source.calls}) <= 1 and all(
        [*map(_name, spread[kind])] == [star.name] and not source.changes(star.name) for kind, star in passed.items()
    )
    if not is_exact:
        star = passed.get(Parameter.VAR_POSITIONAL)
        forms = [*spread[star.kind], *source.assigned_to(star.name)] if star else []
        is_shifted = any(isinstance(part, ast.BinOp | ast.Starred) for form in forms for part in ast.walk(form))
        rest = [_loosened(each, is_shifted) for each in rest if each.kind not in _STARRED]
    parameters += rest + [star for kind, star in stars.items() if not is_exact or kind not in passed]
    try:
        return inspect.Signature([*_in_order(parameters)], return_annotation=source.result(inner.return_annotation))
    except ValueError:
        return inspect.Signature([each.replace(annotation=_EMPTY) for each in own.parameters.values()])


def _passing_all_on(own: inspect.Signature, inner: inspect.Signature) -> ast.Call:
    """The call that a wrapper is taken to make. It passes each parameter to its namesake, or failing that its place."""
    args: list[ast.expr] = []
    keywords: list[ast.keyword] = []
    places = list(inner.parameters)
    for name, each in own.parameters.items():
        if each.kind is Parameter.VAR_POSITIONAL:
            args.append(ast.Starred(ast.Name(name)))
        elif each.kind is Parameter.VAR_KEYWORD:
            keywords.append(ast.keyword(None, ast.Name(name)))
        elif each.kind is Parameter.KEYWORD_ONLY or name in places[len(args) + 1 :]:
            keywords.append(ast.keyword(name, ast.Name(name)))
        else:
            args.append(ast.Name(name))
    return ast.Call(ast.Name(""), args, keywords)


def _annotation(name: str, filled: dict[str, ast.expr], inner: inspect.Signature, source: _Source) -> Any:
    """That of one of the wrapper's named parameters."""
    target = next((target for target, node in filled.items() if _name(node) == name), None)
    inherited = inner.parameters[target or name].annotation if target or name in inner.parameters else _EMPTY
    if target and inherited is not _EMPTY and not source.assigned_to(name):
        return inherited
    written = source.annotation(name)
    return Hint(inherited) if written is _EMPTY and inherited is not _EMPTY else written


def _left_to_fill(inner: inspect.Signature, taken: set[str], call: ast.Call, passed: dict[Any, Any]) -> list[Parameter]:
    """The wrapped function's parameters that the wrapper's `*args` and `**kwargs` reach."""
    by_position, by_name = Parameter.VAR_POSITIONAL in passed, Parameter.VAR_KEYWORD in passed
    keywords = {keyword.arg for keyword in call.keywords}
    rest = []
    for each in inner.parameters.values():
        if each.name in taken:
            by_position = by_position and each.name not in keywords
        elif by_position and each.kind <= Parameter.VAR_POSITIONAL:
            rest.append(each)
        elif by_name and each.kind not in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            rest.append(each.replace(kind=max(each.kind, Parameter.KEYWORD_ONLY)))
    return rest


def _loosened(parameter: Parameter, is_shifted: bool) -> Parameter:
    is_known = parameter.annotation is not _EMPTY and (parameter.kind is Parameter.KEYWORD_ONLY or not is_shifted)
    default = ... if parameter.default is _EMPTY else parameter.default
    return parameter.replace(default=default, annotation=Hint(parameter.annotation) if is_known else _EMPTY)


def _in_order(parameters: list[Parameter]) -> Iterator[Parameter]:
    """A positional parameter after one that has a default needs one too."""
    has_default = False
    for each in sorted(parameters, key=lambda each: each.kind):
        needs_default = has_default and each.kind <= Parameter.POSITIONAL_OR_KEYWORD and each.default is _EMPTY
        has_default = has_default or each.default is not _EMPTY
        yield each.replace(default=...) if needs_default else each


def _name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _unawaited(node: ast.expr | None) -> ast.expr | None:
    return node.value if isinstance(node, ast.Await) else node
