"""The golden cases, over real sockets: a scripted server for the client, and a scripted client for the server."""

import contextlib
import queue
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import packcall
from packcall._protocol.names import SERVER_FEATURES
from packcall.v1.error_pb2 import ErrorCode
from packcall.v1.exchange_pb2 import Call, Chunk, ExchangeRequest, ExchangeResponse, Payload
from packcall.v1.value_pb2 import Value
from packcall_server import Server, conformance
from tests.conformance.golden import cases, exact, native, serialize, wrap

SERVICE = "packcall.v1.PackcallService"
TIMEOUT = 60
# Field numbers, for framing bytes that protobuf would refuse to.
CHUNK, CALL, RESULT, ARGUMENTS, PAYLOAD, VALUES = 1, 5, 6, 4, 1, 1


def is_valid(case):
    return "errors" not in case


def is_sent(case):
    return is_valid(case) and not case.get("receive_only")


def payload_and_chunks(case):
    if "wire" in case:
        return wrap(serialize(case["wire"], Value), VALUES), []
    return serialize(case["payload"], Payload), [wrap(serialize(chunk, Chunk), CHUNK) for chunk in case["chunks"]]


def as_result(case):
    payload, chunks = payload_and_chunks(case)
    return [wrap(payload, RESULT, PAYLOAD), *chunks]


def as_call(function, case):
    payload, chunks = payload_and_chunks(case)
    return [wrap(Call(function=function).SerializeToString() + wrap(payload, ARGUMENTS), CALL), *chunks]


def only_value(payload, frames):
    """Read a small payload's body from `frames`, and return its value with a tensor's bytes inline."""
    body = b""
    while len(body) < payload.body_size:
        body += next(frames).chunk.data
    [value] = payload.values
    if value.tensor.HasField("segment"):
        value.tensor.data = body
    if value.tensor.HasField("data") and not value.tensor.data:
        value.tensor.ClearField("data")
    return value


class ScriptedServer:
    """Answers a Call with `frames`, then ends the stream."""

    def __init__(self, frames, status="OK"):
        self.frames, self.status, self.argument = frames, status, None

    def exchange(self, requests, context):
        hello = {"protocolVersion": 1, "replica": "scripted", "leaseSeconds": 60, "features": list(SERVER_FEATURES)}
        yield serialize({"hello": hello}, ExchangeResponse)
        call = next(request.call for request in requests if request.HasField("call"))
        self.argument = only_value(call.arguments, requests)
        credit = float("inf")
        for frame in self.frames:
            if isinstance(frame, dict) and "iteration" in frame:
                credit = 0
            if isinstance(frame, dict) and "items" in frame:
                credit = (credit or next(request.credit.items for request in requests if request.credit.items)) - 1
            yield frame if isinstance(frame, bytes) else serialize(frame, ExchangeResponse)
        context.set_code(grpc.StatusCode[self.status])

    @contextlib.contextmanager
    def client(self):
        handler = grpc.stream_stream_rpc_method_handler(self.exchange, ExchangeRequest.FromString)
        with ThreadPoolExecutor(4) as pool:
            server = grpc.server(pool, [grpc.method_handlers_generic_handler(SERVICE, {"Exchange": handler})])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            try:
                with packcall.connect(f"127.0.0.1:{port}", timeout=TIMEOUT) as client:
                    yield client
            finally:
                server.stop(None).wait()


def check_client(case, server, *, about_payload):
    items, result, error = [], None, None
    with server.client() as client:
        try:
            result = client.call("anything", None)
            if isinstance(result, Iterator):
                items.extend(result)
        except packcall.PackcallError as raised:
            error = raised
    assert exact(items) == exact(native(case.get("items", [])))
    if is_valid(case):
        assert error is None
        assert "items" in case or exact(result) == exact(native(case["means"]))
        return
    assert error is not None, f"accepted as {result!r}"
    name = type(error).__name__
    if about_payload and name != "ProtocolError":
        assert isinstance(error, packcall.RemoteError), "the function did run"
        name = error.kind
    assert re.sub("(?<=[a-z])(?=[A-Z])", "_", name).upper() in case["errors"], repr(error)
    for field, expected in case.get("remote", {}).items():
        assert getattr(error, field) == expected


