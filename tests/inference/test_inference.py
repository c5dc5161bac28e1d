"""The Open Inference Protocol, spoken with bare grpcio. tests/languages has the same with tritonclient."""

import dataclasses
import gc
import struct
import threading
import tracemalloc
from collections.abc import Iterable
from typing import Annotated, Literal, TypedDict

import grpc
import numpy as np
import numpy.typing as npt
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import packcall
from packcall.v1 import service_pb2
from packcall_server import Server, current_call
from packcall_server._binding import TensorSpec
from packcall_server._inference import fields, messages
from packcall_server._inference.datatypes import DATATYPES, name_of
from tests.support import MIB, wait_until

Code = grpc.StatusCode


class Peer:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    def method(self, name):
        response = getattr(messages, f"{name}Response")
        return self.channel.unary_unary(f"/{messages.SERVICE}/{name}", response_deserializer=response.FromString)

    def ask(self, method, **request):
        return self.method(method)(getattr(messages, f"{method}Request")(**request).SerializeToString())

    def send(self, request, **options):
        return self.method("ModelInfer")(request if type(request) is bytes else request.SerializeToString(), **options)

    def infer(self, model, /, **inputs):
        return outputs_of(self.send(raw_request(model, **inputs)))


def raw_request(model, /, **inputs):
    request = messages.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        array = np.asarray(value)
        request.inputs.add(name=name, datatype=name_of(array.dtype), shape=array.shape)
        if array.dtype.kind in "OS":
            request.raw_input_contents.append(b"".join(struct.pack("<I", len(item)) + item for item in array.flat))
        else:
            request.raw_input_contents.append(array.tobytes())
    return request


def one_input(datatype, shape, raw=None, **contents):
    described = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return messages.ModelInferRequest(model_name="echo", inputs=[described], raw_input_contents=raw)


def with_contents(datatype, shape, *encoded):
    """A request whose contents are encoded as protobuf's own writer would not."""
    described = messages.InferInputTensor(name="x", datatype=datatype, shape=shape).SerializeToString()
    described += b"".join(fields.prefix(5, len(piece)) + piece for piece in encoded)
    return fields.prefix(5, len(described)) + described + b"\x0a\x04echo"


def outputs_of(response):
    outputs = {}
    for described, data in zip(response.outputs, response.raw_output_contents, strict=True):
        if described.datatype == "BYTES":
            items = []
            while data:
                end = 4 + struct.unpack_from("<I", data)[0]
                items.append(data[4:end])
                data = data[end:]
            array = np.array(items, object)
        else:
            array = np.frombuffer(data, DATATYPES[described.datatype].dtype)
        outputs[described.name] = array.reshape(described.shape)
    return outputs


def as_lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def refusal(action, *args, **kwargs):
    with pytest.raises(grpc.RpcError) as raised:
        action(*args, **kwargs)
    return f"{raised.value.code().name}: {raised.value.details()}"


@pytest.fixture
def seen(app):
    """What the model `echo` was given."""
    given = []
    app.function("echo")(lambda x: given.append(x) or x)
    return given


@pytest.fixture
def connect(serve, seen):
    peers = []

    def connect(server=None, **settings):
        peers.append(Peer((server or serve(**settings)).address))
        return peers[-1]

    yield connect
    for peer in peers:
        peer.channel.close()


@pytest.fixture
def peer(connect, server):
    return connect(server)


def sample(datatype):
    dtype = DATATYPES[datatype].dtype
    if datatype == "BYTES":
        return np.array([[b"", b"a\0"], [b"\xff", b"x" * 300]], object)
    extremes = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-0.5, np.inf)
    return np.array([(0, 1), extremes], dtype)


def test_every_datatype_travels_raw_and_typed(peer, seen):
    assert len(DATATYPES) == 14
    for datatype, (_, field) in DATATYPES.items():
        for x in (sample(datatype), sample(datatype)[:0], sample(datatype)[1, 1, ...]):
            requests = [raw_request("echo", x=x)]
            if field:
                requests.append(one_input(datatype, x.shape, **{field: x.reshape(-1).tolist()}))
            for request in requests:
                np.testing.assert_array_equal(outputs_of(peer.send(request))["output"], x, strict=True)
                assert seen[-1].flags.writeable and (x.size == 0 or seen[-1].ctypes.data % 64 == 0)


