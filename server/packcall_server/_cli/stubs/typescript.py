"""A listing as a TypeScript module. A server's text enters it only as a safe name, a string or a comment."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from packcall._text import printable
from packcall.v1 import service_pb2 as pb
from packcall.v1.value_pb2 import Value
from packcall_server._cli.stubs import text

_HEADER = """\
// A server's functions, with their types. Written by `packcall stubs`: run that again rather than edit.

import * as packcall from "packcall";

export type Stored = packcall.Ref | packcall.NamedAt;"""
_RESERVED = re.compile(
    "break|case|catch|class|const|continue|debugger|default|delete|do|else|enum|export|extends|false|finally|for|"
    "function|if|import|in|instanceof|new|null|return|super|switch|this|throw|true|try|typeof|var|void|while|with"
)
_MANY = "readonly ({0})[]"
_OR_SET = f"{_MANY} | ReadonlySet<{{0}}>"
_STREAM = "IterableIterator<{0}> | AsyncIterable<{0}> | ReadableStream<{0}>"
_EXTENSIONS = ("Path", "datetime.date", "datetime.time", "decimal.Decimal", "uuid.UUID")
# What may be sent, and what arrives. {0} and {1} are the parts.
_FORMS = {
    "None": ("null | undefined", "null"),
    "bool": ("boolean", "boolean"),
    "int": ("number | bigint", "number"),
    "float": ("number | bigint | packcall.Float", "number"),
    "complex": ("number | packcall.Complex", "packcall.Complex"),
    "str": ("string", "string"),
    "bytes": ("Uint8Array", "Uint8Array"),
    "dtype": ("packcall.DType | string", "packcall.DType"),
    "Engine": ("packcall.Engine | string", "packcall.Engine"),
    "function": ("((...args: never[]) => unknown)", "packcall.FunctionRef"),
    "tensor": ("packcall.Tensor | ArrayBufferView | readonly unknown[] | number", "packcall.Tensor"),
    "datetime.datetime": ("Date | packcall.Extension | string", "Date | packcall.Extension"),
    **dict.fromkeys(_EXTENSIONS, ("packcall.Extension | string", "packcall.Extension")),
    **dict.fromkeys(("list", "sequence", "tuple of"), (_MANY, "({0})[]")),
    **dict.fromkeys(("set", "frozenset"), (_OR_SET, "Set<{0}>")),
    "iterable": (f"{_OR_SET} | {_STREAM}", "Iterable<{0}> | AsyncIterable<{0}>"),
    "iterator": (f"{_MANY} | {_STREAM}", "AsyncIterableIterator<{0}>"),
    "dict": ("{{ readonly [key: string]: {1} }} | ReadonlyMap<{0}, {1}>", "{{ [key: string]: {1} }} | Map<{0}, {1}>"),
}
_ARRAYS = {
    **{f"{kind}{bits}": f"{kind.title()}{bits}Array" for kind in ("int", "uint") for bits in (8, 16, 32)},
    **{f"{kind}64": f"Big{kind.title()}64Array" for kind in ("int", "uint")},
    **{f"float{bits}": f"Float{bits}Array" for bits in (32, 64)},
    "bool": "Uint8Array",
}


def write_typescript(functions: Sequence[pb.FunctionInfo]) -> str:
    writer = _Writer(functions)
    members = writer.members({each.name: each for each in functions}, "    ")
    api = f"export function apiOf(client: packcall.Client) {{\n  return {{\n{members}  }};\n}}"
    objects = [writer.object(each) for each in functions if each.is_class]
    return "\n\n".join([_HEADER, *writer.records(), *objects, api, "export type Api = ReturnType<typeof apiOf>;\n"])


class _Writer:
    def __init__(self, functions: Sequence[pb.FunctionInfo]) -> None:
        self._names = text.Names()
        every = [each for function in functions for each in (function, *function.methods)]
        self._records = {record.name: record for each in every for record in each.records}
        self._objects = {each.name: self._new_name(each.name, "Ref") for each in functions if each.is_class}
        self._interfaces: dict[tuple[str, bool], str] = {}

    def members(self, functions: Mapping[str, pb.FunctionInfo], indent: str) -> str:
        """A dotted prefix becomes an object, unless it names a function too."""
        groups: dict[str, dict[str, pb.FunctionInfo]] = {}
        lines = []
        for name, function in functions.items():
            prefix, dot, rest = name.partition(".")
            if dot and prefix not in functions:
                groups.setdefault(prefix, {})[rest] = function
                continue
            types = f"{self._arguments(function.parameters)}, {self._type(function.result, True)}"
            stub = f"packcall.stub<{types}>(client.function({json.dumps(function.name)}))"
            lines.append(f"{_comment(function.doc, indent)}{indent}{_key(name)}: {stub},\n")
        for prefix, group in groups.items():
            lines.append(f"{indent}{_key(prefix)}: {{\n{self.members(group, indent + '  ')}{indent}}},\n")
        return "".join(lines)

    def object(self, cls: pb.FunctionInfo) -> str:
        lines = [
            f"{_comment(each.doc, '  ')}  call(method: {json.dumps(each.name)}, "
            f"...args: {self._arguments(each.parameters)}): Promise<{self._type(each.result, True)}>;\n"
            for each in cls.methods
        ]
        names = " | ".join(json.dumps(each.name) for each in cls.methods) or "never"
        lines.append(f"  method(name: {names}): packcall.RemoteFunction;\n")
        head = f"export interface {self._objects[cls.name]} extends packcall.Ref"
        return f"{_comment(cls.doc, '')}{head} {{\n{''.join(lines)}}}"

    def records(self) -> list[str]:
        """Those that were used, and those that they use."""
        definitions: list[str] = []
        while len(definitions) < len(self._interfaces):
            (name, is_result), interface = list(self._interfaces.items())[len(definitions)]
            record = self._records[name]
            has_all = is_result and record.is_class
            fields = ""
            for each in record.fields:
                key = _key(each.result_name if is_result and each.result_name else each.name)
                fields += f"  {key}{'?' * (each.is_optional and not has_all)}: {self._type(each.type, is_result)};\n"
            definitions.append(f"export interface {interface} {{\n{fields}}}")
        return definitions

    def _arguments(self, parameters: Sequence[pb.Parameter]) -> str:
        """A union of tuples: all by position, and then each place from which the rest may go by keyword."""

        def of_kind(*kinds: int) -> list[pb.Parameter]:
            return [each for each in parameters if each.kind in kinds]

        only, star = of_kind(pb.PARAMETER_KIND_POSITIONAL_ONLY), of_kind(pb.PARAMETER_KIND_VAR_POSITIONAL)
        by_name, stars = of_kind(pb.PARAMETER_KIND_KEYWORD_ONLY), of_kind(pb.PARAMETER_KIND_VAR_KEYWORD)
        positional = only + of_kind(pb.PARAMETER_KIND_UNSPECIFIED)
        rest = [f"...{_label(each.name)}: ({self._parameter(each)})[]" for each in star]
        forms = []
        if all(each.default_text for each in by_name):
            forms.append([self._item(each, bool(each.default_text)) for each in positional] + rest)
        for count in range(sum(not each.default_text for each in only), len(positional) + 1):
            named = positional[max(count, len(only)) :] + by_name
            fields = [f"{_key(each.name)}{'?' * bool(each.default_text)}: {self._parameter(each)}" for each in named]
            if fields := fields + ["[name: string]: unknown"] * len(stars):
                items = [self._item(each, False) for each in positional[:count]] + rest * (count == len(positional))
                forms.append([*items, f"keywords: packcall.KeywordsOf<{{ {'; '.join(fields)} }}>"])
        return _union(f"[{', '.join(form)}]" for form in forms)

    def _item(self, parameter: pb.Parameter, is_optional: bool) -> str:
        return f"{_label(parameter.name)}{'?' * is_optional}: {self._parameter(parameter)}"

    def _parameter(self, parameter: pb.Parameter) -> str:
        return _union([self._type(parameter.type, False), "Stored"])

    def _type(self, kind: pb.Type, is_result: bool) -> str:
        anything = "packcall.Value" if is_result else "unknown"
        parts = [self._type(part, is_result) for part in kind.parts]
        match kind.kind:
            case "tensor" if is_result and kind.name in _ARRAYS:
                return f"packcall.Tensor<{_ARRAYS[kind.name]}>"
            case form if form in _FORMS:
                return _FORMS[form][is_result].format(*parts, anything, anything)
            case "union" if parts:
                return _union(parts)
            case "tuple":
                return f"{'' if is_result else 'readonly '}[{', '.join(parts)}]"
            case "literal" | "enum" if kind.values and all(map(_literal, kind.values)):
                return _union(map(_literal, kind.values))
            case "object":
                return self._objects.get(kind.name, anything)
            case "record" if kind.name in self._records:
                if (kind.name, is_result) not in self._interfaces:
                    suffix = "Result" if is_result else "Argument"
                    self._interfaces[kind.name, is_result] = self._new_name(kind.name.rpartition(".")[2], suffix)
                return self._interfaces[kind.name, is_result]
        return anything

    def _new_name(self, name: str, suffix: str) -> str:
        """The suffix keeps it from being a keyword, or the name of a type that the module uses."""
        return self._names.new(_label(name) + suffix)


def _union(types: Iterable[str]) -> str:
    members = dict.fromkeys(types)
    return "unknown" if "unknown" in members else " | ".join(members)


def _literal(value: Value) -> str:
    kind = value.WhichOneof("kind")
    if kind in ("boolean", "text") or (kind == "int64" and abs(value.int64) < 2**53):
        return json.dumps(getattr(value, kind))
    return "null" if kind == "none" else ""


def _label(name: str) -> str:
    return f"{name}_" if _RESERVED.fullmatch(name) else re.sub(r"^(?=\d)|^$|\W", "_", name, flags=re.ASCII)


def _key(name: str) -> str:
    if name == "__proto__":
        return '["__proto__"]'  # Any other spelling would set the object's prototype.
    return name if _label(name) == name else json.dumps(name)


def _comment(doc: str, indent: str) -> str:
    lines = [printable(line).replace("*/", "*\\/") for line in doc.splitlines()]
    if len(lines) <= 1:
        return f"{indent}/** {lines[0]} */\n" if lines else ""
    return f"{indent}/**\n" + "".join(f"{indent} * {line}".rstrip() + "\n" for line in lines) + f"{indent} */\n"
