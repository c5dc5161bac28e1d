import asyncio
import dataclasses
import inspect
import threading

import numpy as np
import pytest

import packcall
from packcall_server._server import host
from tests.calls.either import finished, got, listed, step, until, using
from tests.support import MIB


@pytest.fixture
def closed():
    return []


@pytest.fixture(autouse=True)
def counter_class(app, closed, latch):
    @app.object
    class Counter:
        """Counts."""

        limit = 10

        def __init__(self, count: int = 0):
            self.count = count
            self.hook = print

        def increment(self, by: int = 1) -> int:
            """Count up."""
            self.count += by
            return self.count

        async def peek(self):
            return self.count

        def hold(self, label=None):
            latch.hold(label)

        def itself(self):
            return self

        def ticks(self):
            while True:
                yield self.increment()

        @staticmethod
        def options():
            return "remote"

        @classmethod
        def starting_at(cls, count):
            return cls(count)

        @property
        def doubled(self):
            return 2 * self.count

        def _reset(self): ...

        def close(self):
            closed.append(self.count)

    return Counter


async def test_each_instance_keeps_its_state(client):
    first, second = await got(client.call("Counter")), await got(client.call("Counter", count=10))
    assert [await got(counter.increment()) for counter in (first, second, first)] == [1, 11, 2]
    assert await got(first.peek()) == 2
    assert await got((await got(first.starting_at(5))).increment()) == 6
    assert repr(first) == "<packcall.Proxy Counter>"


async def test_a_method_is_a_function_like_any_other(client):
    counter = await got(client.call("Counter"))
    assert await finished(counter.increment.options(timeout=60).submit(by=2)) == 2
    assert await got((await got(counter.increment.options(keep=True)())).fetch()) == 3
    assert await listed(counter.increment.map([1] * 300)) == list(range(4, 304))
    assert await got(counter.options()) == "remote"
    assert (str(inspect.signature(counter.increment)), counter.increment.__doc__) == (
        "(by: int = 1) -> int",
        "Count up.",
    )
    assert client.function("Counter").__doc__ == "Counts."
    with pytest.raises(packcall.BadArgument, match=r"Counter.increment\(by: int = 1\)"):
        await got(counter.increment("one"))


async def test_only_public_methods_are_reachable(client):
    counter = await got(client.call("Counter"))
    assert dir(counter) == ["close", "hold", "increment", "itself", "options", "peek", "starting_at", "ticks"]
    for name in ("count", "hook", "limit", "doubled", "_reset", "fetch"):
        assert not hasattr(counter, name)
    with pytest.raises(AttributeError, match="cannot set 'count'"):
        counter.count = 3


async def test_an_instance_stays_on_the_server_wherever_it_appears(app, client, counter_class):
    class Subclass(counter_class):
        def extra(self):
            return "extra"

    @app.object
    @dataclasses.dataclass
    class Record:
        secret: int

        def reveal(self):
            return self.secret

    @app.object
    class Table(dict):
        pass

    app.function("build")(
        lambda: {"nested": [(counter_class(1), Subclass())], "record": Record(7), "table": Table(a=1)}
    )
    app.function("stream")(lambda: iter([counter_class(2)]))
    app.function("give")(lambda callback: callback(counter_class(3)))
    result, given = await got(client.call("build")), []
    [(nested, subclass)] = result["nested"]
    await got(client.call("give", given.append))
    counters = [nested, await step(await got(client.call("stream"))), *given]
    assert [await got(counter.peek()) for counter in counters] == [1, 2, 3]
    assert [await got(subclass.extra()), await got(result["record"].reveal())] == ["extra", 7]
    assert await got(result["table"].get("a")) == 1


async def test_a_proxy_passes_as_its_instance(app, client, counter_class):
    @app.function
    def read(counters: list[counter_class]):
        return [counter.count for counter in counters]

    assert await got(client.call("read", [await got(client.call("Counter", 4))])) == [4]


async def test_a_constructor_that_raises_leaves_nothing(app, server, client, status):
    @app.object
    class Broken:
        def __init__(self):
            raise OSError("no weights")

    with pytest.raises(OSError, match="no weights"):
        await got(client.call("Broken"))
    assert status(server).leases == 0


async def test_calls_on_one_object_run_in_turn_and_other_objects_do_not_wait(server, client, status, latch):
    busy, other = await got(client.call("Counter")), await got(client.call("Counter"))
    alias = await got(busy.itself())
    futures = [busy.hold.submit()]
    await latch.reached()
    for count, method in enumerate([alias.increment, busy.peek, busy.increment], 1):
        futures.append(method.submit())
        await until(lambda count=count: status(server).queued_calls == count)
    assert await got(other.increment()) == 1
    latch.open()
    assert await asyncio.gather(*map(finished, futures)) == [None, 1, 1, 2]


