"""Each limit answers before the function runs, names its flag, and leaves the server as it was."""

import contextlib

import grpc
import numpy as np
import pytest

import packcall
from packcall import _resources
from packcall.v1 import service_pb2
from packcall.v1 import value_pb2 as values
from tests.safety.peers import SERVICE, RawStream, call, chunk, linux_only, memory, payload, tensor
from tests.support import MIB, on_link, wait_until

KIB = 1 << 10


def announce(function, size):
    return call(function, payload(tensor(size, segment=(0, size)), body_size=size))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_info_shows_every_limit_in_force(serve):
    given = {
        "max_call_bytes": 5 * MIB, "max_inflight_bytes": 7 * MIB, "max_depth": 9, "max_values": 1000, "max_rank": 5,
        "max_queued_calls": 11, "max_streams": 13, "min_upload_rate": 17 * KIB,
    }  # fmt: skip
    with packcall.connect(serve(**given).address) as client:
        assert client.info().limits.items() >= given.items()


def test_memory_defaults_are_shares_of_the_machine_or_cgroup(serve, monkeypatch):
    monkeypatch.setattr(_resources, "memory_bytes", lambda: 600 * MIB)
    with packcall.connect(serve().address) as client:
        limits = client.info().limits
    assert (limits["max_call_bytes"], limits["max_inflight_bytes"]) == (200 * MIB, 225 * MIB)


def test_the_defaults_are_above_real_use(client, ran):
    for value in (nested(20), list(range(200_000)), np.zeros((1,) * 32), np.zeros(64 * MIB, np.uint8)):
        client.call("note", value)
    assert len(ran) == 4


