"""Named values in calls: as arguments, through hooks, and in worker processes."""

import asyncio
import sys
import threading

import numpy as np
import pytest

import packcall
from tests.named.values import numbers, size_of, stepped, weights
from tests.support import MIB, wait_until


def test_a_name_passes_as_its_newest_version_or_the_one_asked_for(app, client):
    @app.function
    async def steps(first, others, *, last):
        return [first["step"], others["a"][0]["step"], last["step"]]

    policy, stats = client.named("policy"), []
    with pytest.raises(packcall.NotFound, match='no value named "policy"'):
        client.call("steps", policy, {}, last=None)
    for step in (10, 20):
        policy.publish({"step": step})
    assert client.call("steps", policy, {"a": [policy.at(1)]}, last=policy) == [20, 10, 20]

    app.function("step")(lambda value: value["step"])
    step = client.function("step").options(on_stats=stats.append)
    assert [step(policy), step(policy.at(1)), step({"step": 0})] == [20, 10, 0]
    assert [each.versions for each in stats] == [{"policy": 2}, {"policy": 1}, {}]
    assert list(step.map([policy, policy.at(1)])) == [20, 10] and step.submit(policy).result() == 20


def test_a_version_is_pinned_for_the_whole_of_a_generator(app, serve):
    @app.function
    def items(value):
        for _ in range(100):
            yield int(value.sum())

    with packcall.connect(serve(keep_versions=1).address) as client:
        policy = client.named("policy")
        policy.publish(np.ones(MIB, np.uint8))
        running = client.call("items", policy)
        assert next(running) == MIB
        policy.publish(np.zeros(MIB, np.uint8))
        policy.delete()
        assert client.status().stored_bytes > MIB
        assert set(running) == {MIB}
        wait_until(lambda: client.status().stored_bytes == 0)


def test_no_call_can_change_a_version(app, client):
    @app.function
    def write(state):
        with pytest.raises(ValueError, match="read-only"):
            state["w"][0] = 5
        seen = int(state["w"][0]), state.pop("step")
        state["w"].flags.writeable = True
        state["w"][0] = 5
        return seen

    policy = client.named("policy")
    policy.publish({"w": np.zeros(9), "step": 1})
    assert client.call("write", policy) == client.call("write", policy) == (0, 1)
    assert not policy.fetch()["w"].any()


@pytest.mark.slow
def test_torch_gets_a_copy_on_write_mapping(app, server, client):
    torch = pytest.importorskip("torch")

    @app.function
    def write(state: dict[str, torch.Tensor]):
        before = float(state["head"].sum())
        state["embedding"].add_(1)
        return before, float(state["head"].sum())

    weight = torch.nn.Parameter(torch.ones(16, 4, dtype=torch.bfloat16))
    policy = client.named("policy")
    assert policy.publish({"embedding": weight, "head": weight.detach()}).size == 128
    assert client.call("write", policy) == client.call("write", policy) == (64, 128)
    out = {"embedding": torch.zeros_like(weight), "head": torch.zeros_like(weight)}
    policy.fetch(out=out)
    with packcall.connect(server.address, tensors="torch") as other:
        fetched = other.named("policy").fetch()
    assert all(torch.equal(tensor, weight) for tensor in (*out.values(), *fetched.values()))


def test_hooks_prepare_before_a_version_is_visible_and_swap_after(app, server, client):
    events, policy = [], client.named("policy")

    def visible():
        with packcall.connect(server.address) as other:
            return other.names()

    @app.on_publish("policy")
    def first(value, version: packcall.Version):
        events.append(("prepare", value, version.number, value == "a" and visible()))
        return lambda: events.append(("swap", value))

    @app.on_publish("policy")
    async def second(value, version):
        await asyncio.sleep(0)
        if value == "bad":
            raise KeyError("no good")
        events.append(("second", value))

    policy.publish("a")
    with pytest.raises(KeyError, match="no good") as refusal:
        policy.publish("bad")
    assert isinstance(refusal.value, packcall.RemoteError) and numbers(policy) == [1]
    assert events == [("prepare", "a", 1, []), ("second", "a"), ("swap", "a"), ("prepare", "bad", 2, False)]
    assert policy.publish("b").number == 2 and policy.rollback().number == 3 and events[-1] == ("swap", "a")


