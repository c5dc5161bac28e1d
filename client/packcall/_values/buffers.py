"""Memory for received tensors and bytes.

Touching fresh pages is about half the cost of a large transfer, so large blocks are used again. A block returns
to the pool only when the array on it, and with it every view, has been collected. It is always overwritten in
full before anyone sees it again.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import io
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
# A process that receives nothing larger has no trimming thread.
_SMALLEST_NOTED = 4 << 10
_IDLE_SECONDS = 3.0
_ROUNDS_PER_HEAP_TRIM = 10
_MOST_CPU_SECONDS_WHEN_IDLE = 1.0

# glibc keeps what many threads have freed, so resident memory would creep up for as long as calls go on.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _fresh(size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT  # type: ignore[arg-type]
    # An empty slice would point at the start of `raw`.
    return raw[start : start + size] if size else np.ndarray(0, np.uint8, raw, start)


def copy_of(data: bytes | memoryview) -> Array:
    copy = allocate(len(data))
    copy.data[:] = data
    return copy


class BytesBuffer:
    """A `bytes` that is filled in place. BytesIO copies its bytes only while another owner or a view has them."""

    __slots__ = ("_stream",)

    def __init__(self, size: int) -> None:
        _pool.note_use()
        self._stream = io.BytesIO(bytes(size))

    @property
    def data(self) -> memoryview:
        return self._stream.getbuffer()

    def finish(self) -> bytes:
        return self._stream.getvalue()


class _Loan(weakref.ref[Array]):
    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class BufferPool:
    """It has no lock, since Ctrl-C, the collector or a fork may come between any two steps.

    A block changes hands only by a pop, so it never has two owners. At worst it is freed instead of reused.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._start_empty()

    def _start_empty(self) -> None:
        self._loans: dict[_Loan, memoryview] = {}
        self._returned: collections.deque[_Loan] = collections.deque()
        self._free: dict[int, collections.deque[tuple[float, memoryview]]] = collections.defaultdict(collections.deque)
        self._free_bytes = 0  # An estimate, which the trimmer puts right.
        self._was_used = False
        self._trimmer: threading.Thread | None = None
        self._is_trimming = threading.Lock()

    def allocate(self, size: int) -> Array:
        """Return `size` writable, aligned bytes with arbitrary contents."""
        if size < _SMALLEST_NOTED:
            return _fresh(size)
        self.note_use()
        if not _SMALLEST_POOLED <= size <= self._capacity:
            return _fresh(size)
        step = 1 << (size.bit_length() - 5)
        block_size = -(-size // step) * step
        if self._returned:
            self._shelve_returned()
        try:
            block = self._free[block_size].pop()[1]
            self._free_bytes -= block_size
        except IndexError:
            block = _fresh(block_size).data
        # NumPy bases every view of this array on the array itself, since its own base is not an array.
        array = np.frombuffer(block, np.uint8, size)
        self._loans[_Loan(array, self._returned.append)] = block
        return array

    def note_use(self) -> None:
        """From now on, see to it that freed memory goes back to the system."""
        self._was_used = True
        if self._trimmer is None:
            trimmer = threading.Thread(target=self._trim_forever, name="packcall-buffers", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread is to be had just now.
                trimmer.start()
                self._trimmer = self._trimmer or trimmer

    def _shelve_returned(self) -> None:
        now = time.monotonic()
        try:
            while self._returned:
                block = self._loans.pop(self._returned.popleft(), None)
                if block is not None and self._free_bytes + len(block) <= self._capacity:
                    self._free[len(block)].append((now, block))
                    self._free_bytes += len(block)
        except IndexError:  # Another thread took the last.
            pass

    def _drop_idle_blocks(self) -> None:
        self._shelve_returned()
        expired = time.monotonic() - _IDLE_SECONDS
        shelves = self._free.copy()
        for shelf in shelves.values():
            with contextlib.suppress(IndexError):
                while shelf[0][0] < expired:
                    shelf.popleft()
        self._free_bytes = sum(size * len(shelf) for size, shelf in shelves.items())

    def _trim_forever(self) -> None:
        if not self._is_trimming.acquire(blocking=False):
            return  # Two first uses came together.
        while True:
            cpu_seconds = time.process_time()
            for _ in range(_ROUNDS_PER_HEAP_TRIM):
                time.sleep(_IDLE_SECONDS / 6)
                self._drop_idle_blocks()
            # Those that an interrupt stranded between two steps.
            for loan in list(self._loans):
                if loan() is None:
                    self._loans.pop(loan, None)
            # Memory may be freed long after it was received. But a process that is busy with other work is left alone.
            is_idle = time.process_time() - cpu_seconds < _MOST_CPU_SECONDS_WHEN_IDLE
            if _malloc_trim is not None and (self._was_used or is_idle):
                self._was_used = False
                _malloc_trim(ctypes.c_size_t(0))


_pool = BufferPool(min(_resources.memory_bytes() // 8, 4 << 30))
allocate = _pool.allocate
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool._start_empty)
