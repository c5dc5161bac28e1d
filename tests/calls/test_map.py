import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from tests.calls.either import PATIENCE, got, in_background, listed, step, until, using
from tests.support import MIB


@pytest.fixture(autouse=True)
def functions(app):
    app.function("echo")(lambda value: value)

    @app.function
    async def add(a: int, b: int):
        return a + b


async def outcomes(iterator):
    """Each result, or the class of what was raised in its place."""
    seen = []
    while True:
        try:
            if (item := await step(iterator)) is None:
                return seen
            seen.append(item)
        except Exception as error:
            seen.append(getattr(error, "kind", type(error).__name__))


async def test_it_keeps_order_and_stops_with_the_shortest(client):
    assert await listed(client.function("add").map(range(3000), itertools.count(1))) == list(range(1, 6000, 2))
    assert await listed(client.function("add").map([], [1])) == []


async def test_small_calls_share_frames(client):
    frames = []
    await listed(client.function("echo").options(on_stats=frames.append).map(range(3000)))
    assert len(frames) < 1000


async def test_slow_calls_run_side_by_side_and_keep_their_order(app, client):
    together = threading.Barrier(4)
    app.function("meet")(lambda number: (together.wait(PATIENCE), number)[1])
    assert await listed(client.function("meet").map(range(4))) == [0, 1, 2, 3]


async def test_it_is_lazy_and_reads_a_bounded_way_into_an_endless_source(client):
    source = itertools.count()
    results = client.function("echo").map(source)
    assert next(source) == 0
    assert [await step(results) for _ in range(5000)] == list(range(1, 5001))
    assert next(source) <= 5001 + 2048 + 512


async def test_large_arguments_bound_the_window_by_bytes(client):
    pulled, array = itertools.count(), np.zeros(24 * MIB, np.uint8)
    async with using(client.function("echo").map(array for _ in pulled)) as results:
        assert len(await step(results)) == len(array)
    assert next(pulled) <= 3


async def test_large_results_narrow_the_window_too(app, client):
    app.function("zeros")(lambda number: np.zeros(16 * MIB, np.uint8))
    pulled = itertools.count()
    async with using(client.function("zeros").map(pulled)) as results:
        for _ in range(6):
            await step(results)
    assert next(pulled) <= 5 + 4


async def test_small_and_large_values_mix_and_the_source_may_reuse_its_array(client):
    sizes = [1, 1, 20_000, 1, MIB, 1, 1, 70_000, 70_000] * 8

    def source():
        buffer = np.empty(MIB, np.uint8)
        for number, size in enumerate(sizes):
            buffer[:size] = number
            yield buffer[:size]

    results = await listed(client.function("echo").map(source()))
    assert [(len(r), r.min(), r.max()) for r in results] == [(size, n, n) for n, size in enumerate(sizes)]


async def test_a_failing_item_raises_at_its_place_and_the_rest_run_once(app, client):
    runs = []

    @app.function
    def check(number: int, padding):
        runs.append(number)
        return range(1) if number == -2 else 1 // (number + 1) + number

    stale = await got(client.put(1))
    await got(stale.release())
    bad = {
        0: ("one", "BadArgument"),
        300: (-1, "ZeroDivisionError"),
        301: (-2, "UnsupportedValue"),
        302: (range(1), "UnsupportedValue"),
        500: (1.5, "BadArgument"),
        600: (stale, "StaleRef"),
        999: (-1, "ZeroDivisionError"),
    }
    numbers = [bad[index][0] if index in bad else index for index in range(1000)]
    paddings = (np.zeros(MIB if index % 152 == 0 else 0, np.uint8) for index in range(1000))
    expected = [bad[index][1] if index in bad else index for index in range(1000)]
    assert await outcomes(client.function("check").map(numbers, paddings)) == expected
    assert sorted(runs) == sorted(number for number in numbers if type(number) is int)


@pytest.mark.parametrize("limit", [{"max_values": 100}, {"max_call_bytes": 2000}], ids=str)
async def test_a_limit_applies_to_each_call_and_not_to_its_frame(app, serve, connect, limit):
    runs = []
    app.function("head")(lambda numbers: runs.append(numbers[0]) or numbers[0])
    lists = ([number] * (1000 if number == 200 else 30) for number in range(300))
    expected = ["LimitExceeded" if number == 200 else number for number in range(300)]
    assert await outcomes(connect(serve(**limit).address).function("head").map(lists)) == expected
    assert sorted(runs) == [number for number in range(300) if number != 200]


