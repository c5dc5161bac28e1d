import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from packcall.v1 import service_pb2 as pb
from packcall_server._cli import commands
from packcall_server._cli.stubs.module import write_module
from tests.stubs import served
from tests.support import ROOT

USAGE = Path(__file__).with_name("usage.txt").read_text()


def stubs_of(server, folder, *flags):
    finished = CliRunner().invoke(commands, ["stubs", "--server", server.address, *flags])
    assert finished.exit_code == 0, finished.output
    (folder / "api.py").write_bytes(finished.stdout_bytes)
    return runpy.run_path(str(folder / "api.py"))


async def test_the_module_makes_real_calls_with_both_clients(serve, tmp_path, monkeypatch):
    server = serve(served.app)
    module = stubs_of(server, tmp_path)
    assert "packcall_server" not in (tmp_path / "api.py").read_text()
    assert inspect.getdoc(module["Api"].add) == inspect.getdoc(served.add)
    assert inspect.signature(module["Api"].add).parameters["b"].default == 1
    exec(USAGE.replace("from api import Api, AsyncApi", ""), usage := dict(module))
    with packcall.connect(server.address) as client:
        usage["right"](client)
    async with packcall.aio.connect(server.address) as client:
        await usage["right_async"](client)


@pytest.mark.slow
@pytest.mark.parametrize("checker", [["mypy", "--strict", "--follow-imports=silent"], ["pyright"]], ids=lambda c: c[0])
def test_a_checker_takes_the_right_calls_and_refuses_each_wrong_one(serve, tmp_path, monkeypatch, checker):
    pytest.importorskip(checker[0])
    stubs_of(serve(served.app), tmp_path)
    (tmp_path / "usage.py").write_text(USAGE)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*,pandas.*,pyarrow.*,scipy.*,PIL.*]\nfollow_imports = skip\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "client"))
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks for its newest version.
    flags = ["--pythonpath", sys.executable] if checker == ["pyright"] else []
    command = [sys.executable, "-m", *checker, *flags, "api.py", "usage.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    refused = {("usage", str(number)) for number, line in enumerate(USAGE.splitlines(), 1) if "# refused" in line}
    assert set(re.findall(r"(\w+)\.py:(\d+):.* error:", report)) == refused, report


def test_awkward_names_are_still_called_by_their_own(app, server, client, tmp_path):
    names = ["class", "class_", "a-b", "a_b", "_client", "__init__", "1st", "x..y", "property", "ﬁt", 'q"); exit() #']
    for name in names:
        app.function(name)(lambda self=0, name=name: name)
    api = stubs_of(server, tmp_path)["Api"](client)
    members = [getattr(api, name) for name in dir(api) if name[0] != "_"]
    assert sorted((each.n.y if hasattr(each, "n") else each)() for each in members) == sorted(names)
    assert (api.class_(), api.a_b(self=1)) == ("class_", "a_b")


def test_a_result_has_the_keys_that_its_model_writes(app, server, client, tmp_path):
    pydantic = pytest.importorskip("pydantic", "2.11")

    class Box(pydantic.BaseModel, serialize_by_alias=True):
        top_left: int = pydantic.Field(serialization_alias="topLeft")

    @app.function
    def same(box: Box) -> Box:
        return box

    module = stubs_of(server, tmp_path)
    assert list(module["Box"].__annotations__) == ["top_left"]
    assert list(module["BoxResult"].__annotations__) == list(client.call("same", {"top_left": 1})) == ["topLeft"]
    typescript = CliRunner().invoke(commands, ["stubs", "--server", server.address, "--language", "typescript"]).output
    assert "BoxResult {\n  topLeft: number;" in typescript and "BoxArgument {\n  top_left:" in typescript


PIECES = ['"""', "'''", '"', "\\", "\n", "\r", "\0", "\u202e", "é", ".", " ", "#", "{0}", "boom()", "):", "_t", "self"]
texts = st.lists(st.sampled_from([*PIECES, "int", "class", "__call__", "__x", "a", "a.get"]), max_size=4).map("".join)
values = st.one_of(texts.map(lambda text: {"text": text}), st.floats().map(lambda number: {"float64": number}))
kinds = st.one_of(texts, st.sampled_from(["record", "object", "literal", "tensor", "dict", "tuple", "union", "list"]))
leaves = st.builds(pb.Type, kind=kinds, name=texts, values=st.lists(values, max_size=2))
types = st.one_of(leaves, st.builds(pb.Type, kind=kinds, parts=st.lists(leaves, max_size=2)))
parameters = st.builds(
    pb.Parameter, name=texts, kind=st.integers(0, 5), type=types, default_text=texts, default_value=values
)
records = st.builds(
    pb.RecordInfo, name=texts, fields=st.lists(st.builds(pb.RecordField, name=texts, type=types), max_size=2)
)
described = {"name": texts, "doc": texts, "result": types, "parameters": st.lists(parameters, max_size=4)}
functions = st.builds(
    pb.FunctionInfo,
    **described,
    is_class=st.booleans(),
    methods=st.lists(st.builds(pb.FunctionInfo, **described), max_size=2),
    records=st.lists(records, max_size=2),
)


@settings(max_examples=30)
@given(st.lists(functions, max_size=3))
def test_nothing_that_a_server_says_becomes_code(listing):
    source = write_module(listing)
    assert all(line.isprintable() for line in source.split("\n"))
    called = {ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)}
    assert not [name for name in called if name.endswith("boom")]
    exec(source, {"__name__": "api"})
