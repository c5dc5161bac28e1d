"""A value as the tree and the parts that are published. Tensors on the same memory become one part."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from packcall._values import repeats
from packcall._values.encode import Encoder, Part
from packcall._values.manifest import Manifest, segments
from packcall.v1.exchange_pb2 import Payload

_LONGEST_INLINE = 1024


class _Packer(Encoder):
    """Even a tiny tensor belongs in the safetensors file."""

    def _fits_inline(self, size: int) -> bool:
        return size == 0


def pack(value: Any) -> tuple[Manifest, list[Part]]:
    """The parts borrow the value's memory, in whatever order that is."""
    encoder = _Packer(Payload())
    encoder.add(value, "value")
    root = encoder.payload.values[0]
    leaves = list(segments(root))
    by_begin = dict(zip(sorted(segment.begin for _, _, segment in leaves), encoder.parts, strict=True))
    parts: list[Part] = []
    spans: dict[Hashable, tuple[int, int]] = {}
    size = 0
    for _, message, segment in leaves:
        part = by_begin[segment.begin]
        if isinstance(part, bytes) and len(part) <= _LONGEST_INLINE and not message.HasField("tensor"):
            if message.HasField("text_segment"):
                message.text = part.decode()
            else:
                message.binary = part
            continue
        key = segment.begin if isinstance(part, bytes) else repeats.place(part)
        if key not in spans:
            parts.append(part)
            spans[key] = size, (size := size + segment.end - segment.begin)
        segment.begin, segment.end = spans[key]
    return Manifest(root.SerializeToString(deterministic=True)), parts
