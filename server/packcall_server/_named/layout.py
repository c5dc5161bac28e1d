"""Where a value's parts lie in its safetensors file."""

from __future__ import annotations

import base64
import json
import os
import struct
from typing import Any, NamedTuple

from packcall._errors import LimitExceeded
from packcall._values import dtypes
from packcall._values.manifest import Manifest, Part

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
# The most that the safetensors library reads.
_MOST_HEADER_BYTES = 100_000_000
_LONGEST_KEY = 200
_METADATA = "__metadata__"

_DTYPES = {(each.code, each.bits): each.safetensors for each in dtypes.NUMBERS}


class Layout(NamedTuple):
    manifest: Manifest
    # Of each part, from the start of the file.
    offsets: list[int]
    file_size: int


def plan(manifest: Manifest) -> tuple[Layout, bytes]:
    """Return the layout of a new file, and its header."""
    parts, names = manifest.parts, _names(manifest.parts)
    tree = base64.b64encode(manifest.tree).decode()
    header: dict[str, Any] = {_METADATA: {"format": "pt", "packcall.tree": tree, "packcall.parts": json.dumps(names)}}
    starts, end = [0] * len(parts), 0
    # The format allows no padding, so the parts that keep the most alignment go first.
    for number in sorted(range(len(parts)), key=lambda number: -min(_ALIGNMENT, _lowest_bit(parts[number].size))):
        starts[number], end = end, end + parts[number].size
        header[names[number]] = {**_description(parts[number]), "data_offsets": [starts[number], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    if len(text) > _MOST_HEADER_BYTES:
        raise LimitExceeded(f"this value's keys would take {len(text)} bytes, past what a safetensors file can have")
    head = _LENGTH.pack(len(text)) + text
    return Layout(manifest, [len(head) + start for start in starts], len(head) + end), head


def read(descriptor: int) -> Layout:
    """Raise ValueError if it is not such a file."""
    try:
        (length,) = _LENGTH.unpack(os.pread(descriptor, _LENGTH.size, 0))
        header = json.loads(os.pread(descriptor, min(length, _MOST_HEADER_BYTES), _LENGTH.size))
        manifest = Manifest(base64.b64decode(header[_METADATA]["packcall.tree"]))
        names = json.loads(header[_METADATA]["packcall.parts"])
        offsets = [_LENGTH.size + length + int(header[name]["data_offsets"][0]) for name in names]
        ends = [offset + part.size for offset, part in zip(offsets, manifest.parts, strict=True)]
    except (struct.error, ValueError, LookupError, TypeError, LimitExceeded):
        raise ValueError("its header cannot be read") from None
    size = os.fstat(descriptor).st_size
    if min(offsets, default=0) < 0 or max(ends, default=size) != size:
        raise ValueError(f"it has {size} bytes, not {max(ends)}")
    return Layout(manifest, offsets, size)


def _lowest_bit(size: int) -> int:
    return size & -size


def _names(parts: list[Part]) -> list[str]:
    names: dict[str, None] = {}
    for number, part in enumerate(parts):
        name = ".".join(str(step[:_LONGEST_KEY] if isinstance(step, str | bytes) else step) for step in part.path)
        name = name[-_LONGEST_KEY:] or "value"
        while name in names or name == _METADATA:
            name += f"#{number}"
        names[name] = None
    return list(names)


def _description(part: Part) -> dict[str, Any]:
    """What safetensors has no dtype for is stored as its bytes."""
    tensor = part.message.tensor
    dtype = _DTYPES.get((tensor.dtype.code, tensor.dtype.bits))
    return {"dtype": dtype, "shape": list(tensor.shape)} if dtype else {"dtype": "U8", "shape": [part.size]}