def test_long_typed_contents_arrive_whole(peer):
    random = np.random.default_rng(0)
    x = random.integers(-(2**63), 2**63, 100_000) >> random.integers(0, 64, 100_000)
    np.testing.assert_array_equal(outputs_of(peer.send(one_input("INT64", x.shape, int64_contents=x)))["output"], x)


def test_any_valid_encoding_is_read(peer):
    unpacked, packed, unknown = b"\x10\x01\x10\xac\x02", b"\x12\x02\x03\x04", b"\x78\x01"
    request = with_contents("INT32", [5], unpacked + unknown + packed, b"\x10\x05") + unknown
    assert as_lists(outputs_of(peer.send(request))) == {"output": [1, 300, 3, 4, 5]}
    request = with_contents("FP32", [1], b"\x35" + struct.pack("<f", 0.5))
    assert as_lists(outputs_of(peer.send(request))) == {"output": [0.5]}


def test_a_true_bool_is_one(peer):
    assert list(peer.send(one_input("BOOL", [2], [b"\0\7"])).raw_output_contents) == [b"\0\1"]


def test_inputs_feed_the_parameters_as_they_are_annotated(peer, app):
    given = {}

    @app.function
    def f(
        count: int,
        rate: float,
        flag: bool,
        text: str,
        blob: bytes,
        mode: Literal["fast", "exact"],
        words: list[str],
        column: Iterable[str],
        size: tuple[int, int],
        names: npt.NDArray[np.str_],
        plain: np.ndarray,
        limit: int | None = None,
        absent: int = 9,
    ):
        given.update(locals())

    words = np.array(["é".encode(), b"b"], object)
    scalars = {"count": [[3]], "rate": np.int8(2), "flag": [True], "text": words[:1], "blob": [b"\xff"], "limit": 4}
    others = {"mode": b"fast", "words": words, "column": words[:, None], "size": [2, 3], "names": words, "plain": words}
    assert peer.infer("f", **scalars, **others) == {}
    expected = {"count": 3, "rate": 2.0, "flag": True, "text": "é", "blob": b"\xff", "limit": 4, "absent": 9}
    expected |= {"mode": "fast", "words": ["é", "b"], "column": ["é", "b"], "size": (2, 3)}
    assert {name: repr(given[name]) for name in expected} == {name: repr(value) for name, value in expected.items()}
    assert (given["names"].tolist(), given["plain"].tolist()) == (["é", "b"], words.tolist())


def test_inputs_that_do_not_fit_are_named(peer, app):
    @app.function
    def f(count: int = 0, text: str = "", mode: Literal["fast"] = "fast", x: npt.NDArray[np.float32] = None): ...

    for inputs, message in [
        ({"count": [1, 2]}, 'expected int, got int64[2] at kwargs["count"]'),
        ({"count": [0.5]}, "expected int, got float"),
        ({"text": b"\xff"}, 'not UTF-8 at inputs["text"]'),
        ({"mode": b"slow"}, 'got "slow"'),
        ({"x": [0.1]}, "got float64[1]"),
        ({"cuont": 1}, 'did you mean "count"?'),
    ]:
        answer = refusal(peer.infer, "f", **inputs)
        assert answer.startswith("INVALID_ARGUMENT") and message in answer


def test_parameters_that_cannot_be_keywords_are_reached(peer, app):
    app.function("named")(lambda a, b=10, c=100, /: a - b - c)
    app.function("nameless")(lambda *args: [type(each).__name__ for each in args])
    assert as_lists(peer.infer("named", c=1, a=20)) == {"output": 9}
    assert 'missing the input "a"' in refusal(peer.infer, "named", c=1)
    assert as_lists(peer.infer("nameless", z=0.5, a=[1])) == {"output": [b"float", b"ndarray"]}


def test_a_result_gives_the_outputs(peer, app):
    x = np.arange(6, dtype=">i4").reshape(2, 3).T
    for result, outputs in [
        (x, {"output": x.tolist()}),
        ((x, 2.5), {"output_0": x.tolist(), "output_1": 2.5}),
        ([x, x[0]], {"output_0": x.tolist(), "output_1": [0, 3]}),
        ({"label": "é\0", "top": [[1, 2]], "none": None}, {"label": "é\0".encode(), "top": [[1, 2]]}),
        ({"a": np.array(["x", "yz"]), "b": np.float16(1), "c": []}, {"a": [b"x", b"yz"], "b": 1, "c": []}),
        ({"a": np.empty((0, 3), ">f4"), "b": np.array(7, ">i2")}, {"a": [], "b": 7}),
        (None, {}),
    ]:
        app.function("f", override=True)(lambda result=result: result)
        assert as_lists(peer.infer("f")) == outputs


