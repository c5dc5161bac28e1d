"""The client guards itself as the server does: a clear error, no hang, and no memory taken on a peer's word."""

import secrets
import socket

import grpc
import numpy as np
import pytest

import packcall
from packcall import _resources
from packcall._cluster.cluster import Cluster
from packcall._protocol import names
from packcall.v1 import exchange_pb2 as pb
from packcall.v1 import value_pb2 as values
from tests.safety.peers import (
    BROKEN_PAYLOADS,
    HELLO,
    chunk,
    exchange_server,
    linux_only,
    payload,
    result,
    scripted_server,
    tensor,
)
from tests.support import MIB, wait_until

Frame = pb.ExchangeResponse
ONE = result(payload(values.Value(int64=1)))
EIGHT_BYTES = result(payload(tensor(8, segment=(0, 8)), body_size=8))

CASES = {
    **{name: ([result(content), *chunks], text) for name, (content, chunks, text) in BROKEN_PAYLOADS.items()},
    "chunk before any result": ([chunk(0, 4)], "belongs to no body"),
    "result inside a body": ([EIGHT_BYTES, chunk(0, 4), ONE], "while 4 bytes of a body are due"),
    "second hello": ([HELLO], "hello frame"),
    "no value": ([result(payload())], "0 values"),
    "two values": ([result(payload(tensor(0), tensor(0)))], "2 values"),
    "items of no generator": ([Frame(items={})], "not a generator"),
    "unknown callback": ([Frame(callback_call={"callback": 7})], "callback 7"),
    "callback as a result": ([result(payload(values.Value(callback={})))], "a callback where none may be"),
    "failure with odd text": ([Frame(failure={"full_text": payload(tensor(0))})], "not two texts"),
    "empty frame": ([b""], "no known kind"),
    "not protobuf": ([b"\xff\xff\xff"], "no ExchangeResponse"),
}


def call_once(*answer, timeout=30, **script):
    with scripted_server(*answer, **script) as address, packcall.connect(address, timeout=timeout) as client:
        return client.call("anything")


def test_the_script_can_be_a_sound_server():
    assert (
        bytes(call_once(Frame(heartbeat={}), EIGHT_BYTES, Frame(heartbeat={}), chunk(0, 8, b"12345678"))) == b"12345678"
    )


@pytest.mark.parametrize(("frames", "text"), CASES.values(), ids=CASES)
def test_a_broken_answer_is_a_protocol_error(frames, text):
    with pytest.raises(packcall.ProtocolError, match=text):
        call_once(*frames)


@pytest.mark.parametrize("greeting", [ONE, b"\xff", Frame(goodbye={})])
def test_a_stream_begins_with_hello(greeting):
    with pytest.raises(packcall.ProtocolError):
        call_once(ONE, greeting=greeting)


def deep(depth):
    return values.Value(list={"items": [deep(depth - 1)]}) if depth else tensor(0)


def wide_strings():
    value = tensor(100_000, data=bytes(400_000))
    value.tensor.dtype.CopyFrom(values.DType(code="TYPE_CODE_TEXT", storage="STRING_STORAGE_FIXED", width=1 << 24))
    return value


@pytest.mark.parametrize(
    "content",
    [
        payload(tensor(1 << 50, segment=(0, 1 << 50)), body_size=1 << 50),
        payload(tree_size=1 << 50),
        payload(deep(31)),
        payload(tensor(*[1] * 33, data=b"x")),
        payload(wide_strings()),
    ],
    ids=["body", "tree", "nesting", "rank", "decoded size"],
)
def test_a_result_past_the_clients_limits_is_refused_as_one_that_ran(content):
    with pytest.raises(packcall.RemoteError) as raised:
        call_once(result(content))
    assert raised.value.kind == "LimitExceeded"


def test_items_beyond_their_credit_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr(_resources, "memory_bytes", lambda: 8 * MIB)
    item = Frame(items={"payload": payload(values.Value(binary=bytes(MIB)))})
    lost = []
    monkeypatch.setattr(Cluster, "mark_down", lambda self, replica: lost.append(replica))
    with (
        scripted_server(Frame(iteration={}), *[item] * 16, result(payload()), hangs_up=True) as address,
        packcall.connect(address, timeout=30) as client,
    ):
        items = client.call("anything")
        wait_until(lambda: lost)
        with pytest.raises(packcall.RemoteError, match="half of its memory"):
            list(items)


