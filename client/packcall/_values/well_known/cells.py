"""What the cells of a DataFrame hold, beside ordinary values: pandas' missing values, and arrays of objects."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from packcall._values.elements import Array
from packcall._values.extensions import Extension
from packcall._values.problems import contains_itself
from packcall._values.well_known.parts import SEQUENCE, Reserve, items, matched, sizes

_HOLDERS = frozenset((np.ndarray, list, tuple, dict))
# What is deeper is left to the encoder.
_MAX_DEPTH = 15


def pack_missing(value: Any) -> str:
    return "NA" if value is pd.NA else "NaT"


def unpack_missing(packed: Any, reserve: Reserve) -> Any:
    return getattr(pd, matched("NA|NaT", packed, "NA or NaT")[0])


def pack_cells(cells: Any, outers: tuple[int, ...] = ()) -> Any:
    """pyarrow makes an array of objects of each nested list. Outside a frame, such an array is likely a mistake."""
    if type(cells) is np.ndarray and cells.dtype == object:
        return Extension("packcall.objects", (cells.shape, pack_cells(cells.ravel().tolist(), outers)))
    if type(cells) not in (list, tuple, dict) or len(outers) > _MAX_DEPTH:
        return cells
    if _HOLDERS.isdisjoint(map(type, cells.values() if type(cells) is dict else cells)):
        return cells
    if id(cells) in outers:
        raise contains_itself(cells)
    outers = (*outers, id(cells))
    if type(cells) is dict:
        return {key: pack_cells(cell, outers) for key, cell in cells.items()}
    return type(cells)(pack_cells(cell, outers) for cell in cells)


def unpack_objects(packed: Any, reserve: Reserve) -> Array:
    shape, cells = items(packed, SEQUENCE, list)
    if math.prod(sizes(shape, "shape")) != len(cells):
        raise ValueError(f"{len(cells)} objects do not fill its shape")
    return np.fromiter(cells, object, len(cells)).reshape(shape)