async def test_an_error_of_the_source_comes_at_its_place(client):
    source = (100 + 1 // (200 - number) for number in range(300))
    assert await outcomes(client.function("echo").map(source)) == [100] * 199 + [101, "ZeroDivisionError"]


async def test_what_cannot_be_mapped_says_so(app, client):
    @app.function
    def stream(value):
        yield value

    with pytest.raises(packcall.FunctionNotFound):
        await listed(client.function("missing").map(itertools.count()))
    with pytest.raises(packcall.BadArgument, match="cannot be mapped"):
        await listed(client.function("stream").map([1]))
    with pytest.raises(packcall.BadArgument, match="cannot take out="):
        client.function("echo").options(out=np.empty(1)).map([1])


async def test_a_timeout_fails_the_slow_item_and_not_the_map(app, client, latch):
    app.function("wait_if")(lambda is_slow: latch.hold() if is_slow else "done")
    seen = await outcomes(client.function("wait_if").options(timeout=0.3).map([True, False]))
    assert seen[0] == "DeadlineExceeded" and len(seen) == 2


async def test_each_call_has_the_timeout_whichever_others_share_its_frame(app, client):
    runs = []

    @app.function
    def note_time_left(number):
        runs.append(number)
        call = current_call()
        if number % 100 == 99:
            call._state.deadline -= 500  # As if it had taken that long.
        return number, call.time_left + 500 * (number % 100 == 99)

    results = await listed(client.function("note_time_left").options(timeout=1000).map(range(1000)))
    assert [number for number, _ in results] == sorted(runs) == list(range(1000))
    assert min(left for _, left in results) > 800


async def test_a_live_sources_result_does_not_wait_for_the_next_item(client):
    pulled = []

    def camera():
        while True:
            time.sleep(0.1)
            pulled.append(None)
            yield len(pulled)

    await got(client.call("echo", 0))
    async with using(client.function("echo").map(camera())) as results:
        # It takes a result or two to learn that the server is the quicker.
        for _ in range(100):
            if await step(results) == len(pulled):
                return
    pytest.fail("every result came an item late")


async def test_leaving_cancels_the_calls_in_flight(app, server, client, status, latch):
    app.function("first_only")(lambda number: latch.hold() if number else "first")
    results = client.function("first_only").map(itertools.count())
    assert await step(results) == "first"
    await latch.reached()
    del results
    await until(lambda: latch.cancelled and not status(server).running_calls)


async def test_refs_go_in_and_the_unread_ones_that_come_out_are_freed(server, client, status):
    ref = await got(client.put(10))
    async with using(client.function("add").options(keep=True).map(itertools.repeat(ref), itertools.count())) as kept:
        held = [await step(kept) for _ in range(50)]
    await until(lambda: status(server).refs == 51 and not status(server).running_calls)
    assert await got(client.call("echo", held)) == list(range(10, 60))


async def test_callbacks_among_the_items_do_not_deadlock_a_limited_function(app, client):
    app.function("resolve", concurrency=1)(lambda item: item() if callable(item) else 1 // item)
    items = [1, 1, 0, 1, 1, lambda: 2, 0, 0, 1, lambda: 3] * 20
    expected = [item() if callable(item) else item or "ZeroDivisionError" for item in items]
    assert await outcomes(client.function("resolve").options(timeout=PATIENCE).map(items)) == expected


async def test_closing_the_client_ends_it(app, client, latch):
    app.function("hold")(latch.hold)
    results = client.function("hold").map(itertools.count())
    reader = in_background(results)
    await latch.reached()
    await got(client.close())
    with pytest.raises(packcall.Cancelled):
        await reader
    assert set(await outcomes(results)) <= {"Cancelled"}


@pytest.mark.slow
async def test_a_slow_item_in_a_shared_frame_fails_alone_and_its_neighbours_run_once(app, client, latch):
    runs, frames = [], []

    @app.function
    def work(number):
        runs.append(number)
        if number == 1500:
            latch.hold_regardless()
        return number

    results = client.function("work").options(timeout=2, on_stats=frames.append).map(range(2000))
    assert await outcomes(results) == [*range(1500), "DeadlineExceeded", *range(1501, 2000)]
    assert sorted(runs) == list(range(2000)) and len(frames) < 1500


async def test_results_that_turn_large_are_not_all_made_ahead_of_the_reader(app, client):
    large, array = [], np.zeros(4 * MIB, np.uint8)
    app.function("grow")(lambda number: number if number < 3000 else large.append(number) or array)
    async with using(client.function("grow").map(itertools.count())) as results:
        while isinstance(await step(results), int):
            pass
        await asyncio.sleep(0.3)
        # Eight frames, each of which stops once it is past 8 MiB.
        assert len(large) <= 8 * 3


async def test_a_server_that_never_says_hello_costs_each_item_one_wait(server, connect, relay_to):
    relay = relay_to(server)
    relay.freeze()
    pulled = itertools.count()
    with pytest.raises(packcall.DeadlineExceeded):
        await step(connect(relay.address).function("echo").options(timeout=0.05).map(pulled))
    assert next(pulled) == 1
