"""--threads holds for generators and callbacks too, and holding it hangs nobody."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall_server._dispatch import call
from packcall_server._runners import queue
from tests.calls.either import PATIENCE
from tests.support import wait_until


@pytest.mark.parametrize("callers", [12, pytest.param(160, marks=pytest.mark.slow)])
def test_threads_that_waited_for_their_clients_ask_for_a_place_again(app, serve, monkeypatch, callers):
    monkeypatch.setattr(call, "_BRIEF_SECONDS", 0)
    inside, counts = set(), []

    @app.function
    def work(report=lambda: None):
        report()
        inside.add(threading.get_ident())
        time.sleep(0.01)
        counts.append(len(inside))
        inside.remove(threading.get_ident())

    app.function("stream")(lambda: (work() for _ in range(2)))
    with packcall.connect(serve(threads=2).address, timeout=120) as client, ThreadPoolExecutor(callers) as threads:
        list(threads.map(lambda _: list(client.call("stream")), range(callers)))
        list(threads.map(lambda _: client.call("work", lambda: time.sleep(0.01)), range(callers)))
    assert len(counts) == 3 * callers and max(counts) == 2


def test_a_paused_generator_that_holds_a_lock_goes_on_when_every_thread_waits_for_it(app, serve, monkeypatch):
    monkeypatch.setattr(queue, "_STANDSTILL_SECONDS", 0.2)
    lock, waiting = threading.Lock(), []

    @app.function
    def stream():
        with lock:
            yield from range(50)

    @app.function
    def needs_lock():
        waiting.append(True)
        with lock:
            return "done"

    with packcall.connect(serve(threads=2).address, timeout=PATIENCE) as client:
        items = client.call("stream")
        next(items)
        futures = [client.function("needs_lock").submit() for _ in range(4)]
        wait_until(lambda: len(waiting) == 2)
        assert list(items) == list(range(1, 50))
        assert [future.result() for future in futures] == ["done"] * 4


def test_an_endless_stream_lets_other_calls_have_its_thread(app, serve, monkeypatch):
    monkeypatch.setattr(call, "_SLICE_SECONDS", 0.05)
    monkeypatch.setattr(call, "_BRIEF_SECONDS", PATIENCE)
    app.function("endless")(lambda: iter(int, 1))
    app.function("ping")(lambda: "pong")
    with packcall.connect(serve(threads=1).address, timeout=PATIENCE) as client:
        with contextlib.closing(client.call("endless")) as items:
            next(items)
            ping = client.function("ping").submit()
            while not ping.done():
                next(items)
        assert ping.result() == "pong"
