"""What a call in a worker writes to a stored value stands, or the call fails."""

import numpy as np
import pytest

import packcall
from tests.support import ServerProcess
from tests.workers.stored import EDITS


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = ServerProcess(["tests/workers/stored.py"], tmp_path_factory.mktemp("stored") / "log")
    yield server.wait_until_ready()
    assert server.stop() == 0


@pytest.fixture
def client(shared_server):
    with packcall.connect(shared_server.address, timeout=60) as client:
        yield client


def state():
    return {"a": 1, "zero": 0.0, "w": np.zeros(2), "rows": [1, 2], "pair": (float("nan"), {"x": 1})}


@pytest.mark.parametrize("how", EDITS)
def test_an_edit_has_the_effect_that_it_has_here(client, how):
    stored, expected = client.put(state()), state()
    client.call("edit", how, stored)
    EDITS[how](expected)
    assert repr(stored.fetch()) == repr(expected)


def test_a_stored_dataclass_takes_writes(client):
    totals = client.function("make").options(keep=True)("totals")
    client.call("edit", "count", totals)
    assert totals.fetch() == {"count": 1, "losses": [0.5]}


def test_an_objects_later_writes_stand(client):
    stored = client.put(state())
    optimizer = client.call("Optimizer", stored)
    optimizer.step()
    optimizer.step()
    assert (stored.fetch()["w"].tolist(), stored.fetch()["rows"]) == ([2, 0], [1, 2, 2, 3])


@pytest.mark.parametrize(("how", "key"), [("add one", "a"), ("add to the tensor", "w")])
def test_of_two_updates_side_by_side_none_is_lost_in_silence(client, tmp_path, how, key):
    stored = client.put({"a": 0, "w": np.zeros(())})
    calls = [client.function("edit").submit(how, stored, str(tmp_path)) for _ in range(2)]
    [error] = filter(None, (call.exception() for call in calls))
    assert "another call wrote to the same place" in str(error)
    assert stored.fetch()[key] == 1


def test_appends_side_by_side_both_stand(client, tmp_path):
    stored = client.put(state())
    calls = [client.function("edit").submit("append", stored, str(tmp_path)) for _ in range(2)]
    assert [call.result() for call in calls] == [None, None]
    assert stored.fetch()["rows"] == [1, 2, 3, 3]


@pytest.mark.parametrize(("what", "message"), [("boxed", "stored .*Boxed did not stand"), ("read-only", "read-only")])
def test_a_write_that_cannot_stand_fails_and_a_read_works(client, what, message):
    stored = client.function("make").options(keep=True)(what)
    client.call("edit", "read", stored)
    with pytest.raises(packcall.RemoteError, match=message):
        client.call("edit", "fill", stored)


@pytest.mark.parametrize(("how", "message"), [("store what cannot travel", "cannot send object"), ("reshape", "stand")])
def test_a_change_that_cannot_come_back_fails_its_own_call(client, how, message):
    stored = client.put(state())
    with pytest.raises(packcall.RemoteError, match=message):
        client.call("edit", how, stored)
    client.call("edit", "read", stored)
    assert repr(stored.fetch()) == repr(state())
