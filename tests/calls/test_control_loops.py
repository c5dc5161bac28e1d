"""latest=, shedding, a failed call's stats, and metadata."""

import asyncio
import dataclasses
import pickle
import time
from types import SimpleNamespace

import grpc
import pytest

import packcall
from packcall._protocol import names
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall_server import current_call
from packcall_server._registry.run_times import time_needed
from packcall_server._transports import streams
from tests.calls.either import PATIENCE, finished, got, listed, until


async def outcomes(futures):
    results = await asyncio.gather(*map(finished, futures), return_exceptions=True)
    return [type(result) if isinstance(result, Exception) else result for result in results]


@pytest.fixture(params=["slot", "thread", "object", "class"])
async def queue(request, app, serve, connect, status, latch):
    """Makes, for a new client each time, functions that all wait behind one held call."""

    def step(label):
        latch.hold_regardless(label)
        return label

    kind = request.param
    robot = type("Robot", (), {"step": staticmethod(step)})
    shared = robot()
    app.function("step", concurrency=1 if kind == "slot" else None)(step)
    app.object(concurrency=1 if kind == "class" else None)(robot)
    app.function("shared")(lambda: shared)
    server = serve(threads=1 if kind == "thread" else 8)

    async def new_function():
        client = connect(server.address, timeout=PATIENCE)
        if kind in ("slot", "thread"):
            return client.function("step")
        return (await got(client.call("shared" if kind == "object" else "Robot"))).step

    functions = [await new_function() for _ in range(3)]
    held = functions[2].submit("held")
    await latch.reached()

    async def enqueue(function, label, queued):
        future = function.submit(label)
        await until(lambda: status(server).queued_calls == queued or future.done())
        return future

    yield *functions[:2], enqueue, server
    latch.open()
    await finished(held)


async def test_a_newer_call_takes_the_place_of_its_own_clients_waiting_one(queue, latch):
    mine, theirs, enqueue, _ = queue
    mine, theirs = mine.options(latest=True), theirs.options(latest=True)
    waiting = await enqueue(mine, 0, 1)
    other = await enqueue(theirs, "other", 2)
    for label in (1, 2):
        older, waiting = waiting, mine.submit(label)
        with pytest.raises(packcall.Superseded, match="did not run"):
            await finished(older)
    await enqueue(mine.options(latest=False), "plain", 3)
    latch.open()
    assert await outcomes([waiting, other]) == [2, "other"]
    await latch.reached(4)
    assert latch.arrived == ["held", 2, "other", "plain"]


async def test_latest_keeps_an_objects_order_and_leaves_a_running_call_alone(app, server, client, status, latch):
    app.object(type("Robot", (), {"step": staticmethod(latch.hold), "reset": staticmethod(latch.hold)}))
    robot = await got(client.call("Robot"))
    step = robot.step.options(latest=True)
    futures = [step.submit("running")]
    await latch.reached()
    futures += [step.submit("old"), robot.reset.submit("reset")]
    await until(lambda: status(server).queued_calls == 2)
    futures.append(step.submit("new"))
    await until(futures[1].done)
    latch.open()
    assert await outcomes(futures) == [None, packcall.Superseded, None, None]
    assert latch.arrived == ["running", "reset", "new"]


async def test_of_a_flood_the_last_runs_and_none_both_runs_and_is_superseded(app, client):
    ran = []
    app.function("note", concurrency=1)(lambda number: (ran.append(number), time.sleep(0.002), number)[2])
    note, futures = client.function("note").options(latest=True), []
    for number in range(100):
        futures.append(note.submit(number))
        await asyncio.sleep(number % 2 / 1000)
    results = await outcomes(futures)
    assert [result for result in results if result is not packcall.Superseded] == ran
    assert ran[-1] == 99


async def test_a_server_that_is_older_than_its_client_is_not_called(app, serve, connect, monkeypatch):
    monkeypatch.setattr(
        streams, "names", SimpleNamespace(**{**vars(names), "SERVER_FEATURES": names.SERVER_FEATURES[1:]})
    )
    app.function("fail")(pytest.fail)
    with pytest.raises(packcall.ProtocolError, match="older than this client; upgrade") as raised:
        await got(connect(serve().address).call("fail"))
    assert raised.value.ran is False


@pytest.mark.one_link
async def test_a_call_that_can_no_longer_finish_is_dropped_and_one_with_no_timeout_is_not(queue, latch):
    function, _, enqueue, server = queue
    patient = await enqueue(function.options(timeout=None), "patient", 1)
    hurried = await enqueue(function, "hurried", 2)
    (call,) = [call for call in server._host.dispatcher.calls.copy() if call.timeout and not call.has_run]
    call.run_times.extend([call.timeout - 0.1] * 8)
    with pytest.raises(packcall.DeadlineExceeded, match="did not run") as raised:
        await finished(hurried)
    assert raised.value.stats.queue_seconds > 0 == raised.value.stats.run_seconds
    latch.open()
    assert await finished(patient) == "patient"
    assert latch.arrived == ["held", "patient"]


