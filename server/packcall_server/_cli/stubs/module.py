"""The classes of a generated module: one for each dotted prefix and for each served class, for both clients."""

from __future__ import annotations

import builtins
import importlib.resources
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from packcall.v1 import service_pb2 as pb
from packcall_server._cli.stubs import text
from packcall_server._cli.stubs.annotations import ANY, HIDEABLE, Annotations

# What every module begins with. It needs nothing but the client.
_PRELUDE = importlib.resources.files("packcall_server._cli.stubs") / "prelude.py"
# These are imported only for a type checker, and only if an annotation names them.
_IMPORTS = {
    **{f"_{name}": f"import {name} as _{name}" for name in ("datetime", "decimal", "enum", "pathlib", "uuid")},
    "_npt": "import numpy.typing as _npt",
    **{f"_{name}": f"import {name} as _{name}  # type: ignore" for name in ("pandas", "pyarrow", "torch")},
    "_Image": "from PIL import Image as _Image  # type: ignore",
}
_PLACES = (
    pb.PARAMETER_KIND_POSITIONAL_ONLY,
    pb.PARAMETER_KIND_UNSPECIFIED,
    pb.PARAMETER_KIND_VAR_POSITIONAL,
    pb.PARAMETER_KIND_KEYWORD_ONLY,
    pb.PARAMETER_KIND_VAR_KEYWORD,
)
_STRING_OR_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.]+')
_BODY = "        raise NotImplementedError"


@dataclass
class _Node:
    """A dotted prefix. It may be a function's whole name too."""

    path: tuple[str, ...] = ()
    function: pb.FunctionInfo | None = None
    children: dict[str, _Node] = field(default_factory=dict)

    def namespaces(self) -> Iterator[_Node]:
        for child in self.children.values():
            if child.children:
                yield from child.namespaces()
        yield self


def write_module(functions: Sequence[pb.FunctionInfo], tensors: str = "numpy") -> str:
    root = _Node()
    for function in functions:
        node = root
        for part in function.name[:256].split("."):
            node = node.children.setdefault(part, _Node((*node.path, part)))
        node.function = function
    body = "\n\n\n".join(_Writer(root, functions, tensors).definitions())
    imports = [f"    {line}\n" for alias, line in _IMPORTS.items() if re.search(rf"\b{alias}\.", body)]
    prelude = _PRELUDE.read_text("utf-8")
    prelude = prelude.replace("if _t.TYPE_CHECKING:\n", "if _t.TYPE_CHECKING:\n" + "".join(imports), 1)
    if "_builtins." in body:
        prelude = prelude.replace("import concurrent", "import builtins as _builtins\nimport concurrent", 1)
    return f"{prelude}\n\n{body}\n"


