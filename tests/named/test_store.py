"""`--store`: what survives, what is on the disk, and what damage does."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import packcall
from packcall_server import Registry
from tests.named import s3
from tests.named.values import bits, numbers, stepped, weights
from tests.support import wait_until
from tests.support.relay import Relay

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def visit(serve):
    """A client of a new server, which stops after it."""

    @contextlib.contextmanager
    def visit(store, *registries, **settings):
        server = serve(*registries, store=store, **settings)
        with packcall.connect(server.address) as client:
            yield client
        server.stop()

    return visit


def index_of(folder):
    (path,) = folder.glob("names/*.json")
    return json.loads(path.read_text())


def file_of(folder, number):
    return folder / next(version["file"] for version in index_of(folder)["versions"] if version["number"] == number)


def files_in(folder):
    return sorted(
        str(path.relative_to(folder))
        for part in ("values", "scratch")
        for path in (folder / part).rglob("*")
        if path.is_file()
    )


def test_versions_and_numbers_outlive_the_server(visit, store):
    state = weights()
    with visit(store, keep_versions=2) as client:
        published = [client.named("policy").publish(state := stepped(state, n)) for n in range(3)]
        client.named("gone").publish(1)
        client.named("gone").delete()
    with visit(store, keep_versions=4) as client:
        policy = client.named("policy")
        assert policy.publish(state, delta=True).bytes_sent < 1500
        assert policy.versions()[:2] == published[1:] and bits(policy.at(3).fetch()) == bits(state)
        assert client.names() == ["policy"] and client.named("gone").publish(2).number == 2
        assert policy.rollback(2).digest == published[1].digest


def test_a_store_that_format_1_wrote_still_opens(visit, tmp_path):
    with visit(shutil.copytree(FORMAT_1, tmp_path / "store")) as client:
        policy = client.named("team/policy")
        assert client.names() == ["team/policy"] and numbers(policy) == [1, 2, 3]
        tensor = np.arange(6, dtype=np.float32).reshape(2, 3)
        assert bits(policy.fetch()) == bits(policy.at(1).fetch()) == bits({"w": tensor, "tied": tensor, "step": 1})
        assert bits(policy.at(2).fetch()) == bits([np.array([1j]), b"x" * 2000, ("text", None)])
        assert client.named("Deleted").publish(0).number == 2


def test_a_version_is_a_plain_safetensors_file(visit, tmp_path):
    state = {"a.weight": np.arange(3, dtype=np.int8), "b": np.eye(4), "nested": {"c": [np.ones(3, np.float32)]}}
    with visit(tmp_path) as client:
        client.named("policy").publish({**state, "tied": state["b"]})
    loaded = safetensors.numpy.load_file(file_of(tmp_path, 1))
    assert bits(dict(sorted(loaded.items()))) == bits(
        {"a.weight": state["a.weight"], "b": state["b"], "nested.c.0": state["nested"]["c"][0]}
    )


def test_a_name_is_never_a_path(visit, tmp_path):
    names = [
        "a",
        "A",
        "a/b",
        "a-b",
        "é",
        "e\u0301",
        "CON",
        "a\\..\\b",
        "~",
        "%2e%2e",
        "長" * 256,
        "packcall-store.json",
    ]
    with visit(tmp_path / "store") as client:
        for name in names:
            client.named(name).publish(name)
        assert client.names() == sorted(names) and [client.named(name).fetch() for name in names] == names
        for name in ("", "..", "../x", "a/../b", "/etc/x", "a/", "a//b", "a\n", "\0", " a", "x" * 257, "\ud800"):
            with pytest.raises(packcall.BadArgument, match="cannot name a value"):
                client.named(name)
            with pytest.raises((packcall.BadArgument, packcall.UnsupportedValue)):
                client.call("packcall.named.begin", name, "t" * 16, b"\n\0", False)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert len({key.lower() for key in os.listdir(tmp_path / "store/names")}) == len(names)


def test_a_version_is_synced_before_it_is_named_and_acknowledged(visit, tmp_path, monkeypatch):
    steps, fsync, replace = [], os.fsync, os.replace

    def note_fsync(descriptor):
        steps.append("sync folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "sync file")
        fsync(descriptor)

    with visit(tmp_path) as client:
        client.named("policy").publish(1)
        monkeypatch.setattr(os, "fsync", note_fsync)
        monkeypatch.setattr(os, "replace", lambda old, new: steps.append(new.suffix) or replace(old, new))
        client.named("policy").publish(2)
    assert steps == ["sync file", ".safetensors", "sync folder", "sync file", ".json", "sync folder"]


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "its bytes do not match its digest"),
        (lambda path: os.truncate(path, 5000), "it has 5000 bytes"),
        (lambda path: path.write_bytes(b"\xff" * 99), "its header cannot be read"),
        (Path.unlink, "is missing"),
    ],
    ids=["flipped", "truncated", "overwritten", "missing"],
)
def test_a_damaged_version_is_named_and_the_others_are_whole(app, visit, tmp_path, damage, message):
    app.function("echo")(lambda value: value)
    with visit(tmp_path) as client:
        policy = client.named("policy")
        policy.publish(weights(0)), policy.publish(weights(1))
        damage(file_of(tmp_path, 2))
        if damage is not Path.unlink:  # A file that is open is still there.
            with pytest.raises(packcall.Unavailable, match=message):
                client.call("echo", policy)
    hooked = Registry()
    hooked.on_publish("policy")(lambda value, version: None)
    with (
        pytest.raises(packcall.Unavailable, match=f'cannot load the newest version of "policy".*{message}'),
        visit(tmp_path, hooked),
    ):
        pass
    with visit(tmp_path) as client:
        policy = client.named("policy")
        with pytest.raises(packcall.Unavailable, match=f'version 2 of "policy" is damaged.*{message}'):
            policy.fetch()
        assert bits(policy.at(1).fetch()) == bits(weights(0))
        policy.publish(weights(1), delta=True)
        assert bits(policy.fetch()) == bits(weights(1))


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), Path.unlink], ids=["damaged", "missing"])
def test_the_files_of_a_lost_index_are_left_alone(visit, tmp_path, damage):
    with visit(tmp_path) as client:
        client.named("policy").publish(1)
    before = files_in(tmp_path)
    damage(*tmp_path.glob("names/*"))
    with visit(tmp_path) as client:
        with pytest.raises(packcall.Unavailable, match=r"names/policy-\w+\.json"):
            client.named("policy").publish(2)
        assert client.named("other").publish(1) and client.names() == ["other"]
    assert set(before) < set(files_in(tmp_path))


def test_a_refusal_at_start_up_stops_the_server(app, visit, tmp_path):
    with visit(tmp_path) as client:
        client.named("policy").publish(0)
    app.on_publish("policy")(lambda value, version: 1 / value)
    with pytest.raises(packcall.Unavailable, match="ZeroDivisionError.*rollback"), visit(tmp_path):
        pass


@pytest.mark.parametrize(
    ("operation", "nth"), [("pwrite", 0), ("pwrite", 2), ("fsync", 0), ("fsync", 2), ("replace", 1)]
)
def test_a_full_disk(visit, tmp_path, monkeypatch, operation, nth):
    real, calls = getattr(os, operation), itertools.count()

    def fill_up(*args):
        if next(calls) == nth:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    with visit(tmp_path) as client:
        policy = client.named("policy")
        policy.publish(weights(0))
        before = files_in(tmp_path)
        monkeypatch.setattr(os, operation, fill_up)
        with pytest.raises(packcall.LimitExceeded, match="no room in the store .*: No space left"):
            policy.publish(weights(1))
        assert numbers(policy) == [1] and bits(policy.fetch()) == bits(weights(0))
        wait_until(lambda: files_in(tmp_path) == before)
        assert policy.publish(weights(1)).number == 2


@pytest.mark.slow
def test_a_store_is_served_with_no_target(serve_process, tmp_path):
    server = serve_process("--store", shutil.copytree(FORMAT_1, tmp_path / "my store"))
    with packcall.connect(server.address) as client:
        assert client.named("team/policy").rollback().number == 4


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_server_killed_at_every_step_of_a_publish(visit, serve_process, tmp_path):
    old, new, outcomes = weights(0), weights(1), []
    with visit(tmp_path / "before") as client:
        client.named("policy").publish(old)
    for step in itertools.count():
        store = shutil.copytree(tmp_path / "before", tmp_path / str(step))
        server = serve_process("tests/named/dying.py", "--store", store, "--keep-versions", "1")
        async with packcall.aio.connect(server.address) as client:
            await client.call("die_at", step)
            publishing = asyncio.ensure_future(client.named("policy").publish(new))
            while server.process.poll() is None and not publishing.done():
                await asyncio.sleep(0.01)
            is_acknowledged = not publishing.cancel() and publishing.result().number == 2
            server.process.kill(), server.process.wait()
            await asyncio.wait([publishing])
        with visit(store) as client:
            policy = client.named("policy")
            (number,) = numbers(policy)
            assert bits(policy.fetch()) == bits({1: old, 2: new}[number])
            assert files_in(store) == [index_of(store)["versions"][0]["file"]]
            assert policy.publish(0).number == number + 1
        outcomes.append(number)
        if is_acknowledged:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(1) >= 9 and outcomes.count(2) >= 4


@pytest.mark.slow
def test_while_s3_is_unreachable_what_is_open_is_served(visit, s3_url, s3_server, use_s3):

    with Relay(s3_server["AWS_ENDPOINT_URL"].removeprefix("http://")) as relay:
        use_s3(s3.variables(relay.address.rpartition(":")[2]))
        with visit(s3_url) as client:
            policy = client.named("policy")
            policy.publish(weights(0))
            real, relay.target = relay.target, f"127.0.0.1:{s3.free_ports(1)[0]}"
            relay.cut()
            with pytest.raises(packcall.Unavailable, match=f"cannot use the store {s3_url}"):
                policy.publish(weights(1))
            assert numbers(policy) == [1] and bits(policy.fetch()) == bits(weights(0))
            relay.target = real
            assert policy.publish(weights(1)).number == 2
