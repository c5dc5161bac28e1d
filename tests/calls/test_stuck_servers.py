"""What can never end is refused, or shows in the server's health."""

import asyncio
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import packcall
from packcall_server._dispatch import closing, dispatch
from packcall_server._dispatch import health as stuck_check
from packcall_server._runners import batch
from packcall_server._runners.pool import ThreadPool
from packcall_server._server import host
from tests.calls.either import PATIENCE, finished, got, listed, step, until
from tests.support import wait_until


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(host, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(dispatch, "_LEAST_PAUSE_SECONDS", 0.03)
    monkeypatch.setattr(stuck_check, "STUCK_SECONDS", 0.05)


@pytest.fixture
def client(app, server, connect):
    @app.object
    class Chat:
        def tokens(self, count):
            yield from range(1, count + 1)

        def usage(self):
            return "answered"

    app.function("limited", concurrency=1)(Chat().tokens)
    return connect(server.address, timeout=PATIENCE)


async def test_a_call_that_waits_for_its_callers_own_generator_is_refused(client):
    chat = await got(client.call("Chat"))
    for start, inside in ((chat.tokens, chat.usage), (client.function("limited"), lambda: client.call("limited", 1))):
        items = await got(start(100))
        for expected in (1, 2):
            with pytest.raises(packcall.BadArgument, match=r"would deadlock: .* generator .* close the iterator"):
                await got(inside())
            assert await step(items) == expected
        assert len(await listed(items)) == 98


@pytest.mark.parametrize("connect", [packcall.connect], indirect=True)
async def test_so_is_a_future_while_its_reader_waits_for_it(client):
    chat = client.call("Chat")
    items = chat.tokens(100)
    next(items)
    error = chat.usage.submit().exception(PATIENCE)
    assert (type(error), error.reason, error.ran) == (packcall.BadArgument, "deadlock", False)


@pytest.mark.one_link
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_close_that_hangs_loses_its_slot(app, server, latch, monkeypatch, concurrency):
    submit = ThreadPool.submit

    def submit_and_see_it_hang(pool, work):
        """So short a limit could pass before `close` has begun, and only one that has begun loses its slot."""
        begun = len(latch.arrived)
        submit(pool, work)
        if getattr(work, "__name__", "") == "close":
            wait_until(lambda: len(latch.arrived) > begun)

    monkeypatch.setattr(ThreadPool, "submit", submit_and_see_it_hang)
    monkeypatch.setattr(closing, "_HUNG_SECONDS", 0.05)
    app.object(concurrency=concurrency)(type("Camera", (), {"close": latch.hold_regardless}))
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        for count in range(1, 4):
            client.call("Camera").close()
            wait_until(lambda count=count: len(latch.arrived) == count)


@pytest.mark.one_link
def test_a_batch_that_hangs_loses_its_slot(app, server, latch, monkeypatch):
    monkeypatch.setattr(batch, "_STUCK_SECONDS", 0.05)
    app.function("double", batch=4, rows="x")(lambda x: latch.hold_regardless() if x[0] < 0 else [2 * x[0]])
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        future = client.function("double").submit([-1])
        wait_until(lambda: latch.arrived)
        future.cancel()
        assert client.call("double", [1]) == [2]


async def test_a_call_that_can_end_is_left_to_wait(client, monkeypatch):
    chat, other = await got(client.call("Chat")), await got(client.call("Chat"))
    items = await got(chat.tokens(100))
    await step(items)
    submitted = chat.usage.submit()
    assert await got(other.usage()) == "answered"
    await asyncio.sleep(0.1)
    await listed(items)
    assert await finished(submitted) == "answered"

    monkeypatch.setattr(dispatch, "_LEAST_PAUSE_SECONDS", 1)
    short = await got(chat.tokens(5))
    await step(short)
    assert await got(chat.usage()) == "answered"


@pytest.mark.parametrize("connect", [packcall.connect], indirect=True)
async def test_a_generator_that_another_thread_has_taken_over_is_waited_for(client, monkeypatch):
    chat, taken = client.call("Chat"), threading.Event()
    items = chat.tokens(100)
    next(items)

    def read_slowly():
        next(items)
        taken.set()
        time.sleep(0.2)
        list(items)

    (reader := threading.Thread(target=read_slowly)).start()
    taken.wait()
    assert chat.usage() == "answered"
    reader.join()


@pytest.mark.parametrize("connect", [packcall.aio.connect], indirect=True)
async def test_of_two_readers_that_want_each_others_object_one_is_refused(client):
    chats, reading = [await client.call("Chat") for _ in range(2)], []

    async def cross(mine, theirs):
        async with mine.tokens(100) as items:
            reading.append(await anext(items))
            await until(lambda: len(reading) == 2)
            return await theirs.usage()

    results = await asyncio.gather(cross(*chats), cross(*reversed(chats)), return_exceptions=True)
    assert {type(result) for result in results} == {str, packcall.BadArgument}


def health(server):
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answers = [check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE) for name in ("", "liveness")]
    return {answer.status == answer.SERVING for answer in answers}


@pytest.mark.one_link
@pytest.mark.parametrize("kind", ["threads", "only slot", "only loop"])
async def test_health_fails_while_nothing_can_run_for_calls_that_nobody_waits_for(app, serve, latch, caplog, kind):
    async def block():
        latch.hold_regardless()

    app.function("hold", concurrency=1 if kind == "only slot" else None)(
        block if kind == "only loop" else latch.hold_regardless
    )
    server, count = serve(threads=2), 2 if kind == "threads" else 1
    with packcall.connect(server.address) as client:
        futures = [client.function("hold").submit() for _ in range(count)]
        await latch.reached(count)
        for future in futures:
            await asyncio.sleep(0.15)
            assert health(server) == {True}
            future.cancel()
        await until(lambda: health(server) == {False})
        assert "calls of hold go on long after their callers left" in caplog.text
        if kind != "threads":
            app.function("ping")(lambda: "pong")
            await until(lambda: health(server) == {True})
        latch.open()
        await until(lambda: health(server) == {True})
