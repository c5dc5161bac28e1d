"""Values there and back, through both clients."""

import collections
import dataclasses
import enum
import io
import struct
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import packcall
from packcall_server import Registry, Server

NUMPY_DTYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
ML_DTYPES = [
    "bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2", "uint2",
]  # fmt: skip


def nested(depth, wrap):
    value = 7
    for _ in range(depth):
        value = wrap(value)
    return value


def arbitrary_bits(name, shape):
    """Any bit pattern of the dtype may be in it: NaNs with payloads, subnormals, negative zero."""
    dtype = np.dtype(name)
    info = ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo
    bits = 1 if name == "bool" else min(info(dtype).bits, 8)
    count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(0).integers(0, 1 << bits, count, np.uint8).view(dtype).reshape(shape)


def assert_same(got, expected):
    """Equal to the bit, in the same order, and of the same type all the way down."""
    assert type(got) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist() if got.dtype.kind in "OT" else got.tobytes() == expected.tobytes()
        assert got.flags.writeable and got.flags.c_contiguous
        assert got.ctypes.data % 64 == 0
    elif isinstance(expected, (list, tuple)):
        for got_item, expected_item in zip(got, expected, strict=True):
            assert_same(got_item, expected_item)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (float, complex)):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", expected.real, expected.imag)
    else:
        assert got == expected


class Color(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 2


class Mode(str, enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Box:
    size: tuple
    label: object


class HasArray:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3.0)


class HasDLPack:
    def __init__(self):
        self.array = np.arange(6, dtype=np.int16).reshape(2, 3).T

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Frame(HasArray):
    """What packcall sees of a pandas or polars DataFrame."""

    columns = ("a", "b", "c")


class Column(HasArray):
    """What packcall sees of an Arrow array."""

    null_count = 1


class Structs(HasArray):
    """What packcall sees of a polars Series of structs."""

    dtype = types.SimpleNamespace(fields=["a", "b"])


class NestedColumn(HasArray):
    """What packcall sees of a polars Series of arrays."""

    dtype = types.SimpleNamespace(inner=int)
    explode = Column


class Unconvertible:
    def __array__(self, dtype=None, copy=None):
        raise ArithmeticError("too wide")


def subclass_of(base, *args):
    return type("Mine", (base,), {"__str__": lambda self: "overridden"})(*args)


def cyclic_list():
    value = [1]
    value.append(value)
    return value


def cyclic_dict():
    value = {"items": []}
    value["items"].append(value)
    return value


GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
# Too large to travel inside its frame, and larger than a chunk.
LARGE = np.arange(1100 * 1000, dtype=np.float32).reshape(1100, 1000)
STRING_DTYPE = [np.dtype("T")] if hasattr(np.dtypes, "StringDType") else []

UNCHANGED = {
    "none": None,
    "bools": [True, False],
    "ints": [0, 1, -1, -(2**63), 2**63 - 1, 2**63, 2**64 - 1],
    "floats": [0.0, -0.0, 1.0, 5e-324, float("inf"), -float("inf"), float("nan")],
    "complex": [0j, complex(-0.0, float("nan")), 1.5 - 2j],
    "str": ["", "a\0b\n", "\ufeffünï 漢字 🙂", "é" * 200_000],
    "bytes": [b"", bytes(range(256)), b"\xff\0" * 200_000],
    "long lists": [
        [*range(-100, 100), *(sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0))],
        [-(2**63), 2**63 - 1] * 100,
        tuple(range(70_000)),
        [0] * 200,
        [1] * 200 + [2**63],
        [0.1, -0.0, float("nan"), float("inf")] * 50,
        ["", "é"] * 100,
        [True, False] * 100,
        *([1] * 100 + [odd] + [1] * 100 for odd in (True, 1.0, None, "1", [1], 2**63, 2**70, LARGE)),
        ["a"] * 100 + ["é" * 200_000] + ["a"] * 100,
    ],
    "dtypes": [*map(np.dtype, [*NUMPY_DTYPES, *ML_DTYPES, "U5", "S3", "O"]), *STRING_DTYPE],
    "engine": packcall.Engine("cuda", 3),
    "empty containers": [[], (), {}, [[]], ((),), {"": {}}],
    "dict order": {"z": 1, "a": 2, "m": 3},
    "key types": {"1": 0, 1: 0, b"1": 0, 1.5: 0, None: 0, False: 0, (1, ("a",)): 0, 2j: 0, np.dtype("int8"): 0},
    "deep lists": nested(30, lambda value: [value]),
    "deep tuples": nested(30, lambda value: (value,)),
    "deep dicts": nested(30, lambda value: {"key": value}),
    "a deep tensor": nested(29, lambda value: {"key": GRID if isinstance(value, int) else value}),
    "a repeated value": [GRID, GRID, [1]] * 2,
    **{
        name: [arbitrary_bits(name, shape) for shape in [(), (0, 4), (7,), (3, 5), (200_001,)]]
        for name in (*NUMPY_DTYPES, *ML_DTYPES)
    },
    "text arrays": [
        np.array(items, dtype)
        for dtype in ["U9", object, *STRING_DTYPE]
        for items in ([["", "a\0b"], ["漢字🙂", "longest"]], "one", [], ["x" * 9] * 20_000)
    ],
    "bytes arrays": [np.array([[b"", b"\0\xff"]], dtype) for dtype in ["S4", object]],
    "trailing NULs": [np.array(["a\0"], object), np.array([b"a\0"], object)],
    "layouts": [
        layout
        for array in (GRID, LARGE, arbitrary_bits("int4", (3, 5)), np.array([["a", "bc"], ["d", ""]]))
        for layout in (array.T, array[::-1, ::-1], array[:, 1::2], np.broadcast_to(array[0], array.shape))
    ],
}

