"""DataFrames, Arrow tables, and the columns that cannot travel as bare arrays."""

import io
import random
import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest

import packcall
from packcall import Extension
from packcall._values import well_known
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
    "NaN beside a null": pd.arrays.FloatingArray(np.array([np.nan, 1, 2]), np.array([False, True, False])),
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
    empty_rows = pa.table({"a": pa.StructArray.from_buffers(pa.struct([]), 10**9, [None])})
    long_list = pa.table({"a": pa.ListArray.from_arrays([0, 10**9], nulls["a"])})
    for value in (
        nulls,
        runs,
        as_frame,
        empty_rows,
        long_list,
        pd.DataFrame({"a": pd.Series([""] * 200_000, dtype=object)}),
    ):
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


SECRET, MINE = "another caller's secret", "a long text of my own"
VIEW = pa.string_view() if hasattr(pa, "ListViewArray") else pa.string()


def secret_columns():
    texts = [MINE, SECRET]
    lists = [[text] for text in texts]
    number = int.from_bytes(b"cret", "little")
    yield from (pa.array(texts, kind) for kind in (pa.string(), pa.large_binary(), VIEW))
    yield from (pa.array(lists, kind) for kind in (pa.list_(pa.string()), pa.list_(VIEW), pa.list_(VIEW, 1)))
    yield pa.array([1, number], pa.int32())
    yield pa.array([[1], [number]], pa.list_(pa.int32()))
    yield pa.array([{"a": [text]} for text in texts], pa.struct({"a": pa.large_list(VIEW)}))
    yield pa.array([[(text, text)] for text in texts], pa.map_(pa.string(), VIEW))
    yield pa.RunEndEncodedArray.from_arrays([1, 2], texts)
    yield pa.UnionArray.from_dense(pa.array([0, 0], pa.int8()), pa.array([0, 1], pa.int32()), [pa.array(texts)])
    yield pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array(texts)])
    yield from (pa.array(lists, pa.list_view(VIEW)) for _ in range(pa.string() != VIEW))


def holds_a_secret(value):
    stream = well_known.pack(well_known.name_for(value), value)
    return b"cret" in (stream["data"]["table"] if isinstance(stream, dict) else stream).tobytes()


@pytest.mark.parametrize("column", list(secret_columns()), ids=lambda column: str(column.type))
def test_a_slice_carries_only_its_rows(echo, column):
    table = pa.table({"x": pa.concat_arrays([column] * 3)})
    assert holds_a_secret(table)
    assert_same(echo([table, table[1:4]]), [table, table[1:4]])
    for mine in (table[:1], table[2:3], table.to_batches()[0][4:5], table[:0]):
        assert not holds_a_secret(mine)
        assert echo(mine).equals(mine)
    assert not holds_a_secret(table.to_pandas(types_mapper=pd.ArrowDtype)[2:3])


def test_a_null_hides_no_value():
    numbers, hidden = np.frombuffer(b"minecret", np.int32), np.array([False, True])
    assert not holds_a_secret(pa.table({"x": pa.array(numbers, mask=hidden)}))
    assert not holds_a_secret(pd.DataFrame({"x": pd.arrays.IntegerArray(numbers, hidden)}))
    lists = pa.ListArray.from_arrays([0, 1, 2], [MINE, SECRET], mask=pa.array(hidden))
    assert not holds_a_secret(pa.table({"x": lists}))


def test_frames_as_ordinary_code_makes_them_come_back_the_same(echo):
    rng = random.Random(0)

    def cell(shape):
        if rng.random() < 0.2:
            return None
        if isinstance(shape, list):
            return [cell(shape[0]) for _ in range(rng.randrange(3))]
        return {key: cell(item) for key, item in shape.items()} if isinstance(shape, dict) else shape

    for _ in range(40):
        shape = rng.choice([2**60 + 1, 0.5, "text", b"bytes", date.min, Decimal("1.10"), True])
        for _ in range(rng.randrange(4)):
            shape = rng.choice([[shape], {"a": shape, "b": [1]}])
        table = pa.table({"x": [cell(shape) for _ in range(6)]})[rng.randrange(3) : rng.randrange(3, 7)]
        frame = table.to_pandas().assign(nothing=pd.NA, day=pd.Series([pd.NaT, date.max], dtype=object))
        assert_same(echo([table, frame]), [table, frame])


def test_a_level_with_a_gap_keeps_its_ints(echo):
    index = pd.MultiIndex.from_tuples([(2**60 + 1, True), (None, None), (2**60 + 2, False), (7, True)])
    got = echo(pd.DataFrame(index=index)[:3]).index
    assert got.levels[0].tolist() == [2**60 + 1, 2**60 + 2] and got.equals(index[:3])


def test_a_named_offset_stays_an_offset(echo):
    tz = pytest.importorskip("dateutil.tz")
    # pandas 2 cannot read the zones of a new dateutil.
    with_rules = [] if pd.__version__.startswith("2.") else [tz.gettz("Europe/Paris")]
    for zone in (timezone(timedelta(hours=1), "CET"), tz.tzoffset("EST", 7200), tz.UTC, *with_rules):
        times = pd.DatetimeIndex(["2026-07-01 12:00", "2026-01-01 12:00"]).tz_localize(zone)
        got = echo(pd.DataFrame({"at": times, "kind": pd.Categorical(times)}, times))
        for column in (got["at"], got["kind"], got.index):
            assert [f"{each:%c %z %Z}" for each in column] == [f"{each:%c %z %Z}" for each in times]


def test_an_error_names_the_column_and_the_row(echo):
    frame = pd.DataFrame({"n": [1, 2], "steps": [None, [range(3)]]}, ["ada", "bob"])
    with pytest.raises(packcall.UnsupportedValue, match=r'cannot send range at args\[0\]\["steps"\]\["bob"\];'):
        echo(frame)


def test_a_cycle_in_a_cell_is_found_before_it_multiplies(echo):
    root = {"children": []}
    root["children"] += [{"parent": root} for _ in range(100)]
    with pytest.raises(packcall.UnsupportedValue, match=r'dict that contains itself at args\[0\]\["tree"\];'):
        echo(pd.DataFrame({"tree": [root]}))
