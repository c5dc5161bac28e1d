"""The memory that a stored value holds, as blocks that are counted once however many values share them."""

from __future__ import annotations

import collections
import mmap
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from packcall._values import interop
from packcall._values.buffers import ALIGNMENT
from packcall_server._refs.disposal import is_referred_to_elsewhere

LEAF_BYTES = 32

# The size of each block, by what tells it from all others.
Blocks = dict[Hashable, int]


class Ledger:
    """Not safe from several threads."""

    def __init__(self) -> None:
        self.total = 0
        self._sizes: Blocks = {}
        self._holders: collections.Counter[Hashable] = collections.Counter()

    def growth(self, blocks: Blocks) -> int:
        return sum(max(0, size - self._sizes.get(key, 0)) for key, size in blocks.items())

    def add(self, blocks: Blocks) -> None:
        self.total += self.growth(blocks)
        for key, size in blocks.items():
            self._sizes[key] = max(size, self._sizes.get(key, 0))
            self._holders[key] += 1

    def remove(self, blocks: Blocks) -> None:
        for key in blocks:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self.total -= self._sizes.pop(key)


def blocks_of(arrays: Iterable[Any]) -> Blocks:
    """A view counts all that it keeps alive. Of an array that lives on without it, it counts only its own part."""
    blocks: Blocks = {}
    views: dict[int, list[Any]] = collections.defaultdict(list)
    for array in {id(array): array for array in arrays}.values():
        if interop.is_torch(array):
            blocks.update(_torch_blocks(array))
        elif array.dtype.kind in "OT":
            blocks[id(array)] = sum(map(leaf_bytes, array.flat))
        else:
            views[id(_owner(array))].append(array)
    for same_owner in views.values():
        blocks.update(_numpy_blocks(same_owner))
    return blocks


def leaf_bytes(value: Any) -> int:
    return LEAF_BYTES + (len(value) if isinstance(value, str | bytes) else 0)


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _numpy_blocks(views: list[Any]) -> Blocks:
    owner = [_owner(views[0])]
    if interop.is_torch(owner[0].base):
        return _torch_blocks(owner[0].base)
    whole, visible = owner[0].nbytes, sum(view.nbytes for view in views)
    is_mapped = isinstance(owner[0].base, mmap.mmap)
    is_padded = whole - ALIGNMENT <= visible <= whole
    is_shared = is_mapped or is_padded or is_referred_to_elsewhere(owner, known=len(views))
    size = min(whole, visible) if is_shared else whole
    # The same memory as a torch tensor has only its address in common with it.
    return {_key("cpu", owner[0].ctypes.data) if whole > ALIGNMENT else id(owner[0]): size}


def _torch_blocks(tensor: Any) -> Blocks:
    try:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
    except (RuntimeError, NotImplementedError):  # It is made of several, as a sparse tensor is.
        parts = ("_values", "_indices") if tensor.is_sparse else ("values",)
        return {id(tensor): sum(int(getattr(tensor, part)().nbytes) for part in parts)}
    return {_key(str(tensor.device), address) if size > ALIGNMENT else id(tensor): size}


def _key(device: str, address: int) -> Hashable:
    """A received tensor begins at the first aligned address of its allocation."""
    return device, -(-address // ALIGNMENT)
