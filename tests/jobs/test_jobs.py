import asyncio
import dataclasses
import datetime
import gc
import pickle
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

import packcall
from packcall._jobs import finding
from packcall_server import current_call
from tests.calls.either import got, until
from tests.support import MIB, wait_until


@pytest.fixture(autouse=True)
def functions(app, latch):
    app.function("echo")(lambda x=None: x)
    app.function("ones")(lambda size: np.ones(size, np.uint8))

    @app.function(concurrency=1)
    def held(x=None):
        latch.hold(x if isinstance(x, str) else None)
        return x


def test_a_result_is_waited_for_while_its_server_is_slow_to_answer_but_not_for_ever(server, relay_to, monkeypatch):
    monkeypatch.setattr(finding, "RPC_SECONDS", 0.05)
    relay = relay_to(server)
    with packcall.connect(relay.address) as client:
        job = client.function("echo").spawn(7)
        relay.freeze()
        with pytest.raises(packcall.OutcomeUnknown, match="cannot reach the job"):
            job.result()
        monkeypatch.setattr(finding, "_MOST_UNANSWERED", 10_000)
        threading.Timer(0.3, relay.thaw).start()
        assert job.result() == 7


@pytest.mark.both_links
async def test_a_timeout_bounds_the_wait_for_a_silent_server(server, connect, relay_to):
    relay = relay_to(server)
    job = await got(connect(relay.address, shared_memory=False).function("ones").spawn(8 * MIB))
    await got(job.result())
    relay.down.hold_after(0)
    with pytest.raises(TimeoutError, match="has not answered within 1.0 seconds"):
        await got(job.result(timeout=0.2))
    relay.thaw()
    assert (await got(job.result())).all()


@pytest.mark.both_links
@pytest.mark.parametrize("timeout", [0, 1e-6])
async def test_polling_with_a_timeout_shorter_than_a_round_trip_gets_the_result(server, connect, timeout):
    job = await got(connect(server.address).function("ones").spawn(8))
    await got(job.result())
    assert (await got(job.result(timeout=timeout))).all()


@pytest.mark.slow
@pytest.mark.both_links
def test_a_result_that_keeps_arriving_outlasts_the_timeout(server, relay_to):
    relay = relay_to(server)
    with packcall.connect(relay.address, shared_memory=False) as client:
        job = client.function("ones").spawn(2 * MIB)
        wait_until(lambda: job.status().ended)
        relay.down.rate = MIB // 2
        assert job.result(timeout=0.1).all()


@pytest.mark.both_links
async def test_a_job_outlives_its_client_and_can_be_asked_again(server, connect, latch):
    first, tensor = connect(server.address, timeout=30), np.arange(1 << 18)
    job_id = (await got(first.function("held").spawn({"t": tensor}))).id
    await latch.reached()
    await got(first.close())
    job = connect(server.address).job(job_id)
    assert (await got(job.status())).state == "running"
    with pytest.raises(TimeoutError) as timed_out:
        await got(job.result(timeout=0.05))
    assert not isinstance(timed_out.value, packcall.PackcallError)
    latch.open()
    for timeout in (None, 0):
        result = await got(job.result(timeout))
        assert np.array_equal(result["t"], tensor)
        result["t"][:] = 0
    status = await got(job.status())
    assert (status.state, status.function, status.error) == ("done", "held", None)
    assert status.created <= status.started + 0.01 <= status.ended + 0.02
    assert not await got(job.cancel()) and not latch.cancelled


@pytest.mark.both_links
async def test_cancel_ends_a_running_job_and_a_waiting_one(server, connect, latch):
    client = connect(server.address)
    running = await got(client.function("held").spawn("running"))
    await latch.reached()
    waiting = await got(client.function("held").spawn("waiting"))
    listed = [(each.id, each.state) for each in await got(client.jobs())]
    assert listed == [(waiting.id, "waiting"), (running.id, "running")]
    for job in (waiting, running):
        assert await got(job.cancel())
        with pytest.raises(packcall.Cancelled):
            await got(job.result())
    await until(lambda: latch.cancelled)
    assert latch.arrived == ["running"]


@pytest.mark.slow
def test_only_its_own_timeout_ends_a_job(app, server):
    app.function("time_left")(lambda: current_call().time_left)
    with packcall.connect(server.address, timeout=30) as client:
        assert client.function("time_left").spawn().result() is None
        assert 30 < client.function("time_left").options(timeout=60).spawn().result() <= 60
        job = client.function("held").options(timeout=1).spawn()
        with pytest.raises(packcall.DeadlineExceeded):
            job.result(timeout=30)
        assert job.status().state == "failed"


