"""A ref's tensors, lent to a worker for one call. They stay ours, so they survive its crash."""

from __future__ import annotations

from typing import Any

import numpy as np

from packcall._calls.handles import Referring
from packcall._client import Client
from packcall._remote.ref import Ref
from packcall._values import dtypes, interop
from packcall._values.elements import Array
from packcall._values.engine import CPU
from packcall._values.extensions import Extension, registration_for
from packcall_server import _trees as trees
from packcall_server._context import CallContext


class Loans:
    def __init__(self, client: Client, call: CallContext) -> None:
        self._client = client
        self._call = call
        self._loans: dict[int, tuple[Any, Array, Ref]] = {}

    def lend(self, value: Any, is_stored: bool = False) -> Any:
        """Return `value` with each stored tensor replaced by a ref to the worker's copy, in callbacks' results too."""
        if not (self._call._in_place or self._call._has_callbacks):
            return value
        return trees.map_leaves(value, lambda leaf: self._lend_leaf(leaf, is_stored), registration_for)

    def _lend_leaf(self, leaf: Any, is_stored: bool) -> Any:
        is_stored = is_stored or id(leaf) in self._call._in_place
        if trees.is_array(leaf):
            return self._loan(leaf) if is_stored else leaf
        if registration := registration_for(leaf):
            return Extension(registration.name, self.lend(registration.pack(leaf), is_stored))
        if callable(leaf) and not (is_stored or isinstance(leaf, type | Referring)):
            return lambda *args, **kwargs: self.lend(leaf(*args, **kwargs))
        return leaf

    def _loan(self, tensor: Any) -> Ref:
        if id(tensor) not in self._loans:
            lent, engine = interop.to_numpy(tensor).copy(), interop.engine_of(tensor)
            ref = self._client.put(lent, engine=None if engine == CPU else engine, timeout=self._call.time_left)
            self._loans[id(tensor)] = tensor, lent, ref
        return self._loans[id(tensor)][2]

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
