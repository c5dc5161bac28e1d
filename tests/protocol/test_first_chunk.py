"""A payload's first chunk may ride with its frame, for a peer that asks."""

import queue

import grpc
import pytest

from packcall.v1 import error_pb2
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse

DATA = bytes(range(256)) * 1000


@pytest.fixture
def stream(app, server):
    app.function("echo")(lambda value: value)
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(server.address) as channel:
        exchange = channel.stream_stream("/packcall.v1.PackcallService/Exchange", None, ExchangeResponse.FromString)
        responses = (frame for frame in exchange(iter(requests.get, None)) if not frame.HasField("heartbeat"))
        assert "first_chunk" in next(responses).hello.features
        yield requests.put, responses
        requests.put(None)


def parts(features):
    whole = {"begin": 0, "end": len(DATA)}
    arguments = {"values": [{"binary_segment": whole}], "body_size": len(DATA)}
    header = ExchangeRequest(call={"function": "echo", "arguments": arguments, "features": features})
    return header.SerializeToString(), ExchangeRequest(first_chunk={"segment": whole, "data": DATA}).SerializeToString()


@pytest.mark.parametrize("order", [1, -1], ids=["usual", "chunk before its frame"])
def test_it_is_read_in_any_encoding_and_sent_back_the_same_way(stream, order):
    send, responses = stream
    send(b"".join(parts(["first_chunk"])[::order]))
    assert next(responses).first_chunk.data == DATA


def test_a_client_that_did_not_ask_gets_a_chunk_frame(stream):
    send, responses = stream
    send(b"".join(parts([])))
    assert not next(responses).HasField("first_chunk")
    assert next(responses).chunk.data == DATA


def test_it_needs_a_frame_with_a_payload(stream):
    send, responses = stream
    send(ExchangeRequest(heartbeat={}).SerializeToString() + parts([])[1])
    error = next(responses).failure.error
    assert (error.code, error.message) == (
        error_pb2.ERROR_CODE_PROTOCOL_ERROR,
        "a first chunk with a frame that has no payload",
    )
