"""A busy lane's thread runs its calls, and nothing but the speed tells so."""

import asyncio
import contextvars
import sqlite3
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall_server._transports import lane_link
from tests.calls.either import PATIENCE
from tests.support import on_link, wait_until


@pytest.fixture
def client(server):
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        yield client


def server_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("packcall-server", "packcall-call")}


def test_a_lone_callers_calls_keep_their_thread_also_past_a_pause(app, serve, monkeypatch, link):
    monkeypatch.setattr(lane_link, "_IDLE_SECONDS", 0.03)
    connections = []

    def query(seconds):
        time.sleep(seconds)
        connections[:] = connections or [sqlite3.connect(":memory:")]
        return connections[0].execute("select 1").fetchone()[0]

    app.function(query)
    app.function("close")(lambda: connections.pop().close())
    with on_link(packcall.connect(serve().address), link) as client:
        for seconds, pause in [(0, 0), (0, 0), (0.05, 0), (0, 0.15), (0, 0)] * 3:
            time.sleep(pause)
            assert client.call("query", seconds) == 1
        client.call("close")


def test_a_server_with_one_thread_keeps_to_it_whatever_the_callers(app, serve):
    app.function("ident")(lambda _: threading.get_ident())
    with packcall.connect(serve(threads=1).address) as client, ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(client.function("ident"), range(200)))) == 1


def test_a_call_runs_on_the_thread_that_read_it(app, client, link):
    app.function("files")(lambda: [Path(frame.filename).name for frame in traceback.extract_stack()])
    assert ("lane_link.py" in on_link(client, link).call("files")) == (link == "direct")


def test_many_callers_make_few_threads(app, serve):
    app.function("ident")(lambda _: time.sleep(0.002) or threading.get_ident())
    with packcall.connect(serve(threads=4).address) as client, ThreadPoolExecutor(24) as threads:
        assert len(set(threads.map(client.function("ident"), range(400)))) <= 8


def test_a_lane_takes_the_next_call_while_its_thread_is_stuck_in_one_that_was_ended(app, server, client, latch):
    app.function("block")(latch.hold_regardless)
    app.function("ping")(lambda: "pong")
    future = client.function("block").submit()
    wait_until(lambda: latch.arrived)
    (call,) = server._host.dispatcher.calls
    call.abort(packcall.Cancelled("by an operator"))
    assert "operator" in str(future.exception(PATIENCE)) and client.call("ping") == "pong"


def test_one_that_blocks_after_all_holds_nobody_up_and_can_be_cancelled(app, client, latch):
    app.function("block")(latch.hold)
    app.function("echo")(lambda value: value)
    for count in range(1, 6):
        future = client.function("block").submit()
        wait_until(lambda count=count: len(latch.arrived) == count)
        assert client.call("echo", count) == count and client.status().running_calls == 1
        future.cancel()
        wait_until(lambda: client.status().running_calls == 0)


def test_calls_that_wait_for_each_other_all_run_and_keep_to_the_thread_limit(app, serve):
    meeting, inside, counts = threading.Barrier(3, timeout=PATIENCE), set(), []

    @app.function
    def meet(number):
        inside.add(number)
        meeting.wait()
        counts.append(len(inside))
        inside.remove(number)
        return number

    with packcall.connect(serve(threads=3).address, timeout=PATIENCE) as client, ThreadPoolExecutor(12) as threads:
        assert list(threads.map(client.function("meet"), range(120))) == list(range(120))
    assert max(counts) == 3


def test_it_sees_no_event_loop_and_no_other_calls_context(app, client):
    variable = contextvars.ContextVar("variable", default="unset")

    @app.function
    def look():
        seen = [variable.get(), asyncio._get_running_loop(), asyncio.run(asyncio.sleep(0, "ran"))]
        variable.set("set")
        return seen

    assert [client.call("look") for _ in range(3)] == [["unset", None, "ran"]] * 3


def test_generators_callbacks_and_logs_keep_their_order(app, client):
    @app.function
    def report(callback):
        print("before")
        return callback(1)

    app.function("count")(lambda: (number for number in range(40)))
    lines = []
    assert client.function("report").options(logs=lambda *line: lines.append(line))(lambda n: n + 1) == 2
    assert "before" in str(lines)
    assert list(client.call("count")) == list(range(40))


def test_a_results_slow_destructor_holds_nobody_up(app, client, latch):
    class SlowArray(np.ndarray):
        def __del__(self):
            latch.hold_regardless()

    app.function("make")(lambda: SlowArray(1 << 20, np.uint8))
    app.function("ping")(lambda: "pong")
    client.function("make").submit()
    wait_until(lambda: latch.arrived)
    assert client.call("ping") == "pong"


def test_a_server_stops_while_one_is_stuck_and_leaves_only_that_thread(app, serve, latch):
    before, server = server_threads(), serve(grace=0)
    app.function("block")(latch.hold_regardless)
    with packcall.connect(server.address) as client:
        future = client.function("block").submit()
        wait_until(lambda: latch.arrived)
        server.stop()
        assert isinstance(future.exception(PATIENCE), packcall.PackcallError)
    wait_until(lambda: len(server_threads() - before) == 1)
    latch.open()
    wait_until(lambda: server_threads() <= before)
