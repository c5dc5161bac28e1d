"""Tensors that are in a body more than once, as tied weights are, and need travel only the first time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from packcall._values.elements import Array

# For a smaller one, the search would cost as much as sending it.
_SMALLEST = 32 << 10
# Their list goes in a frame.
MOST = 4096


def find(parts: Sequence[Array | bytes]) -> dict[int, int]:
    """For the index of each part that has the same memory as an earlier one, the index of that one."""
    if len(parts) < 2:
        return {}
    arrays = {
        index: part for index, part in enumerate(parts) if not isinstance(part, bytes) and part.nbytes >= _SMALLEST
    }
    # Asking for an address is slow, so it is left out where NumPy's bases show that nothing is shared.
    if len({id(owner) for owner in map(_owner_of, arrays.values()) if owner is not None}) == len(arrays):
        return {}
    firsts: dict[Hashable, int] = {}
    found: dict[int, int] = {}
    for index, array in arrays.items():
        first = firsts.setdefault(place(array), index)
        if first != index and len(found) < MOST:
            found[index] = first
    return found


def _owner_of(array: Array) -> object:
    """The array that it is a view of, if that owns its memory or has it from our pool."""
    if (base := array.base) is None:
        return array
    owner = base if isinstance(base, np.ndarray) else array
    lender: object = owner.base
    return owner if lender is None or (type(lender) is memoryview and isinstance(lender.obj, np.ndarray)) else None


def place(array: Array) -> Hashable:
    """What is equal for two arrays just if they are the same elements in the same order."""
    layout = array.nbytes if array.flags.c_contiguous else (array.shape, array.strides)
    return array.ctypes.data, array.dtype, layout
