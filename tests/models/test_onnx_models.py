import gc
import hashlib
import json
import shlex

import grpc
import ml_dtypes
import numpy as np
import psutil
import pytest

import packcall
from packcall_server import Server
from packcall_server._inference import messages
from packcall_server._loaders import targets
from tests.cli.harness import output, serving

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402
from onnx.helper import make_node as node  # noqa: E402
from onnx.helper import make_tensor_value_info as tensor  # noqa: E402

FLOAT = TensorProto.FLOAT
WEIGHTS = np.random.default_rng(0).random((3, 400), np.float32)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def save(path, nodes, inputs, outputs, constants=None, **how):
    initializers = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, path.stem, inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **how)
    return path


def save_linear(path):
    return save(
        path,
        [node("MatMul", ["input.1", "w"], ["y:0"]), node("Relu", ["input.1"], ["relu"])],
        [tensor("input.1", FLOAT, ["batch", 3])],
        # As in many models whose batch was made dynamic after the export, the declared outputs are wrong.
        [tensor("y:0", FLOAT, [1, 400]), tensor("relu", FLOAT, [1, 3])],
        {"w": WEIGHTS},
        save_as_external_data=True,
        location="weights.bin",
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_linear(folder / "linear-v1.2.onnx")
    names = ["x:0", "class", "self", "petal width"]
    save(
        folder / "names.onnx",
        [node("Concat", names, ["y"], axis=0)],
        [tensor(name, FLOAT, ["?"]) for name in names],
        [tensor("y", FLOAT, None)],
    )
    save(
        folder / "scale.onnx",
        [node("Mul", ["x", "factor"], ["scaled"]), node("Add", ["scaled", "bias"], ["y"])],
        [tensor("x", FLOAT, None), tensor("factor", FLOAT, []), tensor("bias", FLOAT, [1])],
        [tensor("y", FLOAT, None)],
        {"bias": np.float32([100])},
    )
    text = TensorProto.STRING
    save(folder / "text.onnx", [node("Identity", ["x"], ["y"])], [tensor("x", text, [None])], [tensor("y", text, None)])
    narrow = {"bfloat16": TensorProto.BFLOAT16, "float8_e4m3fn": TensorProto.FLOAT8E4M3FN, "float32": FLOAT}
    save(
        folder / "narrow.onnx",
        [node("Cast", ["x"], [name], to=to) for name, to in narrow.items()],
        [tensor("x", TensorProto.BFLOAT16, None)],
        [tensor(name, to, None) for name, to in narrow.items()],
    )
    save(
        folder / "sizes.onnx",
        [
            node("Mul", ["a", "b"], ["product"]),
            node("ReduceSum", ["product"], ["total"], keepdims=0),
            node("ConcatFromSequence", ["rows"], ["joined"], axis=0),
        ],
        [
            tensor("a", FLOAT, ["n", "n"]),
            tensor("b", FLOAT, ["n", 3]),
            helper.make_tensor_sequence_value_info("rows", FLOAT, ["n"]),
        ],
        [tensor("product", FLOAT, ["n", 3]), tensor("total", FLOAT, []), tensor("joined", FLOAT, [None])],
    )
    for name, kind in {"int4": TensorProto.INT4, "uint4": TensorProto.UINT4}.items():
        nodes = [
            node("DequantizeLinear", ["x", "one"], ["y"]),
            node("QuantizeLinear", ["y", "one"], ["z"], output_dtype=kind),
        ]
        outputs = [tensor("y", FLOAT, None), tensor("z", kind, None)]
        save(folder / f"{name}.onnx", nodes, [tensor("x", kind, None)], outputs, {"one": np.array(1, np.float32)})
    maps = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(FLOAT, []))
    save(
        folder / "containers.onnx",
        [
            node("ConcatFromSequence", ["rows"], ["matrix"], axis=0, new_axis=1),
            node("ZipMap", ["matrix"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[7, 8]),
            node("OptionalHasElement", ["mask"], ["masked"]),
        ],
        [
            helper.make_value_info("mask", helper.make_optional_type_proto(helper.make_tensor_type_proto(FLOAT, [2]))),
            helper.make_tensor_sequence_value_info("rows", FLOAT, [2]),
        ],
        [
            helper.make_value_info("scores", helper.make_sequence_type_proto(maps)),
            tensor("masked", TensorProto.BOOL, []),
        ],
    )
    return folder


@pytest.fixture(scope="module")
def models(folder):
    registries = [targets.load(str(path), isolate=False) for path in folder.glob("*.onnx")]
    with Server(*registries, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        yield client


def test_a_model_with_external_data_matches_onnxruntime(models, folder):
    expected = onnxruntime.InferenceSession(folder / "linear-v1.2.onnx").run(None, {"input.1": X})
    result = models.call("linear-v1.2", X)
    assert list(result) == ["y:0", "relu"]
    np.testing.assert_array_equal(result["y:0"], expected[0], strict=True)
    np.testing.assert_allclose(result["y:0"], X @ WEIGHTS, rtol=1e-5)


def test_the_signature_and_the_hash_are_listed(models, folder):
    [listed] = [function for function in models.functions() if function.name == "linear-v1.2"]
    assert str(listed.signature).startswith("(input.1: float32[batch, 3]) -> ")
    assert "y:0: float32[1, 400]" in listed.doc
    digest = hashlib.sha256((folder / "linear-v1.2.onnx").read_bytes()).hexdigest()
    assert ("linear-v1.2", "model", digest) in [(each.name, each.kind, each.sha256) for each in models.info().artifacts]


def test_inputs_go_by_position_or_by_their_real_names(models):
    result = models.function("names")([1], **{"self": [4], "petal width": [], "class": [2, 3]})
    assert result["y"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([X.astype(np.float64)], {}, r"expected float32\[batch, 3\], got .*float64"),
        ([X.T], {}, r"expected float32\[batch, 3\], got float32\[3, 2\]"),
        ([], {}, r"missing the argument .?input\.1"),
        ([X], {"w": X}, "w"),
    ],
)
def test_wrong_inputs_are_refused_before_the_model_runs(models, args, kwargs, message):
    with pytest.raises(packcall.BadArgument, match=message):
        models.call("linear-v1.2", *args, **kwargs)


def test_scalars_unknown_ranks_and_inputs_with_initializers(models):
    assert models.call("scale", X, 2)["y"].tolist() == (X * 2 + 100).tolist()
    assert models.call("scale", [1], np.float32(3), bias=[1])["y"].tolist() == [4]
    with pytest.raises(packcall.BadArgument, match=r"expected float32\[\]"):
        models.call("scale", X, [2])


@pytest.mark.parametrize("make", [list, np.array, lambda texts: np.array(texts, object)])
def test_text(models, make):
    assert models.call("text", make(["é", "a\0b", ""]))["y"].tolist() == ["é", "a\0b", ""]


def test_bytes_are_not_text(models):
    with pytest.raises(packcall.BadArgument, match="expected text"):
        models.call("text", np.array([b"ab", b"cd"]))


@pytest.mark.parametrize("x", [X, X[:0], X[0, 1, ...]], ids=["matrix", "empty", "scalar"])
def test_dtypes_that_numpy_lacks(models, x):
    result = models.call("narrow", x.astype("bfloat16"))
    assert {name: (value.dtype.name, value.shape, value.tolist()) for name, value in result.items()} == {
        name: (name, x.shape, x.tolist()) for name in ("bfloat16", "float8_e4m3fn", "float32")
    }


@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 5)])
@pytest.mark.parametrize(("name", "least"), [("int4", -8), ("uint4", 0)])
def test_numbers_of_four_bits(models, name, least, shape):
    numbers = np.asarray(np.random.default_rng(0).integers(least, least + 16, shape))
    result = models.call(name, numbers.astype(getattr(ml_dtypes, name)))
    assert result["y"].tolist() == result["z"].astype(int).tolist() == numbers.tolist()


