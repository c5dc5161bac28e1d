"""Annotations check and convert. Arrays are in test_binding_tensors.py, and signatures in test_signatures.py."""

import collections
import dataclasses
import enum
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, NamedTuple, NewType, Optional, Protocol, TypedDict, TypeVar, Union

import numpy as np
import pytest

import packcall
from packcall import BadArgument, Engine
from packcall_server import Registry, Server


class Color(enum.Enum):
    RED = "red"
    ONE = 1


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Size:
    width: float
    height: float = 1.0
    area: float = dataclasses.field(init=False)

    def __post_init__(self):
        if self.width < 0:
            raise ValueError("negative width")
        self.area = self.width * self.height


@dataclasses.dataclass
class Tree:
    color: Color
    children: list["Tree"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Open:
    id: int


@dataclasses.dataclass
class Delete:
    id: int


@dataclasses.dataclass
class Rename:
    id: int
    to: str = ""


@dataclasses.dataclass
class Lookup:
    id: str


class Tagged(TypedDict, total=False):
    tag: str


class Options(Tagged):
    size: int
    scale: float


class Circle(TypedDict):
    radius: float
    kind: Literal["circle"]


class Square(TypedDict):
    kind: Literal["square"]
    side: float


class Point(NamedTuple):
    x: float
    y: float = 0.0


class Quacks(Protocol):
    def quack(self): ...


class Left(TypedDict):
    child: Union["Left", "Right", None]
    leaf: str


class Right(TypedDict):
    child: Union["Left", "Right", None]
    leaf: float


Json = Union[dict[str, "Json"], list["Json"], str, float, None]  # noqa: UP007
Meters = NewType("Meters", float)

app = Registry()
received = []


@app.object
class Model:
    def size(self) -> int:
        return 3


@app.object
@dataclasses.dataclass
class Session:
    user: str

    def whose(self) -> str:
        return self.user


@pytest.fixture(scope="module")
def client():
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        yield client


def passed(client, annotation, value):
    """What a function with that annotation gets."""

    def f(x: annotation):
        received.append(x)

    app.function("f", override=True)(f)
    client.call("f", value)
    return received.pop()


def returned(client, annotation, value):
    def f() -> annotation:
        return value

    app.function("f", override=True)(f)
    return client.call("f")


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (Any, {1: [None]}, {1: [None]}),
        (object, 1, 1),
        (None, None, None),
        (bool, True, True),
        (int, 2**64 - 1, 2**64 - 1),
        (float, 1, 1.0),
        (complex, 1, 1 + 0j),
        (complex, 1.5, 1.5 + 0j),
        (str, "a", "a"),
        (bytes, b"a", b"a"),
        (np.dtype, np.dtype("int8"), np.dtype("int8")),
        (np.dtype, "float32", np.dtype("float32")),
        (np.dtype, "bfloat16", np.dtype("bfloat16")),
        (Engine, "cuda:1", Engine("cuda", 1)),
        (np.float32, 1, np.float32(1)),
        (np.uint8, np.uint8(255), np.uint8(255)),
        (list[float], [1, 2.5], [1.0, 2.5]),
        (list[int], (1, 2), [1, 2]),
        (tuple[float, ...], [1, 2], (1.0, 2.0)),
        (tuple[int, float], [1, 2], (1, 2.0)),
        (tuple[()], [], ()),
        (Sequence[float], (1,), (1.0,)),
        (Iterable[float], [1], [1.0]),
        (dict[str, list[float]], {"b": [1], "a": []}, {"b": [1.0], "a": []}),
        (Mapping[Color, int], {"red": 1}, {Color.RED: 1}),
        (Optional[float], None, None),  # noqa: UP045
        (float | None, 1, 1.0),
        (float | int, 1, 1),
        (np.dtype | str, "float32", "float32"),
        (list[float] | list[int], [1], [1]),
        (list[int] | tuple[int, ...], (1,), (1,)),
        (Size | dict, {"width": 1}, {"width": 1}),
        (str | complex | float, 1, 1 + 0j),
        (Circle | Square, {"kind": "square", "side": 1}, {"kind": "square", "side": 1.0}),
        (Rename | Delete, Delete(1), Delete(1)),
        (Rename | Delete, Rename(1), Rename(1)),
        (Open | Lookup | None, Lookup("a"), Lookup("a")),
        (collections.OrderedDict[str, float], collections.OrderedDict(b=1), collections.OrderedDict(b=1.0)),
        (collections.Counter[str], collections.Counter("aab"), collections.Counter("aab")),
        (collections.deque[float], [1], collections.deque([1.0])),
        (set[Color], ["red", "red"], {Color.RED}),
        (frozenset, (1,), frozenset([1])),
        (bytearray, b"a", bytearray(b"a")),
        (Path, "a/b", Path("a/b")),
        (Path | str, "a/b", "a/b"),
        (Literal["a", 1, None], 1, 1),
        (Literal[Color.RED], "red", Color.RED),
        (Color, "red", Color.RED),
        (Access, Access.READ | Access.WRITE, Access(3)),
        (Size, {"width": 2}, Size(2.0)),
        (Size, Size(2, 3), Size(2.0, 3.0)),
        (Tree, Tree(Color.RED, [Tree(Color.ONE)]), Tree(Color.RED, [Tree(Color.ONE)])),
        (Options, {"scale": 1, "size": 2}, {"scale": 1.0, "size": 2}),
        (Point, [1], Point(1.0, 0.0)),
        (Point, {"y": 2, "x": 1}, Point(1.0, 2.0)),
        (Annotated[float, "a note"], 1, 1.0),
        (Meters, 1, 1.0),
        (TypeVar("T"), "a", "a"),
        (TypeVar("T", bound=float), 1, 1.0),
        (Quacks, 1, 1),
        (Json, {"a": [{"b": 1}]}, {"a": [{"b": 1.0}]}),
    ],
)
def test_an_argument_converts(client, annotation, sent, expected):
    assert repr(passed(client, annotation, sent)) == repr(expected)


