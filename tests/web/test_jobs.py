"""Calls that outlive their connections."""

import io
import threading

import numpy as np
import pytest

from packcall_server import current_call
from tests.support import wait_until
from tests.web.client import head


@pytest.fixture
def held(app):
    """The calls of `double` so far, and what lets them return."""
    calls, finish = [], threading.Event()

    @app.function
    def double(x: np.ndarray):
        calls.append(current_call())
        wait_until(lambda: finish.is_set() or current_call().cancelled, 60)
        return 2 * x

    return calls, finish


def test_a_job_is_spawned_polled_and_fetched(web, held, client_of):
    _, finish = held
    spawned = web.call("double", [[1, 2]], verb="spawn")
    job_id, path = spawned.json["id"], spawned.headers["location"]
    assert (spawned.status, path) == (202, f"/jobs/{job_id}")
    wait_until(lambda: web.get(path).result["state"] == "running")
    assert web.get(f"{path}/result?timeout=0.01").status == 504
    finish.set()
    assert web.get(f"{path}/result").result == [2, 4]
    assert np.load(io.BytesIO(web.get(f"{path}/result", accept="application/x-npy").body)).tolist() == [2, 4]
    assert client_of(web).job(job_id).result().tolist() == [2, 4]
    [listed] = web.get("/jobs").result
    assert (listed["id"], listed["function"], listed["state"], listed["error"]) == (job_id, "double", "done", None)


def test_a_job_shows_its_report_and_the_output_that_it_was_asked_to_keep(web, app):
    @app.function
    def train():
        print("starting")
        current_call().report(step=7, loss=float("nan"))

    for query, logs in (("", ""), ("?logs=true&timeout=60", "starting\n")):
        path = web.call(f"train{query}", verb="spawn").headers["location"]
        web.get(f"{path}/result")
        job = web.get(path).result
        assert (job["report"], job["logs"]) == ({"step": 7, "loss": "NaN"}, logs)
    assert "true or false" in web.call("train?logs=yes", verb="spawn").refusal(400, "BadArgument")
    assert "only timeout" in web.call("train?logs=true").refusal(400, "BadArgument")


def test_a_job_ends_by_cancel_its_timeout_or_its_error(web, held, app):
    app.function("fail")(lambda: 1 / 0)
    cancelled, late, failed = (
        web.call(name, arguments, verb="spawn").headers["location"]
        for name, arguments in (("double", [[1]]), ("double?timeout=0.2", [[1]]), ("fail", []))
    )
    assert web.send("DELETE", cancelled).result["state"] == "cancelled"
    assert [web.get(f"{path}/result").status for path in (cancelled, late, failed)] == [499, 504, 500]
    assert web.get(failed).result["error"]["kind"] == "ZeroDivisionError"
    for path, status in (("/jobs/nothing", 404), (f"/jobs/{'0' * 48}", 410), (f"{failed}/result?timeout=x", 400)):
        assert (web.get(path).status, web.get(path).json["ran"]) == (status, None)


def test_a_keyed_call_outlives_its_client_and_runs_once(web, held, client_of):
    calls, finish = held
    client = client_of(web)
    with web.socket() as peer:
        peer.sendall(head("/call/double", 5, "idempotency-key: order-é") + b"[[1]]")
        wait_until(lambda: calls)
        streams = client.status().streams
    wait_until(lambda: client.status().streams < streams)
    assert not calls[0].cancelled
    finish.set()
    assert web.call("double", b"[ [1] ]", idempotency_key='"order-é"'.encode()).result == [2]
    assert client.function("double").options(key="order-é")([1]).tolist() == [2]
    other = web.call("double", [[2]], idempotency_key="order-é".encode())
    assert "other arguments" in other.refusal(400, "BadArgument")
    assert "not empty" in web.call("double", [[1]], idempotency_key="").refusal(400, "BadArgument")
    assert len(calls) == 1


def test_a_refused_call_leaves_its_key_free_and_nothing_claimed(web, held, client_of):
    held[1].set()
    assert web.call("double", b"[[1", idempotency_key="k").status == 400
    assert web.call("double", ["text"], idempotency_key="k").status == 400
    assert web.send("POST", "/call/double", iter([b"[[", b"1]]"]), idempotency_key="k").result == [2]
    client = client_of(web)
    wait_until(lambda: client.status().inflight_bytes == 0)
