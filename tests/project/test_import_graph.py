"""Imports go down only."""

import ast
import collections
import functools
import graphlib
import subprocess
import sys

import pytest

from tests.support import ROOT

# Each part may import only those of the layers after its own.
LAYERS = {
    "packcall": "__init__ > aio > _client > _remote onnx > _named _jobs > _calls > _cluster > _io > _tracing"
    " > _protocol > _values > _errors > _addresses _resources _text _version v1",
    "packcall_server": "__main__ conformance > _cli > __init__ > _server > _http _named _jobs > _transports _workers"
    " > _inference _loaders _store > _dispatch > _refs > _runners > _registry > _binding _hosting > _formats _context"
    " > _access > _settings",
}
CORE = {"_dispatch", "_runners", "_refs", "_registry", "_binding", "_access"}
FEATURES = {"_jobs", "_named", "_store", "_http", "_inference", "_loaders", "_workers"}
FOLDERS = {"packcall": ROOT / "client", "packcall_server": ROOT / "server"}


@functools.cache
def modules(package):
    files = (FOLDERS[package] / package).rglob("*.py")
    paths = {file: file.relative_to(FOLDERS[package]).with_suffix("").parts for file in files}
    return {".".join(parts).removesuffix(".__init__"): file for file, parts in paths.items()}


@functools.cache
def imports(package, with_types=False):
    """(module, imported module) for each import that runs, also those in functions."""
    found = set()
    for module, file in modules(package).items():
        tree = ast.parse(file.read_text("utf-8"))
        if not with_types:
            tree.body = [
                node for node in tree.body if getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING"
            ]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found |= {(module, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                known = modules("packcall").keys() | modules(package).keys()
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found |= {(module, name if name in known else node.module) for name in names}
    return found


def depths(package):
    return {name: depth for depth, layer in enumerate(LAYERS[package].split(">")) for name in layer.split()}


def offenders(package, is_wrong, with_types=False):
    edges = imports(package, with_types)
    return sorted(f"{module}: {name}" for module, name in edges if is_wrong(part_of(module, package), name))


def part_of(name, package):
    top, _, rest = name.partition(".")
    return (rest.partition(".")[0] or "__init__") if top == package else None


@pytest.mark.parametrize("package", LAYERS)
def test_every_part_has_its_layer(package):
    assert {part_of(module, package) for module in modules(package)} == depths(package).keys()


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_imports_only_those_below_it_so_none_are_in_a_cycle(package):
    depth = depths(package)

    def is_not_below(part, name):
        other = part_of(name, package)
        return other not in (None, part) and depth[other] <= depth[part]

    assert offenders(package, is_not_below) == []


@pytest.mark.parametrize("package", LAYERS)
def test_no_modules_import_each_other_in_a_cycle(package):
    graph = graphlib.TopologicalSorter()
    for module, name in imports(package):
        graph.add(module, name)
    assert set(graph.static_order()) >= {module for module, _ in imports(package)}  # Or it raises, with the cycle.


def test_the_core_imports_no_feature_even_for_its_types():
    def is_wrong(part, name):
        return part in CORE and part_of(name, "packcall_server") in FEATURES

    assert depths("packcall_server").keys() >= CORE | FEATURES
    assert offenders("packcall_server", is_wrong, with_types=True) == []


def test_the_client_knows_nothing_of_the_server_which_sees_only_its_lower_layers():
    assert offenders("packcall", lambda part, name: name.startswith("packcall_server")) == []
    upper = {name for name, depth in depths("packcall").items() if depth < depths("packcall")["_io"]} - {
        "__init__",
        "onnx",
    }
    may_call = ("_workers", "_cli", "_named")  # The last hands a function the same `Named` that a client has.
    assert (
        offenders("packcall_server", lambda part, name: part not in may_call and part_of(name, "packcall") in upper)
        == []
    )


def test_no_part_reaches_into_the_private_attributes_of_another():
    owners, uses = collections.defaultdict(set), []
    for package in LAYERS:
        for module, file in modules(package).items():
            part = package, part_of(module, package)
            for node in ast.walk(ast.parse(file.read_text("utf-8"))):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    owners[node.name].add(part)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    owners[node.id].add(part)
                elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                    if ast.unparse(node.value) not in ("self", "cls", "super()"):
                        uses.append((part, node.attr, f"{module}: {ast.unparse(node)}"))
                    elif isinstance(node.ctx, ast.Store):
                        owners[node.attr].add(part)
    # Of inspect's parameters, of futures and of torch's state_dicts. Some of our classes have such names too.
    foreign = {"_name", "_state", "_metadata"}
    assert uses
    assert [use for part, name, use in uses if owners[name] and part not in owners[name] and name not in foreign] == []


def test_the_protocol_has_no_io():
    banned = {"socket", "ssl", "select", "threading", "time", "asyncio", "grpc", "os"}
    assert offenders("packcall", lambda part, name: part == "_protocol" and name.partition(".")[0] in banned) == []


@pytest.mark.parametrize(
    ("package", "home"),
    [("packcall", "packcall._io.grpc_link:"), ("packcall_server", "packcall_server._transports.grpc.")],
)
def test_grpc_is_imported_in_one_place(package, home):
    users = offenders(package, lambda part, name: name.partition(".")[0] == "grpc")
    assert users and all(user.startswith(home) for user in users)


def test_a_server_starts_without_ml_dtypes():
    program = (
        "import sys, packcall_server as s; s.Server(s.Registry(), listen='127.0.0.1:0').start().stop();"
        "assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_the_client_imports_nothing_heavy():
    program = (
        "import sys, packcall; packcall.connect(); print(*{'grpc', 'ml_dtypes', 'torch', 'tqdm'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
