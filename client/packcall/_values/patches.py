"""The difference between two blocks, by element and exact to the bit. docs/named-protocol.md gives the format."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from packcall._errors import BadArgument
from packcall._values.elements import Array

_HEADER = struct.Struct("<BI")
_LONG_GAP = 255
# Blocks are compared this much at a time, which stays in the processor's cache until its changes are taken.
_SLICE_BYTES = 256 << 10
# Past these shares of the elements, and of the bytes, a patch is not worth its time.
_MOST_CHANGED = 0.5
_LARGEST_PATCH = 0.75
# DEFLATE is slower than a fast network, so it is spent only on bytes of which a sample has less entropy than this.
_WORTH_PACKING_BITS = 6.5
_SAMPLE_BYTES = 1024
_END_OF_STREAM = b"\x03\x00"


def between(base: Array, block: Array, width: int, *, updates_base: bool = False) -> bytes | None:
    """The patch from one array of bytes to another of its size. None if it would not pay: `base` is then as it was."""
    old, new = base.view(f"<u{width}"), block.view(f"<u{width}")
    stride, count = _SLICE_BYTES // width, 0
    found, changes = [], []
    for start in range(0, len(new), stride):
        was, now = old[start : start + stride], new[start : start + stride]
        differing = (was != now).nonzero()[0]
        if (count := count + len(differing)) > len(new) * _MOST_CHANGED:
            break
        values = now.take(differing)
        changes.append(was.take(differing) ^ values)
        found.append(differing + start)
        if updates_base:
            was[differing] = values
    else:
        planes = np.concatenate(changes).view(np.uint8).reshape(count, width).T
        runs = map(_deflated, (*planes, _gaps(np.concatenate(found))))
        patch = b"".join((_HEADER.pack(width, count), *runs, _END_OF_STREAM))
        if len(patch) < len(block) * _LARGEST_PATCH:
            return patch
    for positions, change in zip(found, changes, strict=True) if updates_base else ():
        old[positions] ^= change
    return None


class Patch:
    """One that has been checked against the size of its block. Applying it twice undoes it."""

    def __init__(self, patch: bytes | memoryview, block_size: int) -> None:
        width, count = _HEADER.unpack_from(patch) if len(patch) >= _HEADER.size else (0, 0)
        if width not in (1, 2, 4, 8) or block_size % width:
            raise BadArgument(f"a patch with elements of {width} bytes, for a block of {block_size}")
        elements = block_size // width
        if count > elements:
            raise BadArgument(f"a patch of {count} elements, for a block of {elements}")
        data = _unfold(patch[_HEADER.size :], count * (width + 1) + elements // _LONG_GAP)
        gaps = data[count * width :]
        ends = gaps != _LONG_GAP
        if len(data) < count * width or np.count_nonzero(ends) != count or not ends[-1:].all():
            raise BadArgument(f"a patch that does not hold the {count} elements that it declares")
        self._positions = np.cumsum(gaps + ends, dtype=np.int64).compress(ends) - 1
        if count and (last := self._positions[-1]) >= elements:
            raise BadArgument(f"a patch that points outside its tensor, at element {last} of {elements}")
        changes = np.empty((count, width), np.uint8)
        for plane in range(width):
            changes[:, plane] = data[plane * count : (plane + 1) * count]
        self._changes = changes.reshape(-1).view(f"<u{width}")

    def apply(self, block: Array) -> None:
        """Change the block in place."""
        elements = block.view(self._changes.dtype)
        elements[self._positions] = elements.take(self._positions) ^ self._changes


def _deflated(run: Array) -> bytes:
    """Each run has a code of its own, and ends on a byte, so that runs can be joined into one stream."""
    sample = run[:: len(run) // _SAMPLE_BYTES + 1]
    counts = np.bincount(sample)
    shares = counts[counts > 0] / max(1, len(sample))
    level = int(-(shares * np.log2(shares)).sum() < _WORTH_PACKING_BITS)
    packer = zlib.compressobj(level, wbits=-15, strategy=zlib.Z_RLE)
    return packer.compress(run.tobytes()) + packer.flush(zlib.Z_SYNC_FLUSH)


def _gaps(positions: Array) -> Array:
    skipped = positions.astype(np.int32)
    skipped[1:] -= skipped[:-1] + 1
    long_steps = skipped // _LONG_GAP
    gaps = np.full(len(positions) + int(long_steps.sum()), _LONG_GAP, np.uint8)
    gaps[np.cumsum(long_steps + 1) - 1] = skipped - long_steps * _LONG_GAP
    return gaps


def _unfold(packed: bytes | memoryview, most: int) -> Array:
    unpacker = zlib.decompressobj(wbits=-15)
    try:
        data = unpacker.decompress(packed, most + 1)
    except zlib.error as error:
        raise BadArgument(f"a patch that is damaged ({error})") from None
    if len(data) > most:
        raise BadArgument(f"a patch that unfolds past its declared size, {most} bytes")
    if not unpacker.eof or unpacker.unused_data:
        raise BadArgument("a patch that is cut short, or has bytes left over")
    return np.frombuffer(data, np.uint8)
