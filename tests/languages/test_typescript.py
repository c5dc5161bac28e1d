import json
import os
import re
import sys

import pytest

import packcall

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


def test_the_manuals_example_compiles_and_runs_on_the_packed_package(
    package, run, documented, conformance_address, tmp_path
):
    run("npm", "pack", "--pack-destination", tmp_path, cwd=package)
    (tmp_path / "package.json").write_text(json.dumps({"type": "module"}))
    run("npm", "install", f"./packcall-{packcall.__version__}.tgz", "@types/node@20", cwd=tmp_path)
    [example] = documented("ts")
    (tmp_path / "example.ts").write_text(example.replace("127.0.0.1:50051", conformance_address))
    flags = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"]
    run(package / "node_modules/.bin/tsc", *flags, "example.ts", cwd=tmp_path)
    shown = re.findall(r"console\.log.*// (.*)", example)
    assert " ".join(run("node", "example.js", cwd=tmp_path).splitlines()) == " ".join(shown)
