"""One client and several servers: spreading calls, finding replicas, and where refs go."""

import collections
import contextlib
import itertools
import signal
import threading
import time

import numpy as np
import pytest

import packcall
from packcall._cluster.cluster import Cluster
from packcall_server import Registry
from tests.safety.peers import RawStream, call, eventually, hashing_proxy, linux_only, payload, port_of, tensor
from tests.support import on_link, wait_until


@pytest.fixture
def replica(serve):
    """Start a server whose function `who` returns the given name."""

    def start(name, **settings):
        app = Registry()
        app.function("who")(lambda *anything: name)
        app.function("nap")(lambda _: time.sleep(0.01) or name)
        return serve(app, **settings)

    return start


def meet(client, *names):
    """Call until just these replicas take turns."""
    wait_until(lambda: {client.call("who") for _ in range(2 * len(names) + 2)} == set(names))


def assert_even(answers):
    counts = collections.Counter(answers)
    assert len(counts) == 3
    assert all(0.25 <= count / counts.total() <= 0.42 for count in counts.values()), counts


def one_ref_on_each(client, count):
    refs = [client.function("who").options(keep=True)() for _ in range(2 * count)]
    return {ref.fetch(): ref for ref in refs}


@pytest.mark.parametrize("by", ["list", pytest.param("name", marks=linux_only)])
def test_calls_and_map_spread_although_streams_are_warm(replica, dns, by):
    if by == "list":
        address = [replica(name).address for name in "abc"]
    else:
        dns += ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
        port = port_of(replica("a"))
        replica("b", listen=f"127.0.0.2:{port}")
        replica("c", listen=f"127.0.0.3:{port}")
        address = f"dns:///replicas.test:{port}"
    with packcall.connect(address) as client:
        meet(client, *"abc")
        assert_even(client.call("who") for _ in range(60))
        assert_even(client.function("nap").map(range(300)))


async def test_the_asyncio_client_spreads_too(replica):
    async with packcall.aio.connect([replica(name).address for name in "abc"]) as client:
        seen = set()
        while len(seen) < 3:
            seen.add(await client.call("who"))
        assert_even([await client.call("who") for _ in range(60)])


@linux_only
@pytest.mark.slow
def test_a_name_is_resolved_again_with_no_connection_dropped(replica, dns):
    port = port_of(replica("a"))
    replica("b", listen=f"127.0.0.2:{port}")
    with packcall.connect(f"dns:///replicas.test:{port}") as client:
        with pytest.raises(packcall.Unavailable, match="cannot resolve.*replicas.test"):
            client.call("who")
        dns[:] = ["127.0.0.1"]
        ref = client.put("stored")
        dns[:] = ["127.0.0.2"]
        meet(client, "b")
        # A replica that has left the name takes no new work, but it still has its refs.
        assert client.call("who", ref) == "a"
        dns[:] = ["127.0.0.1", "127.0.0.2"]
        meet(client, "a", "b")


def test_only_healthy_replicas_get_calls_and_one_that_returns_is_found(replica):
    a, b = replica("a"), replica("b")
    b.stop()
    with packcall.connect([b.address, a.address]) as client:
        assert {client.call("who") for _ in range(10)} == {"a"}
        assert client.info().runtime == "packcall"
        replica("new", listen=b.address)
        meet(client, "a", "new")


def test_a_replica_that_hangs_on_connecting_delays_nothing(replica, relay_to):
    frozen = relay_to(replica("a"))
    frozen.freeze()
    with packcall.connect([frozen.address, replica("b").address], timeout=10) as client:
        assert {client.call("who") for _ in range(10)} == {"b"}
        assert client.info().runtime == "packcall"


def test_a_question_passes_a_replica_that_hangs_on_connecting(replica, relay_to):
    frozen = relay_to(replica("a"))
    frozen.freeze()
    with packcall.connect([frozen.address, replica("b").address], timeout=10) as client:
        assert [function.name for function in client.functions()] == ["nap", "who"]


@pytest.mark.slow
def test_a_replica_that_freezes_gets_no_calls_until_it_thaws(replica, relay_to):
    relay = relay_to(replica("a"))
    with packcall.connect([relay.address, replica("b").address]) as client:

        def only_b_answers():
            with contextlib.suppress(packcall.DeadlineExceeded):
                return {client.function("who").options(timeout=0.5)() for _ in range(10)} == {"b"}

        meet(client, "a", "b")
        relay.freeze()
        # Well short of the time after which the link itself is given up.
        wait_until(only_b_answers, 15)
        relay.thaw()
        meet(client, "a", "b")


def test_a_call_that_a_busy_replica_refused_goes_to_another(replica):
    busy, free = replica("busy", max_inflight_bytes=1 << 20), replica("free")
    with packcall.connect([busy.address, free.address]) as client, RawStream(busy.address) as hog:
        meet(client, "busy", "free")
        size = 1 << 19
        hog.send(call("who", payload(tensor(size, segment=(0, size)), body_size=size)))
        with packcall.connect(busy.address) as observer:
            wait_until(lambda: observer.status().inflight_bytes > size)
        assert {client.call("who", np.zeros(size, np.uint8)) for _ in range(6)} == {"free"}


def test_a_call_that_may_have_run_goes_nowhere_else(app, serve, relay_to, background, link):
    runs, release = [], threading.Event()
    app.function("once")(lambda: runs.append(1) or release.wait(30))
    relays = [relay_to(serve()) for _ in range(2)]
    with packcall.connect([relay.address for relay in relays]) as client:
        wait_until(lambda: on_link(client, link) and all(relay.carried[link] > 400 for relay in relays))
        outcome = background(client.call, "once")
        wait_until(lambda: runs)
        for relay in relays:
            relay.cut()
        assert isinstance(outcome.exception(30), packcall.OutcomeUnknown)
    release.set()
    assert runs == [1]


