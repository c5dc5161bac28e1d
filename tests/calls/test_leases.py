import asyncio
import concurrent.futures
import contextlib
import gc
import subprocess
import sys
import time

import grpc
import numpy as np
import psutil
import pytest

import packcall
from packcall._cluster.lease import Lease
from tests.calls.either import PATIENCE, finished, got, listed, on_link, step, until
from tests.support import MIB, ROOT, wait_until

SERVED = ROOT / "tests/calls/served.py"


@pytest.fixture
def lives(app):
    """Serve the class `Thing`, and return what has happened to its instances."""
    events = []

    @app.object
    class Thing:
        def __init__(self):
            events.append("built")

        def close(self):
            events.append("closed")

    app.function("thing_and")(lambda size: [Thing(), np.zeros(size, np.uint8)])
    app.function("unsendable")(lambda: [Thing(), range(1)])
    app.function("things")(lambda: iter(Thing, None))
    return events


async def test_a_client_that_uses_no_refs_opens_no_lease(app, server, client, status):
    app.function("each")(lambda callback: map(callback, [1, 2]))
    assert await listed(await got(client.call("each", repr))) == ["1", "2"]
    with pytest.raises(packcall.RemoteError):
        await listed(await got(client.call("each", len)))
    assert status(server).leases == 0
    ref = await got(client.put(1))
    assert status(server).leases == 1 and ref


async def test_closing_a_client_frees_its_refs_and_no_others(server, connect, status):
    leaving, staying = connect(server.address), connect(server.address)
    refs = [await got(client.put(np.zeros(1000, np.uint8))) for client in (leaving, leaving, staying)]
    await got(leaving.close())
    now = status(server)
    assert (now.leases, now.refs, now.stored_bytes) == (1, 1, 1000) and len(await got(refs[2].fetch())) == 1000


def test_a_ref_keeps_its_dropped_client_open_and_then_lets_it_go(server, status):
    ref = packcall.connect(server.address).put("held")
    gc.collect()
    assert ref.fetch() == "held"
    del ref
    wait_until(lambda: status(server).leases == 0)


@pytest.mark.slow
def test_idle_clients_keep_their_refs_on_a_saturated_server(app, serve, status, latch):
    app.function("hold")(latch.hold)
    server = serve(lease_seconds=1, threads=1, max_queued_calls=1)
    with packcall.connect(server.address) as idle, packcall.connect(server.address) as busy:
        blocked_loop = asyncio.new_event_loop()
        idle_async = packcall.aio.connect(server.address)
        refs = idle.put(1), blocked_loop.run_until_complete(idle_async.put(2))
        futures = [busy.function("hold").submit() for _ in range(2)]
        wait_until(lambda: (status(server).running_calls, status(server).queued_calls) == (1, 1))
        with pytest.raises(packcall.Unavailable, match="busy"):
            busy.call("hold")
        time.sleep(1.6)
        latch.open()
        concurrent.futures.wait(futures)
        assert (refs[0].fetch(), blocked_loop.run_until_complete(refs[1].fetch())) == (1, 2)
        blocked_loop.run_until_complete(idle_async.close())
        blocked_loop.close()


async def test_refs_survive_a_dropped_connection_and_its_calls_do_not(app, server, connect, relay_to, latch, link):
    app.function("hold")(latch.hold)
    relay = relay_to(server)
    client = await on_link(connect(relay.address), link)
    ref, future = await got(client.put("kept")), client.function("hold").submit()
    await latch.reached()
    relay.cut()
    with pytest.raises(packcall.OutcomeUnknown):
        await finished(future)
    await until(lambda: latch.cancelled)
    value = None
    while value is None:
        # The client may have yet to find that its idle links were cut too.
        with contextlib.suppress(packcall.Unavailable, packcall.OutcomeUnknown):
            value = await got(ref.fetch())
    assert value == "kept" and len(latch.arrived) == 1


async def test_refs_in_a_result_that_cannot_be_sent_or_received_are_freed(server, client, status, lives):
    with pytest.raises(packcall.RemoteError, match="cannot send range"):
        await got(client.call("unsendable"))
    with pytest.raises(packcall.RemoteError, match="out="):
        await got(client.function("thing_and").options(out=np.empty(1))(1))
    await until(lambda: lives.count("closed") == 2 and not status(server).refs)


async def test_refs_in_the_result_of_a_cancelled_call_are_freed(app, server, client, status, latch):
    closed = []

    @app.object
    class Slow:
        def __init__(self):
            latch.hold()

        def close(self):
            closed.append(True)

    future = client.function("Slow").submit()
    await latch.reached()
    future.cancel()
    await until(lambda: closed and not status(server).refs)


