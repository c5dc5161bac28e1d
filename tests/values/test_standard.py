"""The standard library's values, NumPy's times and records, and pydantic's models."""

import dataclasses
import decimal
import uuid
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import packcall
from packcall import Extension
from packcall._values import extensions
from tests.values.same import assert_same

PARIS = ZoneInfo("Europe/Paris")
RECORD = [("id", "i2"), ("at", "M8[ms]"), ("pose", "f4", (2, 3)), ("inner", [("name", "U3"), ("ok", "?")])]


def records(dtype, shape):
    array = np.zeros(shape, dtype)
    array[array.dtype.names[0]] = np.arange(array.size).reshape(shape)
    return array


UNCHANGED = {
    "datetimes": [
        datetime.min,
        datetime.max,
        datetime(2026, 1, 2, fold=1),
        datetime(2026, 1, 2, tzinfo=timezone.utc),
        datetime.min.replace(tzinfo=timezone(timedelta(hours=23, minutes=59))),
        datetime(2026, 1, 2, tzinfo=timezone(-timedelta(hours=5), "EST")),
        datetime(2026, 1, 2, tzinfo=timezone(-timedelta(microseconds=1))),
        datetime(1850, 1, 1, tzinfo=PARIS),
        datetime(2026, 1, 2, tzinfo=ZoneInfo("UTC")),
        *(datetime(2026, *day, 2, 30, fold=fold, tzinfo=PARIS) for day in [(10, 25), (3, 29)] for fold in (0, 1)),
    ],
    "dates": [date.min, date.max],
    "times": [time.min, time.max, time(1, fold=1, tzinfo=PARIS), time(1, tzinfo=timezone(timedelta(hours=1), "A"))],
    "timedeltas": [timedelta.min, timedelta.max, timedelta(microseconds=-1), timedelta()],
    "decimals": [*map(Decimal, ["1.10", "-0", "1E+400", "0E-7", "NaN", "-sNaN12", "-Infinity", "0." + "3" * 200_000])],
    "uuids": [uuid.UUID(int=0), uuid.UUID(int=2**128 - 1)],
    "paths": [Path("a/../b"), Path(), Path("//a"), PurePosixPath("/é \\"), PureWindowsPath(r"C:\a"), Path("~")],
    "sets": [set(), frozenset(), {1, "a", None, (1, 2.5), frozenset({date.min})}, set(range(5000))],
    "slices": [slice(None), slice(1, -2, 3), slice("a", date.min)],
    "bytearrays": [bytearray(), bytearray(b"\0\xff"), bytearray(range(256)) * 2000],
    "ints": [2**64, -(2**63) - 1, 10**5000, 2**2**20 - 1, 1 - 2**2**20],
    "keys": dict.fromkeys([datetime.min, time(), timedelta(), Decimal(2), Path(), 10**5000, frozenset({1})]),
    "NumPy's times": [
        np.array([["2026-01-02", "NaT"]], "M8[ns]").T,
        np.arange(100_000).astype("m8[25us]")[::-1],
        np.zeros((0, 2), "M8[Y]"),
        np.array(5, "m8[as]"),
        np.datetime64("2026-01-02T03:04:05.123456789"),
        np.datetime64("NaT", "s"),
        np.timedelta64(-3, "M"),
    ],
    "records": [
        *(records(RECORD, shape) for shape in [(), (0,), (2, 3), (9000,)]),
        records(np.dtype([("a", "i1"), ("b", "f8")], align=True), 3),
        records(RECORD, 3)[["pose", "id"]],
        records(RECORD, 3)[2],
        np.array([(1, "any length")], [("a", "i1"), ("b", "O")]),
    ],
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_value_comes_back_the_same(echo, name):
    assert_same(echo(UNCHANGED[name]), UNCHANGED[name])


def test_a_subclass_or_another_byte_order_arrives_as_its_base(echo):
    plain = records([("unit", "i4"), ("mask", "M8[s]")], 3)
    sent = [type("Tags", (set,), {})({1}), type("Day", (date,), {})(1, 2, 3), plain.view(np.recarray)]
    assert_same(echo(sent), [{1}, date(1, 2, 3), plain])
    assert_same(echo(plain.astype(plain.dtype.newbyteorder(">"))), plain)


def test_arrays_of_times_and_records_are_writable_and_show_no_stale_bytes(echo):
    echo(np.full(80_000, 255, np.uint8))
    padded, times = echo([np.zeros(5000, np.dtype([("a", "i1"), ("b", "f8")], align=True)), np.zeros(9, "M8[s]")])
    assert not padded.view(np.uint8).any()
    assert all(array.flags.writeable and array.ctypes.data % 64 == 0 for array in (padded, times))


def test_the_threads_decimal_context_changes_nothing(echo):
    with decimal.localcontext(decimal.Context(prec=2, capitals=0, traps=[])):
        assert echo(Decimal("1.2345E+30")).as_tuple() == Decimal("1.2345E+30").as_tuple()


def test_a_bytearray_may_be_resized_between_items(app, client):
    def chunks():
        buffer = bytearray()
        for number in range(3):
            buffer.extend([number] * 200_000)
            yield buffer
            buffer.clear()

    app.function(chunks)
    assert list(client.call("chunks")) == [bytearray([number] * 200_000) for number in range(3)]


class Seasons(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month // 6)


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime(2026, 1, 1, tzinfo=Seasons()), "in a zone of type .*Seasons at"),
        ({Point(1)}, "a member that would arrive as a dict"),
        ({10**5000: range(1)}, "cannot send range at"),
        (np.zeros(1, [(("title", "a"), "i1")]), "the titles of dtype"),
        (np.ma.masked_array(np.zeros(1, "M8[s]"), [True]), "without losing its mask"),
    ],
    ids=["zone", "member", "long key", "titles", "mask"],
)
def test_what_would_be_damaged_is_refused(echo, value, message):
    with pytest.raises(packcall.UnsupportedValue, match=message):
        echo(value)


