import asyncio
import collections
import concurrent.futures

import grpc
import numpy as np
import pytest

import packcall
from packcall._calls import job_call
from packcall._protocol import names
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import JobRequest
from packcall.v1.value_pb2 import Value
from tests.calls.either import finished, got, on_link, until
from tests.support import MIB, wait_until


@pytest.fixture(autouse=True)
def runs(app, latch):
    runs = []

    @app.function
    def count(*args, **kwargs):
        runs.append(args)
        return len(runs)

    @app.function(concurrency=1)
    def held(x=None):
        latch.hold()
        return x

    app.function("ones")(lambda size: runs.append(size) or np.ones(size, np.uint8))
    return runs


def keyed(client, name="count", key="order-17"):
    return client.function(name).options(key=key)


@pytest.mark.both_links
async def test_a_repeat_gets_the_same_result(server, connect, runs):
    client, other = connect(server.address), connect(server.address)
    assert [await got(keyed(each)(1)) for each in (client, client, other)] == [1, 1, 1]
    assert await finished(keyed(client).submit(1)) == 1
    assert await got((await got(keyed(other).spawn(1))).result()) == 1
    assert await got(keyed(client, key="order-18")(1)) == 2
    assert len(await got(keyed(client, "ones")(3))) == 3
    assert len(runs) == 3


def test_calls_that_race_for_a_key_run_once(client, runs):
    futures = [keyed(client, key=f"key {number % 4}").submit(number % 4) for number in range(40)]
    assert len({future.result() for future in futures}) == len(runs) == 4


def test_a_repeat_gets_the_same_error(app, client, runs):
    app.function("fail")(lambda: runs.append(1) or {}[len(runs)])
    for _ in range(2):
        with pytest.raises(KeyError, match="1"):
            keyed(client, "fail")()
    assert runs == [1]


def test_other_arguments_are_refused_and_equal_ones_are_not(client, runs):
    big, ref = np.arange(1 << 18).reshape(512, 512), client.put(np.ones(3))
    changed = big.copy()
    changed[-1, -1] = 0
    cases = [
        (1, 1, [1.0, True, "1", [1], 2]),
        ([1, [2]], [1, [2]], [(1, [2]), [[1], 2], [1, 2]]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, [{"a": 2, "b": 1}, {"a": 1}]),
        ({8, 0, "x"}, {"x", 0, 8}, [{0, 8}]),
        (float("nan"), float("nan"), [0.0]),
        (big, np.asfortranarray(big), [changed, big.T, big.reshape(-1), big.view(np.float64)]),
        ([ref], [ref], [[client.put(np.ones(3))], [np.ones(3)]]),
    ]
    for number, (first, same, others) in enumerate(cases, 1):
        call = keyed(client, key=str(number))
        assert call(first, a=1, b=2) == call(same, b=2, a=1) == number
        for other in others:
            with pytest.raises(packcall.BadArgument, match="other arguments"):
                call(other, a=1, b=2)
    assert len(runs) == len(cases)


def test_an_error_that_did_not_run_leaves_the_key_free(app, serve, latch):
    @app.function
    def typed(x: int):
        return x

    with packcall.connect(serve(max_queued_calls=1).address) as client:
        with pytest.raises(packcall.BadArgument, match="expected int"):
            keyed(client, "typed")("one")
        assert keyed(client, "typed")(1) == 1
        client.function("held").spawn()
        with pytest.raises(packcall.DeadlineExceeded):
            keyed(client, "held").options(timeout=0.5)(1)
        wait_until(lambda: not client.status().queued_calls)
        client.function("held").spawn()
        with pytest.raises(packcall.Unavailable, match="busy"):
            keyed(client, "held", "other").spawn(2)
        assert sum(each.state == "failed" for each in client.jobs()) <= 1  # Only the one that timed out.
        latch.open()
        wait_until(lambda: not client.status().queued_calls)
        assert keyed(client, "held")(3) == keyed(client, "held", "other")(3) == 3