def test_errors_arrive_as_a_plain_calls_do(app, client):
    @app.function
    def fail(x: int):
        raise KeyError("k" * 100_000)

    job = client.function("fail").spawn(1)
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            job.result()
        assert len(caught.value.message) > 100_000 and "in fail" in caught.value.traceback
    assert job.status().error.startswith("KeyError: 'kk")
    with pytest.raises(packcall.BadArgument, match="expected int"):
        client.function("fail").spawn("one").result()
    with pytest.raises(packcall.FunctionNotFound):
        client.function("absent").spawn()


def test_what_needs_a_connection_is_refused(app, client):
    app.function("generator")(lambda: (yield 1))
    app.function("iterator")(lambda: iter([1]))
    with pytest.raises(packcall.UnsupportedValue, match="return a list"):
        client.function("generator").spawn()
    with pytest.raises(packcall.RemoteError, match="return a list"):
        client.function("iterator").spawn().result()
    with pytest.raises(packcall.UnsupportedValue, match="cannot take a callback"):
        client.function("echo").spawn([print])
    with pytest.raises(ValueError, match="out="):
        client.function("echo").options(out=np.zeros(1)).spawn()
    assert client.status().inflight_bytes == 0


def test_an_unknown_id_is_not_found(client):
    job = client.function("echo").spawn()
    assert job.id.isalnum() and client.job(f" {job.id}\r\n").result() is None
    assert pickle.loads(pickle.dumps(job)).result() is None
    for wrong in ("", "nope", "../x", "é" * 5000, "0" * 48, job.id[:16] + "0" * 32):
        for ask in (packcall.Job.status, packcall.Job.result, packcall.Job.cancel):
            with pytest.raises(packcall.NotFound) as failure:
                ask(client.job(wrong))
            assert failure.value.ran is None


def test_a_waiting_job_holds_its_refs_and_versions(app, server, client, latch):
    @dataclasses.dataclass
    class Point:
        x: int

    @app.function
    def typed(point: Point):
        return type(point).__name__

    client.function("held").spawn()
    with packcall.connect(server.address) as other:
        policy = other.named("policy")
        policy.publish(np.ones(3))
        job_id = other.function("held").spawn([other.put(np.arange(3)), policy]).id
        policy.publish(np.zeros(3))
        policy.delete()
    assert client.status().refs == 0
    latch.open()
    assert [each.tolist() for each in client.job(job_id).result()] == [[0, 1, 2], [1, 1, 1]]
    assert client.function("typed").spawn(Point(1)).result() == "Point"


def test_a_result_is_what_the_function_returned_then(app, client):
    state = np.arange(1 << 18, dtype=">i4").reshape(512, 512)
    app.function("state")(lambda: [state, state.T, state, "é" * MIB, b"x" * MIB, list(range(100_000))])
    job, expected = client.function("state").spawn(), state.copy()
    job.result()
    state[:] = 0
    first, turned, again, *rest = job.result()
    assert np.array_equal(first, expected) and np.array_equal(turned, expected.T) and np.array_equal(again, expected)
    assert rest == ["é" * MIB, b"x" * MIB, list(range(100_000))]


@pytest.mark.slow
def test_refs_in_a_result_are_the_jobs_until_it_expires(app, serve, let_pass):
    closed = []

    @app.object
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

        def close(self):
            closed.append(self.count)

    server = serve(job_seconds=600, lease_seconds=1)
    with packcall.connect(server.address) as client:
        with packcall.connect(server.address) as first:
            job_id = first.function("Counter").spawn().id
            assert first.job(job_id).result().add.spawn().result() == 1
            assert first.function("echo").options(keep=True).spawn([1]).result().fetch() == [1]
        time.sleep(1.5)  # Past the lease.
        counter = client.job(job_id).result()
        let_pass(600)
        wait_until(lambda: not client.jobs() and client.status().refs == 1)
        with pytest.raises(packcall.NotFound):
            client.job(job_id).result()
        assert counter.add() == 2 and not closed
        packcall.release(counter)
        assert wait_until(lambda: closed) == [2]