def test_a_dimensions_name_may_stand_for_several_sizes_as_in_onnxruntime(models):
    result = models.call("sizes", X, [[1, 0, 2]], [[1], [2, 3]])
    assert (result["product"].tolist(), result["joined"].tolist()) == ([[0, 0, 4], [3, 0, 10]], [1, 2, 3])


def test_the_inference_protocol_gets_the_outputs_declared_shapes(folder):
    registry = targets.load(str(folder / "sizes.onnx"), isolate=False)
    with Server(registry, listen="127.0.0.1:0") as server, grpc.insecure_channel(server.address) as channel:
        ask = channel.unary_unary(f"/{messages.SERVICE}/ModelMetadata")
        reply = ask(messages.ModelMetadataRequest(name="sizes").SerializeToString())
    shapes = {each.name: each.shape for each in messages.ModelMetadataResponse.FromString(reply).outputs}
    assert shapes == {"product": [-1, 3], "total": [], "joined": [-1]}


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_files_of_one_name_are_served_as_the_error_advises(tmp_path, isolate):
    paths = [tmp_path / folder / "model.onnx" for folder in ("lr=0.1", "second try")]
    for path, operator in zip(paths, ["Neg", "Abs"], strict=True):
        path.parent.mkdir()
        save(path, [node(operator, ["x"], ["y"])], [tensor("x", FLOAT, [2])], [tensor("y", FLOAT, [2])])
    first, second = (targets.load(str(path), isolate=isolate) for path in paths)
    with pytest.raises(ValueError, match="would both be served as 'model'") as refusal:
        Server(first, second)
    [advised] = shlex.split(str(refusal.value).partition(", as in ")[2])
    second = targets.load(advised, isolate=isolate)
    with Server(first, second, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        assert [client.call(name, [1, -2])["y"].tolist() for name in ("model", "other")] == [[-1, 2], [1, 2]]
        assert [each.name for each in client.info().artifacts] == ["model", "other"]


def test_sequences_maps_and_optional_inputs(models):
    result = models.call("containers", rows=[[1, 2], np.float32([3, 4])])
    assert result["scores"] == [{7: 1, 8: 2}, {7: 3, 8: 4}]
    assert not result["masked"]
    assert models.call("containers", rows=[[1, 2]], mask=[0, 1])["masked"]


def test_a_failure_in_the_model_is_a_remote_error(models):
    with pytest.raises(packcall.RemoteError, match="ConcatFromSequence"):
        models.call("containers", rows=[])


def test_a_model_that_cannot_be_loaded_is_explained(tmp_path):
    (tmp_path / "text.onnx").write_text("version 1 of a pointer to a large file")
    with pytest.raises(targets.TargetError, match=r"cannot serve .*text\.onnx: .*parsing failed"):
        targets.load(str(tmp_path / "text.onnx"), isolate=False)
    path = save_linear(tmp_path / "linear.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(targets.TargetError, match=r"weights\.bin"):
        targets.load(str(path), isolate=False)


def test_an_isolated_model_is_not_kept_by_the_front_process(folder):
    def count_sessions():
        gc.collect()
        return sum(type(each) is onnxruntime.InferenceSession for each in gc.get_objects())

    before = count_sessions()
    registries = [targets.load(str(folder / "scale.onnx"), isolate=isolate) for isolate in (True, False)]
    assert count_sessions() - before == len(registries) - 1


@pytest.mark.slow
def test_an_isolated_model_from_the_command_line_alone(tmp_path):
    save_linear(tmp_path / "blob")
    (tmp_path / "linear.onnx").symlink_to("blob")
    np.save(tmp_path / "x.npy", X)
    with serving(tmp_path, "linear.onnx", "--isolate") as server:
        result = output("call", "linear", f"input.1=@{tmp_path}/x.npy", "--json", "--server", server.address)
        assert psutil.Process(server.process.pid).children()
    np.testing.assert_allclose(json.loads(result)["y:0"], X @ WEIGHTS, rtol=1e-5)


@pytest.mark.slow
def test_a_real_model_from_the_command_line_alone(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (16, 128))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    for name, value in feed.items():
        onnx.save_tensor(numpy_helper.from_array(value), tmp_path / f"{name}.pb")
    with serving(tmp_path, path) as server:
        assert "input_ids: int64[batch_size, sequence_length]" in output("list", "--server", server.address)
        words = [f"{name}=@{tmp_path}/{name}.pb" for name in feed]
        output("call", "model", *words, "--out", tmp_path / "y.npy", "--server", server.address)
    [expected] = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5, strict=True)
