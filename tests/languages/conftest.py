"""Clients that share no code with the Python one, all against one `packcall serve`."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from tests.support import ServerProcess


@pytest.fixture(scope="session")
def conformance_address(tmp_path_factory):
    """HOST:PORT of `packcall serve packcall_server.conformance`."""
    log = tmp_path_factory.mktemp("conformance") / "server.log"
    server = ServerProcess(["packcall_server.conformance"], log)
    try:
        yield server.wait_until_ready().address
        assert server.process.poll() is None, f"a client brought the server down:\n{server.log}"
    finally:
        server.stop(signal.SIGKILL)


@pytest.fixture(scope="session")
def require():
    """Skips unless these programs are installed."""

    def require(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
            give_up(f"needs {', '.join(missing)}, which a script in .ci/steps installs")

    return require


@pytest.fixture(scope="session")
def run():
    """Returns what a command prints, which is also the message if it fails."""

    def run(*command, **options):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        assert done.returncode == 0, done.stdout[-20_000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def documented(pytestconfig):
    """Returns the manual's code blocks in a language, so that what it shows is what is tested."""
    page = (pytestconfig.rootpath / "docs/other-languages.md").read_text()
    return lambda language: re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="session")
def cpp_build(require, run, pytestconfig):
    """Brings one of make/languages.mk's builds of the C++ library up to date, and returns its folder."""

    def cpp_build(name):
        require("cmake", "ninja", "g++", "protoc", "grpc_cpp_plugin", "flock")
        root = pytestconfig.rootpath
        # Tests that run side by side share the builds.
        run("flock", root / "client/cpp", "make", "--directory", root, f"build/cpp/{name}")
        return root / "build/cpp" / name

    return cpp_build


@pytest.fixture(scope="session", params=["address", "thread"])
def cpp_programs(request, cpp_build):
    """The folder of client/cpp/test's programs, built with one sanitizer."""
    return cpp_build(request.param) / "test"
