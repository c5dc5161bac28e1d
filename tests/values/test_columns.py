"""A value that travels as columns arrives, fails and counts exactly as it does an item at a time."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import random
import tracemalloc
import uuid

import ml_dtypes
import numpy as np
import pytest
from google.protobuf.message import DecodeError

import packcall
from packcall._values import extensions, fields
from packcall._values.decode import Decoder, Importer, ValueLimits
from packcall._values.encode import NO_EXPORTS, Encoder, Exporter
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import ExchangeRequest, Payload
from packcall_server._formats.codec import decoder_of
from tests.values.same import assert_same, exact

Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", "LOW HIGH")
Colour = enum.Enum("Colour", {"RED": "red", "NONE": None, "PAIR": (1, 2)})


class Label(str):
    pass


@dataclasses.dataclass
class Box:
    side: object


@dataclasses.dataclass
class Checked:
    side: object

    def __post_init__(self):
        pass


def encode(value, columns=True, exporter=NO_EXPORTS, **options):
    encoder = Encoder(Payload(), exporter, columns=columns, **options)
    encoder.add(value, "value")
    return encoder


def travel(value, columns=True, importer=None, **options):
    encoder = encode(value, columns, **options)
    payload = Payload.FromString(encoder.payload.SerializeToString())
    return decoder_of(payload, encoder.parts, importer or Importer()).only_value("value")


def outcome(value, columns, **options):
    try:
        return exact(travel(value, columns, **options))
    except packcall.PackcallError as error:
        return repr(error)


def limited(**limits):
    importer = Importer()
    importer.limits = ValueLimits(**limits)
    return importer


LEAVES = [
    [None],
    [True, False],
    [0, 1, 255, 256, 1 << 32, (1 << 64) - 1],
    [-1, 127, 128, -129, 1 << 31, -(1 << 63)],
    [-128, 127],
    [3, 1 << 64, -1, 1 << 63],
    [0.0, -0.0, 1.0, float("nan"), float("inf")],
    ["", "a", "é", "😀", "\ufeff"],
    ["a\0b", "c"],
    ["", "é" * 200, "a" * 300],
    [b"", b"\0", b"ab"],
    [Label("a"), np.str_("b")],
    [Level.LOW, Level.HIGH],
    list(Colour),
    [np.float32(0.1), np.float32(2)],
    [np.int8(-1), np.uint64(1 << 63), np.True_, np.float64(1), ml_dtypes.bfloat16(1.5), np.complex64(1j)],
    [np.ones((2, 3), np.float32), np.zeros((0, 1), np.float32), np.arange(6, dtype=np.float32).reshape(2, 3).T],
    [np.array(1.5), np.array(2.5)],
    [packcall.Engine("cuda:1")],
    [np.array([2, 0], np.uint8).view(bool), np.ones(1, bool)],
    [np.ones(2, ml_dtypes.bfloat16)],
    [np.ones(2, ">i4"), np.ones(3, ml_dtypes.int4), np.array(["a"]), np.ones(1), np.empty((0, 1 << 33), np.uint8)],
    [datetime.datetime(2020, 1, 2, fold=1), datetime.datetime(1, 2, 3, 4, 5, 6, 7, datetime.timezone.utc)],
    [datetime.time(1), datetime.timedelta(-1), decimal.Decimal("1.10"), uuid.UUID(int=7), pathlib.PurePosixPath("a")],
    [datetime.date(2020, 1, 2), 1j, {1, 2}, np.dtype("int8"), packcall.Extension("unknown", [1] * 40)],
]
KEYS = [["a", "b", "c"], ["b", "a"], [1, "1"], [True, "1"], [1.0, "1"], [Label("a"), "b"], [(1, 2), None], []]


def maker(rng, depth, leaves):
    """A function that makes values which are mostly alike."""
    kind = rng.choice(["leaf", "leaf", "either", "ragged", "row", "record", "wide", "instance"] if depth else ["leaf"])
    if kind == "leaf":
        choices = rng.choice(leaves)
        return lambda: rng.choice(choices)
    inner = [maker(rng, depth - 1, leaves) for _ in range(3)]
    if kind == "either":
        return lambda: rng.choices(inner, [20, 10, 1])[0]()
    if kind == "ragged":
        cls = rng.choice([list, tuple])
        return lambda: cls(inner[0]() for _ in range(rng.randrange(3)))
    if kind == "row":
        cls = rng.choice([list, tuple, Point._make])
        return lambda: cls([inner[0](), inner[1]()])
    if kind == "instance":
        cls = rng.choice([Box, Checked, lambda side: fields.marked({"side": side}, rng.choice([(), ["side"]]))])
        return lambda: cls(inner[0]())
    if kind == "wide":
        return lambda: {rng.randrange(99): inner[0]() for _ in range(rng.randrange(3))}
    layouts, cls = rng.sample(KEYS, rng.choice([1, 1, 2])), rng.choice([dict, dict, collections.OrderedDict])
    return lambda: cls(zip(rng.choice(layouts), [make() for make in inner], strict=False))


def any_long_value(seed, leaves=LEAVES):
    rng = random.Random(seed)
    make = maker(rng, 3, leaves)
    items = [make() for _ in range(rng.choice([12, 40, 70]))]
    return rng.choice([list, list, tuple, lambda items: {f"k{index}": item for index, item in enumerate(items)}])(items)


def marks(value):
    """Which dicts are an instance's fields, with those that were not set."""
    if isinstance(value, dict):
        return list(getattr(value, "unset", ["plain"])), marks(list(value.values()))
    return list(map(marks, value)) if isinstance(value, list | tuple) else None


