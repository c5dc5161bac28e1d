"""Every type that travels, nested at random."""

import datetime
import importlib.util
import pathlib
import zoneinfo

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from tests.values.same import assert_same

OFFSETS = st.timedeltas(datetime.timedelta(hours=-23), datetime.timedelta(hours=23))
ZONES = st.one_of(
    st.none(),
    st.sampled_from(["Europe/Paris", "Australia/Lord_Howe", "America/St_Johns", "UTC"]).map(zoneinfo.ZoneInfo),
    st.builds(datetime.timezone, OFFSETS),
    st.builds(datetime.timezone, OFFSETS, st.text(max_size=3)),
)
HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**300), 2**300),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.datetimes(timezones=ZONES),
    st.dates(),
    st.times(timezones=ZONES),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    *(st.text("a./\\: é").map(cls) for cls in (pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath)),
)
KEYS = st.recursive(HASHABLE, lambda keys: st.frozensets(keys, max_size=3) | st.tuples(keys, keys), max_leaves=3)

SHAPES = numpy_st.array_shapes(min_dims=0, min_side=0, max_dims=3, max_side=3)
TIMES = numpy_st.datetime64_dtypes(endianness="=") | numpy_st.timedelta64_dtypes(endianness="=")
ELEMENTS = st.sampled_from(["?", "i1", "u8", "f2", "c8", "U2", "S2"]).map(np.dtype) | TIMES
RECORDS = numpy_st.array_dtypes(ELEMENTS | numpy_st.array_dtypes(ELEMENTS), max_size=3, allow_subarrays=True)


def has_titles(dtype):
    inner = dtype.base
    return bool(inner.names) and (
        len(inner.fields) != len(inner.names) or any(map(has_titles, (inner[name] for name in inner.names)))
    )


def random_array(dtype, shape, seed):
    array = np.zeros(shape, dtype)
    if array.dtype.names:
        for name in array.dtype.names:
            array[name] = random_array(array[name].dtype, array[name].shape, seed)
    else:
        array[...] = np.random.default_rng(seed).integers(0, 99, shape).astype(dtype)
    return array


SEEDS = st.integers(0, 9)
ARRAYS = st.builds(random_array, ELEMENTS | RECORDS.filter(lambda dtype: not has_titles(dtype)), SHAPES, SEEDS)
# Some are too large for the frame.
GRIDS = st.builds(random_array, st.just("u1"), st.sampled_from([(1, 1), (2, 5), (400, 300)]), SEEDS)


def image(grid, mode):
    from PIL import Image

    return Image.fromarray(grid).convert(mode)


def table(grid):
    import pyarrow

    return pyarrow.table({"a": pyarrow.array(grid[0], mask=grid[0] % 2 == 0), "b": grid[-1].astype(str)})


def frame(cells, seed):
    import pandas

    numbers = random_array("f4", len(cells), seed)
    return pandas.DataFrame(
        {"cells": pandas.Series(cells, dtype=object), 1: numbers, "kind": pandas.Categorical(numbers)}
    )


def scipy_sparse(grid, layout):
    import scipy.sparse

    return scipy.sparse.coo_array(grid * (grid < 5)).asformat(layout)


def torch_sparse(grid):
    import torch

    return torch.from_numpy(grid[:9] * (grid[:9] < 5)).to_sparse()


OF_LIBRARIES = {
    "PIL": st.builds(image, GRIDS, st.sampled_from(["1", "L", "P", "LA", "RGB", "CMYK", "I", "F"])),
    "pyarrow": st.builds(table, GRIDS),
    "pandas": st.builds(frame, st.lists(HASHABLE, max_size=4), SEEDS),
    "scipy": st.builds(scipy_sparse, GRIDS, st.sampled_from(["coo", "csr", "csc", "lil"])),
    "torch": st.builds(torch_sparse, GRIDS),
}
LEAVES = st.one_of(
    KEYS,
    st.sets(KEYS, max_size=3),
    st.binary().map(bytearray),
    st.slices(9),
    st.decimals(),
    ARRAYS,
    GRIDS.map(lambda grid: [grid, grid.T, grid]),
    st.builds(lambda dtype, seed: random_array(dtype, (), seed)[()], TIMES, SEEDS),
    *(strategy for library, strategy in OF_LIBRARIES.items() if importlib.util.find_spec(library)),
)
VALUES = st.recursive(
    LEAVES,
    lambda values: st.lists(values) | st.lists(values).map(tuple) | st.dictionaries(KEYS, values),
    max_leaves=8,
)


@settings(max_examples=60)
@given(value=VALUES)
def test_any_value_comes_back_the_same_over_both_links(echoes, value):
    for echo in echoes.values():
        assert_same(echo(value), value)
