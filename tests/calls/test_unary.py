"""`Call`, as a client with nothing but the protos uses it."""

import grpc
import numpy as np
import pytest
from google.protobuf import json_format, message_factory

from packcall.v1 import error_pb2, service_pb2, value_pb2
from packcall_server import current_call
from tests.calls.either import PATIENCE
from tests.support import MIB, wait_until

Code = grpc.StatusCode
METHODS = service_pb2.DESCRIPTOR.services_by_name["PackcallService"].methods_by_name


@pytest.fixture
def stubs_for():
    channels = []

    def stubs(server):
        channels.append(channel := grpc.insecure_channel(server.address))

        def rpc(method, *, timeout=PATIENCE, later=False, **fields):
            request, response = map(
                message_factory.GetMessageClass, (METHODS[method].input_type, METHODS[method].output_type)
            )
            path = f"/packcall.v1.PackcallService/{method}"
            stub = channel.unary_unary(path, request.SerializeToString, response.FromString)
            return (stub.future if later else stub)(request(**fields), timeout=timeout)

        return rpc

    yield stubs
    for channel in channels:
        channel.close()


@pytest.fixture
def rpc(server, stubs_for):
    return stubs_for(server)


@pytest.fixture
def runs():
    return []


@pytest.fixture(autouse=True)
def functions(app, runs):
    @app.function
    def add(a: int, b: int = 1):
        runs.append("add")
        return a + b

    @app.function
    def fail(text):
        raise KeyError(text)

    @app.function
    def count():
        runs.append("count")
        yield 1

    @app.object
    class Counter:
        count = 0

        def increment(self):
            self.count += 1
            return self.count

        def incrementer(self):
            return self.increment

        def _private(self):
            runs.append("private")

        def close(self):
            runs.append("close")

    app.function("echo")(lambda value: value)
    app.function("zeros")(lambda size, with_counter=False: [np.zeros(size, np.uint8), with_counter and Counter()])
    app.function("iterator")(lambda: iter([1]))


def failure(rpc, method="Call", **fields):
    """The status of an RPC that fails, and the error in its trailer."""
    with pytest.raises(grpc.RpcError) as caught:
        rpc(method, **fields)
    error = error_pb2.Error.FromString(dict(caught.value.trailing_metadata())["packcall-error-bin"])
    assert error.message[:100] in caught.value.details() and error.ByteSize() <= 4096
    return caught.value.code(), error


