"""Two replicas behind the shipped nginx configuration, with only its addresses and its read timeout changed."""

import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import packcall
from packcall.v1 import service_pb2, value_pb2
from tests.deployment.programs import DOCKER, TOKEN, Daemon, edited, eventually, free_addresses, need, replica

pytestmark = pytest.mark.slow

LEASE_SECONDS = 6
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr notice;
events {}
http {
    access_log off;
    client_body_temp_path .;
    proxy_temp_path .;
    fastcgi_temp_path .;
    scgi_temp_path .;
    uwsgi_temp_path .;
    include site.conf;
}
"""


@contextlib.contextmanager
def deployment(folder):
    nginx = need("nginx")
    front, *backs = free_addresses(3)
    changes = {
        "listen 50051": f"listen {front}",
        "replica-1:50051": backs[0],
        "replica-2:50051": backs[1],
        "grpc_read_timeout 1h": "grpc_read_timeout 3s",
    }
    (folder / "site.conf").write_text(edited(DOCKER / "nginx.conf", changes))
    (folder / "nginx.conf").write_text(MAIN_CONFIG)
    with contextlib.ExitStack() as stack:

        def start(address):
            return stack.enter_context(replica(address, folder, f"--lease-seconds={LEASE_SECONDS}"))

        replicas = [start(address) for address in backs]
        command = [nginx, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
        stack.enter_context(Daemon(command, folder / "nginx.log", "getrlimit"))
        yield SimpleNamespace(address=front, backs=backs, replicas=replicas, start=start)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with deployment(tmp_path_factory.mktemp("nginx")) as running:
        yield running


def connect(proxy):
    # On one host, shared memory would take the bytes round nginx.
    return packcall.connect(proxy.address, token=TOKEN, shared_memory=False, timeout=60)


@pytest.fixture
def client(proxy):
    with connect(proxy) as client:
        yield client


def one_counter_on_each_replica(client):
    counters = {}

    def found_both():
        counter = client.call("Counter")
        counters.setdefault(counter.increment()[1], counter)
        return len(counters) == 2

    eventually(found_both, lambda: "every call went to one replica")
    return counters


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_64_mib_tensor_goes_there_and_back(proxy, shared_memory):
    tensor = np.random.default_rng(0).random(16 << 20, np.float32)
    with packcall.connect(proxy.address, token=TOKEN, shared_memory=shared_memory, timeout=60) as client:
        for _ in range(2):
            assert np.array_equal(client.call("echo", tensor), tensor)


def test_calls_reach_both_replicas(proxy, client):
    one_counter_on_each_replica(client)
    with ThreadPoolExecutor(8) as threads:
        shares = Counter(threads.map(lambda _: client.call("pid"), range(400)))
    assert set(shares) == {each.process.pid for each in proxy.replicas}
    assert min(shares.values()) >= 80


def test_calls_with_a_ref_reach_its_owner(client):
    counters = one_counter_on_each_replica(client)
    for count in range(2, 30):
        for pid, counter in counters.items():
            assert counter.increment() == (count, pid)


def test_stored_values_can_be_used_together(client):
    one_counter_on_each_replica(client)
    refs = [client.put(np.full(4, number)) for number in range(10)]
    assert [array[0] for array in client.call("echo", refs)] == list(range(10))


def test_refs_from_two_replicas_in_one_call_are_refused(client):
    with pytest.raises(packcall.BadArgument, match="replica"):
        client.call("echo", list(one_counter_on_each_replica(client).values()))


def test_a_quiet_call_and_idle_refs_outlast_the_read_timeout(client):
    counters = one_counter_on_each_replica(client)
    assert client.call("nap", 10) == "rested"  # Longer than a lease too, so its renewals found both replicas.
    for pid, counter in counters.items():
        assert counter.increment() == (2, pid)


def test_the_token_is_still_required(proxy):
    with packcall.connect(proxy.address, timeout=60) as client, pytest.raises(packcall.Unauthenticated):
        client.call("pid")


@pytest.mark.parametrize("text", ["é^", "错", "\U0001f600"])
def test_a_unary_call_keeps_a_long_error(proxy, text):
    request = service_pb2.CallRequest(function="fail", args=[value_pb2.Value(text=text * 10_000)])
    with grpc.insecure_channel(proxy.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/packcall.v1.PackcallService/Call", type(request).SerializeToString)
        with pytest.raises(grpc.RpcError) as raised:
            call(request, metadata=[("authorization", f"Bearer {TOKEN}")], timeout=60)
    assert raised.value.code() == grpc.StatusCode.UNKNOWN
    assert b"KeyError" in dict(raised.value.trailing_metadata())["packcall-error-bin"]


def test_a_lost_replica_takes_only_its_own_refs(tmp_path):
    with deployment(tmp_path) as proxy, connect(proxy) as client:
        counters = one_counter_on_each_replica(client)
        lost, kept = (each.process.pid for each in proxy.replicas)
        assert proxy.replicas[0].stop() == 0
        assert {client.call("pid") for _ in range(20)} == {kept}
        assert counters[kept].increment() == (2, kept)
        with pytest.raises(packcall.StaleRef):
            counters[lost].increment()


def test_a_rolling_restart_fails_no_stateless_call(tmp_path):
    with deployment(tmp_path) as proxy, connect(proxy) as client, ThreadPoolExecutor(4) as threads:
        answered = set()
        finished = False

        def keep_calling():
            while not finished:
                answered.add(client.call("pid"))
                time.sleep(0.01)

        def await_answer(pid):
            eventually(lambda: pid in answered or any(each.done() for each in callers), lambda: f"{pid} got no call")

        callers = [threads.submit(keep_calling) for _ in range(4)]
        try:
            for old, address in zip(proxy.replicas, proxy.backs, strict=True):
                await_answer(old.process.pid)
                assert old.stop() == 0
                await_answer(proxy.start(address).process.pid)
        finally:
            finished = True
        for caller in callers:
            caller.result()
        assert len(answered) == 4


def test_refs_survive_when_another_replica_comes_back_and_takes_their_keys(tmp_path):
    with deployment(tmp_path) as proxy, contextlib.ExitStack() as clients:
        assert proxy.replicas[0].stop() == 0
        # About half of these clients' keys belong to the stopped replica, and reach the other only while it is down.
        counters = [clients.enter_context(connect(proxy)).call("Counter") for _ in range(8)]
        proxy.start(proxy.backs[0])
        time.sleep(LEASE_SECONDS + 2)
        assert [counter.increment() for counter in counters] == [(1, proxy.replicas[1].process.pid)] * 8
