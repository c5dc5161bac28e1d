"""Generators, and callers who leave."""

import contextlib
import json
import threading
import time

import pytest

from packcall_server import current_call
from tests.support import MIB, wait_until
from tests.web.client import head, read, read_from


@pytest.fixture(params=["plain", "async", "returned"])
def count(request, app):
    def plain(stop: int, fail: bool = False):
        yield from ({"n": n} for n in range(stop))
        if fail:
            raise ValueError("no more")

    async def later(stop: int, fail: bool = False):
        for item in plain(stop, fail):
            yield item

    functions = {"plain": plain, "async": later, "returned": lambda *args: plain(*args)}
    app.function("count")(functions[request.param])


@pytest.mark.parametrize("stop", [0, 3])
def test_items_come_as_lines_or_as_one_array(web, count, stop):
    items = [{"n": n} for n in range(stop)]
    for accept in ("*/*", "application/x-ndjson"):
        answer = web.call("count", [stop], accept=accept)
        assert (answer.headers["content-type"], answer.lines, answer.is_whole) == ("application/x-ndjson", items, True)
    assert web.call("count", [stop], accept="application/json").result == items


def test_a_failed_stream_never_looks_complete(web, count):
    answer = web.call("count", [2, True])
    *items, error = answer.lines
    assert not answer.is_whole
    assert items == [{"n": 0}, {"n": 1}]
    assert (error["error"], error["kind"], error["ran"]) == ("RemoteError", "ValueError", True)
    as_array = web.call("count", [2, True], accept="application/json")
    assert not as_array.is_whole
    with pytest.raises(ValueError):
        _ = as_array.json


@pytest.mark.parametrize("fail", [False, True])
def test_events_end_well_even_after_a_failure(web, count, fail):
    answer = web.call("count", [2, fail], accept="text/event-stream")
    assert (answer.headers["content-type"], answer.is_whole) == ("text/event-stream", True)
    first, second, *errors, rest = answer.body.split(b"\n\n")
    assert (first, second, rest) == (b'data: {"n": 0}', b'data: {"n": 1}', b"")
    assert [json.loads(each.removeprefix(b"event: error\ndata: "))["message"] for each in errors] == ["no more"] * fail


def test_a_failure_before_the_first_item_has_its_status(web, count):
    assert web.call("count", [0, True]).status == 500
    assert web.call("count", [1], accept="application/x-npy").status == 406


def test_an_item_is_sent_before_the_next_is_made(web, app):
    seen = threading.Event()

    @app.function
    def patient():
        yield "a\nb"
        yield seen.wait(60)

    with contextlib.closing(web.connect()) as connection:
        connection.request("POST", "/call/patient")
        response = connection.getresponse()
        assert response.readline() == b'"a\\nb"\n'
        seen.set()
        assert response.read() == b"true\n"


def test_a_generator_waits_for_its_reader_and_is_closed_when_it_leaves(web, app):
    made, closed = [], threading.Event()

    @app.function
    def flood():
        try:
            while True:
                made.append(None)
                yield "x" * MIB
        finally:
            closed.set()

    with web.socket() as peer:
        peer.sendall(head("/call/flood", 0))
        wait_until(lambda: made)
        time.sleep(0.3)
        assert len(made) < 32
    assert closed.wait(60)


@pytest.mark.parametrize("padding", [0, 100_000, 3 * MIB])
def test_a_caller_who_leaves_cancels_the_call(web, app, padding):
    calls = []

    @app.function
    def spin():
        calls.append(current_call())
        wait_until(lambda: current_call().cancelled, 60)

    with web.socket() as peer:
        peer.sendall(head("/call/spin", padding + 2) + b" " * padding + b"[]")
        [call] = wait_until(lambda: calls)
        assert not call.cancelled
    wait_until(lambda: call.cancelled)


def test_a_body_that_is_cut_short_never_runs(web, app, client_of):
    calls = []
    app.function("note")(lambda *args: calls.append(args))
    client = client_of(web)
    with web.socket() as peer:
        peer.sendall(head("/call/note", MIB) + b"[1]")
        wait_until(lambda: client.status().inflight_bytes)
    wait_until(lambda: not client.status().inflight_bytes)
    assert not calls


@pytest.mark.slow
def test_a_drain_finishes_calls_refuses_new_ones_and_cuts_endless_streams(serve_web, app):
    started, finish = threading.Event(), threading.Event()
    app.function("wait")(lambda: started.set() or finish.wait(60))

    @app.function
    def endless():
        while True:
            yield 1
            time.sleep(0.05)

    web = serve_web()
    assert web.get("/health").result == {"state": "serving"}
    with web.socket() as waiting, contextlib.closing(web.connect()) as streaming:
        waiting.sendall(head("/call/wait", 0))
        streaming.request("POST", "/call/endless")
        stream = streaming.getresponse()
        assert started.wait(60)
        stopping = threading.Thread(target=web.server.stop, args=[2])
        stopping.start()
        wait_until(lambda: web.get("/health").status == 503)
        refused = web.call("wait")
        finish.set()
        assert "draining" in refused.refusal(503, "Unavailable")
        assert refused.headers["retry-after"] == "1"
        assert read_from(waiting).result is True
        cut = read(stream)
        assert (cut.is_whole, cut.lines[-1]["error"]) == (False, "Cancelled")
    stopping.join()
    with pytest.raises(ConnectionRefusedError):
        web.socket()


@pytest.mark.parametrize("accept", ["text/event-stream", "application/x-ndjson"])
def test_an_item_that_is_half_sent_when_its_call_ends_still_arrives_whole(web, app, accept):
    text, closed = "x" * (24 * MIB), threading.Event()

    @app.function
    def large():
        try:
            yield text
        finally:
            closed.set()

    with contextlib.closing(web.connect()) as connection:
        connection.request("POST", "/call/large", headers={"accept": accept})
        response = connection.getresponse()
        assert web.send("DELETE", f"/calls/{web.get('/calls').json[0]['id']}").status < 300
        assert closed.wait(60)
        lines = [line.removeprefix(b"data: ") for line in read(response).body.splitlines()]
    item, error = (json.loads(line) for line in lines if line not in (b"", b"event: error"))
    assert (item == text, error["error"]) == (True, "Cancelled")
