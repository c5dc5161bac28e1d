"""One server: publishing, fetching, deltas, watching and the rest of a name's life."""

import asyncio
import datetime
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import packcall
from tests.named.values import bits, numbers, size_of, stepped, weights
from tests.support import MIB, wait_until

AWKWARD = {
    "scalars": [None, True, -1, 2**70, float("nan"), 1j, "é" * 3, "long" * 999, b"", b"\0" * 5000],
    ("a", 1): (np.empty((0, 3)), np.array(7), np.arange(12).reshape(3, 4).T, np.arange(5, dtype=">u2")[::-1]),
    "k" * 2000: np.array([True, False, True]),
    "__metadata__": np.array(["a", "bc"], object),
    7: np.array([1, -2, 3], ml_dtypes.int4),
    "7": np.array([1 + 2j]),
    "when": datetime.date(2020, 1, 2),
    "big": np.arange(MIB + 3, dtype=np.float32),
}


@pytest.mark.parametrize("value", [AWKWARD, None, "text", np.arange(3), [], {}], ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_a_call_would_return_it(app, client, value):
    app.function("echo")(lambda value: value)
    named, expected = client.named("a/b"), bits(client.call("echo", value))
    for delta in (False, True, True):
        named.publish(value, delta=delta)
        assert bits(named.fetch(delta=delta)) == bits(client.call("echo", named)) == expected


@pytest.mark.both_links
def test_a_names_life(client):
    policy = client.named("team/policy")
    first, *_, last = [policy.publish({"step": step, "w": np.full(4, step)}) for step in range(1, 7)]
    assert (first.name, first.number, first.size, last.number) == ("team/policy", 1, 32, 6)
    assert numbers(policy) == [3, 4, 5, 6] and policy.versions()[-1] == last
    assert policy.at(4).fetch(keys=["step"]) == {"step": 4} and policy.at(last).fetch()["step"] == 6

    back = policy.rollback()
    assert (back.number, back.digest, policy.fetch()["step"]) == (7, policy.versions()[1].digest, 5)
    assert policy.rollback(4).number == 8 and policy.fetch()["step"] == 4

    client.named("other").publish(1)
    assert (client.names(), client.names("team/")) == (["other", "team/policy"], ["team/policy"])
    policy.delete()
    assert client.names() == ["other"]
    with packcall.connect(client._core.config.addresses) as newcomer:
        assert newcomer.named("team/policy").publish(0).number == 9


def test_what_is_missing_is_not_found(client):
    policy = client.named("policy")
    for attempt in (policy.fetch, policy.versions, policy.delete, policy.rollback, policy.at(1).fetch):
        with pytest.raises(packcall.NotFound, match='no value named "policy"'):
            attempt()
    policy.publish({"a": 1})
    for attempt, message in [
        (policy.at(2).fetch, 'no version 2 of "policy"; it has 1'),
        (policy.rollback, "no earlier version"),
        (lambda: policy.fetch(keys=["a", "b"]), 'version 1 of "policy" has no key "b"'),
    ]:
        with pytest.raises(packcall.NotFound, match=message):
            attempt()


def test_the_digest_is_of_the_value_alone(client):
    one, same, other = (client.named(f"n{n}").publish(weights(seed)) for n, seed in enumerate((0, 0, 1)))
    assert one.digest == same.digest != other.digest


def test_what_cannot_be_published(client):
    policy = client.named("policy")
    for value in (client.put(1), print, object(), policy):
        with pytest.raises(packcall.UnsupportedValue, match=r'cannot send .* at value\["x"\]'):
            policy.publish({"x": value})
    with pytest.raises(packcall.BadArgument, match="numbered from 1"):
        policy.at(0)


def test_a_delta_sends_only_what_changed(client):
    state = weights()
    assert client.named("policy").publish(state, delta=True).bytes_sent > size_of(state)
    state = stepped(state)
    assert client.named("policy").publish(state, delta=True).bytes_sent < 0.02 * size_of(state)
    policy = client.named("policy")
    assert bits(policy.fetch()) == bits(state)
    assert policy.publish(state, delta=True).bytes_sent < 1500
    assert policy.rollback(1).bytes_sent < 1000

    state = {"new": np.arange(9), **stepped(state, 2), "layer.1": weights(5)["layer.1"], "layer.2": np.zeros(2)}
    assert policy.publish(state, delta=True).bytes_sent < 1.05 * state["layer.1"].nbytes
    assert bits(policy.fetch()) == bits(state)


@pytest.mark.both_links
def test_a_delta_of_many_blocks(client):
    state, policy = {"w": np.zeros(4 * MIB + 5, np.uint16)}, client.named("policy")
    for step in range(3):
        state = stepped(state, step)
        assert (policy.publish(state, delta=True).bytes_sent < 0.02 * size_of(state)) == (step > 0)
        assert bits(policy.fetch(delta=False)) == bits(state)


def test_a_delta_is_exact_to_the_bit(client):
    value, policy = np.zeros(5000), client.named("policy")
    value[1] = np.nan
    policy.publish(value, delta=True)
    value[0] = -0.0
    value.view(np.uint64)[1] += 1
    assert policy.publish(value, delta=True).bytes_sent < 1000
    assert bits(policy.fetch()) == bits(value)


def test_with_no_base_unchanged_tensors_are_still_spared(client):
    state, policy = weights(), client.named("policy")
    policy.publish(state)
    state["layer.0"][0] += 1
    assert policy.publish(state, delta=True).bytes_sent < 1.05 * state["layer.0"].nbytes
    assert bits(policy.fetch()) == bits(state)


def test_a_base_that_the_server_lacks_goes_whole(server, client):
    state, policy = weights(), client.named("policy")
    policy.publish(state, delta=True)
    with packcall.connect(server.address) as other:
        other.named("policy").delete()
    state = stepped(state)
    assert policy.publish(state, delta=True).bytes_sent > size_of(state)
    assert bits(policy.fetch()) == bits(state)


def test_a_follower_gets_deltas(server, client, monkeypatch):
    received, state = [], weights()
    monkeypatch.setattr(
        "packcall._named.replicas._OneReplica._count", lambda _, stats: received.append(stats.bytes_received)
    )
    with packcall.connect(server.address) as follower:
        versions, earlier = follower.named("policy").watch(timeout=20), []
        for step in range(3):
            client.named("policy").publish(state := stepped(state, step))
            received.clear()
            earlier.append((follower.named("policy").at(next(versions)).fetch(delta=True), bits(state)))
            assert (sum(received) < 0.03 * size_of(state)) == (step > 0)
    assert all(bits(fetched) == expected for fetched, expected in earlier)


def test_tied_tensors_are_stored_once_and_stay_tied(app, client):
    app.function("is_tied")(lambda state: bool(np.shares_memory(state["in"], state["out"][0])))
    for tensor in (np.arange(2), np.ones((300, 300)).T):
        policy = client.named("policy")
        assert policy.publish({"in": tensor, "out": [tensor[:]]}).size == tensor.nbytes
        fetched = policy.fetch()
        assert np.shares_memory(fetched["in"], fetched["out"][0]) and client.call("is_tied", policy)


def test_out_receives_in_place(client):
    policy, state = client.named("policy"), {"a": np.arange(6.0).reshape(2, 3), "b": [np.ones(MIB)], "step": 3}
    policy.publish(state)
    out = {"a": np.zeros((3, 2)).T, "b": [np.zeros(MIB)]}
    result = policy.fetch(out=out)
    assert result["a"] is out["a"] and result["b"][0] is out["b"][0] and bits(result) == bits(state)
    assert policy.fetch(keys=["a"], out=out)["a"] is out["a"]

    untouched = np.zeros(MIB)
    for wrong, message in [
        ({"b": [untouched]}, r'no tensor for the value\'s float64\[2, 3\] at out\["a"\]'),
        ({"a": np.zeros(6), "b": [untouched]}, r"float64\[6\] where the value has float64\[2, 3\]"),
        ({**out, "b": [untouched], "c": np.zeros(1)}, r'a tensor where the value has none at out\["c"\]'),
        (untouched, "where the value has a dict"),
    ]:
        with pytest.raises(packcall.BadArgument, match=message):
            policy.fetch(out=wrong)
    policy.publish([np.ones(MIB), np.full(MIB, 2.0)])
    with pytest.raises(packcall.BadArgument, match="share their memory"):
        policy.fetch(out=[untouched, untouched])
    assert not untouched.any()


def test_progress_counts_the_values_bytes(client):
    value, sent, received = np.zeros(9 * MIB, np.uint8), [], []
    client.named("policy").publish(value, progress=lambda *report: sent.append(report))
    client.named("policy").fetch(progress=lambda *report: received.append(report))
    for reports in (sent, received):
        assert len(reports) > 1 and reports == sorted(reports) and reports[-1] == (9 * MIB, 9 * MIB)


def test_watch_gives_the_newest_and_then_each_newer(client):
    policy = client.named("policy")
    with pytest.raises(packcall.DeadlineExceeded, match='no new version of "policy"'):
        next(policy.watch(timeout=0.1))
    policy.publish(1), policy.publish(2)
    with policy.watch(timeout=20) as versions:
        assert next(versions).number == 2
        policy.publish(3), policy.publish(4)
        threading.Timer(0.1, policy.publish, [5]).start()
        assert [next(versions).number for _ in range(3)] == [3, 4, 5]
        threading.Thread(target=lambda: wait_until(lambda: versions._feed._call) and versions.close()).start()
        with pytest.raises(packcall.Cancelled):
            next(versions)
    wait_until(lambda: not client.status().running_calls)


async def test_asyncio(aio_client):
    policy, state = aio_client.named("policy"), weights()
    waiting = asyncio.ensure_future(anext(policy.watch()))
    first = await policy.publish(state, delta=True)
    assert await waiting == first
    assert (await policy.publish(stepped(state), delta=True)).bytes_sent < 0.02 * size_of(state)
    assert (await policy.rollback()).digest == first.digest
    assert bits(await policy.fetch()) == bits(await policy.at(1).fetch()) == bits(state)
    assert len(await policy.versions()) == 3 and await aio_client.names() == ["policy"]
    await policy.delete()
    with pytest.raises(packcall.NotFound):
        await policy.fetch()


def test_publishers_side_by_side_get_a_number_each(client):
    with ThreadPoolExecutor(4) as threads:
        versions = list(threads.map(lambda n: client.named("policy").publish(np.full(99, n), delta=True), range(12)))
    assert sorted(version.number for version in versions) == list(range(1, 13))
    assert client.named("policy").fetch()[0] == max(range(12), key=lambda n: versions[n].number)


def test_memory_is_bounded_and_given_back(serve):
    gc.disable()
    try:
        with packcall.connect(serve(max_stored_bytes=3.5 * MIB, keep_versions=2).address) as client:
            policy = client.named("policy")
            for step in range(5):
                policy.publish(np.full(MIB, step, np.uint8))
            with pytest.raises(packcall.LimitExceeded, match="--max-stored-bytes .* lower --keep-versions"):
                policy.publish(np.zeros(2 * MIB, np.uint8))
            with pytest.raises(packcall.LimitExceeded, match="--max-stored-bytes"):
                client.put(np.zeros(2 * MIB, np.uint8))
            assert numbers(policy) == [4, 5] and policy.fetch()[0] == 4
            policy.delete()
            wait_until(lambda: client.status().stored_bytes == 0)
    finally:
        gc.enable()


def test_tied_torch_tensors_that_must_be_copied_stay_tied(client):
    """NumPy cannot view a conjugate, as it cannot a tensor on a GPU."""
    torch = pytest.importorskip("torch")
    tensor = torch.full((1000,), 1 + 2j)
    policy = client.named("policy")
    policy.publish({"in": tensor.conj(), "out": tensor.conj(), "plain": tensor})
    fetched = policy.fetch()
    assert np.shares_memory(fetched["in"], fetched["out"])
    assert (fetched["out"] == 1 - 2j).all() and (fetched["plain"] == 1 + 2j).all()
