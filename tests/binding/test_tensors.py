"""Annotations that ask for a NumPy array or a torch tensor."""

import dataclasses
import subprocess
import sys
from typing import Annotated, Any, Literal, TypedDict

import ml_dtypes
import numpy as np
import pytest
from numpy.typing import ArrayLike, NDArray

import packcall
from packcall import BadArgument
from packcall_server import Registry, Server
from packcall_server._binding import Signature, TensorSpec

IN_PLACE = "a ref's tensor is passed in place, so it cannot be converted"
LOSSY = "only a lossless cast is implied"

ROWS = TensorSpec(np.dtype("float32"), ("batch", 3))
Rows = Annotated[np.ndarray, ROWS]
Text = Annotated[np.ndarray, TensorSpec(np.dtype(object), (None,))]

app = Registry()
received = []


@pytest.fixture(scope="module")
def client():
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        yield client


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def passed(client, annotation, value):
    """What a function with that annotation gets."""

    def f(x: annotation):
        received.append(x)

    app.function("f", override=True)(f)
    client.call("f", value)
    return received.pop()


def refusal(client, annotation, value):
    with pytest.raises(BadArgument) as caught:
        passed(client, annotation, value)
    return str(caught.value).partition("): ")[2]


def kept(client, value):
    """A ref to that very value, which need not be one that can travel."""
    app.function("make", override=True)(lambda: value)
    return client.function("make").options(keep=True)()


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (np.ndarray, [[1, 2], (3, 4)], np.array([[1, 2], [3, 4]], np.int64)),
        (np.ndarray, [1, 2.5], np.array([1, 2.5])),
        (np.ndarray, [True], np.array([True])),
        (np.ndarray, [1, 2**63], np.array([1, 2**63], np.uint64)),
        (np.ndarray, ["a", "bc"], np.array(["a", "bc"])),
        (np.ndarray, [[], []], np.zeros((2, 0))),
        (NDArray[Any], [1j], np.array([1j])),
        (NDArray[np.float32], [1, 0.1, float("inf")], np.array([1, 0.1, np.inf], np.float32)),
        (NDArray[np.float32], [3.4028235e38], np.array([np.finfo(np.float32).max])),
        (NDArray[np.uint8], [0, 255], np.array([0, 255], np.uint8)),
        (NDArray[np.int32], [], np.zeros(0, np.int32)),
        (NDArray[ml_dtypes.bfloat16], [1.5], np.array([1.5], ml_dtypes.bfloat16)),
        (NDArray[np.int64], np.array([1], np.int32), np.array([1], np.int64)),
        (NDArray[np.float32], np.array([1.5], ml_dtypes.bfloat16), np.array([1.5], np.float32)),
        (NDArray[np.float64], np.array([2**53]), np.array([2.0**53])),
        (NDArray[np.floating], np.ones(1, np.float16), np.ones(1, np.float16)),
        (NDArray[np.floating[Any]], [1], np.ones(1)),
        (NDArray[np.float32 | np.uint8], np.ones(1, np.uint8), np.ones(1, np.uint8)),
        (NDArray[np.float64] | NDArray[np.float32], np.ones(1, np.float32), np.ones(1, np.float32)),
        (NDArray[np.str_], np.array(["a"], object), np.array(["a"])),
        (ArrayLike, np.ones(1), np.ones(1)),
        (Rows, [[1, 2, 3]], np.array([[1, 2, 3]], np.float32)),
        (Annotated[np.ndarray, TensorSpec(np.dtype("int64"), ())], 3, np.array(3, np.int64)),
        (Text, ["a\0"], np.array(["a\0"], object)),
        (Text, np.array(["a"]), np.array(["a"], object)),
    ],
)
def test_an_array_is_made(client, annotation, sent, expected):
    array = passed(client, annotation, sent)
    assert (type(array), array.dtype, array.shape) == (np.ndarray, expected.dtype, expected.shape)
    assert array.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("annotation", "sent", "message"),
    [
        (np.ndarray, 1.0, "expected ndarray, got float at args[0]"),
        (np.ndarray, "abc", "expected ndarray, got str at args[0]"),
        (np.ndarray, [[1, 2], [3]], "expected a row of 2, got one of 1 at args[0][1]; an array cannot be ragged"),
        (np.ndarray, [[1], 2], "expected a row of 1, got int at args[0][1]; an array cannot be ragged"),
        (np.ndarray, [1, [2]], "expected int, got list at args[0][1]"),
        (np.ndarray, [1, "2"], "expected int, got str at args[0][1]"),
        (np.ndarray, [1, True], "expected int, got bool at args[0][1]"),
        (np.ndarray, [None], "expected a number or a string, got None at args[0][0]"),
        (np.ndarray, [2**63, -1], "-1 is out of range for uint64 at args[0][1]"),
        (
            np.ndarray,
            ["a\0"],
            "a fixed-width array would drop a trailing NUL at args[0][0]; send an array of dtype object",
        ),
        (
            np.ndarray,
            ["x" * 100_000, *[""] * 1000],
            "strings too uneven in length for a fixed-width array at args[0]; send an array of dtype object",
        ),
        (NDArray[np.int64], [[1, 2], [3, 4.0]], "expected int64, got float at args[0][1][1]"),
        (NDArray[np.float32], ["1"], "expected float32, got str at args[0][0]"),
        (NDArray[np.uint8], [255, 256], "256 is out of range for uint8 at args[0][1]"),
        (NDArray[ml_dtypes.int4], [8], "8 is out of range for int4 at args[0][0]"),
        (NDArray[np.float32], [0, 1e40], "1e+40 is out of range for float32 at args[0][1]"),
        (NDArray[ml_dtypes.float4_e2m1fn], [9], "9 is out of range for float4_e2m1fn at args[0][0]"),
        (NDArray[np.float32], np.ones(2), f"expected NDArray[float32], got float64[2] at args[0]; {LOSSY}"),
        (NDArray[np.int64], np.ones(1, "f2"), f"expected NDArray[int64], got float16[1] at args[0]; {LOSSY}"),
        (NDArray[np.float64], np.array([2**53 + 1]), f"expected NDArray[float64], got int64[1] at args[0]; {LOSSY}"),
        (Rows, np.ones((2, 4), "f4"), "expected float32[batch, 3], got float32[2, 4] at args[0]"),
        (Rows, np.ones(3, "f4"), "expected float32[batch, 3], got float32[3] at args[0]"),
        (
            np.ndarray[tuple[int, Literal[2]], np.dtype[np.int8]],
            [[1]],
            "expected int8[?, 2], got int8[1, 1] at args[0]",
        ),
        (Text, [1], "expected text, got int at args[0][0]"),
        (Text, np.array([b"a"], object), f"expected text[?], got object[1] at args[0]; {LOSSY}"),
    ],
)
def test_what_would_be_damaged_is_refused(client, annotation, sent, message):
    assert refusal(client, annotation, sent) == message


