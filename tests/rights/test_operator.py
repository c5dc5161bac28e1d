"""`packcall calls`, `cancel` and `refs`."""

import asyncio
import concurrent.futures
import re
import threading

import numpy as np
import pytest

import packcall
from packcall._client import ask_each
from packcall.v1 import service_pb2 as pb
from packcall_server import current_call
from tests.rights.team import command, listed
from tests.support import wait_until

CALLERS = {"owner": {"admin": True}, "robot": {"call": ["*"]}, "trainer": {"call": ["*"]}}


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def until_states(server, *states, name="owner"):
    wait_until(lambda: [call["state"] for call in listed(server, name, "calls")] == list(states))
    return listed(server, name, "calls")


@pytest.mark.both_links
def test_calls_are_listed_and_cancelled_while_every_thread_is_busy(app, team, connect_as, release):
    began = []

    @app.function
    def hold(secret, tensor=None):
        began.append(current_call())
        release.wait(30)

    server = team(CALLERS, threads=1)
    running = connect_as(server, "robot").function("hold").submit("hunter2", np.zeros(100_000, np.uint8))
    wait_until(lambda: began)
    waiting = connect_as(server, "trainer").function("hold").submit("hunter2")
    first, second = until_states(server, "running", "waiting")
    assert (first["function"], first["caller"], first["kind"], second["caller"]) == ("hold", "robot", "call", "trainer")
    assert first["bytes"] > 100_000 > second["bytes"] > 0
    assert first["age"] > second["age"]
    assert re.fullmatch("[0-9a-z]+", first["id"])
    shown = command(server, "owner", "calls").output + command(server, "owner", "calls", first["id"]).output
    assert first["id"] in shown
    assert "release.wait(30)" in shown
    assert "hunter2" not in shown

    for call, future in ((second, waiting), (first, running)):
        assert command(server, "owner", "cancel", call["id"]).exit_code == 0
        with pytest.raises(packcall.Cancelled, match="owner cancelled the call"):
            future.result(30)
    assert until_states(server, "cancelled")[0]["id"] == first["id"]
    assert began[0].cancelled
    release.set()
    until_states(server)
    assert len(began) == 1


@pytest.mark.parametrize("call_id", ["abc123", ""])
def test_cancelling_an_unknown_id_ends_no_other_call(app, server, client, release, call_id):
    app.function("hold")(lambda: release.wait(30))
    future = client.function("hold").submit()
    wait_until(lambda: client.status().running_calls)
    result = command(server, None, "cancel", call_id)
    assert result.exit_code == 1
    assert "no waiting or running call has the id" in result.output
    release.set()
    assert future.result(30) is True


def test_a_call_shows_where_it_is_however_it_runs(app, server, client, release):
    def spin():
        release.wait(30)

    async def doze():
        await asyncio.sleep(30)

    @app.function
    def plain():
        spin()

    @app.function
    async def awaiting():
        await doze()

    @app.function
    def stream():
        yield spin()

    @app.function
    async def async_stream():
        yield await doze()

    @app.function(batch=8)
    def batched(rows):
        spin()
        return rows

    @app.object
    class Thing:
        def method(self):
            spin()

    held = [client.function(name).submit() for name in ("plain", "awaiting")]
    readers = concurrent.futures.ThreadPoolExecutor()
    held += [readers.submit(next, client.call(name)) for name in ("stream", "async_stream")]
    readers.shutdown(wait=False)
    held += client.function("batched").submit(np.ones((1, 2))), client.call("Thing").method.submit()
    for call in until_states(server, *["running"] * 6, name=None):
        own = call["function"].removeprefix("Thing.")
        expected = [own, "doze" if own in ("awaiting", "async_stream") else "spin"]

        def frames(call=call):
            return listed(server, None, "calls", call["id"])[0]["stack"]

        wait_until(lambda expected=expected: [frame["function"] for frame in frames()[:2]] == expected)
        assert frames()[0]["file"] == __file__


def test_refs_shows_who_holds_how_much(team, connect_as):
    server = team(CALLERS)
    robot, trainer = connect_as(server, "robot"), connect_as(server, "trainer")
    held = [robot.put(np.zeros(1000, np.uint8)), *(trainer.put(np.zeros(5000, np.uint8)) for _ in range(2))]
    rows = listed(server, "owner", "refs")
    assert [(row["caller"], row["refs"], row["bytes"]) for row in rows] == [("trainer", 2, 10_000), ("robot", 1, 1000)]
    assert "trainer" in command(server, "owner", "refs").output
    held.pop().release()
    wait_until(lambda: listed(server, "owner", "refs")[0]["bytes"] == 5000)


def test_a_draining_server_still_lists_and_cancels(app, serve, release):
    app.function("hold")(lambda: release.wait(30))
    server = serve(grace=30)
    with packcall.connect(server.address) as client:
        future = client.function("hold").submit()
        (call,) = until_states(server, "running", name=None)
        (stopping := threading.Thread(target=server.stop)).start()
        wait_until(lambda: client.status().state == "draining")
        assert command(server, None, "cancel", call["id"]).exit_code == 0
        with pytest.raises(packcall.Cancelled, match="an operator cancelled"):
            future.result(30)
    release.set()
    stopping.join()


def test_a_job_is_found_and_cancelled_among_replicas(app, serve, release):
    app.function("hold")(lambda: release.wait(30))
    servers = [serve(), serve()]
    with packcall.connect(servers[1].address) as client, packcall.connect([each.address for each in servers]) as both:
        job = client.function("hold").spawn()
        (row,) = until_states(servers[1], "running", name=None)
        assert (row["id"], row["kind"], row["id"].isalnum()) == (job.id, "job", True)
        answers = ask_each(both, "CancelCall", pb.CancelCallRequest(id=job.id), pb.CancelCallResponse, 30)
        assert [type(answers[each.address]) for each in servers] == [packcall.NotFound, pb.CancelCallResponse]
        with pytest.raises(packcall.Cancelled):
            job.result(30)