def test_a_result_that_is_no_tensor_is_named(peer, app, client):
    for result, message in [
        ({"a": {"b": 1}}, 'cannot send dict at output "a"'),
        (np.ones(1, np.complex64), "no datatype for complex64"),
        ({1: 2}, "each must be a str"),
        ([[1], [1, 2]], "ragged"),
        (np.broadcast_to(np.float32(1), (1 << 50,)), "do not fit in one message"),
        (print, "cannot send builtin_function"),
        (Verdict, "cannot send type"),
    ]:
        app.function("f", override=True)(lambda result=result: result)
        answer = refusal(peer.infer, "f")
        assert answer.startswith("UNKNOWN") and message in answer


def test_torch_tensors_go_in_and_out(peer, app):
    torch = pytest.importorskip("torch")

    @app.function
    def double(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2)

    x = sample("BF16")
    np.testing.assert_array_equal(peer.infer("double", x=x)["output"], x + x, strict=True)


class Scores(TypedDict):
    scores: Annotated[np.ndarray, TensorSpec(np.dtype("float16"), ("n", 10))]
    labels: list[str]


def test_requested_outputs_are_chosen_and_ordered(peer, app):
    runs = []

    @app.function
    def declared() -> Scores:
        runs.append(1)

    @app.function
    def open_ended() -> dict:
        return {"a": 1, "b": object(), "c": 3}

    def request(model, *names):
        return messages.ModelInferRequest(model_name=model, id="42", outputs=[{"name": name} for name in names])

    response = peer.send(request("open_ended", "c", "a"))
    assert list(as_lists(outputs_of(response)).items()) == [("c", 3), ("a", 1)]
    assert (response.id, response.model_name, response.model_version) == ("42", "open_ended", "1")
    assert 'no output named "d"; the outputs are ["a", "b", "c"]' in refusal(peer.send, request("open_ended", "d"))
    assert refusal(peer.send, request("declared", "d")).startswith('INVALID_ARGUMENT: no output named "d"')
    assert "requested twice" in refusal(peer.send, request("declared", "labels", "labels"))
    assert not runs


def test_metadata_comes_from_the_annotations(peer, app):
    @app.function
    def rank(
        images: Annotated[np.ndarray, TensorSpec(np.dtype("uint8"), ("n", 3))], top: int, heat: float, tag: str, other
    ) -> Scores: ...

    model = peer.ask("ModelMetadata", name="rank")
    assert (model.name, model.versions, model.platform) == ("rank", ["1"], "packcall")
    assert [(each.name, each.datatype, each.shape) for each in (*model.inputs, *model.outputs)] == [
        ("images", "UINT8", [-1, 3]),
        ("top", "INT64", []),
        ("heat", "FP64", []),
        ("tag", "BYTES", []),
        ("other", "", [-1]),
        ("scores", "FP16", [-1, 10]),
        ("labels", "BYTES", [-1]),
    ]
    server = peer.ask("ServerMetadata")
    assert (server.name, server.version, server.extensions) == (
        "packcall",
        packcall.__version__,
        ["model_configuration", "parameters"],
    )


def test_nested_lists_have_their_rank_in_the_metadata_and_the_config(peer, app):
    @app.function
    def embed(texts: list[str], size: np.int32 = 2, extra=None) -> list[list[float]]:
        return [[0.5] * size for _ in texts]

    [promised] = peer.ask("ModelMetadata", name="embed").outputs
    assert (promised.datatype, promised.shape) == ("FP64", [-1, -1])
    assert peer.infer("embed", texts=[b"a"])["output"].shape == (1, 2)
    config = peer.ask("ModelConfig", name="embed").config
    names = messages.POOL.FindEnumTypeByName("inference.DataType").values_by_number
    assert (config.name, config.max_batch_size) == ("embed", 0)
    assert [(each.name, names[each.data_type].name, each.dims) for each in (*config.input, *config.output)] == [
        ("texts", "TYPE_STRING", [-1]),
        ("size", "TYPE_INT32", []),
        ("extra", "TYPE_INVALID", [-1]),
        ("output", "TYPE_FP64", [-1, -1]),
    ]
    assert [each.optional for each in config.input] == [False, True, True]
    assert refusal(peer.ask, "ModelConfig", name="embd").startswith("NOT_FOUND")