def test_a_named_dimension_agrees_within_one_call(client):
    @app.function
    def score(rows: Rows, weights: Annotated[np.ndarray | None, TensorSpec(None, ("batch",))] = None) -> int:
        return len(rows)

    assert client.call("score", np.ones((2, 3), "f4"), weights=[1, 2]) == 2
    assert client.call("score", np.ones((5, 3), "f4")) == 5
    with pytest.raises(BadArgument) as caught:
        client.call("score", np.ones((2, 3), "f4"), weights=[1])
    assert str(caught.value) == (
        "score(rows: float32[batch, 3], weights: tensor[batch] | None = None) -> int: "
        'expected tensor[batch], got int64[1] at kwargs["weights"]; "batch" is already 2 in this call'
    )


def test_a_union_member_that_fails_names_no_dimension(client):
    first, second = (Annotated[np.ndarray, TensorSpec(None, shape)] for shape in [("n", 1), (3, "n")])
    assert passed(client, first | second, np.ones((3, 2))).shape == (3, 2)


def test_a_result_names_no_dimension(client):
    @app.function(override=True)
    def ragged() -> list[Rows]:
        return [np.ones((rows, 3), np.float32) for rows in (1, 2)]

    assert list(map(len, client.call("ragged"))) == [1, 2]


def test_a_specs_dtype_outranks_that_of_a_torch_class(client, torch):
    assert passed(client, Annotated[torch.FloatTensor, TensorSpec(np.dtype("float64"), None)], [0.1]).item() == 0.1