def test_pandas_times_travel_unless_they_are_too_fine(echo):
    pd = pytest.importorskip("pandas")
    assert_same(
        echo([pd.Timestamp("2026-07-01", tz="Europe/Paris"), pd.Timedelta(microseconds=-1)]),
        [datetime(2026, 7, 1, tzinfo=PARIS), timedelta(microseconds=-1)],
    )
    assert_same(echo([pd.NaT, pd.NA]), [pd.NaT, pd.NA])
    for value in (pd.Timestamp(1), pd.Timedelta(1), pd.Timestamp(np.datetime64("12000-01-01"))):
        with pytest.raises(packcall.UnsupportedValue, match=r"send \.to_\w+64"):
            echo(value)


def test_numbers_that_share_a_hash_are_refused(echo):
    crowd = [number * (2**61 - 1) for number in range(1, 600)]
    for value in (Extension("packcall.set", crowd), dict.fromkeys(crowd)):
        with pytest.raises(packcall.LimitExceeded, match="599 keys that share one hash"):
            echo(value)
    assert len(echo({2**bits for bits in range(2000)})) == 2000


def test_records_are_refused_by_their_size_with_padding(small_client):
    packed = {"shape": [100], "fields": {"a": np.zeros(100, "i1")}, "offsets": [0], "itemsize": 1 << 30}
    with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
        small_client.call("ignore", Extension("packcall.records", packed))


def test_a_users_registration_wins(echo, monkeypatch):
    monkeypatch.setattr(extensions, "by_name", {})
    monkeypatch.setattr(extensions, "_by_class", {})
    packcall.register_type("mine.Day", date, date.toordinal, lambda number: f"day {number}")
    packcall.register_type("mine.Tags", set, sorted, tuple)
    assert echo([date.min, {2, 1}]) == ["day 1", (1, 2)]


def test_a_pydantic_model_travels_as_its_fields(echo):
    pydantic = pytest.importorskip("pydantic")

    class Inner(pydantic.BaseModel, extra="allow", arbitrary_types_allowed=True):
        pixels: np.ndarray
        source: pydantic.HttpUrl = pydantic.Field(alias="from")

    class Outer(pydantic.BaseModel):
        inner: Inner
        days: pydantic.RootModel[set[date]]
        steps: int = 20

    inner = Inner(pixels=np.ones(2), more=1, **{"from": "https://example.com/a"})
    got = echo(Outer(inner=inner, days={date.min}))
    assert_same(dict(got.pop("inner")), {"pixels": np.ones(2), "source": "https://example.com/a", "more": 1})
    assert_same(dict(got), {"days": {date.min}, "steps": 20})