def test_arguments_keywords_and_inline_tensors(rpc):
    response = rpc("Call", function="add", args=[{"int64": 1}], kwargs=[{"name": "b", "value": {"int64": 2}}])
    assert json_format.MessageToDict(response) == {"result": {"int64": "3"}}
    data = np.arange(3 * MIB // 4, dtype="<f4").tobytes()
    tensor = {"dtype": {"code": value_pb2.TYPE_CODE_FLOAT, "bits": 32}, "shape": [3, MIB // 4], "data": data}
    result = rpc("Call", function="echo", args=[{"tensor": tensor}]).result.tensor
    assert (result.data, result.shape, result.dtype.bits) == (data, [3, MIB // 4], 32)
    assert rpc("GetStatus").leases == 0


def test_refs_from_put_and_keep_until_their_release(rpc):
    stored = rpc("Call", function="packcall.put", args=[{"int64": 5}])
    lease, five = stored.lease, {"ref": {"id": stored.result.ref.id}}
    assert len(lease) >= 16 and stored.lease_seconds == 60 == rpc("RenewLease", lease=lease).lease_seconds
    ten = rpc("Call", function="add", args=[five, five], lease=lease, keep=True)
    assert ten.lease == lease and ten.result.ref.kind == value_pb2.REF_KIND_VALUE
    for stranger in ("", "another client's lease"):
        rpc("Release", lease=stranger, refs=[ten.result.ref.id])
        assert failure(rpc, function="echo", args=[five], lease=stranger)[0] == Code.FAILED_PRECONDITION
    for _ in range(2):
        rpc("Release", lease=lease, refs=[stored.result.ref.id])
    assert failure(rpc, function="echo", args=[five], lease=lease)[1].code == error_pb2.ERROR_CODE_STALE_REF
    assert rpc("Call", function="packcall.fetch", args=[ten.result], lease=lease).result.int64 == 10


def test_objects_methods_and_function_refs(rpc, runs):
    lease = "chosen by the client"
    counter = rpc("Call", function="Counter", lease=lease).result.ref
    assert (counter.kind, counter.methods) == (value_pb2.REF_KIND_OBJECT, ["increment", "incrementer"])
    on_counter = {"ref": counter.id, "lease": lease}
    assert [each.name for each in rpc("ListFunctions", **on_counter).functions] == counter.methods
    assert rpc("Call", function="increment", **on_counter).result.int64 == 1
    bound = rpc("Call", function="incrementer", **on_counter).result.ref
    assert rpc("Call", ref=bound.id, lease=lease).result.int64 == 2
    for hidden in ("", "count", "_private", "close", "__init__", "__class__", "increment.__self__"):
        assert failure(rpc, function=hidden, **on_counter)[0] == Code.NOT_FOUND
    assert failure(rpc, function="increment", ref=bound.id, lease=lease)[0] == Code.INVALID_ARGUMENT
    assert not runs
    for _ in range(2):
        rpc("CloseLease", lease=lease)
    wait_until(lambda: runs == ["close"])
    assert failure(rpc, "RenewLease", lease=lease)[0] == Code.FAILED_PRECONDITION


def test_a_lease_that_nobody_renews_ends(serve, stubs_for, runs):
    rpc = stubs_for(serve(lease_seconds=0.1))
    response = rpc("Call", function="Counter")
    wait_until(lambda: runs == ["close"])
    assert failure(rpc, function="increment", ref=response.result.ref.id, lease=response.lease)[0] == (
        Code.FAILED_PRECONDITION
    )


def test_each_failure_has_a_fitting_status_and_says_whether_it_ran(rpc, runs):
    segment = {"binary_segment": {"begin": 0, "end": 1}}
    for function, arguments, status, code, text in [
        ("ad", [], Code.NOT_FOUND, "FUNCTION_NOT_FOUND", 'did you mean "add"'),
        ("add", [{"text": "1"}], Code.INVALID_ARGUMENT, "BAD_ARGUMENT", "expected int, got str at args[0]"),
        ("add", [{}], Code.INVALID_ARGUMENT, "UNSUPPORTED_VALUE", "args[0]"),
        ("add", [{"ref": {"id": "x"}}], Code.FAILED_PRECONDITION, "STALE_REF", "args[0]"),
        ("fail", [{"text": "k"}], Code.UNKNOWN, "REMOTE_ERROR", "'k'"),
        ("count", [], Code.INVALID_ARGUMENT, "UNSUPPORTED_VALUE", "Exchange"),
        ("add", [{"callback": {"id": 1}}], Code.INVALID_ARGUMENT, "UNSUPPORTED_VALUE", "Exchange"),
        ("iterator", [], Code.UNKNOWN, "REMOTE_ERROR", "Exchange"),
        ("zeros", [{"int64": 5 * MIB}], Code.UNKNOWN, "REMOTE_ERROR", "Exchange"),
        ("add", [{"binary": bytes(5 * MIB)}], Code.RESOURCE_EXHAUSTED, "LIMIT_EXCEEDED", "Exchange"),
        ("add", [segment], Code.INTERNAL, "PROTOCOL_ERROR", "Exchange"),
    ]:
        got_status, error = failure(rpc, function=function, args=arguments)
        assert (got_status, error_pb2.ErrorCode.Name(error.code)) == (status, f"ERROR_CODE_{code}"), error
        assert text in error.message
    assert failure(rpc, function="add", args=[{"int64": 1}], lease="short")[0] == Code.INVALID_ARGUMENT
    assert not runs


def test_the_trailer_is_bounded_however_long_the_text(rpc):
    status, error = failure(rpc, function="fail", args=[{"text": "🙂%\n" * 100_000}])
    assert (status, error.kind, error.builtin) == (Code.UNKNOWN, "KeyError", "KeyError")
    assert error.message.startswith("'🙂%") and error.traceback


def test_refs_in_a_result_too_large_to_send_are_freed(rpc, runs):
    failure(rpc, function="zeros", args=[{"int64": 5 * MIB}, {"boolean": True}])
    wait_until(lambda: runs == ["close"] and not rpc("GetStatus").refs)


def test_grpcs_deadline_and_cancellation_reach_the_function(app, rpc, latch):
    app.function("hold")(latch.hold)
    app.function("time_left")(lambda: current_call().time_left)
    assert 900 < rpc("Call", function="time_left", timeout=1000).result.float64 < 1100
    assert rpc("Call", function="time_left", timeout=None).result.HasField("none")
    future = rpc("Call", function="hold", timeout=None, later=True)
    wait_until(lambda: latch.arrived)
    future.cancel()
    wait_until(lambda: latch.cancelled)