def test_a_refusal_costs_neither_memory_nor_the_base(app, client):
    app.on_publish("policy")(lambda value, version: value["layer.2"])
    state, policy = weights(), client.named("policy")
    policy.publish(state, delta=True)
    held = client.status().stored_bytes
    refused = stepped(state)
    app.on_publish("policy")(lambda value, version: 1 / int(value["layer.0"].tobytes() != refused["layer.0"].tobytes()))
    with pytest.raises(ZeroDivisionError):
        policy.publish(refused, delta=True)
    wait_until(lambda: client.status().stored_bytes == held)
    assert policy.publish(stepped(state, 2), delta=True).bytes_sent < 0.02 * size_of(state)


def test_a_refusal_of_what_had_all_changed_leaves_the_base(app, client):
    app.on_publish("policy")(lambda value, version: int(value[0]))
    value, policy = np.arange(9999.0), client.named("policy")
    policy.publish(value, delta=True)
    with pytest.raises(ValueError):
        policy.publish(value * np.nan, delta=True)
    value[1] = 5
    assert policy.publish(value, delta=True).bytes_sent < 1000 and policy.fetch()[1] == 5


def test_hooks_made_in_a_loop_all_run_and_a_cell_that_is_run_again_replaces_its_own(app, client):
    ran, cell = (
        [],
        "for n in range(2):\n    @app.on_publish('policy')\n    def load(value, version, n=n): ran.append(n)",
    )
    for _ in range(2):
        exec(cell, {"app": app, "ran": ran})
    client.named("policy").publish(1)
    assert ran == [0, 1]


def test_a_swap_that_raises_leaves_the_replica_on_its_old_version(app, client):
    app.on_publish("policy")(lambda value, version: lambda: 1 / value)
    policy = client.named("policy")
    policy.publish(1)
    with pytest.raises(ZeroDivisionError, match="version 2 is committed, but this replica could not swap it in"):
        policy.publish(0)
    assert policy.fetch() == 1 and policy.publish(2).number == 3


def test_hooks_of_one_name_run_in_turn_while_calls_go_on(app, client):
    inside, may_leave, loaded = threading.Semaphore(0), threading.Event(), []
    app.function("newest")(lambda value: value)

    @app.on_publish("policy")
    def load(value, version):
        if value:
            inside.release()
            may_leave.wait(20)
        return lambda: loaded.append(version.number)

    policy = client.named("policy")
    policy.publish(0)
    publishers = [threading.Thread(target=policy.publish, args=[value]) for value in (1, 2)]
    for publisher in publishers:
        publisher.start()
    assert inside.acquire(timeout=20) and not inside.acquire(timeout=0.2)
    assert client.call("newest", policy) == policy.fetch() == 0
    may_leave.set()
    for publisher in publishers:
        publisher.join()
    assert loaded == [1, 2, 3]


def test_a_hook_that_is_added_later_gets_the_newest_version(app, client):
    loaded = []
    client.named("policy").publish("a")
    app.on_publish("policy")(lambda value, version: loaded.append(value))
    assert wait_until(lambda: loaded) == ["a"]


def test_what_cannot_be_a_hook(app):
    with pytest.raises(TypeError, match="does not yield"):
        app.on_publish("policy")(lambda value, version: (yield))
    with pytest.raises(TypeError, match=r"takes \(value, version\)"):
        app.on_publish("policy")(lambda value: None)
    with pytest.raises(TypeError, match="named by a str"):
        app.on_publish(print)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker gets a copy")
def test_workers(serve_process):
    with packcall.connect(serve_process("tests/named/served.py", "--keep-versions", "1").address) as client:
        policy = client.named("policy")
        policy.publish({"step": 1, "w": np.ones(MIB)})
        looking = client.call("look_in_worker", [policy])
        assert next(looking) == (1, False, "/memfd:packcall-named (deleted)")
        assert client.call("step_in_worker") == 1
        policy.publish({"step": 2})
        assert list(looking) == [1] and client.call("step_in_worker") == 2

        with pytest.raises(packcall.WorkerCrashed):
            client.call("step_in_worker", crash=True)
        assert client.call("step_in_worker") == 2

        policy.publish({"step": 3, "refuse": "worker"})
        with pytest.raises(
            packcall.Unavailable, match='its worker process refused version 3 of "policy".*not this one'
        ):
            client.call("step_in_worker")
        assert client.call("step") == 3
        policy.publish({"step": 4})
        assert client.call("step_in_worker") == 4

        with pytest.raises(packcall.UnsupportedValue, match="only the server passes"):
            client.call("step_in_worker", packcall.Extension("packcall.passed.version", ("guess", "/dev/null")))