# What is sent, and what arrives.
TRANSLATED = {
    "big-endian": (
        [GRID.astype(">f4"), LARGE.astype(">i8").T, np.array([1 + 2j], ">c16"), np.array(["é"], ">U2")],
        [GRID, LARGE.astype("i8").T, np.array([1 + 2j]), np.array(["é"], "U2")],
    ),
    "unaligned": (np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1), GRID.reshape(-1)),
    "bools other than 1": (np.frombuffer(b"\0\1\2\xff", bool), np.array([False, True, True, True])),
    "long long": (np.array([1], np.longlong), np.array([1], np.int64)),
    "__array__": (HasArray(), np.arange(3.0)),
    "__dlpack__": (HasDLPack(), HasDLPack().array),
    "array subclass": (GRID.view(type("Mine", (np.ndarray,), {})), GRID),
    "NumPy scalars": (
        [np.True_, np.int8(-3), np.uint64(2**64 - 1), np.float32(0.5), np.float64(-0.0), np.complex64(1j)],
        [True, -3, 2**64 - 1, 0.5, -0.0, 1j],
    ),
    "NumPy strings": ([np.str_("a\0"), np.bytes_(b"b\0")], ["a\0", b"b\0"]),
    "ml_dtypes scalars": ([ml_dtypes.bfloat16(1.5), ml_dtypes.int4(-2)], [1.5, -2]),
    "scalar classes": ([np.float32, ml_dtypes.bfloat16], [np.dtype("float32"), np.dtype("bfloat16")]),
    "mappings": (
        [collections.OrderedDict(b=1, a=2), types.MappingProxyType({1: 2}), collections.Counter("aa")],
        [{"b": 1, "a": 2}, {1: 2}, {"a": 2}],
    ),
    "dataclass": (Box((1, 2), Box((), GRID)), {"size": (1, 2), "label": {"size": (), "label": GRID}}),
    "an Enum in a dataclass": (Box((Color.RED,), Color.RED), {"size": ("red",), "label": "red"}),
    "an Enum": ({Color.RED: Color.RED}, {"red": "red"}),
    "named tuple": (collections.namedtuple("Point", "x y")(1, 2), (1, 2)),
    "enums with a base": ([Level.HIGH, Mode.FAST], [2, "fast"]),
    "subclasses": (
        [subclass_of(type(value), value) for value in (1, 1.5, 1j, "a", b"b", [1], (1,), {1: 2})],
        [1, 1.5, 1j, "a", b"b", [1], (1,), {1: 2}],
    ),
}
CASES = {**{name: (value, value) for name, value in UNCHANGED.items()}, **TRANSLATED}

GENERAL_ADVICE = "convert it to plain values, or teach both ends its type with packcall.register_type"

