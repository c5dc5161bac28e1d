"""A client tells a dead link from a busy server, and rests when it has nothing to ask."""

import contextlib
import os
import signal
import threading
import time

import pytest

import packcall
from packcall._cluster import endpoint, pool, replica
from packcall._cluster.cluster import Cluster
from packcall._cluster.endpoint import Endpoint
from tests.safety.peers import linux_only, run_python
from tests.support import on_link, wait_until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(endpoint, "_REDIAL_SECONDS", 0.1)
    monkeypatch.setattr(endpoint, "_LAST_CHANCE_SECONDS", 0.3)
    monkeypatch.setattr(replica, "_SILENT_SECONDS", 0.3)
    monkeypatch.setattr(pool, "_IDLE_STREAM_SECONDS", 0.1)


def test_a_loop_whose_address_changes_is_answered_again(server, ran, relay_to, link, impatient):
    relay = relay_to(server)
    with on_link(packcall.connect(relay.address), link) as client:
        act = client.function("echo").options(latest=True, timeout=0.3)
        relay.strand()
        # Well short of the time after which keepalive gives the connection up.
        wait_until(lambda: act.submit(1).exception() is None, 10)


def test_a_call_with_no_timeout_ends_on_a_dead_link(server, ran, relay_to, link, background, impatient):
    relay = relay_to(server)
    with on_link(packcall.connect(relay.address), link) as client:
        client.call("echo")
        relay.strand()
        assert isinstance(background(client.call, "note", "lost").exception(10), packcall.OutcomeUnknown)
        assert client.call("echo", 1) == 1
    assert ran == []


@linux_only
@pytest.mark.slow
def test_a_function_that_holds_the_global_lock_outlasts_every_limit_on_silence(spawn, link, background):
    with on_link(packcall.connect(spawn().address, shared_memory=False), link) as client:
        ref = client.put(1)
        holding = background(client.call, "hold_the_global_lock", 32)
        time.sleep(5)
        assert client.call("echo", ref) == 1
        assert holding.result(60) == "finished"


def test_a_server_that_is_back_is_reached_by_the_very_next_call(serve, ran):
    server = serve()
    with packcall.connect(server.address) as client:
        for number in range(3):
            assert client.call("echo", number) == number
            server.stop()
            wait_until(lambda: not client._core.session.cluster.up)
            with pytest.raises(packcall.Unavailable):
                client.call("echo")
            server = serve(listen=server.address)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("where", ["parent", "child"])
def test_a_rare_call_passes_a_frozen_replica(spawn, link, where):
    source = """
        import os, signal, sys, time, packcall
        from tests.support import wait_until
        client = packcall.connect(sys.argv[1:3], timeout=20)
        def meet():
            wait_until(lambda: len({client.call("pid") for _ in range(4)}) == 2)
        meet()
        if sys.argv[4] == "child" and os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        meet()
        os.kill(int(sys.argv[3]), signal.SIGSTOP)
        time.sleep(3.5)
        print({client.call("pid") for _ in range(4)}, flush=True)
        os._exit(0)
    """
    if (link, where) == ("grpc", "child"):
        pytest.skip("grpcio does not support use after a fork")
    frozen, healthy = spawn(), spawn()
    try:
        done = run_python(source, frozen.address, healthy.address, frozen.pid, where)
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    assert done.stdout == f"{{{healthy.pid}}}\n", done.stderr


def test_idle_clients_have_no_threads_and_share_their_renewals(serve, ran, link, impatient, monkeypatch):
    address, cared_for, renewed = serve(lease_seconds=2).address, [], []
    maintain, ask = Cluster.maintain, Endpoint.ask

    def note_renewal(self, method, request, *rest):
        if method == "RenewLease" and self.address == address:
            renewed.append(1 + len(request.more_leases))
        return ask(self, method, request, *rest)

    def is_at_rest():
        cared_for.clear()
        time.sleep(0.6)
        return not clusters & set(cared_for)

    monkeypatch.setattr(Cluster, "maintain", lambda self: cared_for.append(self) or maintain(self))
    monkeypatch.setattr(Endpoint, "ask", note_renewal)
    before = set(threading.enumerate())
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(packcall.connect(address)) for _ in range(10)]
        refs = [on_link(client, link).put(number) for number, client in enumerate(clients)]
        clusters = {client._core.session.cluster for client in clients}
        wait_until(is_at_rest)
        wait_until(lambda: all(thread.name != "packcall-stream" for thread in set(threading.enumerate()) - before))
        # The others' leases do not depend on any one client.
        clients.pop().close()
        renewed.clear()
        wait_until(lambda: len(renewed) > 4)
        assert renewed[-1] == 9
        assert [ref.fetch() for ref in refs[:9]] == list(range(9))