DTYPE_ADVICE = 'name a portable one, such as "float32"'


@pytest.mark.parametrize(
    ("annotation", "sent", "message"),
    [
        (None, 0, "expected None, got int at args[0]"),
        (bool, 1, "expected bool, got int at args[0]"),
        (int, True, "expected int, got bool at args[0]"),
        (int, 1.0, "expected int, got float at args[0]"),
        (int, None, "expected int, got None at args[0]"),
        (int, np.zeros((2, 3)), "expected int, got float64[2, 3] at args[0]"),
        (float, True, "expected float, got bool at args[0]"),
        (float, 1j, "expected float, got complex at args[0]"),
        (str, b"a", "expected str, got bytes at args[0]"),
        (bytes, "a", "expected bytes, got str at args[0]"),
        *(
            (np.dtype, name, f'expected dtype, got "{name}" at args[0]; {DTYPE_ADVICE}')
            for name in ["float33", "datetime64", "V8", "i4,i4", "(999999,)f8", "U999999999", ">f4", ""]
        ),
        (np.dtype, None, "expected dtype, got None at args[0]"),
        (Engine, "gpu one", 'expected Engine, got "gpu one" at args[0]; name one such as "cuda:0"'),
        (np.uint8, 256, "256 is out of range for uint8 at args[0]"),
        (np.int32, 1.0, "expected int32, got float at args[0]"),
        (list[int], [1, "2"], "expected int, got str at args[0][1]"),
        (Sequence[str], "ab", "expected Sequence[str], got str at args[0]"),
        (tuple[int, int], [1], "expected tuple[int, int], got a list of 1 at args[0]"),
        (dict[str, int], {1: 1}, "expected keys of str, got the key 1 at args[0]"),
        (dict[str, int], {"a\n": None}, 'expected int, got None at args[0]["a\\n"]'),
        (dict[PurePath, int], {"a": 0, "a/": 1}, 'the key "a/" equals another as PurePath at args[0]'),
        (int | None, "a", "expected int | None, got str at args[0]"),
        (str | list[int], [1.5], "expected int, got float at args[0][0]"),
        (Square | Circle, {"kind": "circle", "radius": "1"}, 'expected float, got str at args[0]["radius"]'),
        (Literal["a", 1], True, "expected Literal['a', 1], got True at args[0]"),
        (Color, "blue", 'expected Color, got "blue" at args[0]; its values are "red", 1'),
        (Color, True, 'expected Color, got True at args[0]; its values are "red", 1'),
        (Size, [1], "expected Size, got list at args[0]"),
        (Size, {}, 'missing the field "width" of Size at args[0]'),
        (Size, {"widht": 1}, 'Size has no field "widht" at args[0]; did you mean "width"?'),
        (list[Size], [{"width": -1}], "cannot make a Size (ValueError: negative width) at args[0][0]"),
        (Tree, {"color": 1, "children": [0]}, 'expected Tree, got int at args[0]["children"][0]'),
        (Options, {"size": "big", "scale": 1}, 'expected int, got str at args[0]["size"]'),
        (Options | None, {"size": 1}, 'missing the field "scale" of Options at args[0]'),
        (Point, [1, 2, 3], "expected Point(x, y), got a list of 3 at args[0]"),
        (TypeVar("T", str, bytes), 1, "expected str | bytes, got int at args[0]"),
        (Callable[[int], int], 1, "expected Callable[[int], int], got int at args[0]"),
        (
            list[Open | Delete],
            [Delete(1)],
            "cannot tell Open from Delete, which has the same fields, at args[0][0]; "
            "give each a field whose type is a Literal of its own",
        ),
        (set[int], ["a"], "expected int, got str at args[0][0]"),
        (Path, 1, "expected Path, got int at args[0]"),
        (Model, {}, "expected Model, got dict at args[0]"),
    ],
)
def test_a_mismatch_names_what_and_where(client, annotation, sent, message):
    with pytest.raises(BadArgument) as caught:
        passed(client, annotation, sent)
    assert str(caught.value).startswith("f(x: ")
    assert str(caught.value).partition("): ")[2] == message
    assert not received


