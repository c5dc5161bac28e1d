"""Imports go down only."""

import ast
import functools
import subprocess
import sys

import pytest

from tests.support import ROOT

# Each layer may import its own members, and those of the layers after it.
LAYERS = {
    "packcall": "_client aio _remote onnx > _named _jobs _calls > _cluster > _io > _tracing > _protocol > _values"
    " > _errors v1",
    "packcall_server": "__main__ _cli > _server _http _inference _transports _jobs _named _store _workers _loaders"
    " _dispatch _refs _runners _registry _binding _access _formats _hosting",
}
FOLDERS = {"packcall": ROOT / "client", "packcall_server": ROOT / "server"}


@functools.cache
def imports(package):
    return list(read_imports(package))


def read_imports(package):
    """(file, its layer's name, imported module) for each import that runs, also those in functions."""
    for file in (FOLDERS[package] / package).rglob("*.py"):
        part = file.relative_to(FOLDERS[package] / package).parts[0].removesuffix(".py")
        tree = ast.parse(file.read_text("utf-8"))
        tree.body = [node for node in tree.body if getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING"]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((file, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file, part, f"{node.module}.{alias.name}") for alias in node.names)


def depths(package):
    return {name: depth for depth, layer in enumerate(LAYERS[package].split(">")) for name in layer.split()}


def offenders(package, is_wrong):
    return sorted(f"{file.relative_to(ROOT)}: {name}" for file, part, name in imports(package) if is_wrong(part, name))


def part_of(name, package):
    top, _, rest = name.partition(".")
    return rest.partition(".")[0] if top == package else None


@pytest.mark.parametrize("package", LAYERS)
def test_no_layer_imports_one_above_it(package):
    """What is in no layer is a leaf, below them all."""
    depth, bottom = depths(package), LAYERS[package].count(">")

    def is_upward(part, name):
        return part not in ("__init__", "conformance") and depth.get(part_of(name, package), bottom) < depth.get(
            part, bottom
        )

    assert offenders(package, is_upward) == []


def test_every_package_has_its_layer():
    for package, folder in FOLDERS.items():
        packages = {path.parent.name for path in (folder / package).glob("*/__init__.py")}
        assert packages - depths(package).keys() == set()


def test_the_client_knows_nothing_of_the_server_which_sees_only_its_lower_layers():
    assert offenders("packcall", lambda part, name: name.startswith("packcall_server")) == []
    upper = {name for name, depth in depths("packcall").items() if depth < depths("packcall")["_io"]} - {"onnx"}
    may_call = ("_workers", "_cli")
    assert (
        offenders("packcall_server", lambda part, name: part not in may_call and part_of(name, "packcall") in upper)
        == []
    )


def test_the_protocol_has_no_io():
    banned = {"socket", "ssl", "select", "threading", "time", "asyncio", "grpc", "os"}
    assert offenders("packcall", lambda part, name: part == "_protocol" and name.partition(".")[0] in banned) == []


@pytest.mark.parametrize(
    ("package", "home"), [("packcall", "_io/grpc_link.py"), ("packcall_server", "_transports/grpc/")]
)
def test_grpc_is_imported_in_one_place(package, home):
    users = offenders(package, lambda part, name: name.partition(".")[0] == "grpc")
    assert users and all(home in user for user in users)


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