def test_choices_unions_and_tuples_have_a_datatype(peer, app):
    @app.function
    def pick(mode: Literal["fast", "best"], size: int | float | None, texts: list[str] | str, box: tuple[int, int]): ...

    inputs = peer.ask("ModelMetadata", name="pick").inputs
    assert [(each.datatype, each.shape) for each in inputs] == [
        ("BYTES", []),
        ("FP64", []),
        ("BYTES", []),
        ("INT64", [-1]),
    ]


def test_a_requests_parameters_feed_the_keywords_that_they_name(peer, app):
    @app.function
    def generate(x, heat: float = 1, *, stop="", greedy: bool = True, sequence_id: int = 0, **others):
        return repr((heat, stop, greedy, sequence_id, others))

    request = raw_request("generate", x=1)
    request.parameters["heat"].double_param = 0
    request.parameters["stop"].string_param = "é"
    request.parameters["greedy"].bool_param = False
    request.parameters["sequence_id"].uint64_param = 2**63
    request.parameters["content_type"].string_param = "np"
    assert outputs_of(peer.send(request))["output"].item().decode() == repr((0.0, "é", False, 2**63, {}))
    request.parameters["heat"].string_param = "hot"
    assert "expected float, got str" in refusal(peer.send, request)
    request.parameters["heat"].Clear()
    assert 'parameter "heat" has no value' in refusal(peer.send, request)
    request = raw_request("generate", x=1)
    request.parameters["x"].int64_param = 2
    assert '"x" is given twice' in refusal(peer.send, request)


@dataclasses.dataclass
class Verdict:
    score: np.float32
    counts: list[np.uint8]
    labels: list[str]


def test_an_answer_has_the_datatypes_that_the_metadata_promised(peer, app):
    @app.function
    def judge() -> Verdict:
        return Verdict(np.float32(0.5), [np.uint8(1)], [])

    promised, answered = peer.ask("ModelMetadata", name="judge"), peer.send(raw_request("judge"))
    for outputs in (promised.outputs, answered.outputs):
        assert {each.name: each.datatype for each in outputs} == {"score": "FP32", "counts": "UINT8", "labels": "BYTES"}


def test_only_plain_functions_are_models(peer, app):
    made = []
    app.object("Thing")(type("Thing", (), {"__init__": lambda self: made.append(1)}))

    @app.function
    def items():
        yield made.append(1)

    asked = [("echo", ""), ("echo", "1"), ("echo", "2"), ("ecko", ""), ("Thing", ""), ("items", "")]
    assert [peer.ask("ModelReady", name=n, version=v).ready for n, v in asked] == [True, True] + [False] * 4
    assert refusal(peer.infer, "ecko") == 'NOT_FOUND: no function named "ecko"; did you mean "echo"?'
    assert refusal(peer.ask, "ModelMetadata", name="echo", version="2").startswith("NOT_FOUND: echo has no version")
    assert refusal(peer.infer, "packcall.put", value=1).startswith("NOT_FOUND")
    assert "Thing is a class" in refusal(peer.infer, "Thing")
    assert "generator" in refusal(peer.infer, "items")
    assert not made


def test_the_server_is_live_but_not_ready_while_hooks_run(app, connect):
    server, answers = Server(app, listen="127.0.0.1:0"), []

    def look():
        peer = connect(server)
        states = peer.method("ServerLive")(b"").live, peer.method("ServerReady")(b"").ready
        answers.append((*states, peer.ask("ModelReady", name="echo").ready, refusal(peer.infer, "echo").split(":")[0]))

    app.init(look)
    with server:
        look()
    assert answers == [(True, False, False, "UNAVAILABLE"), (True, True, True, "INVALID_ARGUMENT")]


