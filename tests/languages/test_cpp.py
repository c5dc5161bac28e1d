"""Runs client/cpp/test/cases.cc under each sanitizer, and the example and the manual on an installed copy."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

import packcall
from tests.support import ServerProcess, wait_until
from tests.support.relay import Direction, Relay

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
CASES = re.findall(r"^CASE\((\w+)\)", (ROOT / "client/cpp/test/cases.cc").read_text(), re.MULTILINE)
CONFORMANCE = "packcall_server.conformance"


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start_server(*arguments, env=None):
        servers.append(ServerProcess(arguments, tmp_path / f"{len(servers)}.log", env))
        return servers[-1].wait_until_ready()

    yield start_server
    for server in servers:
        server.stop(signal.SIGKILL)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def play(cpp_programs, request):
    """Runs the SCENE that has this test's name, and does what it asks for."""

    def play(address, actions=None, env=None):
        name = request.node.originalname.removeprefix("test_")
        with running(cpp_programs / "cases", name, address, env=os.environ | (env or {})) as scene:
            for line in scene.stdout:
                actions[line.strip()]()
                print(file=scene.stdin, flush=True)
            assert scene.wait() == 0

    return play


@pytest.mark.parametrize("name", CASES)
def test_case(name, cpp_programs, run, conformance_address):
    run(cpp_programs / "cases", name, conformance_address)


def test_the_server_replaces_a_waiting_call_with_the_latest(play, start_server):
    server = start_server(CONFORMANCE, "--threads", 1)
    with packcall.connect(server.address) as observer:
        actions = {
            "await a running call": lambda: wait_until(lambda: observer.status().running_calls),
            "await a queued call": lambda: wait_until(lambda: observer.status().queued_calls),
        }
        play(server.address, actions)


REEL = """
from packcall_server import Registry

app = Registry()

@app.object
class Reel:
    def frames(self):
        yield from range(1000)

    def length(self):
        return 1000
"""


def test_a_call_that_would_wait_for_its_own_threads_generator_is_refused(play, start_server, tmp_path):
    (tmp_path / "reel.py").write_text(REEL)
    play(start_server(tmp_path / "reel.py").address)


def test_tls_and_a_token_admit_only_those_who_have_them(play, start_server, tmp_path):
    authority = pytest.importorskip("trustme").CA()
    own, clients = authority.issue_cert("gpubox.test"), authority.issue_cert("robot.test")
    files = {"tls-client-ca": authority.cert_pem, "tls-cert": own.cert_chain_pems[0], "tls-key": own.private_key_pem}
    for flag, pem in files.items():
        pem.write_to_path(tmp_path / flag)
    token = "a-token-for-this-test-alone"
    server = start_server(
        CONFORMANCE, *(f"--{flag}={tmp_path / flag}" for flag in files), env={"PACKCALL_TOKEN": token}
    )
    pems = {"CA": authority.cert_pem, "CERT": clients.cert_chain_pems[0], "KEY": clients.private_key_pem}
    play(server.address, env={"TOKEN": token} | {name: pem.bytes().decode() for name, pem in pems.items()})


def test_the_lease_is_renewed_while_the_program_does_nothing(play, start_server, tmp_path):
    address = f"unix:{tmp_path}/s"
    start_server(CONFORMANCE, "--lease-seconds", 3, "--listen", address)
    play(address)


def test_it_connects_again_after_a_restart(play, start_server):
    server = start_server(CONFORMANCE)
    actions = {
        "kill": lambda: server.stop(signal.SIGKILL),
        "start": lambda: start_server(CONFORMANCE, "--listen", server.address),
    }
    play(server.address, actions)


def test_it_leaves_a_connection_that_has_gone_silent(play, start_server):
    with Relay(start_server(CONFORMANCE).address) as relay:

        def thaw_new_connections():
            # A connection keeps the two directions that it began with.
            relay.up, relay.down = Direction(), Direction()

        play(relay.address, {"freeze": relay.freeze, "thaw new connections": thaw_new_connections})


@pytest.fixture(scope="module")
def build_with_installed_copy(cpp_build, run):
    prefix = cpp_build("installed")

    def build(source, folder):
        run("cmake", "-GNinja", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", folder)

    return build


def test_the_robot_goes_on_through_a_restart(build_with_installed_copy, start_server, tmp_path):
    build_with_installed_copy(ROOT / "examples/cpp", tmp_path / "build")
    server = start_server("examples/policy/app.py")
    with running(tmp_path / "build/robot", server.address, "90") as robot:

        def await_line(pattern):
            assert any(re.match(pattern, line) for line in robot.stdout), pattern

        at_the_block = r"[1-9]\d* moves in 30 ticks, 0\.0\d from the block"
        await_line(at_the_block)
        server.stop(signal.SIGKILL)
        await_line("0 moves in 30 ticks")
        start_server("examples/policy/app.py", "--listen", server.address)
        await_line("has a new policy")
        await_line(at_the_block)


def test_the_manuals_examples_print_what_they_say(build_with_installed_copy, run, conformance_address, tmp_path):
    page = (ROOT / "docs/cpp.md").read_text()
    [cmake] = re.findall(r"^```cmake\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    first, *later = re.findall(r"^```cpp\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    # The later blocks go on from the end of the first one's main().
    program = first.rstrip().removesuffix("}") + "".join(f"{{\n{block}}}\n" for block in later) + "}\n"
    (tmp_path / "CMakeLists.txt").write_text(cmake)
    (tmp_path / "main.cc").write_text(program.replace("127.0.0.1:50051", conformance_address))
    build_with_installed_copy(tmp_path, tmp_path / "build")
    assert run(tmp_path / "build/main").splitlines() == re.findall(r"std::cout.*;  // (.*)", program)