@pytest.mark.parametrize("earlier_refs", [0, 1])
async def test_refs_in_a_result_that_was_cut_off_are_freed(serve, connect, status, relay_to, lives, earlier_refs, link):
    server = serve(lease_seconds=1000)
    relay = relay_to(server)
    client = await on_link(connect(relay.address, shared_memory=False), link)
    held = [await got(client.put(1)) for _ in range(earlier_refs)]
    relay.down.hold_after(MIB)
    future = client.function("thing_and").submit(2 * MIB)
    await until(relay.down.is_held)
    relay.cut()
    with pytest.raises(packcall.OutcomeUnknown):
        await finished(future)
    await until(lambda: lives == ["built", "closed"])
    assert status(server).refs == len(held) and relay.carried[link] >= MIB


async def test_refs_in_items_that_were_never_read_are_freed(server, client, status, lives):
    things = await got(client.call("things"))
    held = [await step(things), await step(things)]
    await until(lambda: len(lives) > 10)
    things.close()
    await until(lambda: lives.count("built") - lives.count("closed") == len(held) == status(server).refs)


DOOMED = """
import sys, numpy as np, packcall
ref = packcall.connect(sys.argv[1]).put(np.broadcast_to(np.ones(1 << 20, np.uint8), (256, 1 << 20)))
print("stored", flush=True)
input()
"""


@pytest.mark.slow
def test_a_killed_clients_memory_is_freed_when_its_lease_ends(serve_process, status):
    server = serve_process(SERVED, "--lease-seconds", 2)
    memory = psutil.Process(server.pid).memory_info
    command = [sys.executable, "-c", DOOMED, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as doomed:
        try:
            assert doomed.stdout.readline() == "stored\n"
            assert status(server).stored_bytes == 256 * MIB
            while_held = memory().rss
        finally:
            doomed.kill()
    wait_until(lambda: status(server).leases == 0)
    assert (status(server).refs, status(server).stored_bytes) == (0, 0)
    wait_until(lambda: memory().rss < while_held - 240 * MIB)


def test_ids_appear_in_no_status_log_error_or_header(serve_process):
    server, headers = serve_process(SERVED, "--log-level", "debug"), []

    class Recorder(grpc.GenericRpcHandler):
        """A proxy that sees what any other would."""

        def service(self, details):
            headers.append(details.invocation_metadata)
            forward = upstream.stream_stream(details.method)
            return grpc.stream_stream_rpc_method_handler(lambda requests, context: forward(requests))

    with grpc.insecure_channel(server.address) as upstream:
        proxy = grpc.server(concurrent.futures.ThreadPoolExecutor(16), [Recorder()])
        address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        with packcall.connect(address, timeout=PATIENCE) as client:
            ref, box = client.put(1), client.call("Box")
            assert box.get() is None
            shown = [repr(ref), repr(box), repr(client.status()), repr(client.info())]
            for attempt in (lambda: client.call("fail", ref), lambda: ref.release() or client.call("echo", ref)):
                with pytest.raises(packcall.PackcallError) as caught:
                    attempt()
                shown.append(str(caught.value) + getattr(caught.value, "traceback", ""))
        proxy.stop(0)
    server.stop()
    everything = "".join([*shown, repr(headers), server.log])
    assert "packcall-route" in everything
    for secret in (ref._handle.id, box._handle.id, ref._handle.replica.lease.id):
        assert len(secret) >= 20 and secret not in everything


@pytest.mark.one_link
async def test_a_server_that_is_behind_gets_one_release_at_a_time():
    lease, asked, answers = Lease("replica"), [], asyncio.Event()
    lease.note_ref()

    async def ask(method, request, response_class, timeout):
        asked.append((method, *getattr(request, "refs", ())))
        await answers.wait()
        raise packcall.StaleRef("gone")

    async def tick(ref):
        lease.drop(ref)
        lease.maintain(ask)
        await asyncio.sleep(0.001)

    for ref in "abc":
        await tick(ref)
    assert asked == [("Release", "a")]
    await asyncio.sleep(0.05)
    answers.set()
    answered_at = time.monotonic()
    lease.drop("d")
    while len(asked) < 2:
        lease.maintain(ask)
        await asyncio.sleep(0.001)
    assert asked[1:] == [("Release", "b", "c", "d")]
    assert time.monotonic() - answered_at > 0.15  # And only after a pause, which follows how slow the first was.