def test_any_value_arrives_as_it_does_an_item_at_a_time():
    kinds = collections.Counter()
    for seed in range(400):
        value = any_long_value(seed)
        got, expected = travel(value, inline_bytes=seed % 2 * 10**6), travel(value, columns=False)
        assert exact(got) == exact(expected) and marks(got) == marks(expected), seed
        pending = [encode(value).payload.values[0].column]
        for column in pending:
            kinds[column.kind] += 1
            pending += column.columns
    assert all(kinds[kind] > 5 for kind in pb.ColumnKind.values())


@pytest.mark.parametrize("faults", [[object(), "\ud800", {Box: 1}], [packcall.Extension("packcall.date", "no")]])
def test_a_fault_has_the_same_path(faults):
    leaves = [[*choices * 20, *faults] for choices in LEAVES[:11]]
    failures = 0
    for seed in range(150):
        value = any_long_value(seed, leaves)
        expected = outcome(value, False)
        failures += isinstance(expected, str)
        assert outcome(value, True) == expected, seed
    assert failures > 50


@pytest.mark.parametrize(
    "value",
    [
        {**dict.fromkeys(range(40)), (1, (np.ones(1).view(type("Key", (np.ndarray,), {"__hash__": lambda _: 0})),)): 2},
        [{"a": 1}] * 20 + [{"\ud800": 1}] * 20,
        [{}] * 20 + [{Colour.RED: 1, "red": 2}],
        {frozenset([(number,) * 40]): number for number in range(40)},
    ],
)
def test_keys_are_checked_alike(value):
    assert outcome(value, True) == outcome(value, False)


def test_a_fault_among_extensions_has_the_same_path():
    class Zone(datetime.tzinfo):
        def utcoffset(self, moment):
            return moment and datetime.timedelta(0)

    times = [{"at": datetime.datetime(2020, 1, 2, tzinfo=Zone() if row == 17 else None)} for row in range(20)]
    assert outcome(times, True) == outcome(times, False) and '[17]["at"]' in outcome(times, True)
    encoder = encode([datetime.date(2020, 1, day) for day in range(1, 21)])
    texts = encoder.payload.values[0].column.columns[0].columns[0].data
    texts.data = texts.data.replace(b"01-18", b"13-18")
    with pytest.raises(packcall.UnsupportedValue, match=r"packcall.date.*value\[17\]"):
        Decoder(encoder.payload, {}).only_value("value")


def test_keys_that_share_a_hash_are_refused():
    crowd = {(number * ((1 << 61) - 1),): None for number in range(300)}
    with pytest.raises(packcall.LimitExceeded, match="300 keys that share one hash"):
        travel(crowd)


def test_the_limits_fall_at_the_same_place():
    def least(value, name, columns):
        low, high = 0, 1 << 12
        while low < high:
            middle = (low + high) // 2
            try:
                encoder = encoders[columns]
                Decoder(encoder.payload, {}, limited(**{name: middle})).only_value("value")
                high = middle
            except packcall.LimitExceeded:
                low = middle + 1
        return low

    for seed in range(25):
        value = any_long_value(seed)
        encoders = {columns: encode(value, columns) for columns in (True, False)}
        for name in ("max_values", "max_depth", "max_rank"):
            assert least(value, name, True) == least(value, name, False), (seed, name)


def test_memory_is_asked_for_before_it_is_taken():
    class Counting(Importer):
        reserved = 0

        def reserve(self, size):
            assert tracemalloc.get_traced_memory()[1] < 2 * self.reserved + 100_000
            self.reserved += size

    shapes = [{"a": None}, [[]] * 3, "😀" + "a" * 999, np.ones(0), np.ones(999), b"a" * 999, 0.5]
    for value in [*([shape] * 5000 for shape in shapes), {"outer": {key: [{}] * 200 for key in "abcdefg"}}]:
        encoder, importer = encode(value, inline_bytes=0), Counting()
        decoder = decoder_of(encoder.payload, encoder.parts, importer)
        tracemalloc.start()
        try:
            decoder.only_value("value")
            importer.reserve(0)
        finally:
            tracemalloc.stop()