def test_a_refs_tensor_is_passed_in_place_or_refused(client):
    array = np.zeros(3, np.float32)
    ref = kept(client, array)
    assert np.shares_memory(passed(client, NDArray[np.float32], ref), passed(client, Any, ref))
    expected = "expected NDArray[float64], got float32[3] at "
    assert refusal(client, NDArray[np.float64], ref) == f"{expected}args[0]; {IN_PLACE}"
    assert refusal(client, list[NDArray[np.float64]], [ref]) == f"{expected}args[0][0]; {IN_PLACE}"
    holder = client.put({"weights": array})
    assert refusal(client, dict[str, NDArray[np.float64]], holder) == f'{expected}args[0]["weights"]; {IN_PLACE}'


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_a_torch_parameter_views_the_array(client, torch, dtype):
    with client.put(np.zeros((2, 3), dtype)) as ref:
        tensor = passed(client, torch.Tensor, ref)
        assert (type(tensor), tensor.dtype) == (torch.Tensor, getattr(torch, dtype))
        tensor.fill_(1)
        assert ref.fetch().all()

    def f(x: torch.Tensor): ...

    array = np.zeros(4, dtype)
    assert Signature(f, "f").bind([array], {})[0][0].data_ptr() == array.ctypes.data


def test_an_array_parameter_views_a_torch_tensor(client, torch):
    ref = kept(client, torch.zeros(3))
    passed(client, NDArray[np.float32], ref)[:] = 1
    assert ref.fetch().tolist() == [1, 1, 1]


def test_torch_parameters_convert_and_refuse(client, torch):
    assert repr(passed(client, torch.Tensor, [[1, 2.5]])) == repr(torch.tensor([[1, 2.5]]))
    assert passed(client, Annotated[torch.Tensor, ROWS], np.ones((2, 3), "f2")).dtype == torch.float32
    assert refusal(client, Annotated[torch.Tensor, ROWS], kept(client, torch.ones(3))) == (
        "expected float32[batch, 3], got float32[3] at args[0]"
    )
    assert refusal(client, torch.Tensor, np.zeros(2, "int4")) == (
        "expected torch.Tensor, got int4[2] at args[0]; torch has no dtype int4"
    )


def test_what_cannot_be_viewed_is_copied_unless_it_is_a_refs(torch):
    def f(tensor: torch.Tensor = None, array: np.ndarray = None): ...

    signature = Signature(f, "f")
    for name, value in [("tensor", np.arange(3)[::-1]), ("array", torch.tensor([1j]).conj())]:
        assert signature.bind([], {name: value})[1][name].tolist() == value.tolist()
        with pytest.raises(BadArgument, match=f"cannot view at .*; {IN_PLACE}"):
            signature.bind([], {name: value}, {id(value)})


def test_a_tensor_on_another_device_is_no_array(torch):
    def f(x: np.ndarray): ...

    with pytest.raises(BadArgument, match=r"got a tensor on meta:0 at args\[0\]; .* annotate the parameter as torch"):
        Signature(f, "f").bind([torch.empty(1, device="meta")], {})


def test_binding_does_not_import_torch():
    program = """
import sys, numpy
from packcall_server._binding import Signature
def f(x: numpy.ndarray, y: "dict[str, numpy.dtype]"): ...
Signature(f, "f").bind([[1], {"a": "float32"}], {})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class Scores(TypedDict):
    logits: Rows
    label: str


@dataclasses.dataclass
class Mask:
    mask: NDArray[np.bool_]


@pytest.mark.parametrize(
    ("annotation", "outputs"),
    [
        (Rows, {"output": ROWS}),
        (np.ndarray, {"output": TensorSpec(None, None)}),
        (int, {"output": None}),
        (Scores, {"logits": ROWS, "label": None}),
        (Mask, {"mask": TensorSpec(np.dtype(bool), None)}),
        (tuple[Rows, int], {"output_0": ROWS, "output_1": None}),
        (None, {}),
        (dict[str, np.ndarray], None),
        (Any, None),
    ],
)
def test_tensor_metadata(annotation, outputs):
    def f(rows: Rows, other, *more, words: NDArray[np.str_] | None = None, **rest) -> annotation: ...

    parameters = Signature(f, "f").parameters
    inputs = {name: each.converter.tensor_spec() for name, each in parameters.by_name.items()}
    assert inputs == {"rows": ROWS, "other": None, "words": TensorSpec(np.dtype(object), None)}
    parts = parameters.result.named_parts()
    assert repr(parts and {name: part.tensor_spec() for name, part in parts.items()}) == repr(outputs)
