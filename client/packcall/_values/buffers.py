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
import mmap
import sys
import time
import weakref
from typing import Any

import numpy as np

from packcall import _resources
from packcall._values.elements import Array

ALIGNMENT = 64
_SMALLEST_POOLED = 32 << 10
_SMALLEST_MAPPED = 1 << 20
_IDLE_SECONDS = 3.0
_SPARE_BLOCKS = 3
_SMALLEST_SPARE = 4 << 20


def _fresh(size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT  # type: ignore[arg-type]
    # An empty slice would point at the start of `raw`.
    return raw[start : start + size] if size else np.ndarray(0, np.uint8, raw, start)


def _mapped(size: int) -> Array:
    """The C heap would keep a freed block of up to 32 MiB, and blocks of many sizes would leave it full of holes."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError(f"cannot allocate {size} bytes") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may lack huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copy_of(data: bytes | memoryview) -> Array:
    copy = allocate(len(data))
    copy.data[:] = data
    return copy


def allocate_references(count: int, dtype: Any) -> Array:
    """Aligned too. NumPy must own the memory of elements that point elsewhere, so this is a view of a longer array."""
    longer = np.empty(count + ALIGNMENT, dtype)
    start = -longer.ctypes.data % ALIGNMENT // longer.itemsize
    return longer[start:][:count]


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
    """When its array is collected, it puts itself, and with it the block, on a shelf."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__
    block: memoryview | None = None
    lent_at = 0.0


class BufferPool:
    """It has no lock, since Ctrl-C, the collector or a fork may come between any two steps.

    A block changes hands only by a pop, so it never has two owners. At worst it is freed instead of reused.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # By the size of their blocks, the loans that have come back, oldest first.
        self._shelves: dict[int, collections.deque[_Loan]] = {}
        # Keeps each loan alive while it is out. Its key is a second reference to the array, which removes it.
        self._out: dict[_Loan, _Loan] = {}

    def allocate(self, size: int) -> Array:
        """Return `size` writable, aligned bytes with arbitrary contents."""
        if not _SMALLEST_POOLED <= size <= self._capacity:
            return _fresh(size)
        step = 1 << (size.bit_length() - 4)
        block_size = -(-size // step) * step
        if (shelf := self._shelves.get(block_size)) is None:
            shelf = self._shelves[block_size] = collections.deque(maxlen=self._capacity // block_size)
        try:
            block = shelf.pop().block
        except IndexError:
            block = None
        if block is None:
            self._make_room(block_size)
            block = (_mapped if block_size >= _SMALLEST_MAPPED else _fresh)(block_size).data
        # NumPy bases every view of this array on the array itself, since its own base is not an array.
        array = np.frombuffer(block, np.uint8, size)
        # Neither callback is Python code, in which a Ctrl-C would be lost.
        loan = _Loan(array, shelf.append)
        loan.block, loan.lent_at = block, time.monotonic()
        self._out[_Loan(array, self._out.pop)] = loan
        return array

    def drop_idle(self) -> None:
        """Free the blocks that have not been lent lately. The pool has no thread: a client or server calls this."""
        expired = time.monotonic() - _IDLE_SECONDS
        for shelf in list(self._shelves.values()):
            with contextlib.suppress(IndexError):
                while shelf[0].lent_at < expired:
                    shelf.popleft()

    def drop_all(self) -> None:
        """Free every block, and each that is lent as soon as it comes back."""
        self._out.clear()
        for shelf in list(self._shelves.values()):
            shelf.clear()

    def _make_room(self, wanted: int) -> None:
        """If a few tensors' worth lie unused and none fits, the oldest give way, so the pool does not grow."""
        shelves = {size: shelf for size, shelf in list(self._shelves.items()) if shelf}
        spare = sum(size * len(shelf) for size, shelf in shelves.items())
        most = min(self._capacity, _SPARE_BLOCKS * max(wanted, _SMALLEST_SPARE, *shelves))
        with contextlib.suppress(IndexError, ValueError):  # Another thread has emptied a shelf.
            while wanted > 0 and spare + wanted > most:
                _, size = min((shelf[0].lent_at, size) for size, shelf in shelves.items() if shelf)
                shelves[size].popleft()
                spare, wanted = spare - size, wanted - size


_pool = BufferPool(min(_resources.memory_bytes() // 8, 4 << 30))
allocate, drop_idle, drop_all = _pool.allocate, _pool.drop_idle, _pool.drop_all