def test_a_ref_leads_its_call_to_its_owner(replica):
    with packcall.connect([replica(name).address for name in "abc"]) as client:
        meet(client, *"abc")
        refs = one_ref_on_each(client, 3)
        for name in "abcabc":
            assert client.call("who", {"deep": [refs[name]]}) == name
        assert list(client.function("who").map([refs[name] for name in "aabcbbca" * 5])) == list("aabcbbca" * 5)
        with pytest.raises(packcall.BadArgument, match="two replicas"):
            client.call("who", refs["a"], refs["b"])
        # Stored values stay together.
        assert client.call("who", *[client.put(number) for number in range(6)]) in "abc"


def test_refs_find_their_owner_through_a_proxy_that_hashes_the_routing_key(replica):
    with hashing_proxy([replica(name).address for name in "ab"]) as address, packcall.connect(address) as client:
        meet(client, *"ab")
        refs = one_ref_on_each(client, 2)
        # Enough at once to need new streams.
        calls = {client.function("nap").submit(refs[name]): name for name in "ab" * 8}
        assert all(future.result(30) == name for future, name in calls.items())
        with pytest.raises(packcall.BadArgument, match="two replicas"):
            client.call("who", *refs.values())


@pytest.mark.parametrize("is_idle", [False, True])
@pytest.mark.slow
def test_refs_survive_when_a_proxy_moves_their_keys(replica, is_idle):
    backends = [replica(name, lease_seconds=2 if is_idle else 600).address for name in "ab"]
    with hashing_proxy(backends) as address, packcall.connect(address) as client:
        meet(client, *"ab")
        refs = one_ref_on_each(client, 2)
        backends.reverse()
        # Past the lease's time, so that renewals have had to find the way.
        time.sleep(2.5 if is_idle else 0)
        calls = {client.function("nap").submit(refs[name]): name for name in "ab" * 8}
        assert all(future.result(30) == name for future, name in calls.items())


@pytest.mark.slow
def test_a_ref_says_when_its_replica_is_gone(replica):
    servers = {name: replica(name, lease_seconds=2) for name in "ab"}
    with packcall.connect([server.address for server in servers.values()]) as client:
        meet(client, *"ab")
        refs = one_ref_on_each(client, 2)
        servers["a"].stop()
        errors = []
        while not errors or errors[-1] is packcall.Unavailable:
            with pytest.raises(packcall.PackcallError, match="gone") as raised:
                refs["a"].fetch()
            errors.append(type(raised.value))
            time.sleep(0.05)
        assert (errors[0], errors[-1]) == (packcall.Unavailable, packcall.StaleRef)
        assert refs["b"].fetch() == client.call("who") == "b"


def test_calls_that_time_out_share_one_search_for_a_restarted_server(replica, monkeypatch):
    searches, seek = [], Cluster._seek
    monkeypatch.setattr(Cluster, "_seek", lambda self, owner: searches.append(owner.is_replaced) or seek(self, owner))
    old = replica("a")
    with packcall.connect(old.address) as client:
        ref = client.put(1)
        old.stop()
        replica("b", listen=old.address)

        def is_stale():
            with pytest.raises(packcall.PackcallError) as raised:
                client.function("who").options(timeout=0.01)(ref)
            return isinstance(raised.value, packcall.StaleRef)

        wait_until(is_stale, 60)
    assert searches.count(False) == 1


@pytest.mark.slow
def test_a_ref_is_not_stale_while_its_replica_is_only_full(app, serve, gate):
    with packcall.connect(serve(lease_seconds=2, max_streams=1).address) as client:
        ref = client.put(1)
        holding = client.function("hold").submit()
        wait_until(lambda: client.status().running_calls)
        for _ in range(6):
            with pytest.raises(packcall.Unavailable, match="--max-streams"):
                ref.fetch()
            time.sleep(0.45)
        gate.set()
        assert holding.result(30)
        assert eventually(ref.fetch) == 1


class Load:
    """Threads that call without pause, and keep every answer and error."""

    def __init__(self, client, threads):
        self.answers, self.errors = [], []
        self._is_over = False
        self._threads = [threading.Thread(target=self._work, args=[client]) for _ in range(threads)]

    def _work(self, client):
        for size in itertools.cycle([0, 0, 0, 0, 100_000]):
            if self._is_over:
                return
            try:
                self.answers.append(client.call("pid", bytes(size), seconds=0.02))
            except Exception as error:
                self.errors.append(error)

    def next_answers(self, count):
        start = len(self.answers)
        wait_until(lambda: len(self.answers) >= start + count, 60)
        return self.answers[start:]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._is_over = True
        for thread in self._threads:
            thread.join()


@pytest.mark.slow
def test_three_processes_under_load(spawn, background):
    servers = [started.result() for started in [background(spawn) for _ in range(3)]]
    threads = 9
    with packcall.connect([server.address for server in servers], timeout=60) as client, Load(client, threads) as load:
        for index, old in enumerate(servers):
            wait_until(lambda: {server.pid for server in servers} <= set(load.answers), 60)
            assert old.stop() == 0
            servers[index] = spawn("--listen", old.address)
        wait_until(lambda: servers[-1].pid in load.answers, 60)
        assert_even(load.next_answers(450))
        assert not load.errors

        killed, *survivors = servers
        killed.stop(signal.SIGKILL)
        load.next_answers(100)
        assert set(load.next_answers(100)) == {server.pid for server in survivors}
    assert len(load.errors) <= threads
    assert all(isinstance(error, packcall.OutcomeUnknown) and killed.address in str(error) for error in load.errors)
