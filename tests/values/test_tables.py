"""DataFrames, Arrow tables, and the columns that cannot travel as bare arrays."""

import io
import uuid
from datetime import date, datetime, timezone
from decimal import Decimal

import numpy as np
import pytest

import packcall
from packcall import Extension
from tests.values.same import assert_same

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")

DAYS = pd.date_range("2026-03-28", periods=3, tz="Europe/Paris", name="day")
COLUMNS = {
    "ints": np.array([1, 2, 2**64 - 1], np.uint64),
    "floats": [np.nan, -0.0, 1.5],
    "halves": np.ones(3, np.float16),
    "bools": [True, False, True],
    "complex": [1j, 2, 3],
    "nullable ints": pd.array([2**60 + 1, None, 3]),
    "nullable floats": pd.array([1.5, None, 3], "Float32"),
    "nullable bools": pd.array([True, None, False]),
    "text": ["a", None, "é"],
    "python text": pd.array(["a", None, ""], "string[python]"),
    "arrow text": pd.array(["a", None, ""], "string[pyarrow]"),
    "arrow lists": pd.array([[1, None], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "arrow ints": pd.array([1, None, 2], pd.ArrowDtype(pa.int8())),
    "categories": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
    "int categories": pd.Categorical([3, 1, 3]),
    "no categories": pd.Categorical([None] * 3),
    "bins": pd.cut([1, 5, 9], 2),
    "times": np.array(["2026-01-01", "NaT", "2026-01-02"], "M8[s]"),
    "zoned times": DAYS.array,
    "durations": pd.to_timedelta([1, None, 3]).array,
    "periods": pd.period_range("2026-01", periods=3, freq="M").array,
    "intervals": pd.interval_range(0, 3).array,
    **{
        f"objects {number}": pd.Series(cells, dtype=object)
        for number, cells in enumerate(
            [
                ["a", None, "b"],
                ["a", np.nan, "b"],
                ["a", np.nan, None],
                ["a", 1.5, "b"],
                [b"a", None, b""],
                [None] * 3,
                [2**60 + 1, None, 3],
                [[1, 2], (3, 4), {"a": {5}}],
                [np.ones(2), np.ones(2), np.ones(2)],
                [date.min, Decimal("1.10"), uuid.UUID(int=1)],
                [datetime.min, datetime.max, None],
            ]
        )
    },
}
EVERY_COLUMN = pd.DataFrame(COLUMNS)
AXES = {
    "range": pd.RangeIndex(9, 0, -3, name="n"),
    "ints": pd.Index([3, 3, 1]),
    "text": pd.Index(["a", "a", "b"], name=("x", 1)),
    "mixed": pd.Index([1, "1", (1, 2)], tupleize_cols=False),
    "days": DAYS,
    "durations": pd.timedelta_range(0, periods=3, freq="2h"),
    "periods": pd.period_range("2026", periods=3, freq="Y"),
    "categories": pd.CategoricalIndex(["a", "b", "a"]),
    "levels": pd.MultiIndex.from_arrays([["a", "a", "b"], DAYS, [1, 2, 3]], names=["k", None, "k"]),
    "one level": pd.MultiIndex.from_arrays([[1, 2, 3]]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_keeps_its_dtype_and_its_cells(echo, name):
    frame = EVERY_COLUMN[[name]]
    frames = [frame, frame.iloc[:0], frame.iloc[::-2]]
    assert_same(echo(frames), frames)


@pytest.mark.parametrize("name", AXES)
def test_an_index_and_labels_are_kept(echo, name):
    frames = [pd.DataFrame(np.eye(3), AXES[name], AXES[name]), pd.DataFrame(index=AXES[name])]
    assert_same(echo(frames), frames)


def test_a_frame_keeps_its_attrs_and_may_be_written_to(echo):
    sent = pd.concat([EVERY_COLUMN] * 2)
    sent.attrs = {"unit": "m"}
    received, empty = echo([sent, pd.DataFrame()])
    assert_same([received, empty], [sent, pd.DataFrame()])
    for position, dtype in enumerate(received.dtypes):
        received.iloc[0, position] = "new" if dtype == np.dtype(object) else received.iloc[1, position]


def test_a_column_with_no_portable_form_is_named(echo):
    with pytest.raises(packcall.UnsupportedValue, match=r'dtype Sparse.* at args\[0\]\["s"\]; convert it'):
        echo(pd.DataFrame({"s": pd.arrays.SparseArray([0, 1])}))


def test_arrow_tables_and_batches_come_back_the_same(echo):
    columns = {
        "n": pa.array([2**60 + 1, None, 3]),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "deep": pa.array([[{"at": datetime(2026, 1, 1, tzinfo=timezone.utc)}, None], None, []]),
        "nothing": pa.nulls(3),
    }
    table = pa.table(columns, metadata={"by": "me"})
    other_words = table.set_column(1, "kind", pa.array(["x", "y", "z"]).dictionary_encode())
    large = pa.table({"x": np.arange(1 << 16)})
    sent = [table, table[1:], table[:0], pa.concat_tables([table, other_words]), table.to_batches()[0], large]
    sent += [pa.table({}), table.to_batches()[0][:0]]
    assert_same(echo(sent), sent)


def stream_of(*batches, **options):
    file = io.BytesIO()
    with pa.ipc.new_stream(file, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write(batch)
    return file.getvalue()


def words(*texts):
    return pa.record_batch({"a": pa.array(texts).dictionary_encode()})


def test_a_stream_whose_size_cannot_be_known_or_that_is_damaged_is_refused(echo):
    zeros, text = pa.record_batch({"a": np.zeros(1000)}), stream_of(pa.record_batch({"a": ["word"]}))
    for stream, message in [
        (stream_of(zeros, compression="zstd"), "is compressed"),
        (stream_of(words("a"), compression="lz4"), "is compressed"),
        (stream_of(zeros, metadata_version=pa.ipc.MetadataVersion.V4), "not of version 5"),
        (stream_of(words("a"), words("a", "b"), emit_dictionary_deltas=True), "a delta dictionary"),
        (stream_of(zeros)[:-100], ""),
        (text.replace(b"word", b"\xff" * 4), "UTF8"),
    ]:
        with pytest.raises(
            packcall.UnsupportedValue, match=rf"cannot read a packcall.table .*{message}.* at args\[0\]"
        ):
            echo(Extension("packcall.table", stream))


def test_a_small_table_that_unfolds_is_refused(small_client):
    nulls = pa.record_batch({"a": pa.Array.from_buffers(pa.null(), 10**9, [None])})
    runs = pa.table({"a": pa.RunEndEncodedArray.from_arrays([10**9], ["x"])})
    as_frame = Extension("packcall.dataframe", {"data": {"table": stream_of(nulls)}})
    for value in (nulls, runs, as_frame, pd.DataFrame({"a": pd.Series([""] * 200_000, dtype=object)})):
        with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
            small_client.call("ignore", value)
    small_client.call("ignore", pa.table({"a": np.zeros(7 << 20, np.uint8)}))


def test_an_arrow_or_pandas_column_travels_only_if_it_loses_nothing(echo):
    null_word = pa.DictionaryArray.from_arrays([0, 1], [2**60 + 1, None])
    for column, lost in [
        (pa.array([1, None]), "nulls"),
        (pa.chunked_array([[[1]], [[None]]], pa.list_(pa.int8(), 1)), "nulls"),
        (pa.RunEndEncodedArray.from_arrays([1, 2], [1, None]), "nulls"),
        (pd.array([2**60 + 1, None]), "nulls"),
        (null_word, "categories"),
        (pa.chunked_array([pa.array(["a"]).dictionary_encode()]), "categories"),
        (pa.ListArray.from_arrays([0, 2], null_word), "categories"),
        (pd.arrays.ArrowExtensionArray(null_word), "categories"),
        (pd.Categorical([1]), "categories"),
        (pa.array([{"a": 1}]), "fields"),
        (pa.array(DAYS), "time zone"),
        (DAYS, "time zone"),
        (pd.Series([1]), "index"),
    ]:
        with pytest.raises(packcall.UnsupportedValue, match=rf"without losing its {lost} at args\[0\]"):
            echo(column)
    times = np.arange(2).astype("M8[s]")
    assert_same(
        echo([pa.array([None, 1])[1:], pa.array(times), pd.DatetimeIndex(times)]), [np.array([1]), times, times]
    )


def test_a_polars_column_travels_only_if_it_loses_nothing(echo):
    pl = pytest.importorskip("polars")
    for column, lost in [
        (pl.Series([[[1, None]]], dtype=pl.Array(pl.Int64, (1, 2))), "nulls"),
        (pl.Series([[1], None], dtype=pl.Array(pl.Int64, 1)), "nulls"),
        (pl.Series(["a"], dtype=pl.Categorical), "categories"),
        (pl.Series([["a"]], dtype=pl.Array(pl.Enum(["b", "a"]), 1)), "categories"),
        (pl.Series([[{"a": 1}]], dtype=pl.Array(pl.Struct({"a": pl.Int8}), 1)), "fields"),
        (pl.Series([datetime(2026, 1, 1, tzinfo=timezone.utc)]), "time zone"),
    ]:
        with pytest.raises(packcall.UnsupportedValue, match=f"without losing its {lost}"):
            echo(column)
    assert_same(echo(pl.Series([[1, 2]], dtype=pl.Array(pl.Int64, 2))), np.array([[1, 2]]))


def test_a_wide_frame_takes_another_column_with_no_warning(echo, recwarn):
    received = echo(pd.DataFrame(np.eye(200)))
    received["more"] = received.iloc[0, 0] = 2
    assert received.to_numpy().sum() == 601 and not recwarn.list
