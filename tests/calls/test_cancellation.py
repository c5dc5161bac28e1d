import asyncio
import concurrent.futures
import signal
import subprocess
import sys

import pytest

import packcall
from packcall_server import current_call
from tests.calls.either import PATIENCE, finished, got, until
from tests.support import wait_until


def test_outside_a_call_nothing_is_cancelled():
    assert (current_call().cancelled, current_call().time_left) == (False, None)


async def test_a_function_sees_its_time_left(app, server, connect):
    @app.function
    def plain():
        return current_call().time_left, current_call().cancelled

    @app.function
    async def asynchronous():
        return await asyncio.to_thread(plain)

    for name in ("plain", "asynchronous"):
        assert await got(connect(server.address).call(name)) == (None, False)
        function = connect(server.address, timeout=1000).function(name)
        assert 900 < (await got(function()))[0] <= 1000
        assert 100 < (await got(function.options(timeout=200)()))[0] <= 200
        for endless in (None, float("inf")):
            assert (await got(function.options(timeout=endless)()))[0] is None


async def test_a_deadline_reaches_the_function(app, client, latch):
    app.function("hold")(latch.hold)
    while not latch.arrived:  # On a loaded machine, it may expire before it starts.
        with pytest.raises(packcall.DeadlineExceeded):
            await got(client.function("hold").options(timeout=0.1)())
    await until(lambda: latch.cancelled)


async def test_a_deadline_holds_against_a_function_that_ignores_it(app, client, latch):
    app.function("hold")(latch.hold_regardless)
    with pytest.raises(TimeoutError):
        await finished(client.function("hold").options(timeout=0.05).submit())


async def test_a_timeout_that_has_passed_runs_nothing(app, client):
    runs = []
    app.function("record")(runs.append)
    for timeout in (0, -1):
        with pytest.raises(packcall.DeadlineExceeded):
            await got(client.function("record").options(timeout=timeout)("late"))
    await got(client.call("record", "in time"))
    assert runs == ["in time"]


async def test_cancelling_a_future_reaches_that_call_alone(app, client, latch):
    app.function("hold")(latch.hold)
    dropped, kept = (client.function("hold").submit(label) for label in ("dropped", "kept"))
    await latch.reached(2)
    assert dropped.cancel()
    await until(lambda: latch.cancelled)
    latch.open()
    await finished(kept)
    assert latch.cancelled == ["dropped"] and dropped.cancelled()


async def test_an_async_function_is_cancelled_where_it_waits(app, client):
    events = []

    @app.function
    async def sleep():
        events.append("started")
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            events.append(current_call().cancelled)
            raise

    future = client.function("sleep").submit()
    await until(lambda: events)
    future.cancel()
    await until(lambda: events == ["started", True])


async def test_task_cancellation_reaches_the_function(app, aio_client, latch):
    app.function("hold")(latch.hold)
    task = asyncio.create_task(aio_client.call("hold"))
    await latch.reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: latch.cancelled)


def test_a_cancelled_future_counts_as_done_for_wait(app, server, latch):
    app.function("hold")(latch.hold)
    with packcall.connect(server.address) as client:
        futures = [client.function("hold").submit() for _ in range(3)]
        futures[0].cancel()
        wait_until(lambda: latch.arrived)
        for future in futures:
            future.cancel()
        assert not concurrent.futures.wait(futures, PATIENCE).not_done


async def test_closing_the_client_cancels_its_calls(app, client, latch):
    app.function("hold")(latch.hold)
    future = client.function("hold").submit()
    await latch.reached()
    await got(client.close())
    with pytest.raises(packcall.Cancelled):
        await finished(future)
    await until(lambda: latch.cancelled)


@pytest.mark.parametrize("queue", ["thread", "slot", "turn"])
async def test_a_call_that_expired_or_was_cancelled_in_a_queue_never_starts(app, serve, connect, status, latch, queue):
    app.function("hold", concurrency=1 if queue == "slot" else None)(latch.hold_regardless)

    @app.object
    class Holder:
        def hold(self, label):
            latch.hold_regardless(label)

    server = serve(threads=1 if queue == "thread" else 8)
    client = connect(server.address)
    hold = (await got(client.call("Holder"))).hold if queue == "turn" else client.function("hold")
    first = hold.submit("first")
    await latch.reached()
    cancelled = hold.submit("cancelled")
    await until(lambda: status(server).queued_calls == 1)
    expired = hold.options(timeout=1000).submit("expired")
    await until(lambda: status(server).queued_calls == 2)
    cancelled.cancel()
    (call,) = [call for call in server._host.dispatcher.calls.copy() if call.deadline]
    call.deadline -= 1000  # A short timeout could pass before the call had reached the queue.
    with pytest.raises(packcall.DeadlineExceeded):
        await finished(expired)
    await until(lambda: status(server).queued_calls == 0)
    latch.open()
    await finished(first)
    await got(hold("last"))
    assert latch.arrived == ["first", "last"]


INTERRUPTED = """
import asyncio, sys, packcall

async def main():
    async with packcall.aio.connect(sys.argv[1]) as client:
        await client.call("hold", "asyncio")

client = packcall.connect(sys.argv[1])
for wait in (
    lambda: client.call("hold", "call"),
    lambda: next(client.call("stream", "generator")),
    lambda: next(client.function("hold").map(["map"])),
    lambda: asyncio.run(main()),
):
    try:
        wait()
    except KeyboardInterrupt:
        print(client.call("echo", "usable"), flush=True)
        input()
"""


def test_ctrl_c_reaches_the_function_and_leaves_the_client_usable(app, server, latch):
    app.function("hold")(latch.hold)
    app.function("echo")(lambda value: value)

    @app.function
    def stream(label):
        yield latch.hold(label)

    command = [sys.executable, "-c", INTERRUPTED, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        try:
            for label in ("call", "generator", "map", "asyncio"):
                wait_until(lambda label=label: label in latch.arrived, 60)
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "usable\n"
                wait_until(lambda label=label: label in latch.cancelled)
                process.stdin.write("\n")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_a_refusal_that_comes_after_the_function_began_does_not_say_that_it_did_not_run(app, server, latch):
    app.function("hold")(lambda: latch.hold())
    with packcall.connect(server.address) as client:
        future = client.function("hold").submit()
        wait_until(lambda: client.status().running_calls == 1)
        (call,) = server._host.dispatcher.calls
        call.abort(packcall.Unavailable("decided while its arguments were arriving"))
        error = future.exception(PATIENCE)
    assert (type(error), error.ran) == (packcall.Cancelled, None)


def test_a_call_that_still_waits_when_the_grace_ends_may_go_elsewhere(app, server, latch):
    app.function("hold", concurrency=1)(lambda: latch.hold())
    with packcall.connect(server.address) as client:
        running = client.function("hold").submit()
        wait_until(lambda: client.status().running_calls == 1)
        waiting = client.function("hold").submit()
        wait_until(lambda: client.status().queued_calls == 1)
        server.stop(0)
        errors = [future.exception(PATIENCE) for future in (running, waiting)]
    assert [(type(each), each.ran) for each in errors] == [(packcall.Cancelled, None), (packcall.Unavailable, False)]