@pytest.mark.parametrize("frames", [[], [EIGHT_BYTES, chunk(0, 7)], [Frame(goodbye={"calls_started": 1})]])
def test_an_early_end_leaves_the_outcome_unknown(frames):
    with pytest.raises(packcall.OutcomeUnknown):
        call_once(*frames, hangs_up=True)


def test_only_goodbye_proves_that_a_sent_call_did_not_run():
    with pytest.raises(packcall.Unavailable, match="did not run"):
        call_once(Frame(goodbye={"calls_started": 0}), hangs_up=True)


def test_a_stream_that_met_a_protocol_error_is_not_used_again():
    complaint = Frame(failure={"error": {"code": "ERROR_CODE_PROTOCOL_ERROR", "message": "bad frame"}})
    goodbye = Frame(goodbye={"calls_started": 1})
    with scripted_server(complaint, goodbye, hangs_up=True) as address, packcall.connect(address) as client:
        for _ in range(30):
            with pytest.raises(packcall.ProtocolError, match="bad frame"):
                client.call("anything")


def test_an_error_code_of_the_future_is_an_unknown_outcome():
    with pytest.raises(packcall.OutcomeUnknown, match="new kind of trouble"):
        call_once(Frame(failure={"error": {"code": 99, "message": "new kind of trouble"}}))


@pytest.mark.parametrize("builtin", ["SystemExit", "KeyboardInterrupt", "StopIteration", "os.system"])
def test_a_server_cannot_choose_the_exceptions_class(builtin):
    with pytest.raises(packcall.RemoteError) as raised:
        call_once(Frame(failure={"error": {"code": "ERROR_CODE_REMOTE_ERROR", "kind": builtin, "builtin": builtin}}))
    assert type(raised.value) is packcall.RemoteError


def test_an_oversized_message_is_refused():
    with pytest.raises(packcall.OutcomeUnknown, match="larger than max"):
        call_once(result(payload(values.Value(binary=bytes(5 * MIB)))))


def test_a_compressed_message_is_refused():
    answer = result(payload(values.Value(binary=bytes(100_000))))
    # gRPC ends the stream on seeing its headers: before Hello is read, before the call is sent, or after that.
    refusals = packcall.ProtocolError, packcall.Unavailable, packcall.OutcomeUnknown
    for _ in range(20):
        with pytest.raises(refusals, match="(?i)compress|no ExchangeResponse"):
            call_once(answer, compression=grpc.Compression.Gzip)


def test_a_stream_that_ends_during_the_upload_says_why():
    def exchange(requests, context):
        yield HELLO.SerializeToString()
        next(requests)
        context.abort(grpc.StatusCode.INTERNAL, "the proxy lost its backend")

    with (
        exchange_server(exchange) as address,
        packcall.connect(address, timeout=30) as client,
        pytest.raises(packcall.Unavailable, match="did not run: the proxy lost its backend"),
    ):
        client.call("anything", np.broadcast_to(np.uint8(0), 1 << 32))


def test_a_server_that_never_answers_meets_the_deadline():
    with pytest.raises(packcall.DeadlineExceeded):
        call_once(timeout=0.3)


def test_another_grpc_service_is_named_as_such(serve):
    with packcall.connect(serve(health_listen="127.0.0.1:0").health_address) as client:
        for attempt in (lambda: client.call("anything"), client.info):
            with pytest.raises(packcall.ProtocolError, match="not a packcall server"):
                attempt()


@linux_only
def test_a_server_cannot_point_the_client_at_another_programs_socket():
    name = f"test-{secrets.token_hex(16)}"
    offer = pb.SharedMemoryOffer(socket=name, ticket="hello", mapping="m", slots=1, slot_size=4096)
    with socket.socket(socket.AF_UNIX) as bystander:
        bystander.bind("\0" + name)
        bystander.listen()
        bystander.setblocking(False)
        assert (
            call_once(
                ONE,
                greeting=Frame(
                    hello={"protocol_version": 1, "features": names.SERVER_FEATURES, "shared_memory": offer}
                ),
            )
            == 1
        )
        with pytest.raises(BlockingIOError):
            bystander.accept()
