"""A ref's tensors, lent to a worker for one call. They stay ours, so they survive its crash."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from packcall._client import Client
from packcall._remote import Ref
from packcall._values import dtypes, interop
from packcall._values.elements import Array
from packcall._values.engine import CPU
from packcall_server import _trees as trees


class Loans:
    def __init__(self, client: Client, in_place: Collection[int]) -> None:
        self._client = client
        self._in_place = in_place
        self._loans: dict[int, tuple[Any, Array, Ref]] = {}

    def lend(self, value: Any, timeout: float | None) -> Any:
        """Return `value` with each stored tensor replaced by a ref to the worker's copy."""

        def replace(leaf: Any) -> Any:
            if not (id(leaf) in self._in_place and trees.is_array(leaf)):
                return leaf
            if id(leaf) not in self._loans:
                lent = interop.to_numpy(leaf).copy()
                engine = interop.engine_of(leaf)
                ref = self._client.put(lent, engine=None if engine == CPU else engine, timeout=timeout)
                self._loans[id(leaf)] = leaf, lent, ref
            return self._loans[id(leaf)][2]

        return trees.map_leaves(value, replace) if self._in_place else value

    def collect(self) -> None:
        """Copy back only the elements that the worker changed, so that others' writes meanwhile stand."""
        while self._loans:
            stored, lent, ref = self._loans.popitem()[1]
            with ref:
                returned = ref.fetch()
            changed = _comparable(returned) != _comparable(lent.astype(returned.dtype, copy=False))
            if not changed.any():
                continue
            if interop.engine_of(stored) != CPU:
                mask = interop.to_torch(np.asarray(changed)).to(stored.device)
                stored.detach().copy_(interop.to_torch(returned).to(stored.device).where(mask, stored))
            elif (array := interop.to_numpy(stored)).flags.writeable:
                np.copyto(array, returned, where=changed)


def _comparable(array: Array) -> Array:
    """Numbers as their bits, so that a NaN equals itself and -0.0 differs from 0.0."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}") if dtypes.is_number(array.dtype) else array
