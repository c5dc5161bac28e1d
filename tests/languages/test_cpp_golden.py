"""The golden cases of tests/conformance, sent to the C++ client by a scripted server."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import packcall
from packcall.v1.error_pb2 import ErrorCode
from packcall.v1.exchange_pb2 import Chunk, ExchangeRequest, ExchangeResponse, Payload
from packcall.v1.value_pb2 import Value
from tests.conformance.golden import cases, exact, native, serialize, wrap

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Field numbers, for framing bytes that protobuf would refuse to.
CHUNK, RESULT, PAYLOAD, VALUES = 1, 6, 1, 1
VALUE_CASES, PAYLOAD_CASES, FRAME_CASES = cases("values"), cases("payloads"), cases("server_frames")
WELL_KNOWN_CASES = cases("well_known", lambda case: "errors" not in case)
ALL = [
    parameter.values[0]
    for mark in (VALUE_CASES, PAYLOAD_CASES, FRAME_CASES, WELL_KNOWN_CASES)
    for parameter in mark.args[1]
]
RAN = {"REMOTE_ERROR": "yes"} | dict.fromkeys(
    ["OUTCOME_UNKNOWN", "WORKER_CRASHED", "DEADLINE_EXCEEDED", "CANCELLED", "PROTOCOL_ERROR"], "maybe"
)


def frames_of(case):
    if "frames" in case:
        return case["frames"]
    if "wire" in case:
        return [wrap(serialize(case["wire"], Value), RESULT, PAYLOAD, VALUES)]
    chunks = [wrap(serialize(chunk, Chunk), CHUNK) for chunk in case["chunks"]]
    return [wrap(serialize(case["payload"], Payload), RESULT, PAYLOAD), *chunks]


def is_a(kind, frame):
    return isinstance(frame, dict) and kind in frame


class ScriptedServer:
    def __init__(self):
        self.sent_back = {}

    def exchange(self, requests, context):
        yield serialize({"hello": {"protocolVersion": 1, "leaseSeconds": 60}}, ExchangeResponse)
        call = next(request.call for request in requests if request.HasField("call"))
        if call.function.startswith("back "):
            self.sent_back[int(call.function.removeprefix("back "))] = call.arguments.values[0]
            case = {"wire": {"none": {}}}
        else:
            case = ALL[int(call.function)]
        credit = float("inf")
        for frame in frames_of(case):
            if is_a("iteration", frame):
                credit = 0
            if is_a("items", frame):
                credit = (credit or next(request.credit.items for request in requests if request.credit.items)) - 1
            yield frame if isinstance(frame, bytes) else serialize(frame, ExchangeResponse)
        context.set_code(grpc.StatusCode[case.get("status", "OK")])


@pytest.fixture(scope="module")
def outcome_of(cpp_programs):
    """What golden.cc made of a case, and under "back" the Value that it sent back."""
    scripted = ScriptedServer()
    handler = grpc.stream_stream_rpc_method_handler(scripted.exchange, ExchangeRequest.FromString)
    script = "".join(
        f"{'iterate' if any(is_a('iteration', frame) for frame in frames_of(case)) else 'call'} {number}\n"
        for number, case in enumerate(ALL)
    )
    with ThreadPoolExecutor(4) as pool:
        service = grpc.method_handlers_generic_handler("packcall.v1.PackcallService", {"Exchange": handler})
        server = grpc.server(pool, [service])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            done = subprocess.run([cpp_programs / "golden", address], input=script, capture_output=True, text=True)
        finally:
            server.stop(None).wait()
    assert done.returncode == 0, done.stderr[-20_000:]
    outcomes = [json.loads(line, strict=False) for line in done.stdout.splitlines()]
    return lambda case: outcomes[ALL.index(case)] | {"back": scripted.sent_back.get(ALL.index(case))}


def read(printed):
    """The Python value for what golden.cc has printed."""
    match printed:
        case list():
            return [read(item) for item in printed]
        case {"constant": name}:
            return {"None": None, "True": True, "False": False}[name]
        case {"text": digits}:
            return bytes.fromhex(digits).decode()
        case {"tuple": items}:
            return tuple(read(items))
        case {"dict": pairs}:
            return dict(read(pairs))
        case {"extension": [name, value]}:
            return packcall.Extension(name, read(value))
        case {"tensor": ["text" | "bytes" as name, shape, parts]}:
            return np.array([read({name: part}) for part in parts], object).reshape(shape)
        case {"tensor": [name, shape, [digits]]}:
            data = np.frombuffer(bytes.fromhex(digits), np.uint8)
            if bits := {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}.get(name):
                data = np.array([byte >> at & 2**bits - 1 for byte in data for at in range(0, 8, bits)], np.uint8)
                data = data[: np.prod(shape)]
            return data.view(native({"dtype": name})).reshape(shape)
    return native(printed)


def check(case, outcome, *, about_payload):
    assert exact(read(outcome["items"])) == exact(native(case.get("items", [])))
    error = outcome.get("error")
    if "errors" not in case:
        assert error is None
        assert "items" in case or exact(read(outcome["means"])) == exact(native(case["means"]))
        return
    assert error is not None, outcome
    name = ErrorCode.Name(error["code"]).removeprefix("ERROR_CODE_")
    assert error["ran"] == ("yes" if outcome["items"] else RAN.get(name, "no"))
    if about_payload and name != "PROTOCOL_ERROR":
        assert name == "REMOTE_ERROR"
        name = {"UnsupportedValue": "UNSUPPORTED_VALUE", "LimitExceeded": "LIMIT_EXCEEDED"}[error["kind"]]
    assert name in case["errors"], error
    assert case.get("remote", {}).items() <= error.items()


@VALUE_CASES
def test_it_receives_and_sends_a_value(case, outcome_of):
    outcome = outcome_of(case)
    check(case, outcome, about_payload=True)
    if "errors" not in case and not case.get("receive_only"):
        assert outcome["back"].SerializeToString() == serialize(case["wire"], Value)


@WELL_KNOWN_CASES
def test_it_passes_a_well_known_type_on_unchanged(case, outcome_of):
    assert outcome_of(case)["back"] == Value.FromString(serialize(case["wire"], Value))


@PAYLOAD_CASES
def test_it_receives_a_payload(case, outcome_of):
    check(case, outcome_of(case), about_payload=True)


@FRAME_CASES
def test_it_is_answered_with(case, outcome_of):
    check(case, outcome_of(case), about_payload=False)
