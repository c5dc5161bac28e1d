"""The memory that a stored value holds, as blocks that are counted once however many values share them."""

from __future__ import annotations

import collections
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from packcall._values import interop, well_known
from packcall._values.buffers import ALIGNMENT
from packcall._values.extensions import registration_for
from packcall._values.well_known.memory import measure
from packcall_server._binding import trees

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
    """A view counts all that it keeps alive. Of a mapped file, it counts only its own part."""
    blocks: Blocks = {}
    views: dict[int, list[Any]] = collections.defaultdict(list)
    for array in {id(array): array for array in arrays}.values():
        if interop.is_torch(array):
            blocks.update(_torch_blocks(array))
        elif array.dtype.kind in "OT":
            blocks[id(array)] = sum(map(leaf_bytes, array.flat))
        elif array.dtype.hasobject:  # Records with text in them.
            blocks.update({(id(array), name): sum(blocks_of([array[name]]).values()) for name in array.dtype.names})
        else:
            views[id(_owner(array))].append(array)
    for same_owner in views.values():
        blocks.update(_numpy_blocks(same_owner))
    return blocks


def leaf_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return LEAF_BYTES + len(value)
    if isinstance(value, int):
        return LEAF_BYTES + (value.bit_length() >> 6 << 3)
    return LEAF_BYTES + (measure(value)[0] if _is_well_known(value) else 0)


def all_leaves(value: Any, is_leaf: Callable[[Any], object] = lambda value: False) -> Iterator[Any]:
    """As `trees.leaves`, and then the leaves of what they hold: a set's members, or a frame's cells."""
    pending, opened = [value], {}
    while pending:
        for leaf in trees.leaves(pending.pop(), is_leaf):
            if type(leaf) in trees.SCALARS or is_leaf(leaf) or trees.is_array(leaf):
                yield leaf
            elif id(leaf) not in opened:
                if _is_well_known(leaf):
                    opened[id(leaf)] = leaf
                    pending.append(list(measure(leaf)[1]))
                yield leaf


def _is_well_known(value: Any) -> bool:
    return type(value) not in trees.SCALARS and well_known.name_for(value) is not None and not registration_for(value)


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _numpy_blocks(views: list[Any]) -> Blocks:
    owner = _owner(views[0])
    if interop.is_torch(owner.base):
        return _torch_blocks(owner.base)
    whole, visible = owner.nbytes, sum(view.nbytes for view in views)
    is_padded = whole - ALIGNMENT <= visible <= whole
    size = min(whole, visible) if is_padded or isinstance(owner.base, mmap.mmap) else whole
    # The same memory as a torch tensor has only its address in common with it.
    return {_key("cpu", owner.ctypes.data) if whole > ALIGNMENT else id(owner): size}


def _torch_blocks(tensor: Any) -> Blocks:
    try:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
    except (RuntimeError, NotImplementedError):  # It is made of several, as a sparse tensor is.
        is_sparse = interop.is_sparse_torch(tensor)
        parts = well_known.pack("packcall.torch_sparse", tensor).values() if is_sparse else [tensor.values()]
        return {id(tensor): sum(int(part.nbytes) for part in parts if interop.is_torch(part))}
    return {_key(str(tensor.device), address) if size > ALIGNMENT else id(tensor): size}


def _key(device: str, address: int) -> Hashable:
    """A received tensor begins at the first aligned address of its allocation."""
    return device, -(-address // ALIGNMENT)
