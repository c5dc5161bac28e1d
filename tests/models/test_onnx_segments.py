import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packcall._errors import UnsupportedValue
from packcall._values import dtypes

onnx = pytest.importorskip("onnx")

from onnx import TensorProto, helper, numpy_helper  # noqa: E402

from packcall.onnx import from_segments, to_segments  # noqa: E402

NUMBERS = [
    dtype
    for dtype in map(helper.tensor_dtype_to_np_dtype, sorted(helper.get_all_tensor_dtypes()))
    if dtypes.is_number(dtype)
]


def random_bits(dtype, shape):
    """Every bit pattern, NaNs included."""
    bits = 1 if dtype.kind == "b" else min(dtypes.element_bits(dtype), 8)
    data = np.random.default_rng(0).integers(0, 1 << bits, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def piece(begin, end, dims=(2, 3), data_type=TensorProto.FLOAT, **fields):
    fields = fields or {"float_data": range(begin, end)}
    return TensorProto(dims=dims, data_type=data_type, segment={"begin": begin, "end": end}, **fields)


def test_the_shared_dtypes_include_the_odd_ones():
    assert {"bool", "complex128", "bfloat16", "float8_e5m2", "float4_e2m1fn", "int4"} <= {d.name for d in NUMBERS}


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_dtype_round_trips_in_any_order(dtype):
    array = random_bits(dtype, (7, 11, 13))
    protos = [proto.SerializeToString() for proto in to_segments(array, max_bytes=100)]
    assert len(protos) > 2
    assert max(map(len, protos)) <= 100
    random.Random(0).shuffle(protos)
    joined = from_segments(map(TensorProto.FromString, protos))
    assert_identical(joined, array)
    assert joined.flags.writeable


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5)])
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_a_tensor_that_fits_is_what_onnx_itself_writes(dtype, shape):
    array = random_bits(dtype, shape)
    expected = numpy_helper.from_array(array, "x")
    assert to_segments(array, max_bytes=expected.ByteSize(), name="x") == [expected]
    assert_identical(from_segments([expected]), array)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_typed_fields_cut_at_odd_elements(dtype):
    array = np.array([1, 1, 0, 1, 0, 0, 1] if dtype.name != "float8_e8m0fnu" else [1, 2, 4, 8, 1, 2, 4]).astype(dtype)
    protos = []
    for begin, end in [(3, 7), (0, 3)]:
        proto = helper.make_tensor("", helper.np_dtype_to_tensor_dtype(dtype), [end - begin], array[begin:end])
        assert not proto.raw_data
        proto.dims[:] = array.shape
        proto.segment.begin, proto.segment.end = begin, end
        protos.append(proto)
    assert_identical(from_segments(protos), array)


def test_segments_are_flat_element_ranges_with_the_full_dims():
    array = np.arange(60, dtype=np.float64).reshape(3, 20)
    protos = to_segments(array, max_bytes=220, name="w")
    assert [(proto.segment.begin, proto.segment.end) for proto in protos] == [(0, 25), (25, 50), (50, 60)]
    assert {(proto.name, tuple(proto.dims)) for proto in protos} == {("w", (3, 20))}
    assert np.frombuffer(protos[2].raw_data).tolist() == list(range(50, 60))


@pytest.mark.parametrize(
    "view",
    [np.transpose, np.flip, lambda x: x.astype(">i4"), lambda x: np.broadcast_to(x[0], (4, 10))],
    ids=["transposed", "reversed", "big-endian", "broadcast"],
)
def test_any_layout(view):
    array = view(np.arange(50, dtype=np.int32).reshape(5, 10))
    assert from_segments(to_segments(array, max_bytes=64)).tolist() == array.tolist()


def test_a_torch_tensor():
    torch = pytest.importorskip("torch")
    joined = from_segments(to_segments(torch.arange(50, dtype=torch.bfloat16), max_bytes=64))
    assert_identical(joined, np.arange(50).astype("bfloat16"))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=40), max_size=30), st.integers(200, 400))
def test_text_round_trips_within_the_limit(texts, max_bytes):
    protos = to_segments(np.array(texts, object), max_bytes=max_bytes)
    assert max(proto.ByteSize() for proto in protos) <= max_bytes
    assert from_segments(reversed(protos)).tolist() == texts


