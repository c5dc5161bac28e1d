import os
import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_example_calls_holds_an_object_and_streams(require, run, pytestconfig, conformance_address, tmp_path):
    require("make", "g++", "pkg-config", "protoc", "grpc_cpp_plugin")
    example = pytestconfig.rootpath / "examples/cpp"
    run("make", "--directory", example, f"--jobs={os.cpu_count()}", "CXXFLAGS=-Werror")
    printed = run(example / "build/client", conformance_address)
    assert printed.splitlines() == ["add(1, 2) = 3", "the counter is at 2", "scaled 64 MiB"]

    alone = subprocess.run([example / "build/client", f"unix:{tmp_path}/no"], capture_output=True, text=True)
    assert (alone.returncode, alone.stdout) == (1, "")
    assert alone.stderr.splitlines()[-1].startswith("error: ")
