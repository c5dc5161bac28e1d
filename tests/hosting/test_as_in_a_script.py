"""Forks, signals, output and logging, in `packcall serve` and in its worker."""

import json
import signal
from functools import partial

import psutil
import pytest

import packcall
from tests.support import ServerProcess, wait_until

APP = "tests/hosting/app.py"


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    words = [APP, "--log-format", "json", "--", "--size", "3"]
    server = ServerProcess(words, tmp_path_factory.mktemp("hosting") / "log", {"PYTHONUNBUFFERED": ""})
    yield server.wait_until_ready()
    assert server.stop() == 0
    assert "outlasted" not in server.log


@pytest.fixture
def client(hosted):
    with packcall.connect(hosted.address, timeout=100) as client:
        yield client


@pytest.fixture(params=["server", "worker"])
def place(request):
    return request.param


@pytest.fixture
def run(client, place):
    return partial(client.call, place)


def records(server, text):
    return [json.loads(line) for line in server.log.splitlines() if text in line]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_argv_is_the_apps_own(run):
    assert run("arguments") == [APP, "--size", "3"]


@pytest.mark.slow
def test_forked_children_run(run):
    assert run("forked_exit_codes", 40) == [0] * 40


def test_sigterm_ends_a_forked_child_and_not_its_parent(run):
    assert [run("terminate_a_child") for _ in range(3)] == [-signal.SIGTERM] * 3


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_a_pool_works(run, method):
    assert run("in_a_pool", method) == [4, 9]


@pytest.mark.parametrize(("how", "status"), [("exit", 7), ("raise", 1), ("return", 0)])
def test_a_forked_child_that_leaves_the_function_exits(run, how, status):
    assert run("fork_and_leave", how) == status


def test_printed_lines_are_out_before_the_call_returns(hosted, run, place):
    run("say", f"\x1b[1m{place}\té")
    assert f"\x1b[1m{place}\té\n\x1b[1m{place}\té from C\n" in hosted.log


def test_records_reach_the_log_once_and_in_its_format(hosted, run, place):
    run("log", f"{place}-note")
    wait_until(lambda: len(records(hosted, f"{place}-note")) > 1)
    first, second = sorted(records(hosted, f"{place}-note"), key=lambda record: record["level"])
    assert (first["level"], first["message"], first["step"]) == ("INFO", f"{place}-note!", 3)
    assert (second["level"], second["logger"]) == ("WARNING", f"alone.{place}-note")


def test_a_client_that_left_is_no_error_in_the_log(hosted, client):
    client.call("server", "log_as_grpc", "ExecuteBatchError raised in core by servicer method [/a/b]", "grpc's fault")
    assert "grpc's fault" in hosted.log
    assert "ExecuteBatchError" not in hosted.log


def test_a_worker_takes_signals_and_the_server_says_how_to(client):
    assert client.call("worker", "take_a_signal") == ["MainThread"]
    with pytest.raises(ValueError, match="only works in main thread.*process=True"):
        client.call("server", "take_a_signal")


def test_sighup_leaves_it_serving(hosted, client):
    hosted.process.send_signal(signal.SIGHUP)
    assert client.call("server", "terminate_a_child") == -signal.SIGTERM
    assert hosted.process.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize("end", ["crash", "cancel", "server killed"])
def test_a_subprocess_ends_with_its_worker(serve_process, end):
    server, children = serve_process(APP), []
    with packcall.connect(server.address, timeout=100) as client:
        report = lambda pid: children.append(psutil.Process(pid))  # noqa: E731
        call = client.function("worker").submit("run_a_subprocess", report, end == "crash")
        wait_until(lambda: children)
        if end == "crash":
            assert "SIGABRT while it ran worker" in str(call.exception())
        elif end == "cancel":
            call.cancel()
        else:
            server.stop(signal.SIGKILL)
        wait_until(lambda: has_ended(children[0]))


def test_the_apps_dictconfig_does_not_silence_the_servers_own_log(hosted, client):
    with pytest.raises(KeyError):
        client.call("server", "fail")
    assert len(wait_until(lambda: records(hosted, "after dictConfig"))) == 1


def test_what_a_handler_drops_or_masks_reaches_neither_the_log_nor_the_caller(hosted, client, place):
    heard = []
    client.function(place).options(logs=lambda is_error, text: heard.append(text))("log_secrets", place)
    client.call(place, "log", f"after the {place}'s secrets")
    wait_until(lambda: f"after the {place}'s secrets!" in hosted.log)
    assert heard == [f"masked in the {place}: ***\n"]
    assert hosted.log.count(heard[0]) == 1
    assert "hunter2" not in hosted.log


def test_a_breakpoint_in_a_worker_says_why_it_failed(client):
    with pytest.raises(packcall.RemoteError, match="debug without process=True"):
        client.call("worker", "debug")
