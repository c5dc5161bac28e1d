"""A function's signature, as the check that its arguments and its result go through."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from packcall._errors import BadArgument, RemoteError, capture, undeliverable
from packcall._values.problems import ValueProblem, quoted
from packcall._values.well_known.parts import Reserve
from packcall.v1 import service_pb2 as pb
from packcall_server._binding import advice
from packcall_server._binding.converter import ANYTHING, Converter, Scope, changes_in, suggestion
from packcall_server._binding.parameters import Parameter, Parameters, sendable
from packcall_server._binding.streams import CheckedStream

_TOO_DEEP = "a value that contains itself or is nested too deep"


class Signature:
    """Nothing is read until first use, by when the names that the annotations mention are defined.

    A class stands for its constructor. With `method`, the function's first parameter is left out.
    """

    __slots__ = ("_compiled", "_function", "_is_method", "_tensors", "name")

    def __init__(
        self, function: Callable[..., Any], name: str, *, method: bool = False, tensors: str = "numpy"
    ) -> None:
        self.name = name
        self._function = function
        self._tensors = tensors
        self._is_method = method
        self._compiled: Parameters | None = None

    def __str__(self) -> str:
        return f"{self.name}{self.parameters}"

    def bind(
        self, args: list[Any], kwargs: dict[str, Any], in_place: Collection[int] = (), reserve: Reserve | None = None
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Check and convert a call's arguments. The tensors whose ids are in `in_place` are never copied.

        `reserve` is called with the bytes that a conversion is about to take.
        """
        parameters = self._compiled or self.parameters
        count = len(args)
        if not kwargs and parameters.fewest <= count <= parameters.most:
            for index, passes in parameters.checks:
                if index < count and type(args[index]) not in passes:
                    break
            else:
                return args, kwargs
        else:
            self._check_arity(parameters, count, kwargs)
        scope = Scope(in_place, reserve)
        by_position = itertools.chain(parameters.converters, itertools.repeat(parameters.more_args or ANYTHING))
        by_keyword = map(parameters.keywords.get, kwargs, itertools.repeat(parameters.more_kwargs or ANYTHING))
        root = "args"
        try:
            new_args = changes_in(enumerate(args), by_position, scope)
            root = "kwargs"
            new_kwargs = changes_in(kwargs.items(), by_keyword, scope) if kwargs else {}
        except ValueProblem as problem:
            raise self._error(problem.describe(root)) from None
        except RecursionError:
            raise self._error(f"{_TOO_DEEP} in {root}") from None
        converted = list(map(new_args.get, range(count), args)) if new_args else args
        keywords = kwargs | new_kwargs if new_kwargs else kwargs
        for root, changes in (("args", new_args), ("kwargs", new_kwargs)):
            for place, value in changes.items():
                if type(value) is CheckedStream:
                    value.prefix = f"{self}: "
                    value.path = f"{root}[{quoted(place) if isinstance(place, str) else place}]"
        return _with_defaults(parameters, converted, keywords) if parameters.supplied else (converted, keywords)

    def check_result(self, value: Any) -> Any:
        converter = (self._compiled or self.parameters).result
        return value if type(value) in converter.passes else self._convert_result(converter, value)

    def check_item(self, value: Any) -> Any:
        """Check one item that a generator yielded."""
        converter = (self._compiled or self.parameters).item
        return value if type(value) in converter.passes else self._convert_result(converter, value)

    def capture(self, error: BaseException, args: Sequence[Any], kwargs: dict[str, Any]) -> RemoteError:
        """Describe what the function raised on these arguments."""
        if self._tensors == "torch" or not advice.may_need_advice(error):
            return capture(error)
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        given = ((self.parameter_at(place), value) for place, value in places)
        loose = [value for each, value in given if each is None or each.converter.tensor_spec() is None]
        return advice.capture_with_advice(error, loose)

    def parameter_at(self, place: int | str) -> Parameter | None:
        return self.parameters.at(place)

    def describe(self) -> pb.FunctionInfo:
        parameters = self.parameters
        function = self._function
        while isinstance(function, functools.partial) and "__doc__" not in vars(function):
            function = function.func
        # inspect.getdoc would give a class without a docstring that of any base.
        doc = function.__doc__ if isinstance(function, type) else inspect.getdoc(function)
        return pb.FunctionInfo(
            name=self.name,
            doc=sendable(inspect.cleandoc(doc)) if isinstance(doc, str) else "",
            parameters=[each.describe() for each in parameters.all],
            returns=sendable(parameters.result.text),
        )

    @property
    def parameters(self) -> Parameters:
        if self._compiled is None:
            try:
                self._compiled = Parameters(self._function, self._is_method, self._tensors)
            except Exception:  # A callable's attributes may be anything, and it may have no signature at all.
                self._compiled = Parameters(lambda *args, **kwargs: None, False, self._tensors)
        return self._compiled

    def _check_arity(self, parameters: Parameters, count: int, kwargs: dict[str, Any]) -> None:
        most = len(parameters.positional)
        if count > most and parameters.more_args is None:
            raise self._error(f"expected at most {most} positional argument{'' if most == 1 else 's'}, got {count}")
        for name in kwargs:
            if parameters.positions.get(name, count) < count:
                raise self._error(f"got {quoted(name)} both by position and by keyword")
            if name not in parameters.by_name and parameters.more_kwargs is None:
                by_position = any(each.name == name for each in parameters.positional)
                advice = "pass it by position" if by_position else suggestion(name, parameters.by_name)
                raise self._error(f"unexpected keyword {quoted(name)}" + (f"; {advice}" if advice else ""))
        missing = [
            quoted(each.name)
            for each in (*parameters.required_positional[count:], *parameters.required_keywords)
            if each.name not in kwargs or each.name not in parameters.by_name
        ]
        if missing:
            raise self._error(f"missing the argument{'s' if len(missing) > 1 else ''} {', '.join(missing)}")

    def _convert_result(self, converter: Converter, value: Any) -> Any:
        if converter.accepts_anything:
            return value
        try:
            return converter.convert(value, Scope(is_result=True))
        except ValueProblem as problem:
            raise undeliverable(self._error(problem.describe("result"))) from None
        except RecursionError:
            raise undeliverable(self._error(f"{_TOO_DEEP} in result")) from None

    def _error(self, what: str) -> BadArgument:
        return BadArgument(f"{self}: {what}")


def _with_defaults(
    parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Those that Python would not supply, and the ones before them that cannot be passed by name."""
    missing = parameters.positional[len(args) :]
    unnamed = [each for each in missing if each.name not in parameters.by_name]
    given = {*kwargs, *(each.name for each in parameters.positional[: len(args)] + unnamed)}
    defaults = {
        each.name: each.make_default() for each in parameters.supplied if each.make_default and each.name not in given
    }
    return [*args, *(each.make_default() if each.make_default else each.default for each in unnamed)], kwargs | defaults
