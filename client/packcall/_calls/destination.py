"""`out=`: a result received into the caller's own array."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from packcall._errors import BadArgument, Cancelled, undeliverable
from packcall._values import dtypes, interop
from packcall._values.elements import Array
from packcall._values.engine import CPU
from packcall._values.problems import ValueProblem, type_name
from packcall.v1.exchange_pb2 import Payload


class Destination:
    def __init__(self, out: Any) -> None:
        if not (isinstance(out, np.ndarray) or (interop.is_torch(out) and interop.engine_of(out) == CPU)):
            raise BadArgument(f"out= takes a NumPy array or a CPU torch tensor, not {type_name(out)}")
        try:
            self._array = interop.to_numpy(out)
        except ValueProblem as problem:
            raise problem.at("out") from None
        if not self._array.flags.writeable:
            raise BadArgument("out= is read-only")
        if interop.is_torch(out) and (out.is_conj() or out.is_neg()):
            raise BadArgument("out= is a conjugated or negated view, so its memory is not its values")
        interop.tell_autograd(out)  # A call that fails may have written a part.
        self._out = out
        self._lock = threading.Lock()
        self._is_withdrawn = False

    def withdraw(self) -> None:
        """Once this has returned, `fill` writes nothing."""
        with self._lock:
            self._is_withdrawn = True

    def bytes_for(self, payload: Payload) -> Array | None:
        """The array's memory, if the payload's body is exactly what belongs there."""
        array = self._array
        is_plain = array.flags.c_contiguous and dtypes.is_number(array.dtype) and dtypes.element_bits(array.dtype) >= 8
        if not is_plain or len(payload.values) != 1 or not payload.values[0].HasField("tensor"):
            return None
        tensor = payload.values[0].tensor
        try:
            fits = dtypes.read_dtype(tensor.dtype) == array.dtype and tuple(tensor.shape) == array.shape
        except ValueProblem:
            return None
        return array.ravel().view(np.uint8) if fits else None

    def fill(self, result: Any) -> Any:
        array = self._array
        is_dense = interop.is_torch(result) and not interop.is_sparse_torch(result)
        received = interop.to_numpy(result) if is_dense else result
        is_array = isinstance(received, np.ndarray)
        if not is_array or received.dtype != dtypes.native(array.dtype) or received.shape != array.shape:
            got = f"{received.dtype}{list(received.shape)}" if is_array else type_name(result)
            got = "a sparse tensor" if interop.is_sparse_torch(result) else got
            raise undeliverable(BadArgument(f"out= is {array.dtype}{list(array.shape)}, but the result is {got}"))
        with self._lock:
            if self._is_withdrawn:
                raise Cancelled("the call was cancelled")
            if not np.may_share_memory(array, received):
                array[...] = received
        interop.tell_autograd(self._out)
        return self._out
