"""`@FILE` and `--out`, through a real server."""

import json
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from packcall_server import Registry, Server
from packcall_server._cli import files
from tests.cli.harness import failure, output

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)

app = Registry()
received = []
results = []


@app.function
def take(value=None):
    received.append(value)
    return results.pop() if results else value


@app.function
def rows(fail=False):
    yield from MATRIX
    if fail:
        raise ValueError("the third row is bad")


@pytest.fixture(scope="module")
def address():
    with Server(app, listen="127.0.0.1:0") as server:
        yield server.address


@pytest.fixture(autouse=True)
def copy_error(clean_surroundings, monkeypatch, address):
    monkeypatch.setenv("PACKCALL_SERVER", address)
    received.clear()
    results.clear()


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    else:
        assert actual == expected


def saved(result, name):
    results.append(result)
    assert output("call", "take", "--out", name) == ""
    return files.read(Path(name))


def test_numpy_files_agree_with_numpy():
    np.save("x.npy", np.asfortranarray(MATRIX.astype(">f4")))
    np.savez_compressed("x.npz", a=MATRIX, b=np.array(["é"]))
    output("call", "take", "@x.npy", "--out", "y.npy")
    output("call", "take", "value=@x.npz", "--out", "y.npz")
    assert_same(np.load("y.npy"), MATRIX)
    with np.load("y.npz") as archive:
        assert_same(archive, {"a": MATRIX, "b": np.array(["é"])})


def test_safetensors_files_agree_with_safetensors():
    tensors = {"a": MATRIX, "b": MATRIX.astype("bfloat16")}
    safetensors.numpy.save_file(tensors, "x.safetensors")
    output("call", "take", "@x.safetensors", "--out", "y.safetensors")
    assert_same(received[0], tensors)
    assert_same(safetensors.numpy.load_file("y.safetensors"), tensors)


def test_pb_files_agree_with_onnx():
    onnx = pytest.importorskip("onnx")
    onnx.save_tensor(onnx.helper.make_tensor("x", onnx.TensorProto.FLOAT, (2, 3), range(6)), "x.pb")
    results.append({"logits": MATRIX})
    output("call", "take", "@x.pb", "--out", "y.pb")
    assert_same(received[0], MATRIX)
    assert onnx.load_tensor("y.pb") == onnx.numpy_helper.from_array(MATRIX, "logits")


def test_a_picture_is_written_as_png():
    pytest.importorskip("PIL")
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    assert_same(np.asarray(saved(pixels, "y.png")), pixels)


def test_a_pb_file_with_external_data():
    onnx = pytest.importorskip("onnx")
    tensor = onnx.numpy_helper.from_array(MATRIX, "x")
    onnx.external_data_helper.set_external_data(tensor, "x.bin")
    tensor.ClearField("raw_data")
    Path("data").mkdir()
    MATRIX.tofile("data/x.bin")
    onnx.save_tensor(tensor, "data/x.pb")
    assert_same(files.read(Path("data/x.pb")), MATRIX)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("X.JSON").write_text('{"é":\r\n [1, 2.5]}\r\n', encoding)
    output("call", "take", "@~/X.JSON", "--out=~/y.json")
    assert json.loads(Path("y.json").read_text()) == {"é": [1, 2.5]}