# A value, and its message with the path's root left open.
REFUSED = {
    "object": (object(), f"cannot send object at {{}}; {GENERAL_ADVICE}"),
    "class": (int, f"cannot send type at {{}}; {GENERAL_ADVICE}"),
    "range": ({"tags": range(1)}, 'cannot send range at {}["tags"]; send a list'),
    "memoryview": (memoryview(b"a"), "cannot send memoryview at {}; send bytes, or an array of uint8"),
    "after a tensor": ({3: (LARGE, range(1))}, "cannot send range at {}[3][1]; send a list"),
    "in a dataclass": (Box((), range(1)), 'cannot send range at {}["label"]; send a list'),
    "a huge int": (2**2**20, "an int of 1048577 bits, past the most (1048576) at {}; send it as bytes"),
    "surrogate": ("a\ud800", "cannot send a str with a lone surrogate (character 1) at {}; send it as bytes"),
    "cyclic list": (cyclic_list(), "cannot send list that contains itself at {}[1]; break the cycle"),
    "cyclic dict": ([cyclic_dict()], 'cannot send dict that contains itself at {}[0]["items"][0]; break the cycle'),
    "too deep": (
        nested(31, lambda value: [value]),
        f"cannot send list nested over 30 deep at {{}}{'[0]' * 30}; flatten it",
    ),
    "frame": (
        Frame(),
        f"cannot send {__name__}.Frame without losing its columns at {{}}; send a dict of columns, or .to_numpy()",
    ),
    "fields": (Structs(), f"cannot send {__name__}.Structs without losing its fields at {{}}; send a dict of them"),
    "inner nulls": (
        NestedColumn(),
        f"cannot send {__name__}.NestedColumn without losing its nulls at {{}}; fill them, or send a list",
    ),
    "no array": (
        Unconvertible(),
        f"cannot read {__name__}.Unconvertible as an array (too wide) at {{}}; send a NumPy array",
    ),
    "nulls": (Column(), f"cannot send {__name__}.Column without losing its nulls at {{}}; fill them, or send a list"),
    "masked array": (
        np.ma.masked_array([1], [True]).view(type("Masked", (np.ma.MaskedArray,), {"__module__": "builtins"})),
        "cannot send Masked without losing its mask at {}; send its data and mask, or .filled()",
    ),
    "mixed objects": (
        np.array(["a", 1], object),
        "cannot send an array of dtype object that holds int at {}; it may hold only str or only bytes, so send a list",
    ),
    "big-endian dtype": (np.dtype(">f4"), "cannot send the byte order of dtype >f4 at {}; use dtype.newbyteorder('=')"),
}  # fmt: skip
if np.dtype(np.longdouble).itemsize > 8:
    REFUSED["long double"] = (np.longdouble(1), f"cannot send dtype {np.dtype('g')} at {{}}; convert it to float64")
if STRING_DTYPE:
    REFUSED["missing strings"] = (
        np.array(["a"], np.dtypes.StringDType(na_object=None)),
        "cannot send dtype StringDType(na_object=None) at {}; send a list",
    )

app = Registry()
received = []


@app.function
def take(*args, **kwargs):
    received.append((args, kwargs))


@app.function
def give(name):
    return CASES[name][0]


@app.function
def give_refused(name):
    return REFUSED[name][0]


@app.function
def echo(value):
    return value


@app.function
def scribble(array):
    array[...] = -1
    return array


@pytest.fixture(scope="module")
def address():
    with Server(app, listen="127.0.0.1:0") as server:
        yield server.address


@pytest.fixture(scope="module")
def client(address):
    with packcall.connect(address) as client:
        yield client


@pytest.fixture(params=["blocking", "asyncio"])
async def call(request, address, client):
    async def call_blocking(*args, **kwargs):
        return client.call(*args, **kwargs)

    received.clear()
    if request.param == "blocking":
        yield call_blocking
    else:
        async with packcall.aio.connect(address) as aio_client:
            yield aio_client.call


@pytest.mark.parametrize("name", CASES)
async def test_a_value_travels_as_argument_keyword_and_result(call, name):
    sent, expected = CASES[name]
    await call("take", sent, key=sent)
    (argument,), keywords = received.pop()
    assert_same(argument, expected)
    assert_same(keywords, {"key": expected})
    assert_same(await call("give", name), expected)


def test_a_file_object_is_told_to_send_its_contents(client):
    with pytest.raises(packcall.UnsupportedValue, match=r"BytesIO at args\[0\]; send what its read\(\) returns"):
        client.call("take", io.BytesIO(b"a"))


