import asyncio
import concurrent.futures
import threading
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import packcall
from tests.calls.either import PATIENCE, finished, got, listed, step, until
from tests.support import MIB


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_slow_function_delays_no_other_call_and_no_health_check(app, server, client, latch, kind):
    async def wait():
        await asyncio.to_thread(latch.hold)

    async def quick_async():
        return 2

    app.function("slow")(latch.hold if kind == "plain" else wait)
    app.function("quick")(lambda: 1)
    app.function(quick_async)
    slow = [client.function("slow").submit() for _ in range(3)]
    await latch.reached(3)
    assert (await got(client.call("quick")), await got(client.call("quick_async"))) == (1, 2)
    assert is_healthy(server) and not any(future.done() for future in slow)


async def test_neither_full_threads_nor_a_blocked_loop_delay_a_health_check(app, serve, connect, status, latch):
    @app.function
    async def blocks_its_loop():
        latch.hold()

    app.function("hold")(latch.hold)
    server = serve(threads=1)
    client = connect(server.address)
    futures = [client.function(name).submit() for name in ("hold", "hold", "blocks_its_loop")]
    await until(lambda: (status(server).running_calls, status(server).queued_calls) == (2, 1))
    assert is_healthy(server)
    latch.open()
    await asyncio.gather(*map(finished, futures))


def is_healthy(server):
    with grpc.insecure_channel(server.address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    return response.status == response.SERVING


def test_one_client_is_safe_from_many_threads(app, server):
    app.function("echo")(lambda value: value)

    def work(number):
        for size in (1, 40_000, 300_000, 2):
            array = np.full(size, number, np.int32)
            assert np.array_equal(client.call("echo", array), array)
            with client.put(array) as ref:
                assert np.array_equal(client.function("echo").submit(ref).result(), array)
            with pytest.raises(packcall.FunctionNotFound, match=f'"missing{number}"'):
                client.call(f"missing{number}")

    with packcall.connect(server.address) as client, concurrent.futures.ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))


async def test_far_more_futures_than_streams(app, client):
    app.function("echo")(lambda value: value)
    futures = [client.function("echo").submit(number) for number in range(200)]
    assert await asyncio.gather(*map(finished, futures)) == list(range(200))


@pytest.mark.parametrize(("kind", "limit"), [("plain", 1), ("plain", 3), ("async", 1), ("async", 2), ("class", 2)])
async def test_concurrency_limits_a_function_or_a_class_across_instances(
    app, server, client, status, latch, kind, limit
):
    async def wait():
        await asyncio.to_thread(latch.hold)

    class Holder:
        def hold(self):
            latch.hold()

    if kind == "class":
        app.object(concurrency=limit)(Holder)
        functions = [(await got(client.call("Holder"))).hold for _ in range(5)]
    else:
        app.function("hold", concurrency=limit)(latch.hold if kind == "plain" else wait)
        functions = [client.function("hold")] * 5
    futures = [function.submit() for function in functions]
    await latch.reached(limit)
    await until(lambda: status(server).queued_calls == 5 - limit)
    assert len(latch.arrived) == limit
    latch.open()
    await asyncio.gather(*map(finished, futures))
    assert len(latch.arrived) == 5


async def test_a_cancelled_call_keeps_its_slot_until_its_function_returns(app, server, client, status, latch):
    app.function("hold", concurrency=1)(latch.hold_regardless)
    first = client.function("hold").submit()
    await latch.reached()
    first.cancel()
    second = client.function("hold").submit()
    await until(lambda: status(server).queued_calls == 1)
    assert len(latch.arrived) == 1
    latch.open()
    await finished(second)


async def test_a_generator_holds_its_slot_until_it_ends(app, server, client, status):
    @app.function(concurrency=1)
    def count():
        yield from range(1, 100)

    first = await got(client.call("count"))
    assert await step(first) == 1
    second = client.function("count").submit()
    await until(lambda: status(server).queued_calls == 1)
    assert len(await listed(first)) == 98
    assert await step(await finished(second)) == 1


async def test_concurrency_1_pins_everything_to_one_thread(app, client):
    threads = []

    def note():
        threads.append(threading.get_ident())

    @app.object(concurrency=1)
    class Pinned:
        def __init__(self):
            note()

        def method(self):
            note()

        def stream(self):
            yield note()
            note()

        def closure(self):
            return note

        def close(self):
            note()

    app.function("function", concurrency=1)(threading.get_ident)
    app.function("shared")(threading.get_ident)
    for proxy in await asyncio.gather(*(finished(client.function("Pinned").submit()) for _ in range(3))):
        await asyncio.gather(finished(proxy.method.submit()), finished(proxy.method.submit()))
        await listed(await got(proxy.stream()))
        closure = await got(proxy.closure())
        await got(closure())
        await got(closure.release())
        await got(proxy.close())
    await until(lambda: len(threads) == 21)
    pinned = set(await asyncio.gather(*(finished(client.function("function").submit()) for _ in range(8))))
    assert len(set(threads)) == len(pinned) == 1
    assert await got(client.call("shared")) not in {*threads, *pinned}


async def test_a_limited_function_may_return_its_own_buffer(app, client):
    buffer = np.empty(2 * MIB, np.uint8)

    @app.function(concurrency=1)
    def fill(number):
        buffer[:] = number
        time.sleep(0.001)
        return buffer

    results = await asyncio.gather(*(finished(client.function("fill").submit(number)) for number in range(8)))
    assert [(result.min(), result.max()) for result in results] == [(number, number) for number in range(8)]
