"""Read-only arrays that libraries with no such flag may still view."""

from __future__ import annotations

import mmap

import numpy as np

from packcall._values.elements import Array


class PrivateMapping(mmap.mmap):
    """A copy-on-write mapping that one call has to itself, so a write to it is seen by nobody else."""


def writable_if_private(array: Array) -> Array:
    if array.flags.writeable:
        return array
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, PrivateMapping):
        array = array.view()
        array.flags.writeable = True
    return array