@cases("values")
def test_the_client_receives_a_value(case):
    check_client(case, ScriptedServer(as_result(case)), about_payload=True)


@cases("payloads")
def test_the_client_receives_a_payload(case):
    check_client(case, ScriptedServer(as_result(case)), about_payload=True)


@cases("repeats")
def test_the_client_receives_repeats(case):
    check_client(case, ScriptedServer(as_result(case)), about_payload=True)


@cases("columns")
def test_the_client_receives_a_column(case):
    check_client(case, ScriptedServer(as_result(case)), about_payload=True)


@cases("server_frames")
def test_the_client_is_answered_with(case):
    check_client(case, ScriptedServer(case["frames"], case.get("status", "OK")), about_payload=False)


@cases("values", is_sent)
def test_the_client_sends_a_value(case):
    server = ScriptedServer(as_result({"wire": {"none": {}}}))
    with server.client() as client:
        client.call("anything", native(case["means"]))
    assert server.argument.SerializeToString() == serialize(case["wire"], Value)


@pytest.fixture(scope="module")
def exchange():
    """Sends frames to the real server on a new stream. Returns the result's Value, or the error's code."""
    with Server(conformance.app, listen="127.0.0.1:0") as server, grpc.insecure_channel(server.address) as channel:
        open_stream = channel.stream_stream(f"/{SERVICE}/Exchange", response_deserializer=ExchangeResponse.FromString)

        def exchange(frames):
            requests = queue.SimpleQueue()
            responses = open_stream(iter(requests.get, None), timeout=TIMEOUT)
            try:
                assert next(responses).HasField("hello")
                for frame in frames:
                    requests.put(frame)
                answer = next(response for response in responses if not response.HasField("heartbeat"))
                if answer.HasField("failure"):
                    return ErrorCode.Name(answer.failure.error.code).removeprefix("ERROR_CODE_")
                return only_value(answer.result.payload, responses)
            finally:
                requests.put(None)
                responses.cancel()

        yield exchange


def check_server(case, exchange):
    outcome = exchange(as_call("describe", case))
    assert outcome == Value(text=repr(native(case["means"]))) if is_valid(case) else outcome in case["errors"]


@cases("values")
def test_the_server_receives_a_value(case, exchange):
    check_server(case, exchange)


@cases("payloads")
def test_the_server_receives_a_payload(case, exchange):
    check_server(case, exchange)


@cases("values", is_sent)
def test_the_server_sends_a_value(case, exchange):
    assert exchange(as_call("echo", case)).SerializeToString() == serialize(case["wire"], Value)


@cases("repeats")
def test_the_server_receives_repeats(case, exchange):
    check_server(case, exchange)


@cases("columns")
def test_the_server_receives_a_column(case, exchange):
    check_server(case, exchange)


@pytest.mark.parametrize(("features", "kind"), [([], "list"), (["columns"], "column")])
def test_the_server_sends_a_column_only_to_a_client_that_asks(features, kind, exchange):
    numbers = {"list": {"items": [{"int64": number} for number in range(100)]}}
    call = {"function": "echo", "features": features, "arguments": {"values": [numbers]}}
    assert exchange([serialize({"call": call}, ExchangeRequest)]).WhichOneof("kind") == kind


@cases("client_frames")
def test_the_server_is_sent(case, exchange):
    outcome = exchange([serialize(frame, ExchangeRequest) for frame in case["frames"]])
    if is_valid(case):
        assert getattr(outcome, outcome.WhichOneof("kind")) == native(case["means"])
    else:
        assert outcome in case["errors"]
