"""`options(idempotent=True)`: a call whose outcome is unknown goes again."""

import signal

import numpy as np
import pytest

import packcall
from tests.support import MIB, on_link, wait_until


@pytest.fixture
def cutting(app, serve, relay_to, link):
    """A client, and the list of runs. The function `cut` cuts its link in its first `times` runs."""
    runs = []

    def cut(times, value=None):
        runs.append(value)
        if len(runs) <= times:
            relay.cut()
        return value

    def items():
        yield "first"
        runs.append("items")
        relay.cut()

    app.function("cut")(cut)
    app.function("items", ahead=0)(items)
    app.function("ask")(lambda callback: cut(1, callback()))
    app.function("fail")(lambda: runs.append(None) or 1 / 0)
    relay = relay_to(serve())
    with on_link(packcall.connect(relay.address, shared_memory=False, timeout=30), link) as client:
        yield client, runs


def again(client, name, **options):
    return client.function(name).options(idempotent=True, **options)


@pytest.mark.parametrize("way", ["call", "submit", "map"])
def test_it_goes_again_with_the_same_arguments(cutting, way):
    client, runs = cutting
    cut, array = again(client, "cut"), np.arange(MIB, dtype=np.float32)
    ways = {
        "call": lambda: cut(2, array),
        "submit": lambda: cut.submit(2, array).result(),
        "map": lambda: next(iter(cut.map([2], [array]))),
    }
    assert np.array_equal(ways[way](), array)
    assert len(runs) == 3 and all(np.array_equal(run, array) for run in runs)


def test_it_gives_up_after_three_repeats_and_the_outcome_stays_unknown(cutting):
    client, runs = cutting
    with pytest.raises(packcall.OutcomeUnknown) as raised:
        again(client, "cut")(100)
    assert raised.value.ran is None and len(runs) == 4


def test_a_ref_that_the_lost_attempt_made_is_freed(cutting):
    client, runs = cutting
    stored = client.put("kept")
    ref = again(client, "cut", keep=True)(1, stored)
    assert ref.fetch() == "kept" and runs == ["kept", "kept"]
    wait_until(lambda: client.status().refs == 2)


def test_a_functions_own_error_is_not_repeated(cutting):
    client, runs = cutting
    with pytest.raises(packcall.RemoteError):
        again(client, "fail")()
    assert len(runs) == 1


def test_nothing_is_repeated_once_the_caller_has_had_an_item(cutting):
    client, runs = cutting
    items = again(client, "items")()
    assert next(items) == "first"
    with pytest.raises(packcall.OutcomeUnknown):
        next(items)
    assert runs == ["items"]


def test_nothing_is_repeated_once_a_callback_has_run(cutting):
    client, runs = cutting
    with pytest.raises(packcall.OutcomeUnknown):
        again(client, "ask")(lambda: "called")
    assert runs == ["called"]


@pytest.mark.slow
def test_it_moves_to_another_replica_and_with_none_left_says_that_it_may_have_run(spawn, background, tmp_path):
    servers = [started.result() for started in [background(spawn) for _ in range(2)]]

    def kill_the_one_that_runs_it():
        def is_running(server):
            with packcall.connect(server.address) as observer:
                return observer.status().running_calls

        wait_until(lambda: any(map(is_running, servers)))
        servers.remove(victim := next(filter(is_running, servers)))
        victim.stop(signal.SIGKILL)

    with packcall.connect([server.address for server in servers], timeout=60) as client:
        moved = again(client, "hold").submit(gate := str(tmp_path / "gate"))
        kill_the_one_that_runs_it()
        (tmp_path / "gate").touch()
        assert moved.result() == "finished"
        assert (client.call("pid"), client.call("runs", gate)) == (servers[0].pid, 1)
        lost = again(client, "hold").submit(str(tmp_path / "never"))
        kill_the_one_that_runs_it()
        assert isinstance(lost.exception(), packcall.OutcomeUnknown)