def test_what_a_waiting_call_needs():
    assert time_needed([], 1) == (0, 0)
    assert time_needed([0.05] * 8, 0.5) == pytest.approx((0.05, 0.1125))
    # Neither a slow first run nor a mixture of short and long ones drops a call that nobody waits behind.
    assert time_needed([20], 1) == (0, 0.5)
    assert time_needed([0.01, 5, 5, 5], 1) == (0.01, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slot", "thread", "blocking loop", "batch"])
async def test_under_overload_the_calls_that_run_are_answered(app, serve, kind):
    ran = []

    def work(numbers):
        time.sleep(0.05)
        ran.extend(numbers)
        return numbers

    async def block(numbers):
        return work(numbers)

    policy = {"slot": {"concurrency": 1}, "batch": {"batch": 1, "rows": ("numbers",)}}.get(kind, {})
    app.function("work", **policy)(block if kind == "blocking loop" else work)
    async with packcall.aio.connect(serve(threads=1 if kind == "thread" else 64).address) as client:
        await client.call("work", [-1])
        function, futures = client.function("work").options(timeout=0.5), []
        for number in range(160):
            futures.append(function.submit([number]))
            await asyncio.sleep(0.02)
        results = await outcomes(futures)
    answered = [result for result in results if result is not packcall.DeadlineExceeded]
    assert len(ran) < 160 and len(answered) > 0.8 * len(ran)


@pytest.mark.one_link
async def test_a_burst_that_fits_its_timeout_loses_no_call(app, server, client, status, latch):
    @app.function(concurrency=1)
    def work(in_burst):
        """As if it took 300 s."""
        if in_burst:
            latch.hold()
        current_call()._state.started_at -= 300
        for call in server._host.dispatcher.calls.copy():
            call.deadline = call.deadline and call.deadline - 300

    await got(client.call("work", False))
    futures = [client.function("work").options(timeout=3000).submit(True) for _ in range(7)]
    await until(lambda: latch.arrived and status(server).queued_calls == 6)
    latch.open()
    assert await outcomes(futures) == [None] * 7


async def test_a_failed_call_has_its_stats(app, client, latch):
    app.function("fail")(lambda data: (time.sleep(0.02), 1 / 0))
    app.function("hold")(latch.hold)
    with pytest.raises(ZeroDivisionError) as raised:
        await got(client.call("fail", bytes(1000)))
    stats = raised.value.stats
    assert stats.total_seconds > stats.run_seconds >= 0.02 and stats.bytes_sent > 1000 and stats.bytes_received
    assert pickle.loads(pickle.dumps(raised.value)).stats == stats
    for start in (
        lambda: finished(client.function("hold").options(timeout=0.05).submit()),
        lambda: finished(client.function("hold").submit(object())),
        lambda: listed(client.function("fail").map([b""])),
        lambda: finished(client.function("missing").submit()),
    ):
        with pytest.raises(packcall.PackcallError) as raised:
            await start()
        assert raised.value.stats.total_seconds > 0


async def test_metadata_reaches_its_own_call_alone(app, client):
    app.function("read")(lambda *_: dict(current_call().metadata))
    metadata = {"run": "7", "Ünï code": "line\nbreak"}
    read = client.function("read")
    tagged = read.options(metadata=metadata)
    sent, metadata["run"] = metadata.copy(), "changed"
    assert [await got(tagged()), await got(read()), *await listed(tagged.map("ab"))] == [sent, {}, sent, sent]
    assert await got(read.options(metadata={"k": "v" * 8191})())
    with pytest.raises(ValueError, match="8193 bytes, and the most is 8192"):
        read.options(metadata={"k": "é" * 4096})
    with pytest.raises(TypeError, match="has int under 'run'"):
        read.options(metadata={"run": 7})


@pytest.mark.one_link
def test_a_plain_grpc_client_has_metadata_within_the_same_size(app, server):
    app.function("read")(lambda: current_call().metadata["run"])
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(f"/{names.SERVICE}/Call", CallRequest.SerializeToString, CallResponse.FromString)
        assert call(CallRequest(function="read", metadata={"run": "7"})).result.text == "7"
        with pytest.raises(grpc.RpcError, match="the most is 8192"):
            call(CallRequest(function="read", metadata={"run": "7" * 9000}))


async def test_latest_replaces_a_batched_call_that_is_still_being_bound(app, client, latch):
    @dataclasses.dataclass
    class Observation:
        label: str

        def __post_init__(self):
            if self.label == "old":
                latch.hold_regardless()

    @app.function(batch=4, rows="rows")
    def act(rows: list[Observation]):
        return [row.label for row in rows]

    newest = client.function("act").options(latest=True)
    old = newest.submit([{"label": "old"}])
    await latch.reached()
    assert await got(newest([{"label": "new"}])) == ["new"]
    latch.open()
    assert await outcomes([old]) == [packcall.Superseded]


async def test_a_batchs_wait_does_not_start_over_with_each_latest_call(app, client):
    ran = []
    app.function("act", batch=4, batch_wait=1, rows="rows")(lambda rows: ran.append(rows) or rows)
    act, futures = client.function("act").options(latest=True), []
    await until(lambda: futures.append(act.submit([0])) or ran)
    await outcomes(futures)
