"""A conversion loses nothing, or it is refused, and it is counted before it takes memory."""

import dataclasses
import datetime as dt
import importlib
import random
from decimal import Decimal
from typing import Any, Literal, TypedDict

import numpy as np
import pytest
from numpy.typing import NDArray

from packcall import BadArgument, LimitExceeded
from packcall_server._binding import Signature

BIG = 2**60 + 1
NOON = dt.datetime(2026, 7, 1, 12)
EAST = dt.timezone(dt.timedelta(hours=1), "CET")
CELLS = [
    *(None, True, 0, -7, BIG, 2**63 + 1, 2**70, 0.5, "", "007", b"a\0b", Decimal("1.10"), [1], [BIG, None], [BIG, 0.5]),
    *({"a": 1}, {"b": BIG}, NOON, NOON.date(), NOON.replace(tzinfo=EAST), NOON.replace(tzinfo=dt.timezone.utc)),
]


def bound(annotation, value, **options):
    def f(x: annotation): ...

    return Signature(f, "f").bind([value], {}, **options)[0][0]


def table_class(package):
    pytest.importorskip("pyarrow")
    return getattr(pytest.importorskip(package), "Table" if package == "pyarrow" else "DataFrame")


def plain(cell):
    if isinstance(cell, list | np.ndarray):
        return [plain(item) for item in (cell if isinstance(cell, list) else cell.tolist())]
    if isinstance(cell, dict):
        return {key: plain(item) for key, item in cell.items()}
    if type(cell).__name__ == "NAType" or cell != cell:
        return None
    return cell.isoformat() if isinstance(cell, dt.date) else str(cell) if isinstance(cell, bool) else cell


def cells_of(table):
    return plain(table["x"].to_pylist() if hasattr(table, "to_pylist") else table["x"].to_list())


@pytest.mark.parametrize("package", ["pandas", "pyarrow", "polars"])
def test_a_table_has_the_cells_that_were_sent(package):
    cls, rng, taken = table_class(package), random.Random(0), 0
    for _ in range(300):
        cells = rng.choices(rng.sample(CELLS, rng.choice([1, 2, 2])) + [None] * rng.randrange(2), k=4)
        sent = rng.choice([{"x": cells}, [{"x": cell} for cell in cells]])
        try:
            made = bound(cls, sent)
        except BadArgument:
            continue
        assert cells_of(made) == plain(cells)
        for other in ("pandas", "pyarrow", "polars"):
            try:
                assert cells_of(bound(table_class(other), made)) == plain(cells), other
            except BadArgument:
                continue
            taken += 1
    assert taken > 250


@pytest.mark.parametrize("package", ["pandas", "pyarrow", "polars"])
def test_ordinary_columns_are_taken_and_other_shapes_are_not(package):
    cls = table_class(package)
    for cells in ([BIG, None], [1, 2.5, None], ["a", None], [[1], [2, 3]], [NOON, None], np.array([b"a\0b"])):
        assert cells_of(bound(cls, {"x": cells})) == plain(cells)
    for sent in ({"x": "NO"}, {"x": 1}, {"x": [1], "y": [1, 2]}, {"x": {"0": 1}, "y": {"1": 1}}):
        with pytest.raises(BadArgument, match="column"):
            bound(cls, sent)


def test_a_column_that_polars_lacks_is_refused():
    cls, pa = table_class("polars"), pytest.importorskip("pyarrow")
    with pytest.raises(BadArgument, match='decimal256, in the column "x"'):
        bound(cls, pa.table({"x": [[Decimal(10**50)]]}))


def test_a_frames_index_becomes_a_column():
    frame = table_class("pandas")({"x": [1]}, ["ada"]).rename_axis("name")
    assert bound(table_class("polars"), frame).to_dicts() == [{"x": 1, "name": "ada"}]
    frame = table_class("pandas")({"id": [7, 8], "x": [1, 2]}).set_index("id")
    assert bound(table_class("pyarrow"), frame).to_pydict() == {"x": [1, 2], "id": [7, 8]}
    with pytest.raises(BadArgument, match="would change"):
        bound(table_class("pyarrow"), frame.set_axis([NOON.replace(tzinfo=EAST), NOON]))


def test_a_column_that_arrow_has_cast_stays_cast():
    frame = table_class("pandas")({"n": ["1"], "at": [NOON.replace(tzinfo=dt.timezone.utc)], "ok": [None]}, ["ada"])
    table = table_class("pyarrow").from_pandas(frame.astype({"n": "string", "ok": "boolean"}))
    table = table.set_column(0, "n", table["n"].cast("int64"))
    table = table.set_column(1, "at", table["at"].cast(pytest.importorskip("pyarrow").timestamp("us", "+09:00")))
    made = bound(table_class("pandas"), table)
    assert (made["n"]["ada"], made["at"]["ada"].hour, made["ok"].dtype) == (1, 21, "boolean")