async def test_a_generator_method_holds_the_turn_until_it_ends(server, client, status):
    counter = await got(client.call("Counter"))
    async with using(counter.ticks()) as ticks:
        assert await step(ticks) == 1
        future = counter.peek.submit()
        await until(lambda: status(server).queued_calls == 1)
    assert await finished(future) >= 1


@pytest.mark.parametrize("shared_memory", [False, True])
async def test_returning_a_buffer_is_safe(app, server, connect, shared_memory):
    @app.object
    class Canvas:
        def __init__(self):
            self.buffer = np.empty(6 * MIB, np.uint8)

        def paint(self, color):
            self.buffer[:] = color
            return self.buffer

    client = connect(server.address, shared_memory=shared_memory)
    paint = (await got(client.call("Canvas"))).paint
    kept = await got(paint.options(keep=True)(0))
    painted = await asyncio.gather(*(finished(paint.submit(color)) for color in (1, 2, 3, 4)))
    painted = [await got(kept.fetch()), *painted, *await listed(paint.map([5, 6, 7]))]
    assert [(array.min(), array.max()) for array in painted] == [(color, color) for color in range(8)]


async def test_close_runs_once_when_the_last_ref_goes(server, client, closed, status):
    counter = await got(client.call("Counter", 1))
    alias, stored = await got(counter.itself()), await got(client.put({"inside": counter}))
    await got(counter.close())
    await got(counter.close())
    with pytest.raises(packcall.StaleRef):
        await got(counter.increment())
    assert await got(alias.increment()) == 2
    await got(packcall.release(alias))
    assert await got((await got(stored.fetch()))["inside"].increment()) == 3
    assert not closed
    await got(stored.release())
    await until(lambda: closed)
    server.stop()
    assert closed == [3]


async def test_every_way_of_letting_go_closes(serve, connect, closed):
    server = serve()
    client, other = connect(server.address), connect(server.address)
    async with using(client.call("Counter", 1)):
        pass
    await until(lambda: closed == [1])
    await got(client.call("Counter", 2))
    await until(lambda: closed == [1, 2])
    held = [await got(client.call("Counter", 3)), await got(other.call("Counter", 4))]
    await got(client.close())
    await until(lambda: closed == [1, 2, 3])
    server.stop()
    assert closed == [1, 2, 3, 4] and held


async def test_close_waits_for_a_running_method(client, closed, latch):
    counter = await got(client.call("Counter"))
    future = counter.hold.submit()
    await latch.reached()
    await got(counter.close())
    await got((await got(client.call("Counter", 5))).close())
    await until(lambda: closed == [5])
    latch.open()
    await finished(future)
    await until(lambda: closed == [5, 0])


async def test_an_instance_that_two_clients_share_closes_once(app, server, connect, counter_class, closed):
    shared = counter_class()
    app.function("shared")(lambda: shared)
    first, second = [await got(connect(server.address).call("shared")) for _ in range(2)]
    await got(first.close())
    assert await got(second.increment()) == 1 and not closed
    await got(second.close())
    await got((await got(connect(server.address).call("shared"))).close())
    server.stop()
    assert closed == [1]


async def test_close_may_be_async_and_may_raise(app, client, caplog):
    @app.object
    class Connection:
        async def close(self):
            await asyncio.sleep(0)
            raise OSError("already gone")

    await got((await got(client.call("Connection"))).close())
    await until(lambda: "already gone" in caplog.text)
    assert "Connection.close raised" in caplog.text


async def test_a_bound_method_keeps_its_object_open(app, client, counter_class, closed):
    app.function("incrementer")(lambda: counter_class().increment)
    increment = await got(client.call("incrementer"))
    assert await got(increment(2)) == 2 and not closed
    await got(increment.release())
    await until(lambda: closed == [2])


async def test_an_object_that_nobody_gets_is_closed_all_the_same(app, client, counter_class, closed):
    app.function("unsendable")(lambda: [counter_class(1), range(1), counter_class(2)])

    @app.function
    def mistyped() -> int:
        return counter_class(3)

    for name in ("unsendable", "mistyped"):
        with pytest.raises(packcall.RemoteError):
            await got(client.call(name))
    await got(client.function("Counter").timer(repeat=2)(4))
    await until(lambda: len(closed) >= 6)
    assert sorted(closed) == [1, 2, 3, 4, 4, 4]


@pytest.mark.parametrize(("grace", "is_enough"), [(60, True), (0, False)])
def test_at_shutdown_objects_get_the_grace_to_close(app, serve, monkeypatch, caplog, grace, is_enough):
    monkeypatch.setattr(host, "_LEAST_CLOSE_SECONDS", 0.01)
    ended, may_end = [], threading.Event()

    @app.object
    class Journal:
        def close(self):
            may_end.wait(0.3 if is_enough else 60)
            ended.append(self)

    server = serve(grace=grace)
    with packcall.connect(server.address) as client:
        journal = client.call("Journal")
        server.stop()
    assert (bool(ended), "1 object(s) not closed" in caplog.text) == (is_enough, not is_enough), journal
    may_end.set()
