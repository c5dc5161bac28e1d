"""What named values take of a server, and what one caller can do to another's."""

import contextlib
import hashlib
import os
import sys
import threading

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from tests.support import MIB, wait_until


@pytest.fixture
def callers(serve, tmp_path):
    """Serve, and return a client for each caller that is given with its rights."""
    with contextlib.ExitStack() as clients:

        def callers(**rights):
            digests = {name: hashlib.sha256(name.encode()).hexdigest() for name in rights}
            tables = (f'[callers.{name}]\ntoken_sha256 = "{digests[name]}"\n{rights[name]}\n' for name in rights)
            (access := tmp_path / "access.toml").write_text("".join(tables))
            address = serve(access_file=access).address
            return [clients.enter_context(packcall.connect(address, token=name)) for name in rights]

        yield callers


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("has_store", [False, True])
def test_a_version_has_one_descriptor_and_only_while_it_is_in_use(app, serve, tmp_path, has_store):
    def descriptors():
        paths = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return sum("memfd:packcall-named" in path or path.startswith(f"{tmp_path}/values") for path in paths)

    kept, before = [], descriptors()
    app.function("keep")(lambda value: kept.append(value))
    with packcall.connect(serve(store=tmp_path if has_store else None).address) as client:
        for number in range(20):
            client.named(f"n{number}").publish(np.full(4, number))
            client.call("keep", client.named("n0"))
        wait_until(lambda: descriptors() <= before + 1)
        kept.clear()
        wait_until(lambda: descriptors() <= before)
        assert client.named("n7").fetch()[0] == 7


def test_a_named_argument_is_decoded_once_and_counted(app, serve):
    app.function("distinct")(lambda values: len(set(map(id, values))))
    app.function("pop")(lambda words: words.pop())
    app.function("pop_twice")(lambda ask: [ask().pop(), ask().pop()])
    with packcall.connect(serve(max_call_bytes=MIB).address) as client:
        words = client.named("words")
        words.publish(["a", "b"] * 500)
        assert client.call("distinct", [words] * 400) == 1
        assert list(client.function("pop").map([words] * 3)) == ["b"] * 3
        assert client.call("pop_twice", lambda: words) == ["b", "b"]
        words.publish(["a"] * 30_000)
        with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
            client.call("pop", words)


def test_a_tree_counts_while_it_is_published_to_a_store(serve, tmp_path):
    with packcall.connect(serve(store=tmp_path, max_stored_bytes=MIB).address) as client:
        with pytest.raises(packcall.LimitExceeded, match="--max-stored-bytes"):
            client.named("labels").publish([1] * 30_000)
        client.named("labels").publish(np.ones(MIB))
        wait_until(lambda: client.status().stored_bytes == 0)


def test_a_caller_without_rights_learns_nothing_and_moves_no_number(app, callers):
    app.function("add")(lambda a, b: a + b)
    app.on_publish("policy")(lambda value, version: None)
    trainer, reader, guest = callers(
        trainer='publish = ["*"]', reader='call = ["*"]\nread = ["*"]', guest='call = ["*"]'
    )
    trainer.named("policy").publish(1)
    for client in (reader, guest):
        client._core.named.saw("policy", 4000, is_hooked=True)
    stats = []
    assert guest.function("add").options(on_stats=stats.append)(1, 2) == 3 and stats[0].versions == {}
    with pytest.raises(packcall.Unavailable) as raised:
        reader.call("add", 1, 2)
    with pytest.raises(packcall.PermissionDenied):
        reader.named("policy").tag("best", 1)
    assert raised.value.reason == "behind" and trainer.named("policy").publish(2).number == 2


def test_a_function_has_its_callers_rights_and_quota(app, callers):
    app.function("save")(lambda name, size: current_call().named(name).publish(np.ones(size, np.uint8)).number)
    (intern,) = callers(intern='call = ["*"]\npublish = ["own"]\nmax_stored_bytes = 100000')
    assert intern.call("save", "own", 1) == 1
    with pytest.raises(packcall.RemoteError, match="intern may not publish"):
        intern.call("save", "policy", 1)
    with pytest.raises(packcall.RemoteError, match="max_stored_bytes"):
        intern.call("save", "own", MIB)


def test_one_callers_open_versions_leave_room_for_others(callers, monkeypatch):
    monkeypatch.setattr("packcall_server._named.transfers._MOST_OPEN_VERSIONS", 2)
    trainer, greedy = callers(trainer='publish = ["*"]\nread = ["*"]', greedy='read = ["*"]')
    for name in "abc":
        trainer.named(name).publish(name)
    for name in "ab":
        greedy.call("packcall.named.open", name, "t" * 16, 0, 0)
    with pytest.raises(packcall.Unavailable) as raised:
        greedy.named("c").fetch()
    assert raised.value.reason == "quota" and trainer.named("c").fetch() == "c"


def test_a_caller_with_one_call_at_a_time_publishes_and_fetches(callers):
    (robot,) = callers(robot='publish = ["*"]\nread = ["*"]\nmax_calls = 1')
    robot.named("big").publish(np.ones(9 * MIB, np.uint8))
    assert robot.named("big").fetch().all()
    robot.named("small").publish(1)
    assert [robot.named("small").fetch() for _ in range(30)] == [1] * 30


def test_a_hook_that_hangs_holds_up_others_only_so_long(app, client, monkeypatch):
    monkeypatch.setattr("packcall_server._named.files._WAIT_SECONDS", 0.0)
    inside, may_leave, policy = threading.Event(), threading.Event(), client.named("policy")
    app.on_publish("policy")(lambda value, version: inside.set() or may_leave.wait(20))
    (publisher := threading.Thread(target=policy.publish, args=[1])).start()
    assert inside.wait(20)
    with pytest.raises(packcall.Unavailable, match="still at work") as raised:
        policy.delete()
    may_leave.set(), publisher.join()
    assert raised.value.reason == "busy"
