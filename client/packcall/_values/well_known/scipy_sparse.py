"""SciPy's sparse arrays and matrices, as the tensors that they store."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from packcall._values.problems import quoted
from packcall._values.well_known.parts import NONE, SEQUENCE, Reserve, check_offsets, entries, indices, sizes

_COMPRESSED = ("csr", "csc", "bsr")
# These two keep Python objects, and travel as coordinates.
_OBJECT_BYTES = {"lil": 128, "dok": 256}


def pack_scipy_sparse(value: Any) -> dict[str, Any]:
    packed = {"format": value.format, "shape": value.shape, "matrix": isinstance(value, scipy.sparse.spmatrix)}
    if value.format in _COMPRESSED:
        count = value.indptr[-1]
        return packed | {"values": value.data[:count], "indices": value.indices[:count], "offsets": value.indptr}
    if value.format == "dia":
        return packed | {"values": value.data, "indices": value.offsets}
    points = value.tocoo()
    coordinates = getattr(points, "coords", None) or (points.row, points.col)
    return packed | {"values": points.data, "indices": np.stack(coordinates)}


def unpack_scipy_sparse(packed: Any, reserve: Reserve) -> Any:
    array = np.ndarray
    layout, shape, is_matrix, values, where, offsets = entries(
        packed, format=str, shape=SEQUENCE, matrix=(bool, NONE), values=array, indices=array, offsets=(array, NONE)
    )
    if layout not in (*_COMPRESSED, "dia", "coo", *_OBJECT_BYTES):
        raise ValueError(f"{quoted(layout)} is not a format")
    if (offsets is None) == (layout in _COMPRESSED):
        raise ValueError(f"offsets belong to {', '.join(_COMPRESSED)}, and to no other format")
    if values.dtype.kind not in "biufc":
        raise ValueError(f"its values are {values.dtype}")
    shape, where = sizes(shape, "shape"), indices(where, "indices")
    stored_as = "coo" if layout in _OBJECT_BYTES else layout
    build = getattr(scipy.sparse, f"{stored_as}_{'matrix' if is_matrix else 'array'}")
    if layout == "dia":
        return build((values, where), shape=shape)
    if layout in _COMPRESSED:
        check_offsets(offsets, len(values))
        # The constructor may narrow the indices, which would wrap those that are out of range.
        if where.size and not 0 <= where.min() <= where.max() < max(shape):
            raise ValueError("an index is out of range")
        result = build((values, where, offsets), shape=shape)
        result.check_format(full_check=True)
        return result
    if where.shape != (len(shape), len(values)) or (where.size and (where.min() < 0 or (where.max(1) >= shape).any())):
        raise ValueError("its indices do not fit its shape and values")
    if layout in _OBJECT_BYTES:
        reserve(_OBJECT_BYTES[layout] * (len(values) + (shape[0] if layout == "lil" else 0)))
    return build((values, tuple(where)), shape=shape).asformat(layout)