@pytest.mark.parametrize(
    ("flag", "limit", "fits", "too_much"),
    [
        ("max_call_bytes", MIB, np.zeros(MIB - KIB, np.uint8), np.zeros(MIB + 1, np.uint8)),
        ("max_call_bytes", MIB, "x" * 1000, "x" * 2 * MIB),
        ("max_inflight_bytes", MIB, np.zeros(MIB - KIB, np.uint8), np.zeros(MIB + 1, np.uint8)),
        ("max_depth", 3, nested(3), nested(4)),
        ("max_values", 100, [0] * 99, [0] * 100),
        ("max_values", 100, dict.fromkeys(range(49)), dict.fromkeys(range(50))),
        ("max_values", 100, np.array([""] * 99), np.array([""] * 100)),
        ("max_rank", 3, np.zeros((1,) * 3), np.zeros((1,) * 4)),
        # Small on the wire, and large once decoded.
        ("max_call_bytes", MIB, [None] * 1000, [None] * 50_000),
        ("max_call_bytes", MIB, np.zeros(10, "U1000"), np.zeros(1000, "U1000")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else type(value).__name__,
)
def test_past_a_limit_the_flag_is_named_and_nothing_runs(serve, ran, flag, limit, fits, too_much):
    with packcall.connect(serve(**{flag: limit}).address) as client:
        with pytest.raises(packcall.LimitExceeded, match=rf"--{flag.replace('_', '-')} \({limit}\)"):
            client.call("note", too_much)
        assert not ran
        wait_until(lambda: client.status().inflight_bytes == 0)
        client.call("note", fits)
        assert len(ran) == 1


def test_a_callbacks_answer_is_limited_too(app, serve):
    app.function("ask")(lambda callback: len(callback()))
    with packcall.connect(serve(max_call_bytes=MIB).address) as client:
        with pytest.raises(packcall.RemoteError, match="--max-call-bytes"):
            client.call("ask", lambda: np.zeros(2 * MIB, np.uint8))
        assert client.call("ask", lambda: np.zeros(KIB, np.uint8)) == KIB
        wait_until(lambda: client.status().inflight_bytes == 0)


@linux_only
def test_a_refusal_comes_before_the_memory_is_taken(spawn):
    server = spawn("--max-call-bytes", "8M")
    with packcall.connect(server.address, shared_memory=False) as client:
        client.call("echo")
        peak = memory(server.pid, "VmHWM")
        with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
            client.call("record", "large", np.zeros(1 << 30, np.uint8))
        wide = tensor(1000, data=bytes(4000))
        wide.tensor.dtype.CopyFrom(values.DType(code="TYPE_CODE_TEXT", storage="STRING_STORAGE_FIXED", width=1 << 18))
        with RawStream(server.address) as stream:
            # No body is ever sent, so each answer is to the header alone.
            stream.send(call("echo", payload(wide)))
            assert "--max-call-bytes" in stream.failure()[1]
        for header in (announce("echo", 1 << 62), call("echo", payload(tree_size=4 * MIB))):
            with RawStream(server.address) as stream:
                stream.send(header)
                assert "--max-call-bytes" in stream.failure()[1]
    assert memory(server.pid, "VmHWM") - peak < 100 * MIB


def test_bytes_in_flight_are_shared_and_count_grpcs_buffers(serve, ran):
    server = serve(max_inflight_bytes=10 * MIB)
    with packcall.connect(server.address) as client:
        with RawStream(server.address) as stream:
            stream.send(announce("note", 4 * MIB))
            assert wait_until(lambda: client.status().inflight_bytes) >= 8 * MIB
            with pytest.raises(packcall.Unavailable, match="--max-inflight-bytes.*try again"):
                client.call("note", np.zeros(4 * MIB, np.uint8))
            assert client.call("echo", 1) == 1
        wait_until(lambda: client.status().inflight_bytes == 0)
        client.call("note", np.zeros(4 * MIB, np.uint8))
    assert len(ran) == 1


def test_a_full_queue_is_unavailable_until_it_moves(serve, ran, gate):
    with packcall.connect(serve(threads=1, max_queued_calls=2).address) as client:
        admitted = [client.function("hold").submit() for _ in range(3)]
        wait_until(lambda: (status := client.status()).running_calls == 1 and status.queued_calls == 2)
        for argument in (None, np.zeros(8 * MIB, np.uint8)):
            with pytest.raises(packcall.Unavailable, match="--max-queued-calls"):
                client.call("note", argument)
        gate.set()
        assert all(future.result(30) for future in admitted)
        assert not ran
        assert client.call("echo", 1) == 1


def test_too_many_streams_is_unavailable_until_one_closes(serve, ran):
    server = serve(max_streams=2)
    with packcall.connect(server.address) as client, RawStream(server.address):
        with RawStream(server.address):
            with pytest.raises(packcall.Unavailable, match="--max-streams"):
                client.call("note")
            assert client.status().streams == 2
        wait_until(lambda: client.status().streams == 1)
        client.call("note")
    assert len(ran) == 1


@pytest.mark.slow
def test_a_slow_link_succeeds_but_a_trickle_cannot_hold_the_budget(serve, ran, relay_to, background, link):
    # Both last past the three seconds that any transfer gets.
    def upload(server, rate):
        relay = relay_to(server)
        relay.up.rate = rate
        with packcall.connect(relay.address, shared_memory=False) as client:
            on_link(client, link).call("note", np.zeros(2 * MIB, np.uint8))

    strict = serve(min_upload_rate=8 * MIB)
    slow, trickle = background(upload, serve(), 512 * KIB), background(upload, strict, 16 * KIB)
    with packcall.connect(strict.address) as client, RawStream(strict.address) as stream:
        stream.send(announce("note", MIB))
        wait_until(lambda: client.status().inflight_bytes)
        answer = background(stream.failure)
        for position in range(1000):
            stream.send(chunk(position, position + 1))
            with contextlib.suppress(Exception):
                answer.result(0.05)
        assert answer.result(0) == (
            "LIMIT_EXCEEDED",
            f"the transfer is slower than --min-upload-rate ({8 * MIB} bytes a second)",
        )
        with pytest.raises(packcall.LimitExceeded, match="--min-upload-rate"):
            trickle.result(30)
        wait_until(lambda: client.status().inflight_bytes == 0)
    slow.result(60)
    assert len(ran) == 1


@pytest.mark.slow
def test_a_link_near_the_default_rate_outlasts_the_keepalive(server, ran, relay_to, link):
    """Pings wait behind the data in the kernel's buffers, here for half a minute. In an echo one may wait twice."""
    relay = relay_to(server)
    relay.up.rate = relay.down.rate = 96 * KIB
    array = np.arange(3 * MIB, dtype=np.uint8)
    with packcall.connect(relay.address, shared_memory=False) as client:
        assert np.array_equal(on_link(client, link).put(array).fetch(), array)


@pytest.mark.parametrize("algorithm", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_messages_are_refused(server, ran, algorithm):
    argument = values.Value(binary=bytes(100_000))
    request = service_pb2.CallRequest(function="note", args=[argument]).SerializeToString()
    with grpc.insecure_channel(server.address) as channel:
        unary = channel.unary_unary(f"/{SERVICE}/Call")
        assert unary.future(request, compression=algorithm, timeout=30).code() == grpc.StatusCode.UNIMPLEMENTED
        with pytest.raises(grpc.RpcError), RawStream(server.address, compression=algorithm) as stream:
            stream.send(call("note", payload(argument)))
            stream.receive()
        assert not ran
        unary(request, timeout=30)
    assert len(ran) == 1
