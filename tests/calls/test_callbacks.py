"""Functions as values: closures that stay on the server, and callbacks that stay on the client."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Mapping

import numpy as np
import pytest

import packcall
from tests.calls.either import PATIENCE, as_callback, finished, got, listed, until
from tests.support import MIB


@pytest.fixture(autouse=True)
def functions(app):
    app.function("echo")(lambda value: value)

    @app.function
    def apply(function: Callable, *args, **kwargs):
        return function(*args, **kwargs)

    @app.function
    async def apply_async(function, *args, **kwargs):
        return await function(*args, **kwargs)


@pytest.fixture(params=["apply", "apply_async"])
def apply(request, client):
    return client.function(request.param).options(timeout=PATIENCE)


async def test_a_returned_closure_is_a_callable_ref(app, server, client, status):
    @app.function
    def adder(amount):
        def add(x: int) -> int:
            """Add the amount."""
            return x + amount

        async def count(stop):
            for number in range(amount, stop):
                yield number

        return {"add": add, "count": count}

    closures = await got(client.call("adder", 3))
    add = closures["add"]
    assert [await got(add(1)), await finished(add.options(timeout=60).submit(x=2))] == [4, 5]
    assert await listed(add.map([3, 4])) == [6, 7]
    assert await listed(await got(closures["count"](5))) == [3, 4]
    assert await got(client.call("apply", add, 5)) == 8
    assert (str(inspect.signature(add)), add.__doc__) == ("(x: int) -> int", "Add the amount.")
    with pytest.raises(packcall.BadArgument, match="expected int"):
        await got(add("1"))
    await got(add.release())
    assert status(server).refs == 1
    with pytest.raises(packcall.StaleRef):
        await got(add(1))


async def test_a_callback_takes_and_returns_any_values(apply):
    def callback(array, *, name, self):
        return {"negated": -array, "keywords": (name, self)}

    array = np.arange(3 * MIB, dtype=np.int32)
    result = await got(apply(callback, array, name=None, self=[1.5]))
    assert np.array_equal(result["negated"], -array) and result["keywords"] == (None, [1.5])


async def test_a_callback_may_be_async_or_a_remote_function(client, apply):
    async def double(x):
        await asyncio.sleep(0)
        return 2 * x

    assert await got(apply(double, 2)) == 4 == await finished(apply.submit(double, 2))
    assert await got(apply(client.function("echo"), 3)) == 3


async def test_a_callback_may_return_refs_and_callbacks(app, client):
    app.function("twice")(lambda first: first()["next"](1) + first()["stored"])
    ref = await got(client.put(10))
    assert await got(client.call("twice", lambda: {"next": lambda x: x + 1, "stored": ref})) == 12


class Broken(Mapping):
    __getitem__, __len__ = None, lambda self: 1

    def __iter__(self):
        raise OSError("disk gone")


async def cancelled():
    raise asyncio.CancelledError


async def test_the_function_gets_the_callbacks_exception(app, client, apply):
    @app.function
    def catch(callback):
        try:
            callback()
        except KeyError as error:
            return error.kind, error.message

    assert await got(client.call("catch", lambda: {}["k"])) == ("KeyError", "'k'")
    for callback, kind in [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: next(iter([])), "StopIteration"),
        (lambda: range(1), "UnsupportedValue"),
        (lambda: Broken(), "OSError"),
        (cancelled, "CancelledError"),
    ]:
        for call in (apply, lambda callback: finished(apply.submit(callback))):
            with pytest.raises(packcall.RemoteError) as caught:
                await got(call(callback))
            assert caught.value.kind == kind
    assert await got(apply(lambda: "still usable")) == "still usable"


async def test_arguments_that_cannot_be_sent_fail_in_the_function(app, client):
    app.function("give_range")(lambda callback: callback(range(1)))
    with pytest.raises(packcall.RemoteError, match=r"UnsupportedValue: cannot send range at args\[0\]"):
        await got(client.call("give_range", print))


async def test_many_threads_may_call_back_at_once(app, client):
    @app.function
    def fan_out(callback):
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            results = threads.map(callback, [np.full(MIB // 2, number, np.int32) for number in range(8)])
            return [(result.min(), result.max()) for result in results]

    assert await got(client.call("fan_out", lambda array: array + 1)) == [(n, n) for n in range(1, 9)]


async def test_a_generator_may_call_back(app, client):
    app.function("each")(lambda function, items: map(function, items))
    assert await listed(await got(client.call("each", str.upper, ["a", "b"]))) == ["A", "B"]


async def test_a_callback_fails_at_once_after_its_call(app, client):
    stored, runs = [], []
    app.function("store")(stored.append)
    app.function("use")(lambda: stored[0]("late"))
    await got(client.call("store", runs.append))
    with pytest.raises(packcall.RemoteError, match="callback's call has ended"):
        await got(client.call("use"))
    assert not runs


async def test_a_function_that_waits_for_a_callback_is_woken_by_cancellation(app, client, latch):
    errors = []

    @app.function
    def wait_for(callback):
        for _ in range(2):
            try:
                callback()
            except packcall.Cancelled as error:
                errors.append(type(error))

    async def never():
        await asyncio.to_thread(latch.hold)

    future = client.function("wait_for").submit(never)
    await latch.reached()
    future.cancel()
    await until(lambda: len(errors) == 2)


async def test_eight_clients_call_back_into_two_threads(serve, connect):
    address, everyone = serve(threads=2).address, threading.Barrier(8)

    async def one(client, number):
        async def descend(depth):
            if depth == 2 and isinstance(client, packcall.aio.Client):
                await asyncio.get_running_loop().run_in_executor(waiting_room, everyone.wait, PATIENCE)
            elif depth == 2:
                everyone.wait(PATIENCE)
            return await got(client.call("apply", callback, depth - 1) if depth else client.call("echo", number))

        callback = as_callback(client, descend)
        return await finished(client.function("apply").submit(callback, 2))

    with concurrent.futures.ThreadPoolExecutor(8) as waiting_room:
        assert await asyncio.gather(*(one(connect(address), number) for number in range(8))) == list(range(8))


@pytest.fixture
def box_class(app):
    @app.object
    class Box:
        def visit(self, callback):
            return callback()

        def read(self):
            return "read"

    return Box


def trying(client, function, *arguments):
    """A callback that makes one call, and returns its result or the text of its refusal."""

    async def callback():
        try:
            return await got(function.options(timeout=PATIENCE)(*arguments))
        except packcall.BadArgument as error:
            return str(error)

    return as_callback(client, callback)


@pytest.mark.usefixtures("box_class")
async def test_reentering_an_object_that_waits_for_the_callback_fails_at_once(client):
    box, other = await got(client.call("Box")), await got(client.call("Box"))
    assert "Box.read would deadlock" in await got(box.visit(trying(client, box.read)))
    assert "Box.read would deadlock" in await finished(box.visit.submit(trying(client, box.read)))
    assert "would deadlock" in await got(box.visit(trying(client, other.visit, trying(client, box.read))))
    assert await got(box.visit(trying(client, other.read))) == "read" == await got(box.read())


@pytest.mark.parametrize("policy", [{"concurrency": 1}, {"concurrency": 2}, {"batch": 4}], ids=str)
async def test_reentering_a_function_with_no_slot_left_fails_at_once(app, client, policy):
    app.function("visit", **policy)(lambda callback: callback())
    visit, callback = client.function("visit"), lambda: "reached"
    for _ in range(policy.get("concurrency", 1) - 1):
        callback = trying(client, visit, callback)
    assert await got(visit(callback)) == "reached"
    assert "visit would deadlock" in await got(visit(trying(client, visit, callback)))


@pytest.mark.usefixtures("box_class")
def test_two_callbacks_that_want_each_others_object_do_not_deadlock(server):
    both_inside = threading.Barrier(2)

    def visit(box, other):
        return box.visit.submit(lambda: (both_inside.wait(PATIENCE), trying(client, other.read)())[1])

    with packcall.connect(server.address) as client:
        first, second = client.call("Box"), client.call("Box")
        refusal, success = sorted(future.result() for future in [visit(first, second), visit(second, first)])
    assert "would deadlock" in refusal and success == "read"