@pytest.mark.slow
def test_the_clients_default_timeout_leaves_the_call_running(server, client, latch):
    with packcall.connect(server.address, timeout=1) as hasty, pytest.raises(packcall.DeadlineExceeded):
        keyed(hasty, "held")(7)
    latch.open()
    assert keyed(client, "held")(7) == 7
    assert len(latch.arrived) == 1 and not latch.cancelled


@pytest.mark.both_links
async def test_a_cut_neither_cancels_nor_repeats_it(server, connect, relay_to, latch, link):
    relay = relay_to(server)
    client, stats = await on_link(connect(relay.address, shared_memory=False), link), []
    future = keyed(client, "held").options(on_stats=stats.append).submit(np.arange(1 << 17))
    await latch.reached()
    for _ in range(2):
        passed = relay.up.passed
        relay.cut()
        await until(lambda passed=passed: relay.up.passed > passed + MIB)
        await asyncio.sleep(0.1)
    latch.open()
    assert np.array_equal(await finished(future), np.arange(1 << 17))
    assert len(latch.arrived) == 1 and not latch.cancelled and relay.carried[link] > MIB


@pytest.mark.both_links
def test_a_result_that_is_cut_comes_again(server, relay_to, runs):
    relay = relay_to(server)
    with packcall.connect(relay.address, shared_memory=False) as client:
        client.call("count")
        relay.down.hold_after(MIB)
        future = keyed(client, "ones").submit(4 * MIB)
        wait_until(relay.down.is_held)
        relay.cut()
        assert future.result().sum() == 4 * MIB
    assert runs == [(), 4 * MIB]


@pytest.mark.both_links
def test_arguments_that_are_cut_go_again(server, relay_to, runs):
    relay = relay_to(server)
    with packcall.connect(relay.address, shared_memory=False) as client:
        client.call("count")
        relay.up.hold_after(MIB)
        future = keyed(client).submit(np.zeros(32 * MIB, np.uint8))
        wait_until(relay.up.is_held)
        relay.cut()
        assert future.result() == len(runs) == 2


@pytest.mark.parametrize("is_replaced", [True, False])
def test_another_run_of_the_server_does_not_take_a_retry_for_new(serve, relay_to, latch, monkeypatch, is_replaced):
    monkeypatch.setattr(job_call, "_OUTAGE_SECONDS", 30 if is_replaced else 0.3)
    relay = relay_to(serve(direct=False))
    with packcall.connect(relay.address) as client:
        future = keyed(client, "held").submit()
        wait_until(lambda: latch.arrived)
        relay.target = serve().address if is_replaced else "127.0.0.1:1"
        relay.cut()
        with pytest.raises(packcall.OutcomeUnknown):
            future.result()
    assert len(latch.arrived) == 1


def test_replicas_that_share_no_store_refuse_a_key(serve, runs):
    with packcall.connect([serve().address for _ in range(2)]) as client:
        with pytest.raises(packcall.BadArgument, match="same --store"):
            keyed(client)()
        assert not runs
        assert keyed(client)(client.put([1])) == 1


def test_a_repeat_after_a_restart_ends_unknown(serve, runs):
    first = serve()
    with packcall.connect(first.address, wait=10) as client:
        assert keyed(client)() == 1
        first.stop()
        serve(listen=first.address)
        with pytest.raises(packcall.OutcomeUnknown):
            keyed(client)()
        assert keyed(client, key="another")() == 2


def test_a_repeat_that_is_refused_does_not_say_that_the_key_never_ran(server, client):
    ref = client.put([1])
    assert keyed(client)(ref) == 1
    with packcall.connect(server.address) as other, pytest.raises(packcall.PackcallError) as caught:
        keyed(other)(other.named("absent"))
    assert caught.value.ran is None
    ref.release()
    with pytest.raises(packcall.StaleRef) as caught:
        keyed(client)(ref)
    assert caught.value.ran is None


@pytest.mark.parametrize("value", [7, "text", None])
def test_a_named_scalar_counts_by_its_name(client, runs, value):
    (name := client.named("setting")).publish(value)
    assert keyed(client)(7, {"in": [name]}) == 1
    name.publish("newer")
    assert keyed(client)(7, {"in": [name]}) == 1
    assert runs == [(7, {"in": [value]})]
    with pytest.raises(packcall.BadArgument, match="may have run"):
        keyed(client)(8, {"in": [name]})


