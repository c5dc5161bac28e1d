"""Strict equality for every kind of value that travels."""

import datetime
import sys

import numpy as np


def is_a(value, module, *names):
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def exact(value):
    """A form that compares types, order, zones, layouts, NaN and the sign of zero too."""
    return type(value), _content(value)


def _content(value):
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.names:
            return value.dtype, value.shape, [exact(np.asarray(value)[name]) for name in value.dtype.names]
        return value.dtype, value.shape, exact(value.tolist()) if value.dtype.kind in "OT" else value.tobytes()
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if isinstance(value, dict):
        return exact(list(value.items()))
    if isinstance(value, set | frozenset):
        return sorted(repr(exact(item)) for item in value)
    if isinstance(value, datetime.datetime | datetime.time) and value == value:  # pandas' NaT is one too.
        return value.isoformat(), value.fold, value.tzname(), getattr(value.tzinfo, "key", None)
    if type(value) is int:
        return hex(value)
    if is_a(value, "PIL.Image", "Image"):
        return value.mode, value.size, value.tobytes(), value.getpalette(None), value.info
    if is_a(value, "pyarrow", "Table", "RecordBatch"):
        return value.schema, value.schema.metadata, repr(value.to_pylist())
    if is_a(value, "pandas", "DataFrame"):
        columns = [exact(column.array) for _, column in value.items()]
        return columns, exact(value.index), exact(value.columns), exact(value.attrs)
    if is_a(value, "pandas", "Index"):
        return value.dtype, value.names, getattr(value, "freq", None), exact(list(value))
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return value.dtype, repr(value.dtype), exact(list(value)), exact(getattr(value, "categories", None))
    if is_a(value, "scipy.sparse", "sparray", "spmatrix"):
        return value.nnz, exact(value.toarray())
    if is_a(value, "torch", "Tensor"):
        return value.layout, value.dtype, value._nnz(), value.shape, value.to_dense().tolist()
    return repr(value)


def assert_same(got, expected):
    assert exact(got) == exact(expected)
