"""The difference between two blocks, by element and exact to the bit. docs/named-protocol.md gives the format."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from packcall._errors import BadArgument
from packcall._values.elements import Array

_HEADER = struct.Struct("<BI")
_LONG_GAP = 255
# Past these shares of the elements, and of the bytes, a patch is not worth its time.
_MOST_CHANGED = 0.5
_LARGEST_PATCH = 0.75


def between(base: Array, block: Array, width: int) -> bytes | None:
    """The patch from one array of bytes to another of its size, or None if it would not pay."""
    old, new = base.view(f"<u{width}"), block.view(f"<u{width}")
    differs = old != new
    count = np.count_nonzero(differs)
    if count > len(new) * _MOST_CHANGED:
        return None
    positions = np.flatnonzero(differs)
    planes = (old[positions] ^ new[positions]).view(np.uint8).reshape(count, width).T
    # These bytes have no long matches to find. Each run of them gets a code of its own.
    packer = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE, memLevel=9)
    pieces = [_HEADER.pack(width, count)]
    for plane in planes:
        pieces += packer.compress(plane.tobytes()), packer.flush(zlib.Z_BLOCK)
    patch = b"".join((*pieces, packer.compress(_gaps(positions).tobytes()), packer.flush()))
    return patch if len(patch) < len(block) * _LARGEST_PATCH else None


def apply(patch: bytes | memoryview, block: Array) -> None:
    """Change an array of bytes in place. Applying a patch again undoes it. A bad one changes nothing."""
    width, count = _HEADER.unpack_from(patch) if len(patch) >= _HEADER.size else (0, 0)
    if width not in (1, 2, 4, 8) or len(block) % width:
        raise BadArgument(f"a patch with elements of {width} bytes, for a block of {len(block)}")
    elements = block.view(f"<u{width}")
    if count > len(elements):
        raise BadArgument(f"a patch of {count} elements, for a block of {len(elements)}")
    data = _unfold(patch[_HEADER.size :], count * (width + 1) + len(elements) // _LONG_GAP)
    gaps = data[count * width :]
    ends = gaps != _LONG_GAP
    if len(data) < count * width or np.count_nonzero(ends) != count or not ends[-1:].all():
        raise BadArgument(f"a patch that does not hold the {count} elements that it declares")
    positions = np.cumsum(gaps, dtype=np.int64)[ends] + np.arange(count)
    if count and positions[-1] >= len(elements):
        raise BadArgument(f"a patch that points outside its tensor, at element {positions[-1]} of {len(elements)}")
    changes = np.stack(list(data[: count * width].reshape(width, count)), axis=1)
    elements[positions] ^= changes.reshape(-1).view(elements.dtype)


def _gaps(positions: Array) -> Array:
    skipped = np.diff(positions, prepend=-1) - 1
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