@pytest.mark.parametrize("name", REFUSED)
async def test_what_cannot_travel_is_refused_with_its_path(call, name):
    value, message = REFUSED[name]
    with pytest.raises(packcall.UnsupportedValue) as argument:
        await call("take", 0, value)
    assert str(argument.value) == message.replace("{}", "args[1]")
    with pytest.raises(packcall.UnsupportedValue) as keyword:
        await call("take", key=value)
    assert str(keyword.value) == message.replace("{}", 'kwargs["key"]')
    assert not received

    with pytest.raises(packcall.RemoteError) as result:
        await call("give_refused", name)
    assert (result.value.kind, result.value.message) == ("UnsupportedValue", message.replace("{}", "result"))
    assert not isinstance(result.value, packcall.UnsupportedValue)
    assert await call("echo", 1) == 1


async def test_keywords_keep_their_order_and_may_be_any_text(call):
    keywords = {"name": 1, "timeout": 2, "self": 3, "not an identifier": 4, "": 5}
    await call("take", **keywords)
    assert_same(received.pop()[1], keywords)


@pytest.mark.parametrize("array", [GRID, LARGE, GRID.T, LARGE.astype(">f4")], ids=["small", "large", "T", "big-endian"])
async def test_the_callers_array_is_never_changed(call, array):
    mine = array.copy(order="K")
    result = await call("scribble", mine)
    assert (result == -1).all()
    assert mine.dtype == array.dtype and mine.tobytes() == array.tobytes()
    assert not np.shares_memory(result, mine)


async def test_each_received_array_has_its_own_memory(call):
    arrays = await call("echo", [GRID, GRID, LARGE, LARGE])
    arrays[0][...] = arrays[2][...] = -1
    await call("echo", [-GRID, -LARGE, -LARGE])
    assert_same([arrays[1], arrays[3]], [GRID, LARGE])


async def test_torch_tensors_arrive_as_arrays(call):
    torch = pytest.importorskip("torch")
    grid = torch.from_numpy(GRID.copy())
    sent = [
        grid.clone().requires_grad_() * 1,
        torch.nn.Parameter(grid),
        grid.permute(2, 1, 0),
        grid.bfloat16().permute(2, 1, 0),
        grid.to(torch.float8_e4m3fn),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.tensor([1j]).conj(),
        torch.bfloat16,
        grid.shape,
    ]
    expected = [
        GRID,
        GRID,
        GRID.T,
        GRID.T.astype("bfloat16"),
        GRID.astype("float8_e4m3fn"),
        np.array(1.5, "bfloat16"),
        np.array([1j], "complex64").conj(),
        np.dtype("bfloat16"),
        (2, 3, 4),
    ]
    assert_same(await call("echo", sent), expected)
    with pytest.raises(packcall.UnsupportedValue, match=r"cannot read torch.Tensor as an array .* at args\[0\]"):
        await call("echo", grid.to("meta"))


def test_a_client_can_ask_for_torch_tensors(address):
    torch = pytest.importorskip("torch")
    with packcall.connect(address, tensors="torch") as client:
        large, bfloat, text = client.call("echo", [LARGE, GRID.astype("bfloat16"), np.array(["a"])])
    assert torch.equal(large, torch.from_numpy(LARGE))
    assert bfloat.dtype == torch.bfloat16 and bfloat.tolist() == GRID.tolist()
    assert_same(text, np.array(["a"]))


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.text(),
    st.binary(),
    st.floats(),
    st.complex_numbers(),
)
KEYS = st.recursive(SCALARS, lambda keys: st.lists(keys, max_size=3).map(tuple), max_leaves=3)
SHAPES = numpy_st.array_shapes(min_dims=0, min_side=0, max_dims=4, max_side=4)
ARRAYS = st.one_of(
    numpy_st.arrays(st.sampled_from([*NUMPY_DTYPES, "U3", "S3"]), SHAPES),
    st.builds(arbitrary_bits, st.sampled_from(ML_DTYPES), SHAPES),
    st.builds(arbitrary_bits, st.sampled_from(NUMPY_DTYPES), st.tuples(st.integers(0, 40_000))),
).flatmap(lambda array: st.sampled_from([array, array.T, np.asarray(np.flip(array), array.dtype)]))
VALUES = st.recursive(
    SCALARS | ARRAYS,
    lambda values: st.lists(values) | st.lists(values).map(tuple) | st.dictionaries(KEYS, values),
    max_leaves=12,
)


@settings(max_examples=150)
@given(value=VALUES)
def test_any_value_comes_back_the_same(client, value):
    assert_same(client.call("echo", value), value)
