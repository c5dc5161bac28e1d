import asyncio
import itertools
import threading

import numpy as np
import pytest

import packcall
from tests.calls.either import finished, got, in_background, listed, step, until, using
from tests.support import MIB, wait_until


class Producer:
    """Serves `produce` as a plain or an async generator of what `items()` gives."""

    def __init__(self, app, is_async):
        self.items = itertools.count
        self.produced = self.ended = 0

        def plain():
            try:
                for item in self.items():
                    self.produced += 1
                    yield item
            finally:
                self.ended += 1

        async def asynchronous():
            try:
                for item in self.items():
                    self.produced += 1
                    yield item
            finally:
                await asyncio.sleep(0)
                self.ended += 1

        app.function("produce")(asynchronous if is_async else plain)


@pytest.fixture(params=[False, True], ids=["plain", "async"])
def producer(request, app):
    return Producer(app, request.param)


async def test_items_come_in_order(client, producer):
    for items in ([], [None, {"k": (1, "x")}, b"x" * 2 * MIB, *range(50)]):
        producer.items = items.copy
        assert await listed(await got(client.call("produce"))) == items
        iterator = await finished(client.function("produce").submit())
        assert await listed(iterator) == items and await listed(iterator) == []


async def test_an_item_may_be_a_reused_buffer(client, producer):
    def frames():
        buffer = np.empty(2 * MIB, np.uint8)
        for number in range(6):
            buffer[:] = number
            yield buffer

    producer.items = frames
    frames = await listed(await got(client.call("produce")))
    assert [(frame.min(), frame.max()) for frame in frames] == [(number, number) for number in range(6)]


@pytest.mark.parametrize(("size", "backlog"), [(1, 16), (9 * MIB, 3)])
async def test_a_slow_reader_pauses_the_producer(app, client, size, backlog):
    producer = Producer(app, is_async=False)
    producer.items = lambda: itertools.repeat(np.zeros(size, np.uint8))
    iterator = await got(client.call("produce"))
    await asyncio.sleep(0.02)
    assert producer.produced == 0
    await step(iterator)
    await until(lambda: producer.produced > backlog)
    await asyncio.sleep(0.05)
    assert producer.produced == 1 + backlog
    for _ in range(backlog + 1):
        assert len(await step(iterator)) == size


async def test_paused_generators_take_no_thread_from_other_calls(app, serve, connect, producer):
    client = connect(serve(threads=1).address)
    iterators = [await got(client.call("produce")) for _ in range(4)]
    assert [await step(iterator) for iterator in iterators * 2] == [0] * 4 + [1] * 4


async def test_every_way_of_leaving_runs_finally(server, client, status, producer):
    async with using(client.call("produce")) as iterator:
        await step(iterator)
    assert await step(iterator) is None
    await until(lambda: producer.ended == 1)
    await step(await got(client.call("produce")))
    await until(lambda: producer.ended == 2)
    iterator = await got(client.call("produce"))
    await step(iterator)
    await got(client.close())
    await until(lambda: producer.ended == 3 and not status(server).running_calls)
    with pytest.raises(packcall.Cancelled):
        await listed(iterator)


async def test_break_runs_finally(server, aio_client, producer):
    async for _ in aio_client.call("produce"):
        break
    await until(lambda: producer.ended == 1)
    with packcall.connect(server.address) as client:
        for _ in client.call("produce"):
            break
        wait_until(lambda: producer.ended == 2)


async def test_an_error_arrives_after_the_items_before_it(client, producer):
    for items, kind in [
        (lambda: (1 // (30 - number) + 1 for number in range(40)), "ZeroDivisionError"),
        (lambda: [1] * 30 + [range(1), 1], "UnsupportedValue"),
    ]:
        producer.items, producer.ended = items, 0
        iterator = await got(client.call("produce"))
        assert all([await step(iterator) for _ in range(30)])
        with pytest.raises(packcall.RemoteError, match=kind):
            await step(iterator)
        assert await step(iterator) is None and producer.ended == 1


async def test_a_bad_call_fails_before_there_is_an_iterator(client, producer):
    with pytest.raises(packcall.BadArgument):
        await got(client.call("produce", "surplus"))


async def test_a_timeout_covers_the_iteration(client, producer):
    with pytest.raises(packcall.DeadlineExceeded):
        await listed(await got(client.function("produce").options(timeout=0.15)()))
    await until(lambda: producer.ended or not producer.produced)


async def test_a_plain_generator_stays_on_one_thread(app, client):
    app.function("threads")(lambda: (threading.get_ident() for _ in range(50)))
    assert len(set(await listed(await got(client.call("threads"))))) == 1


async def test_on_stats_comes_once_at_the_end(client, producer):
    stats = []
    producer.items = lambda: [b"x" * MIB] * 3
    await listed(await got(client.function("produce").options(on_stats=stats.append)()))
    assert [each.bytes_received // MIB for each in stats] == [3]


@pytest.mark.parametrize("kind", ["generator", "map"])
async def test_an_iterator_has_one_reader_and_anyone_may_close_it(app, client, latch, kind):
    app.function("hold")(latch.hold)
    app.function("stream")(lambda: map(latch.hold, [1]))
    iterator = client.function("hold").map([1]) if kind == "map" else await got(client.call("stream"))
    reader = in_background(iterator)
    await latch.reached()
    with pytest.raises(ValueError, match="already being read"):
        await step(iterator)
    iterator.close()
    with pytest.raises(packcall.Cancelled, match="the iterator was closed"):
        await reader
    await until(lambda: latch.cancelled)
    assert await step(iterator) is None


async def test_large_items_after_a_small_one_keep_to_the_bytes_of_the_backlog(app, client):
    producer = Producer(app, is_async=False)
    producer.items = lambda: itertools.chain(["header"], itertools.repeat(np.zeros(12 * MIB, np.uint8)))
    iterator = await got(client.call("produce"))
    assert await step(iterator) == "header"
    await until(lambda: producer.produced > 3)
    await asyncio.sleep(0.1)
    assert producer.produced == 1 + 3
    assert [len(await step(iterator)) for _ in range(6)] == [12 * MIB] * 6