def test_malformed_requests_are_refused_before_the_function_runs(peer, seen, client):
    twice = raw_request("echo", x=1)
    twice.MergeFrom(twice.FromString(twice.SerializeToString()))
    for request, message in [
        (one_input("FP8", [1], [b"\0"]), 'unknown datatype "FP8" at inputs["x"]'),
        (one_input("FP32", [2], [bytes(4)]), "4 bytes where FP32[2] takes 8"),
        (one_input("FP32", [1 << 40], [bytes(4)]), "4 bytes where"),
        (one_input("FP32", [1 << 40], fp32_contents=[1]), "fewer fp32_contents"),
        (one_input("FP32", [2], fp32_contents=[1]), "fewer fp32_contents than the 2 of FP32[2]"),
        (one_input("INT64", [1], int64_contents=[1, 2]), "more int64_contents"),
        (one_input("BYTES", [1], bytes_contents=[b"", b""]), "more bytes_contents"),
        (one_input("FP32", [-1, -1], [bytes(4)]), "impossible shape"),
        (one_input("FP32", [0, 1 << 62, 1 << 62], [b""]), "impossible shape"),
        (one_input("FP32", [1], fp64_contents=[1]), "fp64_contents for FP32"),
        (one_input("FP16", [1], fp32_contents=[1]), "no raw_input_contents for FP16"),
        (one_input("INT8", [2], int_contents=[1, 128]), "128 is out of range for INT8"),
        (one_input("INT8", [1], [b"\0"], int_contents=[1]), "both contents and raw_input_contents"),
        (one_input("INT8", [1], [b"\0", b"\0"]), "2 raw_input_contents for 1 inputs"),
        (one_input("BYTES", [1 << 40], [bytes(4)]), "BYTES elements"),
        (one_input("BYTES", [1], [b"\5\0\0\0abc"]), "7 bytes that are not 1 BYTES elements"),
        (twice, '"x" is given twice'),
    ]:
        answer = refusal(peer.send, request)
        assert answer.startswith("INVALID_ARGUMENT") and message in answer
    whole = raw_request("echo", x=[1.5]).SerializeToString()
    cut_contents = with_contents("INT32", [1], b"\x12\x01\x80"), with_contents("FP32", [1], b"\x32\x03abc")
    for request in (whole[:-1], b"\xff" * 20, b"\x0b", b"\x0a\x01\xff", *cut_contents):
        assert refusal(peer.send, request).startswith("INTERNAL: bytes that are no")
    assert not seen
    wait_until(lambda: client.status().inflight_bytes == 0)


def test_tritons_extensions_are_refused_and_its_hints_ignored(peer):
    request = raw_request("echo", x=1)
    request.parameters["priority"].uint64_param = 1
    request.parameters["sequence_id"].int64_param = 0
    output = request.outputs.add(name="output")
    assert as_lists(outputs_of(peer.send(request))) == {"output": 1}
    output.parameters["classification"].int64_param = 3
    assert "does not support Triton's classification" in refusal(peer.send, request)
    request.inputs[0].parameters["shared_memory_region"].string_param = "region"
    assert "does not support Triton's shared memory" in refusal(peer.send, request)
    request.parameters["sequence_id"].int64_param = 7
    assert "does not support Triton's sequences" in refusal(peer.send, request)