@pytest.mark.parametrize("annotation", [float, complex, np.float32, NDArray[np.float16], NDArray[np.float64]])
def test_an_int_keeps_its_digits(annotation):
    rng, taken = random.Random(0), 0
    for number in [rng.getrandbits(rng.randrange(1, 70)) for _ in range(200)]:
        try:
            made = bound(annotation, number if annotation in (float, complex, np.float32) else [number, 0.5])
        except BadArgument:
            continue
        made = float(np.ravel(made)[0].real)
        assert number in (made, Decimal(repr(made)))
        taken += 1
    assert 20 < taken < 200


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("datetime.datetime", "2026-01-02T03:04:05.123456789"),
        ("datetime.time", "03:04:05.0000001"),
        ("datetime.timedelta", 1e-7),
        ("pandas.Timestamp", "01/02/2026"),
        ("pandas.Timestamp", "now"),
        ("pandas.Timestamp", "2026-01-02T03:04:05.1234567891"),
        ("pandas.Series", np.array([1], "m8[ps]")),
        ("pyarrow.Array", np.array([3], "m8[10ms]")),
        ("polars.Series", np.array([3], "m8[10ms]")),
        ("numpy.ndarray", [BIG, 0.5]),
    ],
)
def test_no_digit_is_dropped_and_no_text_is_guessed_at(path, sent):
    module, _, name = path.partition(".")
    with pytest.raises(BadArgument):
        bound(getattr(pytest.importorskip(module), name), sent)


def huge_values():
    pa, pd, sparse, image = map(pytest.importorskip, ["pyarrow", "pandas", "scipy.sparse", "PIL.Image"])
    point = sparse.coo_array(([1], ([0], [0])), (10**10, 10**10))
    return [
        (pd.DataFrame, pa.table({"x": pa.StructArray.from_buffers(pa.struct([]), 10**5, [None])})),
        (pd.DataFrame, {"x": np.zeros((10**10, 0))}),
        (NDArray[np.complex128], np.zeros(10**6, np.int8)),
        (np.ndarray, ["x" * 3000] + [""] * 3000),
        (image.Image, np.zeros((10**9, 0), np.uint8)),
        *((getattr(importlib.import_module("scipy.sparse"), f"{name}_array"), point) for name in ("csr", "dia", "lil")),
    ]


def test_a_conversion_is_counted_before_it_takes_memory():
    def reserve(size):
        if size > 8 << 20:
            raise LimitExceeded("too much")

    for annotation, value in huge_values():
        with pytest.raises(LimitExceeded):
            bound(annotation | None, value, reserve=reserve)


class Box(TypedDict, total=False):
    corner: tuple[float, int]
    kind: Literal["a", "b"]


@dataclasses.dataclass
class Detection:
    score: float
    ids: list[float]
    box: Box
    extra: dict[str, int | list[float] | None]


@dataclasses.dataclass
class Node:
    parts: list["Node"]


def test_a_long_list_converts_as_its_items_do():
    rng = random.Random(0)

    def pick(usual, *odd):
        return rng.choice(odd) if rng.random() < chance else usual

    def row():
        box = pick({"corner": pick((0.5, 1), (1, 1), [0.5, 1], (1,)), "kind": pick("a", "c")}, {}, {"other": 1})
        extra = {"n": pick(1, None, True), "more": pick([0.5], [1], (0.5,))}
        return {"score": pick(0.5, 1, "high"), "ids": pick([0.5], [], [1, 0.5], "ab"), "box": box, "extra": extra}

    for _ in range(200):
        chance = rng.choice([0, 0.002, 0.01])
        rows = [row() for _ in range(20)]
        annotation = rng.choice([Detection, TypedDict("Plain", Detection.__annotations__), dict[str, Any]])
        outcomes = []
        for whole in (list[annotation], tuple[(annotation,) * 20]):
            try:
                outcomes.append(repr(list(bound(whole, rows))))
            except BadArgument as error:
                outcomes.append(str(error).partition("): ")[2])
        assert outcomes[0] == outcomes[1]


def test_a_long_list_that_contains_itself_is_refused():
    node = {"parts": []}
    node["parts"] += [node] * 20
    with pytest.raises(BadArgument, match="contains itself"):
        bound(list[Node], node["parts"])