class _Writer:
    def __init__(self, root: _Node, functions: Sequence[pb.FunctionInfo], tensors: str) -> None:
        self._namespaces = list(root.namespaces())
        self._classes = [each for each in functions if each.is_class]
        self._members = {node.path: text.Names().for_all(node.children) for node in self._namespaces}
        self._methods = {each.name: _method_names(each) for each in self._classes}
        # Inside a class, a member hides whatever has its name in the module.
        members = {name for names in (*self._members.values(), *self._methods.values()) for name in names.values()}
        self._hidden = members & HIDEABLE
        names = text.Names([*members, *dir(builtins), "Api", "AsyncApi", "annotations"])
        every = [each for function in functions for each in (function, *function.methods)]
        self._types = Annotations({record.name: record for each in every for record in each.records}, names, tensors)
        self._class_names: dict[tuple[tuple[str, ...], bool], str] = {((), False): "Api", ((), True): "AsyncApi"}
        for is_async, prefix in ((False, ""), (True, "Async")):
            for each in self._classes:
                self._types.proxies[each.name, is_async] = names.new(f"{prefix}{_camel(each.name.split('.'))}Proxy")
            for node in self._namespaces[:-1]:
                self._class_names[node.path, is_async] = names.new(f"{prefix}{_camel(node.path)}Api")

    def definitions(self) -> list[str]:
        classes = []
        for is_async in (False, True):
            classes += [self._proxy(each, is_async) for each in self._classes]
            classes += [self._namespace(node, is_async) for node in self._namespaces]
        return [*self._types.typed_dicts(), *classes]

    def _namespace(self, node: _Node, is_async: bool) -> str:
        members = [self._function("__call__", node.function, is_async)] if node.function else []
        for part, child in node.children.items():
            name = self._members[node.path][part]
            if child.children:
                cls = self._class_names[child.path, is_async]
                members.append(self._property(name, cls, "", f"        return {cls}(self._client)"))
            elif child.function:
                members.append(self._function(name, child.function, is_async))
        return _class(self._class_names[node.path, is_async], "_AsyncNamespace" if is_async else "_Namespace", members)

    def _proxy(self, cls: pb.FunctionInfo, is_async: bool) -> str:
        members = [text.docstring(cls.doc, "    ")] if cls.doc else []
        for method in cls.methods:
            name = self._methods[cls.name].get(method.name)
            if method.name == "__iter__":
                start, stream = ("__aiter__", "AsyncIterator") if is_async else ("__iter__", "Iterator")
                item = self._annotation([*method.result.parts, pb.Type()][0], True, is_async)
                members.append(f"    def {start}(self) -> _t.{stream}[{item}]:\n{_BODY}")
            elif method.name == "__len__" and not is_async:
                members.append(f"    def __len__(self) -> {self._unhidden('int')}:\n{_BODY}")
            elif name and method.name.endswith(".get"):
                result = self._annotation(method.result, True, is_async)
                members.append(self._property(name, f"_Pending[{result}]" if is_async else result, method.doc, _BODY))
            elif name:
                members.append(self._function(name, method, is_async))
        return _class(self._types.proxies[cls.name, is_async], "_AsyncObject" if is_async else "_Object", members)

    def _property(self, name: str, result: str, doc: str, body: str) -> str:
        lines = [f"    @{self._unhidden('property')}", f"    def {name}(self) -> {result}:"]
        return "\n".join([*lines, *([text.docstring(doc, " " * 8)] if doc else []), body])

    def _function(self, name: str, function: pb.FunctionInfo, is_async: bool) -> str:
        result = self._annotation(function.result, True, is_async)
        words = self._parameters(function.parameters, is_async)
        head = f"    def {name}({', '.join(words)}) -> {result}:"
        if len(head) > 120:
            head = f"    def {name}(\n" + "".join(f"        {word},\n" for word in words) + f"    ) -> {result}:"
        lines = [f"    @{'_async_function' if is_async else '_function'}({text.string(function.name)})", head]
        return "\n".join([*lines, *([text.docstring(function.doc, " " * 8)] if function.doc else []), _BODY])

    def _parameters(self, parameters: Sequence[pb.Parameter], is_async: bool) -> list[str]:
        """A parameter that Python cannot name, such as a model's "input.1", goes by position or in `**keywords`."""
        only, either, star, by_name, stars = ([each for each in parameters if each.kind == kind] for kind in _PLACES)
        taken: set[str] = set()

        def is_usable(name: str) -> bool:
            is_new = name not in taken
            taken.add(name)
            return is_new and text.is_plain_name(name)

        last_unusable = max((index for index, each in enumerate(either) if not is_usable(each.name)), default=-1)
        only, either = only + either[: last_unusable + 1], either[last_unusable + 1 :]
        usable = [each for each in by_name if is_usable(each.name)]
        if last_unusable >= 0 or len(usable) < len(by_name):
            stars = [pb.Parameter(name="keywords")]
        names = text.Names(each.name for each in either + usable)
        words, is_optional = [names.new("self")], False
        for index, each in enumerate(only + either):
            is_optional = is_optional or bool(each.default_text) or (index < len(only) and last_unusable >= 0)
            words.append(self._parameter(names.new(each.name) if index < len(only) else each.name, each, is_async))
            words[-1] += self._default(each) if is_optional else ""
        if only or words[0] != "self" or stars:
            words.insert(len(only) + 1, "/")
        words += [self._parameter("*" + names.new(each.name), each, is_async) for each in star[:1]] or ["*"] * bool(
            usable
        )
        for each in usable:
            words.append(
                self._parameter(each.name, each, is_async) + (self._default(each) if each.default_text else "")
            )
        return words + [self._parameter("**" + names.new(each.name), each, is_async) for each in stars[:1]]

    def _parameter(self, name: str, parameter: pb.Parameter, is_async: bool) -> str:
        annotation = self._annotation(parameter.type, False, is_async)
        takes_refs = annotation in (ANY, "_Tensor")
        return f"{name}: {annotation}" if takes_refs else f"{name}: {annotation} | _Stored"

    def _default(self, parameter: pb.Parameter) -> str:
        """The value itself, only where a type checker will agree that it fits."""
        source, kind = text.constant(parameter.default_value) or ("", "")
        members = parameter.type.parts if parameter.type.kind == "union" else ()
        kinds = {each.kind for each in (parameter.type, *members)}
        fits = kind in kinds or "" in kinds or (kind == "int" and "float" in kinds)
        return f" = {source}" if source and fits else " = _default"

    def _annotation(self, kind: pb.Type, is_result: bool, is_async: bool) -> str:
        return _STRING_OR_NAME.sub(lambda word: self._unhidden(word[0]), self._types.write(kind, is_result, is_async))

    def _unhidden(self, word: str) -> str:
        return f"_builtins.{word}" if word in self._hidden else word


def _method_names(cls: pb.FunctionInfo) -> dict[str, str]:
    """A proxy has its methods by their own names, so one that Python cannot spell is left out."""
    names = {each.name: each.name.removesuffix(".get") for each in cls.methods}
    return {
        method: name
        for method, name in names.items()
        if name in ("__call__", "__len__", "__getitem__") or (text.is_plain_name(name) and name[0] != "_")
    }


def _class(name: str, base: str, members: list[str]) -> str:
    return f"class {name}({base}):\n" + ("\n\n".join(members) or "    pass")


def _camel(parts: Sequence[str]) -> str:
    return "".join(part[:1].upper() + part[1:] for part in parts)
