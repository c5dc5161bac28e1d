import json
import os
import re
import sys
from pathlib import Path

import pytest

import packcall
from tests.stubs import served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def package(require, run, pytestconfig):
    require("node", "npm")
    folder = pytestconfig.rootpath / "client/typescript"
    run("npm", "install", cwd=folder)
    return folder


def test_it_is_linted(package, run):
    run("npm", "run", "lint", cwd=package)


def test_its_own_suite(package, run, conformance_address):
    servers = {"TEST_SERVER": conformance_address, "TEST_PYTHON": sys.executable}
    assert re.search(r"\bpass [1-9]", run("npm", "test", cwd=package, env=os.environ | servers))


@pytest.fixture(scope="module")
def compile_and_run(package, run, tmp_path_factory):
    """In a user's project, on the packed package. The first file is the program."""
    project = tmp_path_factory.mktemp("project")
    run("npm", "pack", "--pack-destination", project, cwd=package)
    (project / "package.json").write_text(json.dumps({"type": "module"}))
    run("npm", "install", f"./packcall-{packcall.__version__}.tgz", "@types/node@20", cwd=project)

    def compile_and_run(sources, *arguments):
        for name, source in sources.items():
            (project / f"{name}.ts").write_text(source, "utf-8")
        program = next(iter(sources))
        flags = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"]
        run(package / "node_modules/.bin/tsc", *flags, f"{program}.ts", cwd=project)
        return run("node", f"{program}.js", *arguments, cwd=project)

    return compile_and_run


def stubs_of(run, address):
    return run(sys.executable, "-m", "packcall_server", "stubs", "--language", "typescript", "--server", address)


def test_the_manuals_examples_compile_and_print_what_it_shows(compile_and_run, run, documented, conformance_address):
    example = "".join(documented("ts")).replace("127.0.0.1:50051", conformance_address)
    printed = compile_and_run({"example": example, "api": stubs_of(run, conformance_address)})
    assert " ".join(printed.splitlines()) == " ".join(re.findall(r"console\.log.*// (.*)", example))


def test_stubs_take_the_right_calls_and_refuse_the_wrong_ones(compile_and_run, run, app, serve):
    for name in ("class", "__proto__", 'q"); throw 1; // \\ é'):
        function = app.function(f"awkward.{name}")(lambda name=name: name)
        function.__doc__ = "*/ process.exit(1); /*\n/ \u2028 \x1b"

    @app.function
    def spread(default: int, /, *texts: str, new: bool, **others) -> int:
        return len(texts)

    address = serve(served.app, app).address
    usage = Path(__file__).with_name("stubs_usage.ts").read_text("utf-8")
    compile_and_run({"usage": usage, "api": stubs_of(run, address)}, address)
