"""`packcall serve`, as a real process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import textwrap

import psutil
import pytest

import packcall
from tests.cli.harness import PATIENCE, output, run, serving

HEADER = """
import logging, os, pathlib, sys, time
from packcall_server import Registry
app = Registry()

def say(text):
    print(text, flush=True)
"""

SLOW_CALL = """
@app.function
def wait_for_file(name):
    say("call began")
    while not pathlib.Path(name).exists():
        time.sleep(0.01)
    return "finished"

@app.init
def resource():
    yield
    say("resource closed")
"""

ENDLESS_NATIVE_CALL = """
import atexit, numpy, onnxruntime, onnxruntime.datasets
atexit.register(print, "unflushed goodbye")

@app.function
def spin():
    session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
    say("call began")
    while True:
        session.run(None, {"x": numpy.zeros((3, 4, 5), "float32")})
"""


@pytest.fixture
def write_app(tmp_path):
    def write(body="", name="app.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(body))

    return write


def test_targets_merge_and_hooks_run_in_order_around_the_settings(tmp_path, write_app):
    write_app(
        """
        @app.init
        def weights(argv):
            say(f"first normal {argv}")
            argv.clear()

        @app.function
        def first():
            return 1
        """,
        "one/app.py",
    )
    write_app(
        """
        @app.init(early=True)
        def secrets(argv):
            say("second early")
            argv.remove("--vault")
            os.environ.update(PACKCALL_TOKEN="from-hook", PACKCALL_MAX_REFS="7", PACKCALL_LOG_FORMAT="json")

        @app.function
        def second():
            return 2
        """,
        "two/app.py",
    )
    kubernetes = {"PACKCALL_PORT": "tcp://127.0.0.1:1", "PACKCALL_SERVICE_HOST": "127.0.0.1", "PACKCALL_THREADS": ""}
    words = ["one/app.py", "--max-call-bytes", "512MiB", "two/app.py:app", "--", "--vault", "--help", "--", "x"]
    with serving(tmp_path, *words, env=kubernetes) as server:
        with packcall.connect(server.address, token="from-hook") as client:
            assert (client.call("first"), client.call("second")) == (1, 2)
            limits = client.info().limits
        assert (limits["max_call_bytes"], limits["max_refs"]) == (512 << 20, 7)
        assert "Unauthenticated" in run("list", "--server", server.address).stderr
        assert server.log.startswith("second early\n")
        assert "first normal ['--help', '--', 'x']\n" in server.log
        [listening] = [line for line in server.log.splitlines() if "listening on" in line]
        assert json.loads(listening)["message"] == f"listening on {server.address}"
        assert "from-hook" not in server.log


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)], ids=["SIGTERM", "SIGINT"]
)
def test_a_signal_drains_and_exits_with_0(tmp_path, write_app, number):
    write_app(SLOW_CALL)
    with serving(tmp_path, "app") as server, packcall.connect(server.address) as client:
        running = client.function("wait_for_file").submit("go")
        server.wait_for("call began")
        server.process.send_signal(number)
        server.wait_for(f"stopping on {number.name}")
        server.process.terminate()
        assert "resource closed" not in server.log
        (tmp_path / "go").touch()
        assert running.result(PATIENCE) == "finished"
        assert server.exit_code() == 0
        assert "resource closed" in server.log
        assert "Traceback" not in server.log


def test_a_signal_that_does_not_wake_the_main_thread_is_still_obeyed(tmp_path, write_app):
    write_app("""
        import signal

        @app.function
        def signal_own_thread():
            signal.raise_signal(signal.SIGTERM)
    """)
    with serving(tmp_path, "app") as server, packcall.connect(server.address) as client:
        client.call("signal_own_thread")
        assert server.exit_code() == 0


@pytest.mark.slow
def test_native_code_that_outlasts_the_grace_neither_holds_nor_spoils_the_exit(tmp_path, write_app):
    pytest.importorskip("onnxruntime")
    write_app(ENDLESS_NATIVE_CALL)
    with serving(tmp_path, "app.py", "--grace", "0.1") as server, packcall.connect(server.address) as client:
        running = client.function("spin").submit()
        server.wait_for("call began")
        server.process.terminate()
        assert server.exit_code() == 0
        assert "unflushed goodbye" in server.log
        assert isinstance(running.exception(PATIENCE), packcall.Cancelled | packcall.OutcomeUnknown)


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once(tmp_path, write_app):
    write_app(SLOW_CALL)
    with serving(tmp_path, "app.py", "--grace", "1000") as server, packcall.connect(server.address) as client:
        client.function("wait_for_file").submit("never")
        server.wait_for("call began")
        server.process.send_signal(signal.SIGINT)
        server.wait_for("stopping on SIGINT")
        server.process.send_signal(signal.SIGINT)
        assert server.exit_code() == 130


def test_during_a_slow_hook_it_is_live_not_ready_and_stoppable(tmp_path, write_app):
    write_app(SLOW_CALL + "@app.init\ndef slow():\n    say('hook began')\n    time.sleep(1000)")
    address = f"unix:{tmp_path}/s"
    with serving(tmp_path, "app.py", "--listen", address) as server:
        server.wait_for("hook began")
        readiness = run("health", "--server", address)
        assert (readiness.exit_code, readiness.stdout) == (1, "NOT_SERVING\n")
        assert output("health", "--server", address, "--service", "liveness") == "SERVING\n"
        server.process.terminate()
        assert server.exit_code() == 0
        assert "resource closed" in server.log
        assert "listening on" not in server.log
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_reaches_a_containers_first_process_while_it_imports(tmp_path, write_app):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and the right to make a PID namespace")
    write_app("say(f'importing as {os.getpid()}.')\ntime.sleep(1000)")
    with serving(tmp_path, "app.py", prefix=unshare) as server:
        server.wait_for(r"importing as 1\.")
        [first] = psutil.Process(server.process.pid).children()
        os.kill(first.pid, signal.SIGTERM)
        assert server.exit_code() == 0


@pytest.mark.parametrize(
    ("body", "words", "expected"),
    [
        ("@app.init\ndef weights():\n    open('w.bin')", [], ["init hook 'weights' raised", 'app.py", line', "w.bin"]),
        ("", ["--", "--typo"], ["no init hook consumed these arguments: --typo"]),
        (
            "@app.init(early=True)\ndef early():\n    yield\n    say('undone')",
            ["--allow-upload"],
            ["undone", "--allow-upload lets callers run any code"],
        ),
    ],
    ids=["hook", "leftovers", "settings"],
)
def test_a_failed_start_says_why_without_our_frames(tmp_path, write_app, body, words, expected):
    write_app(body)
    with serving(tmp_path, "app.py", *words) as server:
        assert server.exit_code() == 1
        assert [text for text in expected if text not in server.log] == []
        assert "packcall_server/" not in server.log


def test_a_port_in_use_fails(tmp_path, write_app):
    write_app()
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with serving(tmp_path, "app.py", "--listen", address) as server:
            assert server.exit_code() == 1
            assert address in server.wait_for("Error: .*")[0]
            assert "Traceback" not in server.log


@pytest.mark.slow
def test_targets_are_optional_only_with_uploads(tmp_path):
    with (
        serving(tmp_path) as bare,
        serving(tmp_path, "--allow-upload", env={"PACKCALL_TOKEN": "secret"}) as uploading,
    ):
        assert bare.exit_code() == 2
        assert "name a TARGET" in bare.log
        assert output("list", "--json", "--server", uploading.address, env={"PACKCALL_TOKEN": "secret"}) == "[]\n"
