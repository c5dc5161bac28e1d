import asyncio
import queue
import socket
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import packcall
from packcall.v1.exchange_pb2 import ExchangeResponse
from tests.calls.either import PATIENCE, finished, got, listed, until
from tests.support import MIB, ROOT, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory is for Linux")


def mappings(pid="self"):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/memfd:packcall" in line]


def inodes():
    return {line.split()[4] for line in mappings()}


def unreachable(connection, address):
    raise ConnectionRefusedError


@pytest.mark.parametrize("obstacle", [None, "the client declines", "the server declines", "another host"])
async def test_bulk_bytes_leave_the_stream_where_they_can_and_results_are_the_same(
    app, serve, connect, relay_to, monkeypatch, obstacle
):
    @app.function
    def everywhere(value, callback):
        yield callback(value)

    relay = relay_to(serve(shared_memory=obstacle != "the server declines"))
    client = connect(relay.address, shared_memory=obstacle != "the client declines")
    if obstacle == "another host":
        real = socket.socket.connect
        monkeypatch.setattr(
            socket.socket, "connect", lambda s, to: (unreachable if s.family == socket.AF_UNIX else real)(s, to)
        )
    noise = np.random.default_rng(0).integers(0, 256, 5 * MIB + 3, np.uint8)
    value = [noise, noise[:MIB].reshape(1024, -1).T, "é" * 100_000, *noise[: 100 * 2048].reshape(100, -1)]
    [result] = await listed(await got(client.call("everywhere", value, lambda value: value)))
    assert all(np.array_equal(sent, received) for sent, received in zip(value, result, strict=True))
    passed = relay.up.passed, relay.down.passed
    assert min(passed) > 12 * MIB if obstacle else max(passed) < MIB


async def test_one_mapping_serves_all_of_a_clients_calls_and_goes_with_it(app, server, connect):
    app.function("echo")(lambda value: value)
    earlier, client = inodes(), connect(server.address)
    arrays = [np.full(5 * MIB, number, np.uint8) for number in range(12)]
    results = await asyncio.gather(*(finished(client.function("echo").submit(array)) for array in arrays))
    assert all(map(np.array_equal, arrays, results))
    [inode] = inodes() - earlier
    spans = [line.split()[0].split("-") for line in mappings() if line.split()[4] == inode]
    assert not any(int(begin, 16) <= result.ctypes.data < int(end, 16) for begin, end in spans for result in results)
    assert all(int(end, 16) - int(begin, 16) < 100 * MIB for begin, end in spans)
    other = connect(server.address)
    await got(other.call("echo", arrays[0]))
    assert len(inodes() - earlier) == 2
    await got(client.close())
    await until(lambda: inode not in inodes())


async def test_cancelled_transfers_spoil_no_other_and_lose_no_slot(app, server, connect, relay_to):
    app.function("echo")(lambda value: value)
    relay = relay_to(server)
    echo, array = connect(relay.address).function("echo"), np.full(26 * MIB, 1, np.uint8)
    for reports_before_cancelling in [1, 5] * 5:
        reports = iter(range(reports_before_cancelling - 1, -1, -1))
        with pytest.raises(ZeroDivisionError):
            await got(echo.options(progress=lambda done, total, reports=reports: 1 / next(reports))(array))
        assert (await got(echo(np.full(MIB, 2, np.uint8))) == 2).all()
    before = relay.up.passed + relay.down.passed
    await got(echo(array))
    assert relay.up.passed + relay.down.passed - before < len(array)


def handshake(offer, ticket):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect("\0" + offer.socket)
        connection.sendall(ticket.encode())
        return socket.recv_fds(connection, 256, 1)[1]


def test_only_an_authenticated_stream_gets_a_mapping_and_it_is_sealed(serve):
    import fcntl

    requests = queue.SimpleQueue()
    with grpc.insecure_channel(serve(token="sesame").address) as channel:
        exchange = channel.stream_stream("/packcall.v1.PackcallService/Exchange", None, ExchangeResponse.FromString)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(exchange(iter([])))
        frames = exchange(iter(requests.get, None), metadata=[("authorization", "Bearer sesame")])
        offer = next(frames).hello.shared_memory
        assert handshake(offer, "not the ticket") == []
        [descriptor] = handshake(offer, offer.ticket)
        assert handshake(offer, offer.ticket) == []
        requests.put(None)
    with open(descriptor, "r+b") as file:
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
        assert fcntl.fcntl(file, fcntl.F_GET_SEALS) & seals == seals


def test_a_crash_leaves_nothing_behind(serve_process):
    server = serve_process(ROOT / "tests/calls/served.py")
    with packcall.connect(server.address) as client:
        client.call("echo", np.zeros(8 * MIB, np.uint8))
        [mapping] = mappings(server.pid)
        inode = mapping.split()[4]
        assert mapping.endswith("(deleted)") and inode in inodes()
        with pytest.raises(packcall.OutcomeUnknown):
            client.call("crash")
    wait_until(lambda: inode not in inodes())
