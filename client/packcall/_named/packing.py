"""A value as the tree and the parts that are published. Tensors on the same memory become one part."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from packcall._values import extensions, interop
from packcall._values.elements import Array, as_bytes
from packcall._values.encode import Encoder, Exporter, Part
from packcall._values.manifest import Manifest, segments
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

_LONGEST_INLINE = 1024


class _Packer(Encoder):
    """Even a tiny tensor belongs in the safetensors file."""

    def _fits_inline(self, size: int) -> bool:
        return size == 0


class _OneCopyEach(Exporter):
    """Reading a tensor from a device copies it, after which nothing would show that two were tied."""

    encoder: Encoder

    def __init__(self) -> None:
        self._arrays: dict[Hashable, tuple[Any, Array]] = {}

    def export_owned(self, value: Any, message: pb.Value) -> bool:
        is_plain = interop.is_torch(value) and type(value).__name__ in ("Tensor", "Parameter") and not value.is_nested
        if not is_plain or str(value.layout) != "torch.strided" or extensions.registration_for(value):
            return False
        memory = value.device, value.data_ptr(), value.shape, value.stride()
        key = *memory, value.dtype, value.is_conj(), value.is_neg()
        if key not in self._arrays:
            self._arrays[key] = value, interop.to_numpy(value)
        self.encoder._write(self._arrays[key][1], message)
        return True


def pack(value: Any) -> tuple[Manifest, list[Array]]:
    """The parts are arrays of bytes. They borrow the value's memory where that is contiguous."""
    exporter = _OneCopyEach()
    encoder = exporter.encoder = _Packer(Payload(), exporter)
    encoder.add(value, "value")
    del exporter.encoder
    root = encoder.payload.values[0]
    leaves = list(segments(root))
    by_begin = dict(zip(sorted(segment.begin for _, _, segment in leaves), encoder.parts, strict=True))
    parts: list[Array] = []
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
        key = _memory_of(part) or segment.begin
        if key not in spans:
            parts.append(as_bytes(part))
            spans[key] = size, (size := size + len(parts[-1]))
        segment.begin, segment.end = spans[key]
    return Manifest(root.SerializeToString(deterministic=True)), parts


def _memory_of(part: Part) -> Hashable:
    if isinstance(part, bytes):
        return None
    order = part.size if part.flags.c_contiguous else (part.shape, part.strides)
    return part.ctypes.data, part.dtype, order