def test_the_refs_of_ended_jobs_leave_room_for_others(serve):
    with packcall.connect(serve(max_stored_bytes=16 * MIB).address) as client:
        kept = [keyed(client, "ones", str(number)).options(keep=True).submit(2 * MIB) for number in range(3)]
        for future in kept:
            assert future.result().fetch().sum() == 2 * MIB
            future.result().release()
        for number in range(3, 20):
            keyed(client, "ones", str(number)).options(keep=True)(2 * MIB).release()
        assert client.status().stored_bytes <= 8 * MIB
        assert keyed(client, "ones", "19").options(keep=True)(2 * MIB).fetch().sum() == 2 * MIB


def test_a_key_is_remembered_for_its_time_whatever_the_budget(serve, runs, let_pass):
    with packcall.connect(serve(max_job_bytes=20_480, job_seconds=600).address) as client:
        for number in range(10):
            keyed(client, "ones", str(number))(8000)
        with pytest.raises(packcall.OutcomeUnknown, match="--max-job-bytes"):
            keyed(client, "ones", "0")(8000)
        with pytest.raises(packcall.LimitExceeded, match="10 keys"):
            keyed(client, "ones", "new")(8000)
        assert len(runs) == 10
        let_pass(600)
        assert len(keyed(client, "ones", "0")(1)) == 1


def test_keyed_submits_to_an_object_keep_their_order(app, client):
    @app.object
    class Log:
        def __init__(self):
            self.lines = []

        def add(self, line):
            self.lines.append(line)
            return list(self.lines)

    log, other = client.call("Log"), client.call("Log")
    futures = [log.add.options(key=str(number)).submit(number) for number in range(10)]
    assert futures[-1].result() == list(range(10))
    with pytest.raises(packcall.BadArgument):
        other.add.options(key="0")(0)


@pytest.mark.parametrize("key", ["", "k" * 257, "é" * 129, "\ud800", 17, b"k"])
def test_a_bad_key_is_refused_at_once(client, key):
    with pytest.raises((TypeError, ValueError)):
        keyed(client, key=key)


def test_what_a_key_does_not_go_with(client):
    for misuse in (lambda f: f.map([1]), lambda f: f.timer(), lambda f: f.options(latest=True)):
        with pytest.raises(ValueError, match="key="):
            misuse(keyed(client))


@pytest.fixture
def unary(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(
            f"/{names.SERVICE}/Call", pb.CallRequest.SerializeToString, pb.CallResponse.FromString
        )
        yield (
            lambda function="", *args, timeout=30, **job: (
                call(
                    pb.CallRequest(function=function, args=[Value(int64=each) for each in args], job=JobRequest(**job)),
                    timeout,
                ).result
            )
        )


def test_unary_calls_share_keys_and_jobs_with_the_others(unary, client, latch):
    assert unary("count", 5, key="order-17").int64 == keyed(client)(5) == unary("count", 5, key="order-17").int64 == 1
    assert unary(id=client.function("ones").spawn(MIB).id).tensor.data == b"\1" * MIB
    job_id = unary("held", 3, spawn=True).text
    with pytest.raises(grpc.RpcError) as caught:
        unary(id=job_id, timeout=0.1)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(unary, id=job_id)
        latch.open()
        assert waiting.result().int64 == client.job(job_id).result() == 3


def test_malformed_job_requests_run_nothing(unary, runs):
    codes = collections.Counter()
    for function, job in (
        ("count", {}),
        ("count", {"id": "x"}),
        ("", {"id": "x", "key": "k"}),
        ("count", {"key": "k" * 257}),
        ("count", {"spawn": True, "timeout_seconds": float("nan")}),
        ("packcall.put", {"key": "k"}),
        ("count", {"key": "k", "scope": "another"}),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            unary(function, **job)
        codes[caught.value.code().name] += 1
    assert codes == {"INVALID_ARGUMENT": 6, "ABORTED": 1} and not runs
