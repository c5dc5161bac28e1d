"""A call that is made inside a served function belongs to that call."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

import packcall
from packcall_server import Registry, current_call
from tests.calls.either import PATIENCE, until
from tests.support import wait_until

WAYS = {
    "call": lambda model: model(),
    "submit": lambda model: model.submit().result(),
    "map": lambda model: list(model.map([None])),
    "stream": lambda model: model(iter([None])),
}
FORWARDER = """
import packcall
from packcall_server import Registry

app = Registry()

@app.function(process=True, concurrency=1)
def forward(addresses):
    with packcall.connect(addresses) as client:
        return client.call("model")
"""


@pytest.fixture
def client(server):
    with packcall.connect(server.address) as client:
        yield client


@pytest.fixture
def back(serve, latch):
    app = Registry()
    app.function("model")(lambda *_: latch.hold(current_call().time_left))
    with packcall.connect(serve(app).address) as client:
        yield client


@pytest.mark.parametrize("way", [*WAYS, "async"])
def test_it_inherits_the_deadline_and_the_cancellation(app, client, back, latch, way):
    async def on_a_loop():
        async with packcall.aio.connect(back._core.config.addresses) as gpu:
            await gpu.call("model")

    app.function("pipeline")(on_a_loop if way == "async" else lambda: WAYS[way](back.function("model")))
    future = client.function("pipeline").options(timeout=100).submit()
    wait_until(lambda: latch.arrived)
    assert 50 < latch.arrived[0] < 100
    future.cancel()
    wait_until(lambda: latch.cancelled and not client.status().running_calls)


@pytest.mark.parametrize("way", WAYS)
def test_its_callers_place_is_free_while_it_waits(app, serve, way):
    clients, together = [], threading.Barrier(2, timeout=PATIENCE)
    app.function("inner")(lambda *_: "done")
    app.function("outer")(lambda: (together.wait(), WAYS[way](clients[0].function("inner")))[1])
    with packcall.connect(serve(threads=2).address, timeout=PATIENCE) as client:
        clients.append(client)
        futures = [client.function("outer").submit() for _ in range(2)]
        assert all("done" in future.result() for future in futures)


def test_its_callers_place_is_free_while_it_reads_a_generator_or_waits_for_a_job(app, serve):
    app.function("items")(lambda: iter(range(40)))
    app.function("one")(lambda: 1)
    app.function("outer")(lambda: sum(client.call("items")) + client.function("one").spawn().result())
    with packcall.connect(serve(threads=1).address, timeout=PATIENCE) as client:
        assert client.call("outer") == sum(range(40)) + 1


def test_it_belongs_to_a_call_in_a_worker_too(serve_process, tmp_path, back, latch):
    (tmp_path / "forwarder.py").write_text(FORWARDER)
    with packcall.connect(serve_process(tmp_path / "forwarder.py").address) as client:
        future = client.function("forward").options(timeout=100).submit(back._core.config.addresses)
        wait_until(lambda: latch.arrived)
        assert 50 < latch.arrived[0] < 100
        future.cancel()
        wait_until(lambda: latch.cancelled)


def test_a_cancelled_call_still_releases_what_it_stored(app, serve, client, latch):
    def pipeline():
        with store.put(1):
            latch.hold()

    app.function(pipeline)
    with packcall.connect(serve(Registry()).address) as store:
        future = client.function("pipeline").submit()
        wait_until(lambda: latch.arrived and store.status().refs)
        future.cancel()
        wait_until(lambda: not store.status().refs)


def test_a_job_and_a_keyed_call_outlive_it(app, client, back, latch):
    jobs, model = [], back.function("model")
    app.function("start")(lambda: (jobs.append(model.spawn()), model.options(key="k")()))
    future = client.function("start").options(timeout=100).submit()
    wait_until(lambda: len(latch.arrived) == 2)
    future.cancel()
    wait_until(lambda: client.status().running_calls and jobs[0].status().state == "running")
    latch.open()
    assert jobs[0].result(PATIENCE) is None and latch.arrived == [None, None] and not latch.cancelled


def test_one_that_comes_back_to_its_callers_only_slot_is_refused(app, serve, client):
    other = Registry()
    other.function("bounce")(lambda: client.call("only", False))
    with packcall.connect(serve(other).address, timeout=PATIENCE) as bouncer:
        app.function("only", concurrency=1)(lambda goes_on: goes_on and bouncer.call("bounce"))
        with pytest.raises(packcall.RemoteError, match="only would deadlock"):
            client.function("only").options(timeout=PATIENCE)(True)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("policy", [{}, {"batch": 3, "rows": "rows", "batch_wait": PATIENCE}], ids=["alone", "batched"])
def test_one_that_needs_its_own_batchs_or_tasks_slot_is_refused(app, server, client, policy, is_async):
    def plain(rows):
        return client.call("only", [0, 0, 0]) if any(rows) else rows

    async def on_a_loop(rows):
        async with packcall.aio.connect(server.address) as own:
            return await own.call("only", [0, 0, 0]) if any(rows) else rows

    app.function("only", concurrency=1, **policy)(on_a_loop if is_async else plain)
    harmless, *others = (client.function("only").options(timeout=PATIENCE).submit([row]) for row in (0, 1, 2))
    for future in others:
        with pytest.raises(packcall.RemoteError, match="only would deadlock"):
            future.result()
    assert harmless.result() == [0]


@pytest.mark.parametrize("size", [1, 1 << 23], ids=["small", "large"])
@pytest.mark.parametrize("way", ["submit", "key"])
def test_one_that_is_submitted_or_has_a_key_is_refused_when_its_caller_waits_for_it(app, client, way, size):
    inner = client.function("only").options(timeout=PATIENCE, key="k" if way == "key" else None)

    @app.function(concurrency=1)
    def only(data):
        if data is None:
            return inner.submit(bytes(size)).result() if way == "submit" else inner(bytes(size))
        return len(data)

    with pytest.raises(packcall.RemoteError, match="only would deadlock"):
        client.call("only", None)
    assert inner(bytes(size)) == size


def test_a_job_is_refused_when_its_spawner_waits_for_it_in_the_slot_that_it_needs(app, client):
    @app.function(concurrency=1)
    def only(is_first):
        return is_first and client.function("only").options(timeout=PATIENCE).spawn(False).result()

    with pytest.raises(packcall.RemoteError, match="only would deadlock"):
        client.call("only", True)


@pytest.mark.parametrize("way", ["submit", "spawn"])
def test_one_that_its_caller_waits_for_only_a_while_is_not_refused(app, client, way):
    futures = []

    @app.function(concurrency=1)
    def only(is_first):
        if is_first:
            futures.append(getattr(client.function("only"), way)(False))
            with pytest.raises((TimeoutError, concurrent.futures.TimeoutError)):
                futures[0].result(0.5)
        return is_first

    assert client.call("only", True) is True and futures[0].result(PATIENCE) is False


def test_one_that_its_caller_does_not_await_may_wait_for_that_callers_slot(app, server, client):
    tasks, own = [], packcall.aio.connect(server.address)

    @app.function(concurrency=1)
    async def only(step):
        if step == "start":
            tasks.append(own.function("only").submit("later"))
            await until(lambda: client.status().queued_calls)
        elif step == "collect":
            async with own:
                return await tasks[0]
        return step

    assert [client.call("only", step) for step in ("start", "collect")] == ["start", "later"]


def test_a_done_callback_or_an_observer_that_blocks_stops_no_future(app, server, client, latch):
    app.function("echo")(lambda value: value)
    app.function("hold")(latch.hold)
    stuck, inner = threading.Event(), []
    held = client.function("hold").submit()
    held.add_done_callback(lambda _: (inner.append(client.function("echo").submit(1).result(PATIENCE)), stuck.wait()))
    latch.open()
    observed = client.function("echo").options(on_stats=lambda stats: (inner.append(2), stuck.wait())).submit(2)
    wait_until(lambda: len(inner) == 2)
    assert client.function("echo").submit(3).result(PATIENCE) == 3
    stuck.set()
    assert observed.result(PATIENCE) == 2


@pytest.mark.parametrize("how", ["wait", "asyncio"])
def test_a_function_that_waits_out_of_our_sight_cannot_wedge_its_server(app, serve, how):
    server = serve(threads=1)

    async def by_asyncio():
        async with packcall.aio.connect(server.address) as inner:
            return await inner.call("leaf")

    @app.function
    def outer():
        if how == "asyncio":
            return asyncio.run(by_asyncio())
        with packcall.connect(server.address) as inner:
            return concurrent.futures.wait([inner.function("leaf").submit()]).done.pop().result()

    inside = []
    app.function("leaf")(lambda: 7)
    app.function("alone")(lambda: (inside.append(0), time.sleep(0.05), len(inside), inside.pop())[2])
    with packcall.connect(server.address, timeout=20) as client:
        assert [client.call("outer") for _ in range(3)] == [7] * 3
        assert [each.result() for each in [client.function("alone").submit() for _ in range(3)]] == [1] * 3
