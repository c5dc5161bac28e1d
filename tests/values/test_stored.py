"""Everyday values behind refs, in `map` and in generators."""

import numpy as np
import pytest

import packcall
from tests.support import MIB
from tests.values.same import assert_same

pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
Image, sparse = pytest.importorskip("PIL.Image"), pytest.importorskip("scipy.sparse")

ONE_MIB = np.ones(MIB // 8)
LARGE = {
    "bytearray": lambda: bytearray(MIB),
    "ints": lambda: [2 ** (2**19) + number for number in range(16)],
    "set": lambda: {frozenset({"a" * (MIB // 2)}), b"b" * (MIB // 2)},
    "slice": lambda: slice(ONE_MIB),
    "times": lambda: ONE_MIB.astype("M8[s]"),
    "records": lambda: np.zeros(MIB // 8, "i4,f4"),
    "records of text": lambda: np.array([("a" * MIB,)], [("a", "O")]),
    "image": lambda: Image.new("RGBA", (512, 512)),
    "table": lambda: pa.table({"a": ONE_MIB}),
    "frame": lambda: pd.DataFrame({"a": ONE_MIB}),
    "frame of lists": lambda: pd.DataFrame({"a": [[ONE_MIB]]}),
    "frame of categories": lambda: pd.DataFrame({"a": pd.Categorical(["a" * MIB])}),
    "sparse": lambda: sparse.csr_array(np.ones((1, MIB // 12))),
    "unknown extension": lambda: packcall.Extension("mine", ONE_MIB),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_stored_value_counts_its_bytes_and_comes_back(client, name):
    value = LARGE[name]()
    ref = client.put(value)
    assert 0.95 * MIB < client.status().stored_bytes < 1.2 * MIB
    assert_same(ref.fetch(), value)


def test_a_sparse_torch_tensor_is_stored_by_what_it_holds(client):
    torch = pytest.importorskip("torch")
    ref = client.put(torch.sparse_coo_tensor([[5], [7]], [1.0], (10**6, 10**6), check_invariants=True))
    assert client.status().stored_bytes < 1000
    assert ref.fetch()._indices().tolist() == [[5], [7]]


def test_a_kept_model_counts_its_fields(app, client):
    pydantic = pytest.importorskip("pydantic")
    app.function("make")(lambda: pydantic.create_model("Blob", data=(bytes, ...))(data=bytes(MIB)))
    ref = client.function("make").options(keep=True)()
    assert client.status().stored_bytes >= MIB
    assert ref.fetch() == {"data": bytes(MIB)}


def overwritten(size):
    """One of each mutable kind, changed in place between items."""
    data, members, image = bytearray(size), set(), Image.new("L", (size, 1))
    frame, matrix, times = (
        pd.DataFrame({"a": np.zeros(size)}),
        sparse.csr_array(np.ones((1, size))),
        np.zeros(size, "m8[s]"),
    )
    cells = sparse.dok_array((1, 1))
    for number in range(1, 4):
        data[0] = frame.iloc[0, 0] = matrix.data[0] = times[0] = cells[0, 0] = number
        members.add(number)
        image.putpixel((0, 0), number)
        yield [data, members, image, frame, matrix, times, cells]


def marks(value):
    data, members, image, frame, matrix, times, cells = value
    return {
        data[0],
        len(members),
        image.getpixel((0, 0)),
        frame.iloc[0, 0],
        matrix[0, 0],
        int(times.view("i8")[0]),
        cells.sum(),
    }


@pytest.mark.parametrize("size", [1, 200_000])
def test_each_item_is_what_it_was_when_it_was_yielded(app, client, size):
    app.function(overwritten)
    app.function(marks)
    expected = [{1}, {2}, {3}]
    assert list(client.function("marks").map(overwritten(size))) == expected
    assert list(map(marks, list(client.call("overwritten", size)))) == expected
    refs = list(client.function("overwritten").options(keep=True)(size))
    assert [client.call("marks", ref) for ref in refs] == expected


def test_a_kept_item_that_is_a_model_is_what_it_was_when_it_was_yielded(app, client):
    model = pytest.importorskip("pydantic").create_model("Log", lines=(list, ...))(lines=[])
    app.function("grow")(lambda: (model.lines.append(number) or model for number in range(2)))
    refs = list(client.function("grow").options(keep=True)())
    assert [ref.fetch() for ref in refs] == [{"lines": [0]}, {"lines": [0, 1]}]


@pytest.mark.slow
def test_a_worker_process_takes_and_returns_them(serve_process, tmp_path):
    source = (
        "from packcall_server import Registry\napp = Registry()\n@app.function(process=True)\ndef echo(x): return x"
    )
    (tmp_path / "echoing.py").write_text(source)
    values = [make() for name, make in LARGE.items() if name != "unknown extension"]
    with packcall.connect(serve_process(tmp_path / "echoing.py").address) as client:
        assert_same(client.call("echo", values), values)
        assert_same(client.call("echo", client.put(values)), values)
