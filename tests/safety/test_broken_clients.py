"""Frames that break the contract get ProtocolError, and harm no other call."""

import math

import grpc
import pytest

from packcall.v1 import exchange_pb2 as pb
from packcall.v1 import service_pb2
from packcall.v1 import value_pb2 as values
from tests.safety.peers import BROKEN_PAYLOADS, SERVICE, RawStream, call, chunk, payload, tensor
from tests.support import MIB, wait_until

EIGHT_BYTES = call("note", payload(tensor(8, segment=(0, 8)), body_size=8))

CASES = {
    **{name: ([call("note", content), *chunks], text) for name, (content, chunks, text) in BROKEN_PAYLOADS.items()},
    "chunk before any call": ([chunk(0, 4)], "belongs to no body"),
    "call inside a body": ([EIGHT_BYTES, chunk(0, 4), call("note")], "while 4 bytes of a body are due"),
    "answer inside a body": ([EIGHT_BYTES, pb.ExchangeRequest(callback_return={})], "while 8 bytes"),
    "call during a call": ([call("hold"), call("note")], "before the last call has ended"),
    "empty frame": ([b""], "no known kind"),
    "frame of the future": ([b"\xfa\x01\x00"], "no known kind"),
    "not protobuf": ([b"\xff\xff\xff"], "no ExchangeRequest"),
    "oversized frame": ([call("note", payload(values.Value(binary=bytes(4 * MIB))))], "the most is 4194304"),
    "negative timeout": ([call("note", timeout_seconds=-1)], "a timeout of -1"),
    "timeout that is no number": ([call("note", timeout_seconds=math.nan)], "a timeout of nan"),
    "map of no tuples": ([call("note", payload(tensor(0)), map=True)], "not tuples"),
}


@pytest.mark.parametrize(("frames", "text"), CASES.values(), ids=CASES)
def test_a_broken_stream_ends_alone(server, client, ran, gate, caplog, frames, text):
    bystander = client.function("hold").submit()
    wait_until(lambda: client.status().running_calls)
    with RawStream(server.address) as stream:
        stream.send(*frames)
        code, message = stream.failure()
        assert (code, text in message) == ("PROTOCOL_ERROR", True), message
        assert stream.receive().HasField("goodbye")
        assert not list(stream.rpc)
    gate.set()
    assert bystander.result(30)
    assert client.call("echo", 1) == 1
    assert not ran
    wait_until(lambda: client.status().inflight_bytes == 0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_clean_end_of_stream_inside_a_body_runs_nothing(server, client, ran):
    with RawStream(server.address) as stream:
        stream.send(EIGHT_BYTES, chunk(0, 7))
        stream.half_close()
        assert stream.receive().HasField("goodbye")
    wait_until(lambda: client.status().inflight_bytes == 0)
    assert not ran


def test_a_refused_body_may_be_sent_anyway_and_the_stream_goes_on(server, ran):
    with RawStream(server.address) as stream:
        stream.send(call("missing", EIGHT_BYTES.call.arguments), chunk(0, 4))
        assert stream.failure()[0] == "FUNCTION_NOT_FOUND"
        stream.send(chunk(4, 8), EIGHT_BYTES, chunk(0, 8, b"12345678"))
        assert stream.receive().HasField("result")
    assert [bytes(array) for array in ran] == [b"12345678"]


@pytest.mark.parametrize("value", [tensor(-1, -4, data=bytes(4)), tensor(1 << 32, 1 << 32), tensor(8, segment=(0, 8))])
def test_the_unary_call_checks_the_same(server, ran, value):
    with grpc.insecure_channel(server.address) as channel:
        request = service_pb2.CallRequest(function="note", args=[value]).SerializeToString()
        assert channel.unary_unary(f"/{SERVICE}/Call").future(request).code() == grpc.StatusCode.INTERNAL
    assert not ran
