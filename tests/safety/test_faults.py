"""Cuts, freezes, restarts and signals, with the server in a process of its own."""

import signal
import subprocess
import time

import numpy as np
import pytest

import packcall
from packcall._client import health_of
from packcall.v1 import value_pb2 as values
from tests.safety.peers import RawStream, call, eventually, linux_only, memory, payload, python
from tests.support import MIB, ROOT, on_link, wait_until

UPLOAD_BYTES = 200 * MIB


def entered(gate):
    wait_until(gate.with_suffix(".entered").exists)


@linux_only
@pytest.mark.slow
def test_a_sender_cut_or_killed_mid_upload_runs_nothing_and_the_memory_returns(spawn, relay_to, background, link):
    server = spawn()
    cut, killed = relay_to(server), relay_to(server)
    with packcall.connect(server.address) as observer, packcall.connect(cut.address, shared_memory=False) as client:
        on_link(client, link)
        before = memory(server.pid)
        for relay in (cut, killed):
            relay.up.hold_after(UPLOAD_BYTES // 2)
        upload = background(client.call, "record", "upload", np.zeros(UPLOAD_BYTES, np.uint8))
        source = """
            import sys, numpy, packcall, tests.support
            client = tests.support.on_link(packcall.connect(sys.argv[1], shared_memory=False), sys.argv[3])
            client.call("record", "upload", numpy.zeros(int(sys.argv[2]), "uint8"))
        """
        sender = subprocess.Popen(python(source, killed.address, UPLOAD_BYTES, link), cwd=ROOT)
        try:
            wait_until(lambda: cut.up.is_held() and killed.up.is_held(), 60)
            wait_until(lambda: memory(server.pid) - before > 150 * MIB)
        finally:
            sender.kill()
            sender.wait()
        assert min(cut.carried[link], killed.carried[link]) > UPLOAD_BYTES // 3
        killed.thaw()
        cut.cut()
        with pytest.raises(packcall.Unavailable, match="did not run"):
            upload.result(30)
        wait_until(lambda: (status := observer.status()).inflight_bytes == 0 and status.streams <= 4)
        wait_until(lambda: memory(server.pid) - before < 60 * MIB)
        assert observer.call("runs", "upload") == 0


def test_a_link_cut_after_the_function_ran_never_runs_it_again(spawn, relay_to, background, link):
    server = spawn()
    relay = relay_to(server)
    with packcall.connect(server.address) as observer, packcall.connect(relay.address, shared_memory=False) as client:
        ref = on_link(client, link).put(7)
        relay.down.hold_after(0)
        outcome = background(client.call, "record", "lost")
        wait_until(lambda: observer.call("runs", "lost"))
        relay.cut()
        with pytest.raises(packcall.OutcomeUnknown, match="may have run"):
            outcome.result(30)
        assert eventually(ref.fetch) == 7
        assert observer.call("runs", "lost") == 1

        # Wherever the cut falls, the error tells the truth.
        for number in range(40):
            name = f"race-{number}"
            eventually(lambda: on_link(client, link))
            outcome = background(client.call, "record", name, bytes(number * 20_000))
            time.sleep(number % 8 * 0.0005)
            relay.cut()
            possible = {type(None): {1}, packcall.Unavailable: {0}, packcall.OutcomeUnknown: {0, 1}}
            error = outcome.exception(30)
            wait_until(lambda: observer.status().inflight_bytes == 0)
            assert observer.call("runs", name) in possible[type(error)], error


@pytest.mark.slow
def test_on_a_frozen_link_the_deadline_holds(spawn, relay_to, background, link):
    relay = relay_to(spawn())
    with (
        packcall.connect(relay.address, shared_memory=False, timeout=30) as client,
        packcall.connect(relay.address, timeout=0.3) as newcomer,
    ):
        ref, items = on_link(client, link).put(1), client.function("count").options(timeout=2)(10**9)
        echo = client.function("echo").options(timeout=0.3)
        client.call("echo")
        relay.freeze()
        for attempt in (
            echo,
            lambda: echo(np.zeros(64 * MIB, np.uint8)),
            lambda: echo.submit().result(),
            lambda: list(echo.map([1, 2])),
            lambda: ref.fetch(timeout=0.3),
            lambda: newcomer.call("echo"),
            newcomer.info,
            lambda: list(items),
        ):
            # Well short of the time after which the link itself is given up.
            assert isinstance(background(attempt).exception(8), packcall.DeadlineExceeded)
        relay.thaw()
        assert ref.fetch() == 1


@pytest.mark.slow
def test_on_a_frozen_link_a_call_with_no_deadline_fails_in_bounded_time(spawn, relay_to, background, link):
    server = spawn()
    relay = relay_to(server)
    small, large, asking, newcomer = (packcall.connect(relay.address, shared_memory=False) for _ in range(4))
    with small, large, asking, newcomer, packcall.connect(server.address) as observer:
        for client in (small, large, asking):
            on_link(client, link)
        relay.freeze()
        outcomes = [
            background(small.call, "echo"),
            background(large.call, "echo", np.zeros(256 * MIB, np.uint8)),
            background(asking.info),
            background(newcomer.call, "echo"),
        ]
        errors = [type(outcome.exception(100)) for outcome in outcomes]
        assert errors == [packcall.OutcomeUnknown, *[packcall.Unavailable] * 3]
        wait_until(lambda: (status := observer.status()).streams == status.direct_streams, 100)
        # The relay's kernel still answers for its lanes, so those end only with their connections.
        relay.cut()
        wait_until(lambda: observer.status().streams == 0)


@pytest.mark.slow
@pytest.mark.one_link
def test_quiet_calls_and_idle_clients_never_draw_too_many_pings(spawn, relay_to, capfd):
    """gRPC's own defaults hang up at the third unwelcome ping."""
    server = spawn()
    relay = relay_to(server)
    with packcall.connect(relay.address) as busy, packcall.connect(relay.address) as idle:
        ref = idle.put(1)
        # A stopped server sends no heartbeat, so the clients' pings pile up for it.
        for _ in range(4):
            busy.call("echo")
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(12)
            server.process.send_signal(signal.SIGCONT)
        assert busy.call("pid", seconds=12) == server.pid
        assert ref.fetch() == 1
    assert "too_many_pings" not in server.log + capfd.readouterr().err


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_the_same_client_works_again_after_a_restart(spawn, ending):
    old = spawn()
    with packcall.connect(old.address) as client:
        assert {future.result() for future in [client.function("pid").submit(seconds=0.05) for _ in range(4)]} == {
            old.pid
        }
        ref = client.put(1)
        old.stop(ending)
        wait_until(lambda: not client._core.session.cluster.up)
        # Four warm streams have ended. A call on any of them would be OutcomeUnknown.
        for attempt in (*[client.function("pid")] * 5, ref.fetch):
            with pytest.raises(packcall.Unavailable):
                attempt()

        new = spawn("--listen", old.address)
        refusals = 0
        while True:
            try:
                assert client.call("pid") == new.pid
                break
            except packcall.Unavailable:
                # Only the pauses are counted, so that a busy machine cannot fail this.
                time.sleep(0.1)
                refusals += 1
                assert refusals <= 20
        with pytest.raises(packcall.StaleRef, match="gone"):
            ref.fetch()


def test_sigterm_lets_running_calls_finish_and_refuses_new_ones(spawn, tmp_path):
    server, gate = spawn("--grace", "600"), tmp_path / "gate"
    with (
        packcall.connect(server.address) as client,
        packcall.connect(server.address) as warm,
        packcall.connect(server.address) as cold,
        RawStream(server.address) as idle,
    ):
        ref = warm.put(1)
        running = client.function("hold").submit(str(gate))
        entered(gate)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: health_of(cold) == "NOT_SERVING")
        assert health_of(cold, "liveness") == "SERVING"
        for attempt in (client.function("echo"), warm.function("echo"), cold.function("echo"), ref.fetch):
            with pytest.raises(packcall.Unavailable):
                attempt()
        assert idle.receive().HasField("goodbye")
        assert server.process.poll() is None
        gate.touch()
        assert running.result(30) == "finished"
        # The clients are still open, and this is far less than the grace.
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_a_call_that_outlasts_the_grace_is_cancelled_and_the_exit_is_still_0(spawn, tmp_path):
    server, gate = spawn("--grace", "0.2"), tmp_path / "gate"
    with packcall.connect(server.address) as client, RawStream(server.address) as uploading:
        running = client.function("hold").submit(str(gate))
        uploading.send(call("echo", payload(values.Value(binary_segment={"end": MIB}), body_size=MIB)))
        entered(gate)
        wait_until(lambda: client.status().inflight_bytes > MIB)
        assert server.stop() == 0
        with pytest.raises(packcall.Cancelled, match="shut down before the call finished"):
            running.result(30)
        assert uploading.failure()[0] == "UNAVAILABLE"
