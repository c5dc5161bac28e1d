"""Memory for received tensors and bytes.

Touching fresh pages is about half the cost of a large transfer, so large blocks are used again. A block returns
to the pool only when the array on it, and with it every view, has been collected. It is always overwritten in
full before anyone sees it again.
"""

from __future__ import annotations

import collections
import ctypes
import io
import itertools
import os
import sys
import threading
import time
import weakref

import numpy as np

from packcall import _resources
from packcall._values.elements import Array

ALIGNMENT = 64
_SMALLEST_POOLED = 32 << 10
_IDLE_SECONDS = 3.0
_ROUNDS_PER_HEAP_TRIM = 20

# glibc keeps what many threads have freed, so resident memory would creep up for as long as calls go on.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _fresh(size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT  # type: ignore[arg-type]
    # An empty slice would point at the start of `raw`.
    return raw[start : start + size] if size else np.ndarray(0, np.uint8, raw, start)


class BytesBuffer:
    """A `bytes` that is filled in place. BytesIO copies its bytes only while another owner or a view has them."""

    __slots__ = ("_stream",)

    def __init__(self, size: int) -> None:
        self._stream = io.BytesIO(bytes(size))

    @property
    def data(self) -> memoryview:
        return self._stream.getbuffer()

    def finish(self) -> bytes:
        return self._stream.getvalue()


class _Loan(weakref.ref[Array]):
    __slots__ = ("block",)
    block: memoryview


class BufferPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._start_empty()

    def _start_empty(self) -> None:
        self._lock = threading.Lock()
        self._loans: dict[int, _Loan] = {}
        # Appended to by the collector, which may run while the lock is held.
        self._returned: collections.deque[_Loan] = collections.deque()
        self._free: dict[int, collections.deque[tuple[float, memoryview]]] = collections.defaultdict(collections.deque)
        self._free_bytes = 0
        self._was_used = False
        self._trimmer: threading.Thread | None = None

    def allocate(self, size: int) -> Array:
        """Return `size` writable, aligned bytes with arbitrary contents."""
        if not _SMALLEST_POOLED <= size <= self._capacity:
            return _fresh(size)
        step = 1 << (size.bit_length() - 5)
        block_size = -(-size // step) * step
        with self._lock:
            self._was_used = True
            if self._returned:
                self._shelve_returned()
            if self._trimmer is None:
                self._trimmer = threading.Thread(target=self._trim_forever, name="packcall-buffers", daemon=True)
                self._trimmer.start()
            if shelf := self._free.get(block_size):
                block = shelf.pop()[1]
                self._free_bytes -= block_size
            else:
                block = _fresh(block_size).data
            # NumPy bases every view of this array on the array itself, since its own base is not an array.
            array = np.frombuffer(block, np.uint8, size)
            loan = _Loan(array, self._returned.append)
            loan.block = block
            self._loans[id(loan)] = loan
        return array

    def _shelve_returned(self) -> None:
        now = time.monotonic()
        while self._returned:
            block = self._loans.pop(id(self._returned.popleft())).block
            if self._free_bytes + len(block) <= self._capacity:
                self._free[len(block)].append((now, block))
                self._free_bytes += len(block)

    def _trim_forever(self) -> None:
        for number in itertools.count(1):
            time.sleep(_IDLE_SECONDS / 6)
            # A heap that no transfer is using needs no trimming.
            if _malloc_trim is not None and self._was_used and number % _ROUNDS_PER_HEAP_TRIM == 0:
                self._was_used = False
                _malloc_trim(ctypes.c_size_t(0))
            with self._lock:
                self._shelve_returned()
                expired = time.monotonic() - _IDLE_SECONDS
                for shelf in self._free.values():
                    while shelf and shelf[0][0] < expired:
                        self._free_bytes -= len(shelf.popleft()[1])


_pool = BufferPool(min(_resources.memory_bytes() // 8, 4 << 30))
allocate = _pool.allocate
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool._start_empty)
