"""No context of one call reaches another, and a generator keeps its own."""

import asyncio
import contextvars
import decimal
import functools
import gzip
import io
import tempfile
import threading

import numpy as np
import pytest

import packcall
from tests.calls.either import got, listed, step

user = contextvars.ContextVar("user", default="nobody")


def swap_user(name):
    before = user.get()
    user.set(name)
    return before


async def swap_user_later(name):
    await asyncio.sleep(0)
    return swap_user(name)


def behind_a_decorator(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@pytest.mark.parametrize("policy", [{}, {"concurrency": 1}], ids=["shared", "pinned"])
async def test_neither_calls_nor_the_items_of_a_map_share_a_context(app, client, policy):
    for number, function in enumerate([swap_user, swap_user_later, behind_a_decorator(swap_user_later)]):
        app.function(f"swap{number}", **policy)(function)
        swap = client.function(f"swap{number}")
        assert [await got(swap(name)) for name in "abc"] == ["nobody"] * 3
        assert await listed(swap.map("x" * 50)) == ["nobody"] * 50


async def test_only_a_pinned_thread_keeps_what_libraries_call_a_threads_settings(app, client):
    local = threading.local()

    def swap_settings():
        before = decimal.getcontext().prec, np.geterr()["divide"], getattr(local, "is_set", False)
        decimal.getcontext().prec = 50
        np.seterr(divide="raise")
        local.is_set = True
        return before

    app.function("pinned", concurrency=1)(swap_settings)
    app.function("shared")(swap_settings)
    assert [await got(client.call("pinned")) for _ in range(2)] == [(28, "warn", False), (50, "raise", True)]
    assert [(await got(client.call("shared")))[0] for _ in range(3)] == [28] * 3


def test_async_functions_start_from_the_context_that_started_the_server(app, serve):
    @app.function
    async def swap():
        before = user.get(), decimal.getcontext().prec
        user.set("a caller")
        decimal.getcontext().prec = 9
        return before

    def start():
        user.set("the module")
        decimal.setcontext(decimal.Context(prec=40))
        return serve()

    with packcall.connect(contextvars.Context().run(start).address) as client:
        assert [client.call("swap") for _ in range(2)] == [("the module", 40)] * 2


@pytest.mark.parametrize("is_left_early", [False, True])
async def test_a_decorated_async_generator_keeps_one_task_and_the_decorators_context(app, client, is_left_early):
    tasks, closed = set(), asyncio.Event()
    loop = asyncio.get_running_loop()

    async def names():
        token = user.set(user.get() + "!")
        try:
            for _ in range(100 if is_left_early else 3):
                tasks.add(asyncio.current_task())
                yield user.get()
        finally:
            tasks.add(asyncio.current_task())
            user.reset(token)  # Raises in any other context.
            loop.call_soon_threadsafe(closed.set)

    @app.function
    def decorated(name):
        user.set(name)
        return names()

    items = await got(client.call("decorated", "ann"))
    if is_left_early:
        assert await step(items) == "ann!"
        items.close()
    else:
        assert await listed(items) == ["ann!"] * 3
    await asyncio.wait_for(closed.wait(), 30)
    assert len(tasks) == 1


async def test_a_file_is_not_taken_for_a_generator(app, client):
    makers = [io.BytesIO, io.StringIO, tempfile.TemporaryFile, lambda: gzip.GzipFile(fileobj=io.BytesIO(), mode="w")]
    app.function("make")(lambda number: makers[number]())
    for number in range(len(makers)):
        with pytest.raises(packcall.RemoteError, match=r"file object .* getvalue\(\) or read\(\), or `yield from`"):
            await got(client.call("make", number))

    app.function("lines")(lambda file: (yield from file))
    app.function("text")(lambda: io.StringIO("a\nb\n"))
    kept = await got(client.function("text").options(keep=True)())
    assert await listed(await got(client.call("lines", kept))) == ["a\n", "b\n"]