def test_a_changed_byte_gives_a_value_or_an_error_of_ours():
    rng, read = random.Random(0), 0
    for seed in range(60):
        sound = encode(any_long_value(seed, LEAVES[:-1])).payload.SerializeToString()
        for _ in range(60):
            data = bytearray(sound)
            data[rng.randrange(min(len(data), 200))] = rng.choice([0, 1, 2, 5, 7, 8, 64, 255])
            try:
                Decoder(Payload.FromString(bytes(data)), {}, limited(max_values=10**5)).only_value("value")
                read += 1
            except (DecodeError, packcall.PackcallError):
                pass
    assert read > 100


def test_a_cycle_is_found_before_it_multiplies():
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(3000)]
    selves = []
    selves += [selves] * 3000
    for value in (root, selves):
        assert "contains itself" in outcome(value, True)
        assert outcome(value, True) == outcome(value, False)


@pytest.mark.parametrize("depth", [30, 31])
@pytest.mark.parametrize("beside", [None, {"a": 1}])
def test_the_deepest_value_fits_a_frame(depth, beside):
    value = np.ones(2)
    for _ in range(depth - (beside is not None)):
        value = {**dict.fromkeys(map(str, range(40)), beside), "inner": value}
    assert outcome(value, True) == outcome(value, False)
    if depth == 30:
        frame = ExchangeRequest()
        Encoder(frame.call.arguments, columns=True).add_arguments([], {"value": value})
        assert ExchangeRequest.FromString(frame.SerializeToString()) == frame


def test_small_tensors_are_aligned_and_each_has_its_own_memory():
    tensors = travel([np.full(3, number, np.int8) for number in range(40)])
    assert all(tensor.ctypes.data % 64 == 0 and tensor.flags.writeable for tensor in tensors)
    assert len({id(tensor.base) for tensor in tensors}) == 40


@pytest.mark.parametrize("inline_bytes", [0, 10**9])
def test_larger_tensors_are_borrowed_and_arrive_apart(inline_bytes):
    square = np.arange(10_000, dtype=np.float32).reshape(100, 100)
    value = [*[square + number for number in range(12)], square.T, square[::2], square, square]
    value += [np.ones(number * 2000, ml_dtypes.bfloat16) for number in range(1, 14)] + [np.ones(9000, bool)] * 12
    encoder = encode(value, inline_bytes=inline_bytes)
    assert encoder.parts[0] is value[0] or encoder.parts[1] is value[0]
    assert [len(group.pieces) for group in encoder.payload.values[0].column.columns[0].columns] == [16, 13]
    received = travel(value, inline_bytes=inline_bytes)
    assert_same(received, value)
    assert len({id(tensor.base) for tensor in received}) == len(value)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_the_text_of_an_array_is_not_kept_after_it_is_sent():
    tracemalloc.start()
    try:
        for count in range(5000, 5005):
            encode(np.array(["x" * 200] * count, "T"))
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()


def test_a_cycle_through_instances_is_found_at_its_first_turn():
    box = Box(None)
    box.side = Checked(box)
    assert 'Box that contains itself at value["side"]["side"];' in outcome(box, False)
    assert outcome([box] * 20, True) == outcome([box] * 20, False)


def test_a_registered_or_exported_class_is_not_taken_for_its_base(monkeypatch):
    class Owner(Exporter):
        def export_owned(self, value, message):
            message.text = "exported"
            return True

    assert travel([0] + [Box(1), Level.LOW] * 40, exporter=Owner()) == [0] + ["exported"] * 80
    monkeypatch.setattr(extensions, "by_name", {})
    monkeypatch.setattr(extensions, "_by_class", {})
    packcall.register_type("label", Label, str, Label)
    value = [{"a": Label("b")}] * 40 + [{Label("a"): Label("b")}]
    assert_same(travel(value), value)


def test_a_state_dict_keeps_its_metadata():
    state = collections.OrderedDict((f"layer{number}", np.ones(2)) for number in range(40))
    state._metadata = {"é" * 99 + name: {"version": 2} for name in state}
    for got in [travel(state, inline_bytes=0), *travel([state] * 20)]:
        assert_same(got, state)
        assert got._metadata == state._metadata


def test_only_an_encoder_that_is_told_to_writes_them_and_a_map_s_call_stays_a_tuple():
    numbers = tuple(range(100))
    assert encode(numbers, columns=False).payload.values[0].HasField("tuple")
    encoder = encode(numbers)
    encoder.add(numbers, "args", is_call=True)
    assert [value.WhichOneof("kind") for value in encoder.payload.values] == ["column", "tuple"]