def test_the_oldest_results_make_room(serve):
    with packcall.connect(serve(max_job_bytes=3 * MIB + 50_000).address) as client:
        jobs = []
        for _ in range(5):
            jobs.append(client.function("ones").spawn(MIB))
            assert jobs[-1].result().all()
        with pytest.raises(packcall.RemoteError, match="--max-job-bytes"):
            client.function("ones").spawn(4 * MIB).result()
        assert [each.id for each in client.jobs() if each.state == "done"] == [job.id for job in jobs[:1:-1]]
        with pytest.raises(packcall.NotFound):
            jobs[0].result()


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_finished_jobs_stay_within_the_budget(serve, count):
    budget = count * 3000
    with packcall.connect(serve(max_job_bytes=budget).address) as client:
        spawn = client.function("ones").spawn
        spawn(1).result()
        tracemalloc.start()
        try:
            for number in range(count):
                job = spawn(5000)
                if number % 20 == 19:
                    job.result()
            gc.collect()
            taken, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert budget / 2 < taken < budget + 300_000


def test_a_job_is_found_among_replicas(serve):
    addresses = [serve().address for _ in range(3)]
    ids = []
    for number, address in enumerate(addresses):
        with packcall.connect(address) as client:
            ids.append(client.function("echo").spawn(number).id)
    with packcall.connect(addresses) as client:
        assert [client.job(each).result() for each in ids] == [0, 1, 2]
        assert [each.id for each in client.jobs()] == ids[::-1]


def test_jobs_are_answered_while_every_thread_is_busy(app, serve, latch):
    app.function("hog")(lambda: latch.hold())
    with packcall.connect(serve(threads=1).address) as client:
        done = client.function("echo").spawn(1)
        done.result()
        running = client.function("hog").spawn()
        wait_until(lambda: latch.arrived)
        waiting = client.function("echo").spawn(2)
        assert (done.result(), waiting.status().state) == (1, "waiting")
        assert running.cancel() and waiting.result() == 2


def test_a_drain_waits_for_a_job_and_answers_who_waits(app, serve, tmp_path, latch):
    @app.function
    def slow():
        wait_until(lambda: server._host.dispatcher.state.value == "draining")
        time.sleep(0.05)
        return "finished"

    server = serve(store=tmp_path)
    with packcall.connect(server.address) as client:
        ids = [client.function(name).spawn().id for name in ("slow", "held", "held")]
        wait_until(lambda: latch.arrived and client.job(ids[0]).status().started)
    server.stop(1)
    with packcall.connect(serve(store=tmp_path).address) as client:
        assert client.job(ids[0]).result() == "finished"
        with pytest.raises(packcall.Cancelled, match="shut down"):
            client.job(ids[1]).result()
        with pytest.raises(packcall.Unavailable, match="shut down") as failure:
            client.job(ids[2]).result()
        assert failure.value.ran is False


def test_a_server_that_is_not_there_is_not_taken_for_a_job_that_did_not_run(server):
    with packcall.connect(server.address) as client:
        job = client.function("echo").spawn()
        server.stop()
        with pytest.raises(packcall.OutcomeUnknown, match="ask again"):
            job.result()


def test_every_kind_of_function_can_be_a_job(app, serve, tmp_path):
    @app.function
    async def later(x):
        await asyncio.sleep(0)
        return x + 1

    app.function("doubled", batch=8, batch_wait=0.01)(lambda rows: rows * 2)
    app.function("adder")(lambda n: {"add": lambda x: x + n})
    with packcall.connect(serve(store=tmp_path).address) as client:
        assert client.function("later").spawn(1).result() == 2
        jobs = [client.function("doubled").spawn(np.array([number])) for number in range(4)]
        assert [job.result().tolist() for job in jobs] == [[0], [2], [4], [6]]
        assert client.function("adder").spawn(10).result()["add"].spawn(1).result() == 11
        value = {"when": datetime.date(2030, 1, 31), "set": {1, "a"}, "big": 1 << 100}
        assert client.function("echo").options(key="k")(value) == value


def test_an_ended_job_lets_go_of_its_arguments_at_once(app, client):
    seen = []
    app.function("look")(lambda x: seen.append(weakref.ref(x)))
    gc.disable()
    try:
        look = client.function("look").options(key="k")
        look(np.ones(MIB))
        look.spawn(np.ones(MIB))
        wait_until(lambda: seen[0]() is None and not client.status().inflight_bytes)
    finally:
        gc.enable()
