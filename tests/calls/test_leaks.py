import contextlib
import gc
import itertools
import json
import secrets
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import packcall
from tests.calls.either import finished, got, listed, step, until
from tests.support import ROOT, wait_until


@pytest.fixture(params=["blocking", "asyncio"])
def run(request, serve_process):
    server = serve_process(ROOT / "tests/calls/served.py")

    def run_scenario(scenario, count):
        arguments = [scenario, request.param, server.address, str(server.pid), str(count)]
        command = [sys.executable, "-m", "tests.calls.leaks", *arguments]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
        assert (process.returncode, process.stderr) == (0, "")
        return json.loads(process.stdout)

    return run_scenario


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_refs_dropped_in_cycles_neither_hang_nor_leak(run, count):
    assert run("refs_in_cycles", count) == {"seen": count, "stored_bytes": 0}


@pytest.mark.slow
def test_with_the_collector_off_memory_and_threads_stay_flat_on_both_ends(run):
    growth = run("calls_without_collector", 1000)
    # One kind of call that kept its argument would take 2,000 MiB, or 250 threads.
    assert max(growth["client MiB"], growth["server MiB"]) < 100, growth
    assert max(growth["client threads"], growth["server threads"]) < 10, growth


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def abandon(client, latch, array):
    future = client.function("hold").submit(array)
    await latch.reached()
    future.cancel()


async def leave_early(client, latch, array):
    await step(await got(client.call("repeat", array)))


ENDINGS = {
    "submit fails": lambda client, latch, array: finished(client.function("fail").submit(array)),
    "async function fails": lambda client, latch, array: client.call("fail_async", array),
    "batch fails": lambda client, latch, array: client.call("fail_batch", array),
    "map fails": lambda client, latch, array: listed(client.function("fail").map([array] * 3)),
    "map cannot send": lambda client, latch, array: listed(client.function("fail").map([[array, range(1)]])),
    "map's source fails": lambda client, latch, array: listed(client.function("fail").map(array for n in [0] if 1 / n)),
    "callback fails": lambda client, latch, array: client.call("apply", lambda received: 1 / 0, array),
    "submitted callback fails": lambda client, latch, array: finished(
        client.function("apply").submit(lambda received: 1 / 0, array)
    ),
    "argument cannot be sent": lambda client, latch, array: client.call("fail", [array, range(1)]),
    "result cannot be sent": lambda client, latch, array: client.call("unsendable", array),
    "out does not fit": lambda client, latch, array: client.function("unsendable").options(out=array)(array),
    "timeout": lambda client, latch, array: client.function("hold").options(timeout=0.05)(array),
    "cancelled": abandon,
    "generator is left": leave_early,
}


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ENDINGS)
async def test_however_a_call_ends_no_cycle_keeps_its_tensors(app, client, latch, ending):
    arrays = []

    def watched(array):
        arrays.append(weakref.ref(array))
        return array

    def fail(array):
        raise ValueError(len(watched(array)))

    @app.function
    async def fail_async(array):
        fail(array)

    app.function(fail)
    app.function("fail_batch", batch=4)(fail)
    app.function("apply")(lambda callback, array: callback(watched(array)))
    app.function("unsendable")(lambda array: [watched(array), range(1)])
    app.function("hold")(lambda array: latch.hold(len(watched(array))))
    app.function("repeat")(lambda array: itertools.repeat(watched(array)))
    with contextlib.suppress(packcall.PackcallError, ZeroDivisionError):
        await got(ENDINGS[ending](client, latch, watched(np.zeros(200_000, np.uint8))))
    await until(lambda: all(array() is None for array in arrays))


def test_a_call_whose_threads_call_back_at_once_is_forgotten(app, server, monkeypatch):
    both, token = threading.Barrier(2), secrets.token_urlsafe

    def slow_token(size):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.3)
        return token(size)

    @app.function
    def fan_out(callback):
        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as threads:
            patch.setattr(secrets, "token_urlsafe", slow_token)
            return list(threads.map(callback, [1, 2]))

    with packcall.connect(server.address) as client:
        assert client.call("fan_out", lambda x: x) == [1, 2]
    wait_until(lambda: not server._host.dispatcher.resources.waiting_calls)
