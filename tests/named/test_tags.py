"""Tags: what they keep, how they move, and where they pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import packcall
from tests.named.values import numbers
from tests.support import MIB, wait_until


def tags(named):
    return {tag: version.number for version in named.versions() for tag in version.tags}


def test_a_tag_keeps_its_version_until_it_moves(app, serve):
    app.function("echo")(lambda value: value)
    with packcall.connect(serve(keep_versions=2).address) as client:
        policy, stats = client.named("policy"), []
        first = policy.publish("a")
        assert policy.tag("best", first) == policy.tag("first", 1) == first
        for value in "bcd":
            policy.publish(value)
        assert numbers(policy) == [1, 3, 4] and policy.versions()[0].tags == ("best", "first")
        echo, best = client.function("echo").options(on_stats=stats.append), policy.at("best")
        assert best.fetch() == echo(best) == "a" and stats[0].versions == {"policy": 1}
        policy.tag("best", 3)
        assert echo([best, policy.at("first"), policy]) == ["c", "a", "d"]
        policy.untag("first")
        assert numbers(policy) == [3, 4] and policy.rollback("best").number == 5 and policy.fetch() == "c"
        policy.delete()
        policy.publish("e")
        assert tags(policy) == {}


def test_what_cannot_be_tagged(client, monkeypatch):
    monkeypatch.setattr("packcall_server._named.index._MOST_TAGS", 1)
    policy = client.named("policy")
    policy.tag("best", policy.publish(1))
    for attempt, error, message in [
        (lambda: policy.tag("best", 2), packcall.NotFound, "no version 2"),
        (policy.at("worst").fetch, packcall.NotFound, 'no tag "worst" of "policy"; it has best'),
        (lambda: policy.untag("worst"), packcall.NotFound, "no tag"),
        (lambda: policy.tag("7", 1), packcall.BadArgument, "cannot be a tag"),
        (lambda: client.call("packcall.named.tag", "policy", "a\n", 1, ""), packcall.BadArgument, "cannot be a tag"),
        (lambda: policy.tag("other", 1), packcall.LimitExceeded, "remove one"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert tags(policy) == {"best": 1}


def test_a_tagged_version_counts_until_it_is_untagged(serve):
    with packcall.connect(serve(max_stored_bytes=2.5 * MIB, keep_versions=1).address) as client:
        policy, value = client.named("policy"), np.zeros(MIB, np.uint8)
        policy.tag("best", policy.publish(value))
        policy.publish(value)
        with pytest.raises(packcall.LimitExceeded, match="a tag"):
            policy.publish(value)
        policy.untag("best")
        wait_until(lambda: client.status().stored_bytes < 1.5 * MIB)
        assert policy.publish(value).number == 3


def test_a_tag_that_moves_on_one_replica_has_moved_on_all_of_its_store(app, serve, store):
    app.function("echo")(lambda value: value)
    one, other = (serve(store=store) for _ in range(2))
    with packcall.connect(one.address) as trainer, packcall.connect(other.address) as robot:
        for step in range(3):
            trainer.named("policy").tag("best", trainer.named("policy").publish(step))
            assert robot.call("echo", robot.named("policy").at("best")) == step
    with packcall.connect([one.address, other.address]) as both:
        both.named("policy").untag("best")
        assert tags(both.named("policy")) == {}


async def test_every_replica_gets_the_tag(serve):
    servers = [serve(), serve()]
    async with packcall.aio.connect([server.address for server in servers]) as client:
        await client.named("policy").tag("best", await client.named("policy").publish(1))
    for server in servers:
        async with packcall.aio.connect(server.address) as client:
            assert await client.named("policy").at("best").fetch() == 1


def test_the_first_tag_makes_a_store_format_2(serve, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "store")
    with packcall.connect(serve(store=store).address) as client:
        client.named("team/policy").publish(0)
        assert json.loads((store / "packcall-store.json").read_text()) == {"format": 1}
        client.named("team/policy").tag("best", 2)
        assert json.loads((store / "packcall-store.json").read_text()) == {"format": 2}
        assert numbers(client.named("team/policy")) == [1, 2, 3, 4]


def test_a_store_that_format_2_wrote_still_opens(serve, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "store")
    with packcall.connect(serve(store=store).address) as client:
        policy = client.named("policy")
        policy.publish("next")
        assert numbers(policy) == [1, 4] and policy.at("best").fetch()["w"].tolist() == [0, 0]