def test_the_servers_limits_hold(connect, app, seen):
    @app.function
    def rows(x: list[list[int]]):
        seen.append(x)

    peer = connect(max_rank=2, max_values=100, max_call_bytes=MIB, max_message_bytes=2 * MIB)
    for request, message in [
        (raw_request("echo", x=np.ones((1, 1, 1))), "--max-rank"),
        (raw_request("echo", x=[b"a"] * 101), "--max-values"),
        (raw_request("rows", x=np.ones((1 << 40, 0), int)), "--max-values"),
        (with_contents("INT32", [200], b"\x10\x01" * 200), "--max-values"),
        (raw_request("echo", x=np.ones(MIB + 1, np.uint8)), "--max-call-bytes"),
        (one_input("INT64", [MIB // 4], int64_contents=[0] * (MIB // 4)), "--max-call-bytes"),
        (raw_request("echo", x=np.ones(2 * MIB, np.uint8)), "--max-message-bytes"),
        (raw_request("echo", x=np.ones(5 * MIB, np.uint8)), "larger than max"),
        (b"\x2a\x00" * 100_000, "at most 16384 fields"),
        (messages.ModelInferRequest(id="x" * MIB), "names, shapes and parameters"),
    ]:
        answer = refusal(peer.send, request)
        assert answer.startswith("RESOURCE_EXHAUSTED") and message in answer
    assert not seen
    assert peer.infer("echo", x=np.ones(MIB - 100, np.uint8))["output"].all()


def test_only_this_protocol_takes_a_message_over_4_mib(peer):
    x = np.arange(5 * MIB // 4, dtype=np.int32)
    np.testing.assert_array_equal(peer.infer("echo", x=x)["output"], x)
    padding = fields.prefix(15, 5 * MIB) + bytes(5 * MIB)
    request = service_pb2.CallRequest(function="echo").SerializeToString() + padding
    for method in ("Call", "ListFunctions", "Release"):
        answer = refusal(peer.channel.unary_unary(f"/packcall.v1.PackcallService/{method}"), request)
        assert answer.startswith("RESOURCE_EXHAUSTED")
    assert refusal(peer.method("ModelReady"), padding).startswith("RESOURCE_EXHAUSTED")


def test_all_but_health_needs_the_token(connect, seen):
    peer = connect(token="a-secret-of-some-length")
    assert peer.method("ServerLive")(b"").live and peer.method("ServerReady")(b"").ready
    for method in ("ModelReady", "ServerMetadata", "ModelMetadata", "ModelConfig", "ModelInfer"):
        for metadata in ((), [("authorization", "Bearer wrong")]):
            assert refusal(peer.method(method), b"\x0a\x04echo", metadata=metadata).startswith("UNAUTHENTICATED")
    peer.send(raw_request("echo", x=1), metadata=[("authorization", "Bearer a-secret-of-some-length")])
    assert seen == [1]


def test_calls_share_a_batch_with_packcalls_own(peer, app, server, client):
    batches, proceed = [], threading.Event()

    @app.function(batch=8)
    def scale(x: np.ndarray, by: int) -> np.ndarray:
        batches.append(len(x))
        assert proceed.wait(60)
        return x * by

    first = client.function("scale").submit(x=np.ones(1), by=2)
    wait_until(lambda: batches)
    requests = [raw_request("scale", x=np.full(2, float(i)), by=[2]).SerializeToString() for i in range(3)]
    theirs = [peer.method("ModelInfer").future(request) for request in requests]
    ours = client.function("scale").submit(x=np.ones(1), by=2)
    # `queued_calls` counts a call a moment before it has joined the batch's line.
    wait_until(lambda: len(server._host.dispatcher.admission.queue.waiting) == 4)
    proceed.set()
    assert [outputs_of(each.result())["output"].tolist() for each in theirs] == [[0, 0], [2, 2], [4, 4]]
    assert first.result() == ours.result() == 2
    assert sum(batches) == 8 and len(batches) < 5


def test_errors_and_deadlines_reach_both_ends(peer, app):
    started, noticed = threading.Event(), threading.Event()
    app.function("fail")(lambda: 1 / 0)

    @app.function
    async def time_left() -> float:
        return current_call().time_left

    @app.function
    def wait():
        started.set()
        wait_until(lambda: current_call().cancelled)
        noticed.set()

    assert refusal(peer.infer, "fail") == "UNKNOWN: ZeroDivisionError: division by zero"
    assert 0 < outputs_of(peer.send(raw_request("time_left"), timeout=100))["output"] < 102
    call = peer.method("ModelInfer").future(raw_request("wait").SerializeToString())
    assert started.wait(20)
    call.cancel()
    assert noticed.wait(20)


def test_reflection_describes_the_service_which_is_not_in_the_default_pool(peer):
    requests = [{"list_services": ""}, {"file_containing_symbol": messages.SERVICE}]
    requests += [{"file_containing_symbol": "packcall.v1.PackcallService"}, {"file_containing_symbol": "no.Such"}]
    reflect = reflection_pb2_grpc.ServerReflectionStub(peer.channel).ServerReflectionInfo
    listed, theirs, ours, missing = reflect(reflection_pb2.ServerReflectionRequest(**each) for each in requests)
    assert messages.SERVICE in [service.name for service in listed.list_services_response.service]
    files = [each.file_descriptor_response.file_descriptor_proto[0] for each in (theirs, ours)]
    assert [descriptor_pb2.FileDescriptorProto.FromString(file).package for file in files] == [
        "inference",
        "packcall.v1",
    ]
    assert missing.error_response.error_code == Code.NOT_FOUND.value[0]
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindServiceByName(messages.SERVICE)


def test_a_message_is_freed_before_the_function_runs_and_after_a_refusal(peer, app):
    x = np.ones(20 * MIB, np.uint8)
    request, *refused = (raw_request(name, x=x).SerializeToString() for name in ("f", "missing", "Thing"))
    app.object("Thing")(type("Thing", (), {}))
    app.function("f")(lambda x: tracemalloc.get_traced_memory()[0])
    gc.disable()
    tracemalloc.start()
    try:
        assert outputs_of(peer.send(request))["output"] < 30 * MIB
        before = tracemalloc.get_traced_memory()[0]
        assert [refusal(peer.send, each).split(":")[0] for each in refused] == ["NOT_FOUND", "INVALID_ARGUMENT"]
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < before + 10 * MIB)
    finally:
        tracemalloc.stop()
        gc.enable()
