import itertools

import numpy as np
import pytest

import packcall
from packcall import Extension
from tests.values.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

DENSE = np.array([[0, 1, 0, 0, 2, 0], [0] * 6, [3, 0, 0, 0, 0, 4], [0, 0, 5, 0, 0, 0]], np.float32)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_a_scipy_value_keeps_its_class(echo, layout, kind):
    build = getattr(pytest.importorskip("scipy.sparse"), f"{layout}_{kind}")
    values = [build(DENSE), build(DENSE > 1), build(DENSE * 1j), build((3, 4), dtype=np.int8)]
    assert_same(echo(values), values)


def test_scipys_duplicates_stored_zeros_and_blocks_are_kept(echo):
    sparse = pytest.importorskip("scipy.sparse")
    values = [
        sparse.coo_array(([1, 2, 0], ([0, 0, 1], [1, 1, 0]))),
        sparse.csr_array(([1, 2, 0], [2, 0, 0], [0, 3])),
        sparse.bsr_array(DENSE, blocksize=(2, 3)),
    ]
    assert_same(echo(values), values)


def test_a_torch_tensor_keeps_its_layout(echo):
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(DENSE)
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    values = [dense.to_sparse(), repeated, dense.to_sparse(1), dense.bfloat16().to_sparse(), (dense * 0).to_sparse()]
    values += [dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 2))]
    values += [torch.stack([dense, dense]).to_sparse_csr(), dense.to_sparse().requires_grad_()]
    received = echo(values)
    assert_same(received, values)
    assert [value.is_coalesced() for value in received[:2]] == [True, False]


@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_a_sparse_value_counts_what_it_stores(small_client, library):
    pytest.importorskip(library)
    packed = {"format": "coo", "shape": [10**9, 10**9], "values": np.ones(1), "indices": np.array([[5], [7]])}
    small_client.call("ignore", Extension(f"packcall.{library}_sparse", packed))
    if library == "scipy":
        with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
            small_client.call("ignore", Extension("packcall.scipy_sparse", packed | {"format": "lil"}))


@pytest.mark.parametrize("library", ["scipy", "torch"])
@pytest.mark.parametrize(
    "change",
    [
        {"indices": np.array([0, 3])},
        {"indices": np.array([-1, 1])},
        {"indices": np.array([0, 2**32 + 1])},
        {"indices": np.array([0.0, 1.0])},
        {"offsets": np.array([0, 10**9, 2])},
        {"offsets": np.array([0, 2])},
        {"offsets": np.array([0, 10**9, 0]), "values": np.ones(0), "indices": np.zeros(0, int)},
        {"values": np.array(["a", "b"])},
        {"format": "coo", "offsets": None, "indices": np.array([[0, 2], [0, 0]])},
        {"format": "__class__"},
    ],
)
def test_indices_that_point_outside_are_refused(echo, library, change):
    pytest.importorskip(library)
    packed = {"format": "csr", "shape": [2, 3], "values": np.ones(2), "indices": np.arange(2), "offsets": np.arange(3)}
    assert echo(Extension(f"packcall.{library}_sparse", packed)).shape == (2, 3)
    with pytest.raises(packcall.UnsupportedValue, match=r"cannot read a packcall.* at args\[0\]"):
        echo(Extension(f"packcall.{library}_sparse", packed | change))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_torch_tensor_whose_rows_are_in_any_order_arrives(echo, layout, batch):
    torch = pytest.importorskip("torch")
    dense = (torch.arange(1.0, 33).reshape(2, 4, 4) if batch else torch.arange(1.0, 17).reshape(4, 4)).tril()
    usual = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if layout == "bsr" else None)
    parts = ("ccol_indices", "row_indices") if layout == "csc" else ("crow_indices", "col_indices")
    offsets, where = (getattr(usual, name)() for name in parts)
    bounds = offsets.reshape(-1, offsets.shape[-1])[0].tolist()
    order = torch.cat([torch.arange(begin, end).flip(0) for begin, end in itertools.pairwise(bounds)])
    where, values = (each.index_select(len(batch), order) for each in (where, usual.values()))
    shuffled = torch.sparse_compressed_tensor(offsets, where, values, dense.shape, layout=usual.layout)
    assert torch.equal(echo(shuffled).to_dense(), dense)
    if layout == "csr" and not batch:
        assert torch.equal(echo(shuffled.to_sparse_coo()).to_dense(), dense)
