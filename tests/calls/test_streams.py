"""Iterators as arguments, and how far a generator runs ahead."""

import asyncio
import io
import itertools
import os
import queue
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator

import numpy as np
import pytest
import trustme

import packcall
from packcall_server._dispatch import streams
from tests.calls.either import PATIENCE, finished, got, listed, step, until
from tests.support import MIB, on_link, wait_until


@pytest.fixture
def seen():
    return []


@pytest.fixture
def client(app, server, connect, seen):
    @app.function
    def total(numbers: Iterable[int]) -> int:
        return sum(numbers)

    @app.function
    async def total_async(numbers: AsyncIterator[int]) -> int:
        return sum([number async for number in numbers])

    @app.function
    def echo(values: Iterator) -> Iterator:
        yield from values

    @app.function
    def note(values):
        try:
            seen.extend(values)
        except packcall.PackcallError as error:
            seen.append(type(error))
        else:
            seen.append("end")

    return connect(server.address, timeout=PATIENCE)


async def counting(count):
    for number in range(count):
        await asyncio.sleep(0)
        yield number


@pytest.mark.parametrize("name", ["total", "total_async"])
async def test_any_iterator_or_a_list_is_read_whole(client, name):
    for source in (iter(range(500)), counting(500), list(range(500))):
        assert await got(client.call(name, source)) == sum(range(500))
    assert await got(client.call(name, iter(()))) == 0
    assert await finished(client.function(name).submit(numbers=iter([1, 2]))) == 3


async def test_several_streams_and_one_inside_a_value_and_on_a_method(app, client):
    app.object(type("Mixer", (), {"mix": lambda self, left, more: list(zip(left, more["right"], strict=True))}))
    mixer = await got(client.call("Mixer"))
    assert await got(mixer.mix(iter(range(200)), {"right": counting(200)})) == [(n, n) for n in range(200)]


