"""A server among the limits and probes of the machine that it runs on."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import packcall
from packcall import _resources
from packcall_server._settings import Settings
from packcall_server._transports.grpc import health_port
from tests.support import wait_until

UNDER_A_LIMIT = """
import resource, sys
from packcall_server import Registry, Server

resource.setrlimit(resource.RLIMIT_NOFILE, (64, int(sys.argv[1])))
app = Registry()
app.function("one")(lambda: 1)
with Server(app, listen="127.0.0.1:0", grace=0) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


def statuses(address):
    """Liveness and readiness."""
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answers = [check(health_pb2.HealthCheckRequest(service=each), timeout=20) for each in ("liveness", "")]
    return [each.status == each.SERVING for each in answers]


def health_child():
    (child,) = [each for each in psutil.Process().children() if "health_child.py" in " ".join(each.cmdline())]
    return child


def test_the_default_limits_leave_a_quarter_of_the_memory():
    settings = Settings()
    assert settings.max_call_bytes < settings.max_inflight_bytes
    taken = settings.max_inflight_bytes + settings.max_stored_bytes + settings.max_job_bytes
    assert taken <= _resources.memory_bytes() * 3 / 4


@pytest.mark.parametrize(("hard", "is_enough"), [(1024, True), (128, False)])
def test_the_limit_of_descriptors_is_raised_and_past_it_a_client_is_refused(hard, is_enough):
    command, answered = [sys.executable, "-c", UNDER_A_LIMIT, str(hard)], 0
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = server.stdout.readline().strip()
        with contextlib.ExitStack() as clients:
            for _ in range(40 if is_enough else 130):
                with contextlib.suppress(packcall.Unavailable):
                    answered += clients.enter_context(packcall.connect(address, timeout=20)).call("one")
    assert answered == 40 if is_enough else 4 <= answered < 130


def test_the_health_port_answers_for_a_frozen_server_and_outlasts_sigterm(serve, monkeypatch):
    monkeypatch.setattr(health_port, "SILENT_SECONDS", 1.0)
    monkeypatch.setattr(health_port, "_HEARTBEAT_SECONDS", 0.05)
    server, thawed = serve(health_listen="127.0.0.1:0"), threading.Event()
    child = health_child()
    os.kill(child.pid, signal.SIGTERM)
    server._loop.call_soon_threadsafe(thawed.wait, 60)
    try:
        wait_until(lambda: statuses(server.health_address) == [False, False])
    finally:
        thawed.set()
    wait_until(lambda: statuses(server.health_address) == [True, True])
    server.stop()
    assert not child.is_running()


def test_the_health_port_closes_when_its_server_is_killed(serve_process):
    server = serve_process("packcall_server.conformance", "--health-listen", "127.0.0.1:0")
    (child,) = psutil.Process(server.pid).children()
    server.stop(signal.SIGKILL)
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)


def test_a_health_port_that_is_taken_stops_the_start(serve, server):
    with pytest.raises(OSError, match=f"cannot listen on {server.address}: Address already in use"):
        serve(health_listen=server.address)
