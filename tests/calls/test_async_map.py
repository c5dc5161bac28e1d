"""asyncio's map over async iterables."""

import asyncio
import itertools

import numpy as np
import pytest

import packcall
from tests.calls.either import listed, until


@pytest.fixture
def add(app, aio_client):
    app.function("add")(lambda a, b=0: a + b)
    return aio_client.function("add")


async def count(end):
    for number in range(end):
        yield number


async def from_queue(queue):
    while (item := await queue.get()) is not None:
        yield item


async def test_async_and_plain_iterables_zip_and_share_frames(add):
    frames = []
    results = await listed(add.options(on_stats=frames.append).map(count(2000), itertools.count(1)))
    assert results == [2 * number + 1 for number in range(2000)] and len(frames) < 1000
    assert await listed(add.map([1, 2], count(5))) == [1, 3]
    assert await listed(add.map(count(0))) == []
    assert await listed(add.map(add.map(count(3), [10] * 3))) == [10, 11, 12]


async def test_a_source_that_never_awaits_lets_the_loop_turn_between_its_items(add):
    turned = []

    async def source():
        for number in range(600):
            asyncio.get_running_loop().call_soon(turned.append, number)
            yield number - len(turned)

    assert await listed(add.map(source())) == [0] * 600


async def test_a_sources_iterator_needs_only_anext(add):
    class Source:
        def __aiter__(self):
            return type("Iterator", (), {"__anext__": count(3).__anext__})()

    assert await listed(add.map(Source())) == [0, 1, 2]


async def test_a_source_may_wait_for_the_maps_own_results(add):
    queue = asyncio.Queue()
    queue.put_nowait(0)
    async for result in add.map(from_queue(queue), itertools.repeat(1)):
        queue.put_nowait(result if result < 20 else None)
    assert result == 20


async def test_calls_start_as_their_items_come_while_an_earlier_one_runs(app, aio_client, latch):
    app.function("hold")(latch.hold)
    queue = asyncio.Queue()
    results = asyncio.ensure_future(listed(aio_client.function("hold").map(from_queue(queue))))
    for number in range(1, 4):
        queue.put_nowait(number)
        await latch.reached(number)
    queue.put_nowait(None)
    latch.open()
    assert await results == [None] * 3


async def test_a_source_keeps_its_task_may_reuse_its_buffer_and_fails_at_its_place(add):
    tasks = set()

    async def frames():
        buffer = np.empty(100_000)
        for number in range(5):
            tasks.add(asyncio.current_task())
            buffer[:] = number
            yield buffer
        raise KeyError("the camera")

    results = add.map(frames())
    assert [set(await anext(results)) for _ in range(5)] == [{number} for number in range(5)]
    with pytest.raises(KeyError, match="the camera"):
        await anext(results)
    assert await listed(results) == [] and len(tasks) == 1


@pytest.mark.parametrize("way", ["close", "cancel"])
async def test_leaving_ends_a_source_that_is_silent(add, way):
    events = []

    async def silent():
        try:
            yield 1
            events.append("waiting")
            await asyncio.Event().wait()
        finally:
            events.append("ended")

    results = add.map(silent())
    assert await anext(results) == 1
    reading = asyncio.ensure_future(anext(results, None))
    await until(lambda: events)
    await asyncio.sleep(0.01)
    results.close() if way == "close" else reading.cancel()
    await asyncio.wait([reading])
    await until(lambda: events == ["waiting", "ended"])


async def test_what_map_cannot_do_is_said(add, server):
    with pytest.raises(packcall.BadArgument, match="latest="):
        add.options(latest=True).map([1])
    with packcall.connect(server.address) as client, pytest.raises(TypeError, match="not iterable"):
        client.function("add").map(count(1))