@pytest.mark.parametrize(("size", "copies"), [(200_000, 1), (200_000, 3), (9 * MIB, 1)])
async def test_a_source_may_reuse_its_buffer(app, client, size, copies):
    def frames():
        buffer = np.empty(size, np.uint8)
        for shade in range(count):
            buffer[:] = shade
            yield [buffer] * copies

    count = min(100, 60 * MIB // size)
    app.function("shades")(lambda items: [sorted({int(n) for each in item for n in each[::4096]}) for item in items])
    assert await got(client.call("shades", frames())) == [[shade] for shade in range(count)]


async def test_items_may_be_refs_and_callbacks(app, client):
    ref = await got(client.put([1, 2]))
    assert await listed(client.call("echo", iter([ref, None, {"a": 1.5}]))) == [[1, 2], None, {"a": 1.5}]
    app.function("call_each")(lambda callbacks: [callback(-2) for callback in callbacks])
    assert await got(client.call("call_each", iter([lambda n: n + 1, lambda n: n * 2]))) == [-1, -4]


async def test_a_long_stream_of_refs_keeps_only_the_latest(app, server, client, status, latch):
    app.function("numbers")(lambda count: ([number] for number in range(count)))
    app.function("add_up")(lambda lists: (sum(number for [number] in lists), latch.hold())[0])
    count = 3 * streams.MOST_ITEMS_AHEAD
    future = client.function("add_up").submit(await got(client.function("numbers").options(keep=True)(count)))
    await latch.reached()
    await until(lambda: status(server).refs <= streams.MOST_ITEMS_AHEAD + 1)
    latch.open()
    assert await finished(future) == sum(range(count))


async def test_a_second_try_never_takes_its_generator_for_an_empty_one(client):
    numbers = (number for number in range(5))
    with pytest.raises(packcall.FunctionNotFound):
        await got(client.call("missing", numbers))
    await asyncio.sleep(0.02)
    assert await got(client.call("total", numbers)) == 10
    with pytest.raises(packcall.BadArgument, match="an earlier call has read this generator"):
        await got(client.call("total", numbers))


async def test_a_refusal_that_a_source_met_does_not_say_that_the_function_did_not_run(client):
    def refused():
        yield 1
        raise packcall.Unavailable("of another server")

    with pytest.raises(packcall.Unavailable, match="another server") as raised:
        await got(client.call("total", refused()))
    assert raised.value.ran is None


def test_a_source_that_calls_the_object_which_waits_for_it_is_refused(app, server):
    app.object(type("Box", (), {"fill": lambda self, items: list(items), "size": lambda self: 7}))
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        box, other = client.call("Box"), client.call("Box")
        assert box.fill(other.size() for _ in range(2)) == [7, 7]
        with pytest.raises(packcall.BadArgument, match="Box.size would deadlock"):
            box.fill(box.size() for _ in range(2))


async def test_a_function_that_never_reads_leaves_the_link_fit_for_the_next_call(app, client):
    app.function("ignore")(lambda values: "done")
    for size in (1, 9 * MIB):
        assert await got(client.call("ignore", itertools.repeat(bytes(size)))) == "done"
        assert await got(client.call("total", iter([1, 2]))) == 3


async def test_a_source_may_wait_for_the_calls_own_results(client):
    todo = queue.SimpleQueue()
    todo.put(0)
    answers, results = await got(client.call("echo", iter(todo.get, None))), []
    while (answer := await step(answers)) is not None:
        results.append(answer)
        todo.put(answer + 1 if answer < 40 else None)
    assert results == list(range(41))


@pytest.mark.parametrize(("size", "most"), [(1, streams.MOST_ITEMS_AHEAD + 1), (4 * MIB, 6)])
async def test_an_endless_source_is_held_back_and_closed_when_the_function_returns(app, client, latch, size, most):
    made, closed = [], threading.Event()
    app.function("first")(lambda values: (len(next(values)), latch.hold())[0])

    def endless():
        try:
            while True:
                made.append(True)
                yield bytes(size)
        finally:
            closed.set()

    future = client.function("first").submit(endless())
    await latch.reached()
    await until(lambda: len(made) > 1)
    await asyncio.sleep(0.15)
    assert len(made) <= most
    latch.open()
    assert await finished(future) == size
    await until(closed.is_set)


async def test_what_is_sent_ahead_fits_a_small_budget(app, serve, connect):
    app.function("slowly")(lambda items: time.sleep(0.1) or sum(map(len, items)))
    client = connect(serve(max_inflight_bytes=8 * MIB).address, timeout=PATIENCE)
    assert await got(client.call("slowly", itertools.repeat(bytes(MIB), 30))) == 30 * MIB
    with pytest.raises(packcall.RemoteError, match="max-inflight-bytes"):
        await got(client.call("slowly", iter([bytes(9 * MIB)])))


def test_large_items_go_both_ways_at_once_under_tls(app, serve, link, tmp_path):
    app.function("same")(lambda items: items)
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    address, tls = serve(tls_cert=pem, tls_key=pem).address, packcall.TLS(authority.cert_pem.bytes())
    items = [os.urandom(size) for size in (1, 5 * MIB, 100_000, MIB) * 4]
    with packcall.connect(address, tls=tls, shared_memory=False, timeout=PATIENCE) as client:
        assert list(on_link(client, link).call("same", iter(items))) == items


def test_a_drain_lets_a_stream_finish(app, serve, status):
    def numbers():
        stopping.start()
        wait_until(lambda: status(server).state == "draining")
        yield from range(200)

    app.function("add_up")(lambda numbers: sum(numbers))
    server = serve(grace=PATIENCE)
    stopping = threading.Thread(target=server.stop)
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        assert status(server).state == "serving" and client.call("add_up", numbers()) == sum(range(200))
    stopping.join()


async def test_cancelling_closes_an_async_source_that_is_silent(client, seen):
    async def silent():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            closed.set()

    closed = threading.Event()
    future = client.function("note").submit(silent())
    await until(lambda: seen)
    future.cancel()
    await until(lambda: closed.is_set() and seen == [1, packcall.Cancelled])


async def test_a_source_that_raises_is_no_end(client, seen):
    def failing():
        yield 1
        while not seen:
            time.sleep(0.005)
        raise KeyError("unplugged")

    with pytest.raises(KeyError, match="unplugged") as raised:
        await got(client.call("note", failing()))
    assert not isinstance(raised.value, packcall.PackcallError)
    await until(lambda: seen == [1, packcall.Cancelled])


async def test_a_cut_link_is_no_end(client, server, connect, relay_to, seen):
    relay, silent = relay_to(server), queue.SimpleQueue()
    silent.put(1)
    future = connect(relay.address).function("note").submit(iter(silent.get, None))
    await until(lambda: seen)
    relay.cut()
    with pytest.raises(packcall.OutcomeUnknown):
        await finished(future)
    await until(lambda: seen == [1, packcall.Cancelled])
    silent.put(None)


async def test_a_silent_source_does_not_outlast_the_timeout(app, client, seen):
    begun, is_over = [], threading.Event()

    @app.function
    def read(values):
        begun.append(True)
        with pytest.raises((packcall.Cancelled, packcall.DeadlineExceeded)):
            next(values)
        seen.append(True)

    while not begun:  # On a loaded machine, it may expire before it starts.
        with pytest.raises(packcall.DeadlineExceeded):
            await got(client.function("read").options(timeout=0.1)(iter(is_over.wait, True)))
    await until(lambda: seen == begun)
    is_over.set()


async def test_an_item_that_is_wrong_or_cannot_travel_fails_a_call_that_ran(client):
    for items, text in (([1, "two"], r"expected int, got str.*\[1\]"), ([1, object()], r"cannot send.*stream\[1\]")):
        with pytest.raises(packcall.RemoteError, match=text):
            await got(client.call("total", iter(items)))


@pytest.mark.slow
async def test_a_reader_of_chunks_is_no_file(app, client):
    reader = pytest.importorskip("pandas").read_csv(io.StringIO("n\n1\n2\n3\n"), chunksize=2)
    pytest.importorskip("pyarrow")
    app.function("sums")(lambda frames: [frame["n"].sum() for frame in frames])
    assert await got(client.call("sums", reader)) == [3, 3]


async def test_what_cannot_take_a_stream_says_why(app, client):
    app.function("batched", batch=4)(lambda values: values)

    @app.function
    def wants_list(values: list[int]):
        pytest.fail("it ran")

    total, source = client.function("total"), itertools.count()
    for start, text in (
        (lambda: got(total.spawn(source)), "not those of a job"),
        (lambda: got(total.options(key="k")(source)), "a key"),
        (lambda: listed(total.map([source])), "map"),
        (lambda: got(total.timer()(source)), "timer"),
        (lambda: got(client.put(source)), "put"),
        (lambda: got(total(source, source)), "twice"),
        (lambda: got(total([[iter([1]), 1] for _ in range(20)] + [[1, range(1)]])), r"range at args\[0\]\[20\]\[1\]"),
        (lambda: got(total(io.BytesIO())), "BytesIO"),
        (lambda: got(client.call("batched", iter([1]))), "batched"),
        (lambda: got(client.call("wants_list", iter([1]))), "stream"),
    ):
        with pytest.raises((packcall.UnsupportedValue, packcall.BadArgument), match=text):
            await start()


@pytest.mark.parametrize("ahead", [0, 3, 16])
async def test_a_generator_runs_no_further_than_ahead(app, client, ahead):
    made = []
    app.function("tokens", ahead=ahead)(lambda: (made.append(number) or number for number in itertools.count(1)))
    tokens = await got(client.call("tokens"))
    for read in range(1, 21):
        assert await step(tokens) == read and len(made) <= read + ahead
    await until(lambda: len(made) >= 20 + ahead // 2)
    await asyncio.sleep(0.05)
    assert len(made) <= 20 + ahead
