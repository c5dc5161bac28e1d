"""A function that has been quick runs between the turns of the server's loop. Nothing may depend on its being so."""

import asyncio
import contextvars
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from packcall._io.forecast import Forecast
from packcall_server._registry import served
from packcall_server._runners import baton
from tests.calls.either import PATIENCE
from tests.support import wait_until


class AlwaysQuick(Forecast):
    def __init__(self, quick_seconds):
        self.is_quick = True

    def note(self, seconds):
        pass


@pytest.fixture
def all_quick(monkeypatch):
    monkeypatch.setattr(served, "Forecast", AlwaysQuick)


@pytest.fixture
def client(all_quick, server):
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        yield client


def is_lent(server):
    return server._host.dispatcher.placements.baton.is_lent


def server_threads():
    return {thread for thread in threading.enumerate() if thread.name in ("packcall-server", "packcall-call")}


def test_a_forecast_needs_a_streak_forgives_a_slip_and_forgets_after_a_stall():
    forecast = Forecast(1.0)

    def after(*times):
        for seconds in times:
            forecast.note(seconds)
        return forecast.is_quick

    assert not after(*[0.5] * 15) and after(*[0.5] * 100)
    assert after(1.5)
    assert not after(50) and not after(*[0.5] * 15) and after(0.5)
    assert not after(*[0.5, 0.5, 1.0] * 20)


def test_the_loop_is_lent_only_for_a_function_that_has_been_quick_and_comes_back(app, server, monkeypatch):
    monkeypatch.setattr(baton, "_IDLE_SECONDS", 0.05)
    monkeypatch.setattr(baton, "_PATIENCE_SECONDS", PATIENCE)
    for name, quick_seconds in (("quick", 60.0), ("slow", 1e-9)):
        monkeypatch.setattr(served, "_QUICK_SECONDS", quick_seconds)
        app.function(name)(lambda: is_lent(server))
    with packcall.connect(server.address) as client:
        assert not any(client.call("slow") for _ in range(20))
        assert [client.call("quick") for _ in range(20)] == [False] * 16 + [True] * 4
        wait_until(lambda: not is_lent(server))
        assert client.call("quick")


def test_a_lone_callers_calls_keep_their_thread_whether_they_are_quick_or_not(app, serve, monkeypatch):
    connections = []

    def query(seconds):
        time.sleep(seconds)
        connections[:] = connections or [sqlite3.connect(":memory:")]
        return connections[0].execute("select 1").fetchone()[0]

    for name, quick_seconds in (("quick", 60.0), ("slow", 1e-9)):
        monkeypatch.setattr(served, "_QUICK_SECONDS", quick_seconds)
        app.function(name)(query)
    app.function("close")(lambda: connections.pop().close())
    with packcall.connect(serve().address) as client:
        calls = ([("quick", 0)] * 20 + [("slow", 0), ("quick", 0), ("quick", 0.02)]) * 5
        assert [client.call(*call) for call in calls] == [1] * len(calls)
        client.call("close")


def test_a_server_with_one_thread_keeps_to_it_whatever_the_callers(app, all_quick, serve):
    app.function("ident")(lambda _: threading.get_ident())
    with packcall.connect(serve(threads=1).address) as client, ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(client.function("ident"), range(200)))) == 1


def test_a_thread_that_can_run_no_loop_any_more_gives_it_back(app, client):
    app.function("spoil")(lambda: asyncio._set_running_loop(asyncio.AbstractEventLoop()))
    assert [client.call("spoil") for _ in range(5)] == [None] * 5


def test_one_that_blocks_after_all_holds_nobody_up_and_can_be_cancelled(app, client, latch):
    app.function("block")(latch.hold)
    app.function("echo")(lambda value: value)
    for count in range(1, 6):
        future = client.function("block").submit()
        wait_until(lambda count=count: len(latch.arrived) == count)
        assert client.call("echo", count) == count and client.status().running_calls == 1
        future.cancel()
        wait_until(lambda: client.status().running_calls == 0)


def test_calls_that_wait_for_each_other_all_run_and_keep_to_the_thread_limit(app, all_quick, serve):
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


def test_a_server_stops_while_one_is_stuck_and_leaves_only_that_thread(app, all_quick, serve, latch):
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
