"""Write docs/reference.md from the docstrings and signatures of the public names, or with --check, fail if it differs.

It reads the source, so the page is the same on every Python and needs no optional library.
"""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference.md"
FOLDERS = {"packcall": ROOT / "client", "packcall_server": ROOT / "server"}
MODULES = ("packcall", "packcall.aio", "packcall.onnx", "packcall_server")
# Classes that users are handed, but never need to name.
RETURNED = {
    "packcall._calls.queries": ("FunctionInfo", "ServerInfo", "EngineInfo", "HookInfo", "ArtifactInfo", "ServerStatus"),
    "packcall._jobs.finding": ("JobStatus",),
    "packcall._remote.named": ("NamedAt",),
    "packcall_server._context": ("CallContext",),
}
SHOWN_DUNDERS = ("__init__", "__call__")
INTERNALS = ("core", "handle", "deadline", "servers", "state")
ERRORS = "packcall._errors"
# Annotations that say no more than the parameter's default does, or than the top of the page.
OBVIOUS_TYPE = re.compile(r": Any\b(?![ \[])|: (bool|int|float|str|Progress)(?==)|(?<=timeout): float \| None")

Function = ast.FunctionDef | ast.AsyncFunctionDef


def file_of(module: str) -> Path:
    path = FOLDERS[module.partition(".")[0]].joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def statements(module: str) -> list[ast.stmt]:
    """With those under `if TYPE_CHECKING`, which are what a checker sees."""
    body = ast.parse(file_of(module).read_text("utf-8")).body
    return [inner for node in body for inner in (node.body if isinstance(node, ast.If) else [node])]


def find(module: str, name: str) -> tuple[str, ast.stmt] | None:
    for node in statements(module):
        if isinstance(node, ast.ClassDef | Function) and node.name == name:
            return module, node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] in FOLDERS:
            for alias in node.names:
                if (alias.asname or alias.name) == name and node.module != module:
                    return find(node.module, alias.name)
    return None


def public_names(module: str) -> list[str]:
    found = find(module, "__all__")
    assert found is not None and isinstance(found[1], ast.Assign), f"{module} has no __all__"
    return sorted(ast.literal_eval(found[1].value), key=str.lower)


def docstring(node: ast.ClassDef | Function) -> str:
    assigned = (
        each for each in node.body if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == "__doc__"
    )
    texts = [each.value for assignment in assigned for each in ast.walk(assignment) if isinstance(each, ast.Constant)]
    return ast.get_docstring(node) or "".join(map(str, texts))


def signature(node: Function, name: str) -> str:
    decorators = {ast.unparse(each) for each in node.decorator_list}
    returns = ast.unparse(node.returns) if node.returns else "None"
    if "property" in decorators:
        return f"{name}: {returns}"
    parameters = ast.unparse(node.args).removeprefix("self").removeprefix(", /").removeprefix(", ")
    parameters = OBVIOUS_TYPE.sub("", parameters)
    text = f"{'async ' if isinstance(node, ast.AsyncFunctionDef) else ''}{name}({parameters})"
    return text if returns in ("None", "Any") else f"{text} -> {returns}"


def members(module: str, node: ast.ClassDef) -> dict[str, ast.stmt]:
    """Its own, and those of its bases that have no section to themselves."""
    found: dict[str, ast.stmt] = {}
    for base in node.bases:
        home = find(module, ast.unparse(base))
        if home is not None and isinstance(home[1], ast.ClassDef) and home[1].name not in public_names("packcall"):
            found |= members(home[0], home[1])
    for each in node.body:
        name = (
            each.name
            if isinstance(each, Function)
            else ast.unparse(each.target)
            if isinstance(each, ast.AnnAssign)
            else "_"
        )
        if not name.startswith("_") or name in SHOWN_DUNDERS:
            found[name] = each
    return found


def section(title: str, module: str, node: ast.stmt, shown: set[ast.stmt]) -> Iterator[str]:
    """A method that is in `shown` has been described under another class, and is only named."""
    name = title.rpartition(".")[2]
    yield f"### `{title}`"
    if isinstance(node, ast.Assign):
        yield f"The same as `{ast.unparse(node.value)}`." if isinstance(node.value, ast.Name) else "A `str`."
    elif isinstance(node, Function):
        yield from (f"`{signature(node, name)}`", docstring(node))
    elif isinstance(node, ast.ClassDef):
        yield docstring(node)
        found = {member: each for member, each in members(module, node).items() if not takes_internals(each)}
        if fields := fields_of(node, module):
            yield f"Fields: {fields}."
        if inherited := [f"`{member}`" for member, each in found.items() if each in shown and member != "__init__"]:
            yield f"As above: {', '.join(inherited)}."
        lines = []
        for member, each in found.items():
            if isinstance(each, Function) and each not in shown:
                shown.add(each)
                text = "".join(f"\n  {line}" for line in docstring(each).splitlines() if line)
                lines.append(f"- `{signature(each, name if member == '__init__' else member)}`{text}")
        yield "\n".join(lines)


def fields_of(node: ast.ClassDef, module: str) -> str:
    fields = (each for each in members(module, node).values() if isinstance(each, ast.AnnAssign))
    return ", ".join(f"`{ast.unparse(each.target)}: {ast.unparse(each.annotation)}`" for each in fields)


def takes_internals(node: ast.stmt) -> bool:
    """Only packcall makes such an object."""
    is_constructor = isinstance(node, Function) and node.name == "__init__"
    return is_constructor and any(isinstance(each, ast.arg) and each.arg in INTERNALS for each in ast.walk(node))


def is_bare_error(node: ast.stmt) -> bool:
    """It has nothing that the guide's table of errors lacks, but perhaps a builtin base."""
    if not (isinstance(node, ast.ClassDef) and "PackcallError" in map(ast.unparse, node.bases)):
        return False
    return not members(ERRORS, node)


def page() -> str:
    parts = [
        "# API reference",
        "`make reference` writes this page from the docstrings.",
        "A `timeout` is in seconds, and `progress` is as in [a call's options](calls.md#options).",
    ]
    shown: set[ast.stmt] = set()
    for module in MODULES:
        parts.append(f"## `{module}`")
        errors = []
        for name in public_names(module):
            found = find(module, name)
            if found is None or (module != "packcall" and found == find("packcall", name)):
                continue
            if isinstance(found[1], ast.ClassDef) and is_bare_error(found[1]):
                errors.append(f"`{name}`" + "".join(f" (a `{ast.unparse(base)}`)" for base in found[1].bases[1:]))
            else:
                parts += section(f"{module}.{name}", *found, shown)
        if errors:
            parts += ["### Other errors", f"[The guide](guide.md#errors) describes {', '.join(errors)}."]
    parts.append("## What methods return")
    for module, names in RETURNED.items():
        for name in names:
            found = find(module, name)
            assert found is not None, name
            parts += section(name, *found, shown)
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    if "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("Run `make reference`: docs/reference.md is out of date.")


if __name__ == "__main__":
    main()