@pytest.mark.parametrize(
    ("result", "name", "expected"),
    [
        ({"only": MATRIX}, "y.npy", MATRIX),
        (3, "y.npy", np.array(3)),
        ([[1, 2.5]], "y.npy", np.array([[1, 2.5]])),
        (np.array([["a", "bc"]], object), "y.npy", np.array([["a", "bc"]])),
        (MATRIX, "y.npz", {"result": MATRIX}),
        ((MATRIX, 2), "y.npz", {"0": MATRIX, "1": np.array(2)}),
        ({"file": MATRIX, "allow_pickle": MATRIX}, "y.npz", {"file": MATRIX, "allow_pickle": MATRIX}),
        ({"a": MATRIX.astype("float8_e4m3fn")}, "y.safetensors", {"a": MATRIX.astype("float8_e4m3fn")}),
        ({"a": 2.0, "b": MATRIX[:0]}, "y.safetensors", {"a": np.array(2.0), "b": MATRIX[:0]}),
        ({"a": MATRIX}, "y.json", {"a": MATRIX.tolist()}),
    ],
)
def test_how_results_are_stored(result, name, expected):
    assert_same(saved(result, name), expected)
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    ("result", "name", "rescued", "expected"),
    [
        ({"a": MATRIX, "b": MATRIX}, "y.npy", "y.rescued.npz", {"a": MATRIX, "b": MATRIX}),
        (MATRIX.astype("bfloat16"), "y.npy", "y.rescued.safetensors", {"result": MATRIX.astype("bfloat16")}),
        (np.array(["a"]), "y.safetensors", "y.rescued.npy", np.array(["a"])),
        ([1, "a"], "y.npy", "y.rescued.json", [1, "a"]),
        ([[1], [2, 3]], "y.npy", "y.rescued.json", [[1], [2, 3]]),
        ([2**63 + 1, -1], "y.npy", "y.rescued.json", [2**63 + 1, -1]),
        ({"a": {"b": 1}, "c": None}, "y.npz", "y.rescued.json", {"a": {"b": 1}, "c": None}),
    ],
)
def test_a_result_that_does_not_fit_is_kept_and_so_is_the_old_file(result, name, rescued, expected):
    Path(name).write_text("old")
    results.append(result)
    assert f"The result is not lost: it is in {rescued}" in failure("call", "take", "--out", name)
    assert_same(files.read(Path(rescued)), expected)
    assert Path(name).read_text() == "old"


def test_one_rescue_does_not_replace_another():
    for text in "ab":
        failure("call", "take", f'[1, "{text}"]', "--out", "y.npy")
    assert [files.read(Path(name)) for name in ("y.rescued.json", "y.rescued-2.json")] == [[1, "a"], [1, "b"]]


def test_a_result_is_printed_if_its_folder_vanishes(capsys):
    with pytest.raises(Exception, match="it was printed as JSON"):
        files.write([1, 2], Path("gone/y.npy"))
    assert capsys.readouterr().out == "[1, 2]\n"


def test_writing_keeps_a_link_and_the_files_mode():
    Path("real.safetensors").touch()
    Path("real.safetensors").chmod(0o640)
    Path("link.safetensors").symlink_to("real.safetensors")
    saved(MATRIX, "link.safetensors")
    assert_same(files.read(Path("real.safetensors")), {"result": MATRIX})
    assert stat.S_IMODE(Path("real.safetensors").stat().st_mode) == 0o640


def test_a_generators_items_are_saved_even_if_it_fails():
    output("call", "rows", "--out", "whole.npy")
    assert_same(np.load("whole.npy"), MATRIX)
    message = failure("call", "rows", "true", "--out", "cut.npy")
    assert "the third row is bad" in message
    assert "cut.partial.npy" in message
    assert_same(np.load("cut.partial.npy"), MATRIX)
    assert not Path("cut.npy").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("y.csv", "must end in one of .npy"), ("absent/y.npy", "No such file"), ("folder.npy", "not a writable file")],
)
def test_an_unwritable_out_is_refused_before_the_call(name, message):
    Path("folder.npy").mkdir()
    assert message in failure("call", "take", "1", "--out", name)
    assert received == []


@pytest.mark.parametrize("content", [b"", b"not what its name says\n"], ids=["empty", "text"])
@pytest.mark.parametrize("suffix", files.SUFFIXES.split(", "))
def test_a_damaged_file_is_named(suffix, content):
    Path(f"x{suffix}").write_bytes(content)
    assert f"cannot read x{suffix}" in failure("call", "take", f"@x{suffix}")
    assert received == []


def test_what_else_cannot_be_read():
    np.save("pickled.npy", np.array([{}]))
    np.savez("pickled.npz", a=np.array([{}]))
    assert "allow_pickle=False" in failure("call", "take", "@pickled.npy")
    assert "allow_pickle=False" in failure("call", "take", "@pickled.npz")
    np.save("nameless.npy", np.zeros(2, "bfloat16"))
    assert "use .safetensors" in failure("call", "take", "@nameless.npy")
    assert "cannot read absent.npy: No such file" in failure("call", "take", "@absent.npy")
    assert "goes in a JSON string" in failure("call", "take", "@someone")
    assert received == []