def test_strings_are_text_unless_one_is_not_utf8():
    assert from_segments(to_segments(np.array([["é", ""], ["b", "c"]]))).tolist() == [["é", ""], ["b", "c"]]
    binary = [b"plain" * 5, b"\xff\0"]
    assert from_segments(to_segments(np.array(binary, object), max_bytes=38)).tolist() == binary


def test_raw_and_typed_pieces_mix_and_empty_ones_are_harmless():
    raw = piece(4, 6, raw_data=np.float32([4, 5]).tobytes())
    assert from_segments([raw, piece(2, 2), piece(0, 4)]).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("protos", "message"),
    [
        ([], "there are no segments"),
        ([piece(1, 6)], "a gap: no segment has the elements [0, 1)"),
        ([piece(0, 2), piece(3, 6)], "a gap: no segment has the elements [2, 3)"),
        ([piece(0, 4)], "a gap: no segment has the elements [4, 6)"),
        ([piece(0, 4), piece(3, 6)], "an overlap: two segments have the elements [3, 4)"),
        ([piece(0, 6), piece(0, 6)], "an overlap: two segments have the elements [0, 6)"),
        ([piece(0, 7)], "the segment [0, 7) is not a range within the tensor's 6 elements"),
        ([piece(-1, 6)], "the segment [-1, 6) is not a range"),
        ([piece(0, 3), piece(3, 6, dims=(3, 2))], "a mismatch in dims: one segment has [2, 3] and another [3, 2]"),
        ([piece(0, 3), piece(3, 6, data_type=11)], "a mismatch in data type: one segment has FLOAT and another DOUBLE"),
        ([piece(0, 3, name="a"), piece(3, 6, name="b")], "a mismatch in name: one segment has a and another b"),
        ([piece(0, 6, float_data=[1])], "a mismatch in the segment [0, 6): its float_data has length 1, not 6"),
        ([piece(0, 6, raw_data=bytes(25))], "its raw_data has length 25, not 24"),
        ([piece(0, 6, raw_data=bytes(24), float_data=[1])], "it has both raw_data and float_data"),
        ([piece(0, 6, data_type=TensorProto.INT4, raw_data=bytes(6))], "its raw_data has length 6, not 3"),
        ([piece(0, 6, data_type=0)], "the data type UNDEFINED is not supported"),
        ([piece(0, 6, dims=(-2, -3))], "the dims [-2, -3] are negative"),
        ([piece(0, 6, data_location=TensorProto.EXTERNAL)], "the data is in an external file"),
        ([TensorProto(dims=[1 << 50], data_type=TensorProto.FLOAT)], "its float_data has length 0"),
    ],
)
def test_what_is_wrong_is_named(protos, message):
    with pytest.raises(ValueError) as raised:
        from_segments(protos)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("array", "max_bytes", "error", "message"),
    [
        (np.zeros(9), 12, ValueError, "max_bytes=12 leaves no room for element 0"),
        (np.zeros(9), -1, ValueError, "leaves no room"),
        (np.zeros(0), 1, ValueError, "leaves no room"),
        (np.array(["a", "b" * 99]), 50, ValueError, "no room for element 1"),
        (np.zeros(2, "datetime64[s]"), 99, TypeError, "datetime64"),
        (np.array([1, "a"], object), 99, TypeError, "only str or bytes, not int"),
        ([1, 2], 99, TypeError, "takes a tensor, not list"),
        (np.ma.masked_array([1], [True]), 99, UnsupportedValue, "its mask"),
    ],
)
def test_what_cannot_be_split_is_refused(array, max_bytes, error, message):
    with pytest.raises(error, match=message):
        to_segments(array, max_bytes=max_bytes)


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": TensorProto.UINT8, "int32_data": [300]},
        {"data_type": TensorProto.UINT8, "int32_data": [-1]},
        {"data_type": TensorProto.UINT32, "uint64_data": [2**33]},
        {"data_type": TensorProto.FLOAT16, "int32_data": [1 << 16]},
    ],
)
def test_typed_data_that_its_dtype_cannot_hold_is_refused(fields):
    with pytest.raises(ValueError, match="out of range"):
        from_segments([TensorProto(dims=[1], **fields)])


def test_the_limit_may_be_written_as_a_float():
    assert to_segments(np.arange(1000), 1e3) == to_segments(np.arange(1000), 1000)
