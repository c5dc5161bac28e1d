"""Annotations that name dates, sets, images and tables."""

import datetime as dt
import enum
import os
from collections.abc import Iterable, Set
from decimal import Decimal
from pathlib import Path, PurePosixPath
from uuid import UUID

import numpy as np
import pytest

from packcall import BadArgument

NOON = dt.datetime(2026, 1, 2, 12, tzinfo=dt.timezone.utc)


class Color(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("annotation", "expected", "plain"),
    [
        (dt.datetime, NOON, "2026-01-02T12:00:00Z"),
        (dt.date, NOON.date(), "2026-01-02"),
        (dt.time, dt.time(12, 30), "12:30"),
        (dt.timedelta, dt.timedelta(seconds=1.5), 1.5),
        (Decimal, Decimal("1.10"), "1.10"),
        (Decimal, Decimal("0.1"), 0.1),
        (UUID, UUID(int=5), str(UUID(int=5))),
        (Path, Path("a/b"), PurePosixPath("a/b")),
        (os.PathLike, Path("a"), "a"),
        (bytes, b"a", bytearray(b"a")),
        (set[float], {1.0}, frozenset([1])),
        (frozenset[Color], frozenset([Color.RED]), ["red"]),
        (Set[int], {1}, [1]),
        (Iterable[Color], {Color.RED}, {"red"}),
        (dict[dt.date, Color], {NOON.date(): Color.RED}, {"2026-01-02": "red"}),
    ],
)
def test_the_value_and_its_plain_form_both_arrive_as_the_value(passed, annotation, expected, plain):
    assert repr(passed(annotation, expected)) == repr(passed(annotation, plain)) == repr(expected)


def test_a_dicts_keys_are_a_result_for_an_abstract_set(app, client):
    @app.function
    def keys(table: dict) -> Set[str]:
        return table.keys()

    assert client.call("keys", {"a": 1}) == {"a"}


@pytest.mark.parametrize(
    ("annotation", "sent", "message"),
    [
        (dt.datetime, "noon", 'cannot make a datetime of "noon"'),
        (dt.datetime, NOON.date(), "expected datetime, got datetime.date"),
        (dt.timedelta, 1e300, "cannot make a timedelta of 1e"),
        (Decimal, True, "expected Decimal, got bool"),
        (Decimal, "lots", 'cannot make a Decimal of "lots"'),
        (set[int], {"a"}, "expected int, got str"),
        (list[int], {1}, r"expected list\[int\], got set"),
    ],
)
def test_anything_else_is_refused(passed, annotation, sent, message):
    with pytest.raises(BadArgument, match=message):
        passed(annotation, sent)


def test_an_image_and_an_array_stand_for_each_other(passed):
    Image = pytest.importorskip("PIL.Image")
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    image = Image.fromarray(pixels)
    assert passed(Image.Image, image) == passed(Image.Image, pixels) == image
    assert np.array_equal(passed(np.ndarray, image), pixels)
    assert np.array_equal(passed(np.ndarray, image.quantize()), pixels)
    with pytest.raises(BadArgument):
        passed(Image.Image, pixels / 255)


def test_tables_and_columns(passed):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    columns = {"n": [1, 2], "word": ["a", "b"]}
    frame, table = pandas.DataFrame(columns), pyarrow.table(columns)
    for sent in (frame, table, columns, table.to_pylist()):
        assert passed(pandas.DataFrame, sent).equals(frame)
        assert passed(pyarrow.Table, sent).to_pydict() == columns
    assert passed(pandas.Series, np.arange(2)).equals(pandas.Series([0, 1]))
    with pytest.raises(BadArgument, match="same keys"):
        passed(pandas.DataFrame, [{"a": 1}, {"b": 2}])