@pytest.mark.parametrize(
    ("annotation", "result", "expected"),
    [
        (float, 1, 1.0),
        (float, np.float32(0.5), 0.5),
        (int, np.int64(1), 1),
        (bool, np.True_, True),
        (str, np.str_("a"), "a"),
        (np.dtype, np.float32, np.dtype("float32")),
        (np.ndarray, [1, 2], np.array([1, 2])),
        (np.ndarray, np.float32(1), np.array(1, np.float32)),
        (Color, Color.RED, "red"),
        (dict[Color, list[Color | None]], {Color.RED: [Color.ONE, None]}, {"red": [1, None]}),
        (Literal[Color.RED], Color.RED, "red"),
        (Size, Size(2.0), {"width": 2.0, "height": 1.0, "area": 2.0}),
        (Tree, Tree(Color.RED), {"color": "red", "children": []}),
        (Point, Point(1), (1.0, 0.0)),
    ],
)
def test_a_result_converts(client, annotation, result, expected):
    assert repr(returned(client, annotation, result)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "result", "message"),
    [
        (int, 1.0, "f() -> int: expected int, got float at result"),
        (None, 0, "f() -> None: expected None, got int at result"),
        (Options, {"size": 1, "scale": None}, 'f() -> Options: expected float, got None at result["scale"]'),
    ],
)
def test_a_wrong_result_is_a_remote_error_since_the_function_ran(client, annotation, result, message):
    with pytest.raises(packcall.RemoteError) as caught:
        returned(client, annotation, result)
    assert (caught.value.kind, caught.value.message) == ("BadArgument", message)
    assert not isinstance(caught.value, BadArgument)


@app.function
def iterator() -> Iterator[float]:
    yield from (1, "2")


@app.function
def generator() -> Generator[float, None, None]:
    yield from (1, "2")


@app.function
async def async_iterator() -> AsyncIterator[float]:
    yield 1
    yield "2"


@pytest.mark.parametrize("name", ["iterator", "generator", "async_iterator"])
def test_each_yielded_item_is_checked(client, name):
    items = iter(client.call(name))
    assert repr(next(items)) == "1.0"
    with pytest.raises(packcall.RemoteError, match="expected float, got str at result"):
        next(items)


def test_objects_and_functions_pass_their_annotations_both_ways(client):
    assert returned(client, Session, Session("ada")).whose() == "ada"
    assert returned(client, list[Model], [Model()])[0].size() == 3
    assert returned(client, Callable[[], int], lambda: 4)() == 4
    assert isinstance(passed(client, Model | None, client.call("Model")), Model)
    assert callable(passed(client, Callable[[], int], lambda: 4))
    with pytest.raises(BadArgument, match=r"expected Model, got \S*Session at args\[0\]"):
        passed(client, Model, client.call("Session", "ada"))


def test_what_a_set_cannot_hold_is_a_bad_argument(client):
    with pytest.raises(BadArgument, match=r"cannot make a set \(.*unhashable.* at args\[0\]"):
        passed(client, set, [[]])


def test_a_stored_value_is_never_changed_and_is_copied_only_to_convert(client):
    value = {"converted": [1], "right": [2.0]}
    with client.put(value) as ref:
        stored = passed(client, Any, ref)
        converted = passed(client, dict[str, list[float]], ref)
        assert repr(converted) == "{'converted': [1.0], 'right': [2.0]}"
        assert converted["right"] is stored["right"]
        assert passed(client, Mapping[str, Sequence[int | float]], ref) is stored
        assert repr(ref.fetch()) == repr(value)


def test_an_ordered_dict_whose_keys_convert_is_still_one(client):
    app.function("make", override=True)(lambda: collections.OrderedDict(red=1))
    ref = client.function("make").options(keep=True)()
    got = passed(client, collections.OrderedDict[Color, int], ref)
    assert (type(got), got) == (collections.OrderedDict, {Color.RED: 1})


def test_a_result_that_contains_itself_is_refused(client):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(packcall.RemoteError, match="contains itself"):
        returned(client, Json, cycle)


@pytest.mark.parametrize("last_leaf", [1, None])
def test_nested_unions_do_not_take_exponential_time(client, last_leaf):
    """Each level fails as Left only after its child is done. Trying that child anew would take 2**29 steps."""
    value = {"child": None, "leaf": last_leaf}
    for _ in range(29):
        value = {"child": value, "leaf": 1}
    if last_leaf is None:
        with pytest.raises(BadArgument, match=r'got None at args\[0\](\["child"\]){29}\["leaf"\]'):
            passed(client, Left | Right, value)
    else:
        assert repr(passed(client, Left | Right, value)) == repr(value).replace("1", "1.0")
