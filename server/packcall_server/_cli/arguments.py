"""A command's words into a call's arguments, read as HTTP reads a form."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import click

import packcall
from packcall._client import listing
from packcall._values.decode import Decoder
from packcall._values.problems import ValueProblem, quoted
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall.v1.value_pb2 import Value
from packcall_server._binding.converter import suggestion
from packcall_server._cli import files
from packcall_server._formats import json_text, json_values
from packcall_server._formats.codec import Trusting
from packcall_server._formats.expected import ANYTHING, KINDS_OF_CLASSES, Expected, Option, record

# Models name their inputs "input.1" or "x:0". Any other name can be written as a JSON string.
_STRING = r'"(?:[^"\\]|\\.)*"'
_KEYWORD = re.compile(rf"(?P<key>[\w./:-]+|{_STRING})=(?P<value>.*)", re.DOTALL)
_KINDS = {
    **KINDS_OF_CLASSES,
    **dict.fromkeys(("list", "tuple of", "sequence", "iterable", "iterator", "set", "frozenset"), "list"),
    **dict.fromkeys(("literal", "enum"), "choice"),
    **{kind: kind for kind in ("dict", "tensor")},
    "": "any",
}


def describe(client: packcall.Client, name: str) -> pb.FunctionInfo:
    """With the types of its parameters. If the server does not list it, the call will say why."""
    with contextlib.suppress(packcall.FunctionNotFound, packcall.PermissionDenied):
        return next(iter(listing(client, name)), pb.FunctionInfo())
    return pb.FunctionInfo()


def parse(words: Sequence[str], function: pb.FunctionInfo) -> tuple[list[Any], dict[str, Any]]:
    expected = _Expectations(function)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for word in words:
        if (keyword := _KEYWORD.fullmatch(word)) is None:
            args.append(_read(word, expected.at(len(args))))
            continue
        key = _read(keyword["key"], ANYTHING) if word.startswith('"') else keyword["key"]
        if key in kwargs:
            raise click.UsageError(f"the keyword {key!r} is given twice")
        if function.name and not expected.has(key):
            advice = suggestion(key, (each.name for each in function.parameters))
            advice = advice or """text that looks like KEY=ARG goes in quotes: '"a=b"'"""
            raise packcall.BadArgument(f"{function.name} has no parameter {quoted(key)}; {advice}")
        kwargs[key] = _read(keyword["value"], expected.at(key))
    return args, kwargs


def _read(word: str, expected: Expected) -> Any:
    if word.startswith("@"):
        return files.read_argument(files.expanded(word[1:]), expected)
    try:
        if re.fullmatch(_STRING, word) or (word == "null" and expected.takes_none):
            with contextlib.suppress(json_text.NotJson):
                return json_values.parse(word.encode(errors="surrogatepass"), "it", expected, Trusting())
        return json_values.read_field(word, "it", expected, Trusting())
    except (ValueProblem, packcall.PackcallError, RecursionError) as error:
        reason = error.describe("the argument") if isinstance(error, ValueProblem) else error
        raise click.UsageError(f"cannot read the argument {word[:20]}{'...' * (len(word) > 20)}: {reason}") from None


class _Expectations:
    def __init__(self, function: pb.FunctionInfo) -> None:
        self._parameters = function.parameters
        self._records = {each.name: self._record(each.fields) for each in function.records}

    def has(self, keyword: str) -> bool:
        return any(each.name == keyword or each.kind == pb.PARAMETER_KIND_VAR_KEYWORD for each in self._parameters)

    def at(self, place: int | str) -> Expected:
        if isinstance(place, int):
            kinds = pb.PARAMETER_KIND_POSITIONAL_ONLY, pb.PARAMETER_KIND_UNSPECIFIED
            found, rest = (
                [each for each in self._parameters if each.kind in kinds][place:],
                pb.PARAMETER_KIND_VAR_POSITIONAL,
            )
        else:
            kinds = pb.PARAMETER_KIND_KEYWORD_ONLY, pb.PARAMETER_KIND_UNSPECIFIED
            found = [each for each in self._parameters if each.kind in kinds and each.name == place]
            rest = pb.PARAMETER_KIND_VAR_KEYWORD
        found += [each for each in self._parameters if each.kind == rest]
        return self._of(found[0].type) if found else ANYTHING

    def _of(self, listed: pb.Type) -> Expected:
        return Expected(functools.partial(self._options, listed))

    def _options(self, listed: pb.Type) -> list[Option]:
        parts = [self._of(each) for each in listed.parts]
        if listed.kind == "union":
            return [option for part in parts for option in part.options]
        if listed.kind == "record":
            return [self._records[listed.name]]
        if listed.kind == "tuple":
            return [Option("tuple", parts, dict(zip(_constants(listed.values), parts, strict=False)))]
        return [Option(_KINDS.get(listed.kind, "other"), parts, values=_constants(listed.values))]

    def _record(self, fields: Sequence[pb.RecordField]) -> Option:
        return record(
            {each.name: self._of(each.type) for each in fields},
            {each.name: [_constants(alias.steps) for alias in each.aliases] for each in fields},
            {each.name: each.result_name for each in fields if each.result_name},
        )


def _constants(values: Sequence[Value]) -> list[Any]:
    return Decoder(Payload(), {}).values(values, "listing")
