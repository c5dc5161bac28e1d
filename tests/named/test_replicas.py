"""Several replicas, and links that are cut."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import packcall
from packcall._calls import readiness
from packcall._values import patches
from packcall._values.manifest import Manifest
from packcall.v1 import value_pb2 as pb
from packcall_server import Registry
from tests.named.s3 import free_ports
from tests.named.values import bits, numbers, size_of, stepped, weights
from tests.support import MIB, wait_until


def replica_app(refuses=()):
    app, model = Registry(), ["first weights"]

    @app.on_publish("policy")
    def load(value, version):
        if isinstance(value, str) and value in refuses:
            raise ValueError("not on this one")
        return lambda: model.append(value)

    app.function("loaded")(lambda: model[-1])
    app.function("echo")(lambda value: value)
    return app


def ask(server, work):
    """As a client that has seen nothing."""
    with packcall.connect(server.address) as client:
        return work(client)


def kept(server, name="policy"):
    return ask(server, lambda client: client.named(name).versions())


def connect(*servers):
    return packcall.connect([server.address for server in servers])


def test_every_replica_gets_a_delta_that_is_made_once(serve, monkeypatch):
    servers, state, made, between = [serve() for _ in range(3)], weights(), [], patches.between
    monkeypatch.setattr(patches, "between", lambda *blocks, **how: made.append(1) or between(*blocks, **how))
    ask(servers[1], lambda client: [client.named("policy").publish(n) for n in range(2)])
    with connect(*servers) as client:
        policy = client.named("policy")
        assert policy.publish(state, delta=True).number == 3
        version = policy.publish(state := stepped(state), delta=True)
        assert version.bytes_sent < 3 * 0.02 * size_of(state) and len(made) == len(state)
        for server in servers:
            assert kept(server)[-1] == version
            assert bits(ask(server, lambda client: client.named("policy").fetch())) == bits(state)
        assert policy.at(1).fetch() == 0
        back = policy.rollback(3)
        assert all(kept(server)[-1] == back for server in servers)
        policy.delete()
    assert not any(ask(server, packcall.Client.names) for server in servers)


def test_the_error_says_which_replicas_have_it(serve):
    good, fussy, (port,) = serve(replica_app()), serve(replica_app(refuses=["b"])), free_ports(1)
    with packcall.connect([good.address, fussy.address, f"127.0.0.1:{port}"]) as client:
        with pytest.raises(packcall.PartlyDone):
            client.named("policy").publish("a")
        with pytest.raises(packcall.PartlyDone, match=f'version 2 of "policy" is on {good.address}, but not') as raised:
            client.named("policy").publish("b")
        assert (raised.value.version, raised.value.done) == (kept(good)[-1], [good.address])
        assert isinstance(raised.value.failed[fussy.address], ValueError)
        assert isinstance(raised.value.failed[f"127.0.0.1:{port}"], packcall.Unavailable)
        assert {client.call("loaded") for _ in range(6)} == {"b"}
        assert ask(fussy, lambda client: client.call("loaded")) == "a"
        with pytest.raises(packcall.PartlyDone, match='"policy" was deleted on'):
            client.named("policy").delete()


@pytest.mark.both_links
def test_a_restarted_replica_runs_nothing_stale_until_it_is_level(serve, monkeypatch):
    monkeypatch.setattr(readiness, "_CATCHING_UP_SECONDS", 0.1)
    stays, leaves = serve(replica_app()), serve(replica_app())
    with connect(stays, leaves) as client, connect(leaves) as reader:
        policy, other = client.named("policy"), client.named("unhooked")
        policy.publish("a"), policy.publish("b"), other.publish(1)
        assert reader.call("loaded") == "b"
        leaves.stop()
        back = serve(replica_app(), listen=leaves.address)
        assert ask(back, lambda client: client.call("loaded")) == "first weights"

        def refusal():
            with pytest.raises(packcall.Unavailable) as raised:
                reader.call("loaded")
            return 'behind on "policy": it has no version, and the caller has seen version 2' in str(raised.value)

        wait_until(refusal)
        assert {(client.call("loaded"), client.call("echo", other), other.fetch()) for _ in range(6)} == {("b", 1, 1)}

        def is_published():
            with contextlib.suppress(packcall.PartlyDone):
                return policy.publish("c")

        assert wait_until(is_published) == kept(back)[-1] and reader.call("loaded") == "c"


@pytest.mark.both_links
def test_a_call_waits_for_its_last_replica_to_catch_up(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "_CATCHING_UP_SECONDS", 60)
    slow, may_load = replica_app(), threading.Event()
    slow.on_publish("policy")(lambda value, version: may_load.wait(60) and None)
    # Once a port was free, another test's server could take it.
    leaves = serve(replica_app(), store=tmp_path / "store", listen=f"unix:{tmp_path}/s")
    stays = serve(slow, store=tmp_path / "store")
    with connect(leaves, stays) as client, ThreadPoolExecutor() as threads:
        version = ask(leaves, lambda trainer: trainer.named("policy").publish("a"))
        client._core.named.saw("policy", version.number, is_hooked=True)
        leaves.stop()
        loaded = threads.submit(client.call, "loaded")
        assert not wait([loaded], 0.2).done
        may_load.set()
        assert loaded.result() == "a"


def test_a_floor_holds_for_a_name_that_is_passed(serve, app):
    app.function("echo")(lambda value: value)
    first = serve()
    with connect(first) as client:
        client.named("policy").publish("a"), client.named("policy").publish("b")
        first.stop()
        second = serve(listen=first.address)
        wait_until(lambda: _answers(client))
        with pytest.raises(packcall.Unavailable, match="behind"):
            client.call("echo", client.named("policy"))
        # The replica has now heard of number 2, so not even a new publisher uses it again.
        assert ask(second, lambda client: client.named("policy").publish("c")).number == 3
        assert client.call("echo", client.named("policy")) == "c"


def test_a_version_means_those_very_bytes(serve, app):
    app.function("echo")(lambda value: value)
    evaluated = ask(serve(), lambda client: client.named("policy").publish("evaluated"))
    with connect(serve()) as client:
        policy = client.named("policy")
        assert policy.publish("other").number == evaluated.number
        at = policy.at(evaluated)
        for use in (at.fetch, lambda: client.call("echo", at), lambda: policy.rollback(evaluated)):
            with pytest.raises(packcall.NotFound, match="is another value here"):
                use()
        with pytest.raises(packcall.NotFound, match="is another value here"):
            policy.tag("best", evaluated)


def test_a_callbacks_answer_has_its_clients_floor(serve, app, tmp_path):
    app.function("ask")(lambda callback: callback())
    with connect(serve(store=tmp_path)) as trainer, connect(serve(store=tmp_path)) as client:
        policy = trainer.named("policy")
        assert [client.call("ask", lambda step=step: policy.publish(step) and policy) for step in range(3)] == [0, 1, 2]


def test_a_deleted_name_locks_nobody_out(serve, tmp_path):
    first = serve(replica_app(), store=tmp_path)
    with connect(first) as robot:
        robot.named("policy").publish("a")
        ask(first, lambda client: client.named("policy").delete())
        first.stop()
        serve(replica_app(), store=tmp_path, listen=first.address)
        wait_until(lambda: _answers(robot))


def test_a_late_commit_to_a_shared_store_is_no_conflict(serve, tmp_path):
    tree = pb.Value(int64=1).SerializeToString()
    digest, transfer = Manifest(tree).digest([]), "t" * 16
    with connect(serve(store=tmp_path, keep_versions=1)) as quick, connect(serve(store=tmp_path)) as late:
        for client in (quick, late):
            client.call("packcall.named.begin", "policy", transfer, tree, False)
        committed = quick.call("packcall.named.commit", "policy", transfer, digest, 1, False)
        quick.named("policy").publish(2)
        assert late.call("packcall.named.commit", "policy", transfer, digest, 1, True) == committed


def _answers(client):
    with contextlib.suppress(packcall.Unavailable):
        return client.call("echo", True)


def test_a_publisher_uses_no_number_again_after_a_restart(serve, app):
    app.function("echo")(lambda value: value)
    first = serve()
    with connect(first) as client:
        client.named("policy").publish("a")
        first.stop()
        serve(listen=first.address)
        wait_until(lambda: _answers(client))
        assert client.named("policy").publish("b").number == 2


def test_with_no_shared_store_two_publishers_conflict(serve):
    held, may_go_on, apps = threading.Event(), threading.Event(), [Registry(), Registry()]
    servers = sorted(((serve(app), app) for app in apps), key=lambda pair: pair[0].address)
    (first, app), (second, _) = servers
    app.on_publish("policy")(lambda value, version: held.set() or may_go_on.wait(20))
    with connect(first, second) as client, ThreadPoolExecutor() as threads:
        publishing = threads.submit(client.named("policy").publish, "a")
        assert held.wait(20)
        ask(second, lambda rival: rival.named("policy").publish("b"))
        may_go_on.set()
        with pytest.raises(packcall.PartlyDone, match='a conflict: version 1 of "policy" is taken'):
            publishing.result()


@pytest.mark.slow
def test_replicas_of_one_store_agree_on_numbers_and_follow_it(serve, store):
    servers = [serve(replica_app(), store=store, keep_versions=99) for _ in range(2)]

    def publish(n):
        return ask(servers[n % 2], lambda client: client.named("policy").publish(f"v{n}"))

    with ThreadPoolExecutor(4) as threads:
        versions = list(threads.map(publish, range(8)))
    assert sorted(version.number for version in versions) == list(range(1, 9))
    with connect(*servers) as client:
        assert client.named("policy").publish("both").number == 9
    assert kept(servers[0]) == kept(servers[1])

    with connect(servers[1]) as follower:
        watching = follower.named("unhooked").watch(timeout=30)
        publish(0), ask(servers[0], lambda client: client.named("unhooked").publish(5))
        assert follower.call("echo", follower.named("unhooked")) == 5 and next(watching).number == 1
        wait_until(lambda: follower.call("loaded") == "v0")
    assert ask(serve(replica_app(), store=store), lambda client: client.call("loaded")) == "v0"


@pytest.mark.slow
def test_a_frozen_replica_does_not_hold_up_the_others(serve, serve_process):
    awake, frozen = serve(), serve_process("tests/named/served.py")
    with connect(awake, frozen) as client:
        client.named("other").publish(1)
        frozen.process.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)  # Until then, some of its threads may still answer.
        with pytest.raises(packcall.PartlyDone) as raised:
            client.named("other").publish(2, timeout=4)
    assert raised.value.done == [awake.address] and len(kept(awake, "other")) == 2


def cut_after(relay, direction, size):
    direction.hold_after(size)
    cutter = threading.Thread(target=lambda: wait_until(direction.is_held) and relay.cut())
    cutter.start()
    return cutter


@pytest.mark.slow
@pytest.mark.both_links
def test_a_cut_publish_and_a_cut_fetch_resume(server, relay_to, link):
    value, relay = np.random.default_rng(0).integers(0, 256, 48 * MIB, np.uint8), relay_to(server)
    with packcall.connect(relay.address, shared_memory=False) as client:
        policy = client.named("policy")
        cutter = cut_after(relay, relay.up, 36 * MIB)
        assert policy.publish(value).number == 1
        cutter.join()
        cutter = cut_after(relay, relay.down, 36 * MIB)
        assert np.array_equal(policy.fetch(), value)
        cutter.join()
    assert max(relay.carried, key=relay.carried.get) == link
    assert relay.connections_made >= 3 and max(relay.up.passed, relay.down.passed) < 1.25 * value.nbytes


@pytest.mark.both_links
def test_a_commit_whose_answer_is_lost_is_made_once(app, server, relay_to):
    relay, runs = relay_to(server), []
    app.on_publish("policy")(lambda value, version: runs.append(version.number) or relay.cut)
    with packcall.connect(relay.address, shared_memory=False) as client:
        assert client.named("policy").publish("a").number == 1
        assert numbers(client.named("policy")) == runs == [1]


@pytest.mark.slow
def test_a_publish_starts_over_on_a_server_that_restarted(serve, relay_to):
    value, relay = np.ones(16 * MIB, np.uint8), relay_to(serve(direct=False))
    with packcall.connect(relay.address, shared_memory=False) as client, ThreadPoolExecutor() as threads:
        relay.up.hold_after(10 * MIB)
        publishing = threads.submit(client.named("policy").publish, value, timeout=60)
        wait_until(relay.up.is_held)
        relay.target = serve(direct=False).address
        relay.cut()
        assert publishing.result().number == 1 and np.array_equal(client.named("policy").fetch(), value)


@pytest.mark.slow
def test_a_publish_that_times_out_leaves_nothing(server, client, relay_to):
    relay = relay_to(server)
    with packcall.connect(relay.address, shared_memory=False) as slow:
        slow.names()
        relay.up.hold_after(MIB)
        with pytest.raises(packcall.DeadlineExceeded):
            slow.named("policy").publish(np.ones(16 * MIB, np.uint8), timeout=0.5)
        relay.thaw()
        wait_until(lambda: client.status().stored_bytes == 0)
    assert client.names() == []


@pytest.mark.parametrize("has_company", [False, True])
def test_a_replica_that_stays_away_is_given_up(serve, relay_to, monkeypatch, has_company):
    monkeypatch.setattr("packcall._named.retries.SECONDS_WITHOUT_PROGRESS", 0.2)
    relay, others = relay_to(serve(direct=False)), [serve().address] * has_company
    with packcall.connect([relay.address, *others], shared_memory=False) as client, ThreadPoolExecutor() as threads:
        relay.up.hold_after(MIB)
        timeout = 600 if has_company else None
        publishing = threads.submit(client.named("policy").publish, np.ones(8 * MIB, np.uint8), timeout=timeout)
        wait_until(relay.up.is_held)
        relay.target = f"127.0.0.1:{free_ports(1)[0]}"
        relay.cut()
        with pytest.raises(packcall.PartlyDone if has_company else packcall.Unavailable, match=relay.address) as raised:
            publishing.result(60)
    assert "this ref" not in str(raised.value)


def test_no_server_is_an_error_at_once():
    with packcall.connect(f"127.0.0.1:{free_ports(1)[0]}") as client:
        policy = client.named("policy")
        for attempt in (lambda: policy.publish(1), policy.fetch, policy.delete, lambda: next(policy.watch())):
            with pytest.raises(packcall.Unavailable):
                attempt()
