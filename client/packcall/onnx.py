"""Arrays as `onnx.TensorProto`s with `segment` set, which ONNX's own helpers refuse.

As Caffe2 writes it, a segment is a half-open range of flat element indices, and every piece has the full dims.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from packcall._values import dtypes, elements, interop
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, type_name

try:
    from onnx import TensorProto, helper, numpy_helper
except ModuleNotFoundError as missing:
    advice = "install packcall with its `onnx` extra, or run: pip install onnx"
    raise ModuleNotFoundError(f"{missing}; {advice}", name=missing.name) from None

__all__ = ["from_segments", "to_segments"]

_PROTOBUF_LIMIT = (1 << 31) - 1
# Those that packcall has too, by ONNX's numbers for them.
_DTYPES = {
    data_type: dtype
    for data_type in helper.get_all_tensor_dtypes()
    if dtypes.is_number(dtype := helper.tensor_dtype_to_np_dtype(data_type)) or data_type == TensorProto.STRING
}

_Span = tuple[int, int]


def to_segments(array: Any, max_bytes: int = _PROTOBUF_LIMIT, *, name: str = "") -> list[TensorProto]:
    """Split a tensor into protos that each serialize to at most `max_bytes`. One that fits gets no segment."""
    try:
        return _split(_as_array(array), int(min(max_bytes, _PROTOBUF_LIMIT)), name)
    except ValueProblem as problem:
        raise problem.at("array") from None


def from_segments(protos: Iterable[TensorProto]) -> Array:
    """Join the pieces of one tensor, in any order. Raises ValueError, naming it, for a gap, overlap or mismatch.

    Strings come back as an object array of str, or of bytes if any of them is not UTF-8.
    """
    pieces = list(protos)
    if not pieces:
        raise ValueError("there are no segments")
    _check_same_tensor(pieces)
    dtype, shape = _DTYPES.get(pieces[0].data_type), tuple(pieces[0].dims)
    if dtype is None:
        raise ValueError(f"the data type {_type_name(pieces[0].data_type)} is not supported")
    if any(size < 0 for size in shape):
        raise ValueError(f"the dims {list(shape)} are negative")
    count = math.prod(shape)
    spans = [(each.segment.begin, each.segment.end) if each.HasField("segment") else (0, count) for each in pieces]
    _check_coverage(spans, count)
    # Before allocating, so that dims alone cannot claim memory.
    for piece, span in zip(pieces, spans, strict=True):
        _check_data(piece, span, dtype)
    flat = np.empty(count, dtype)
    for piece, (begin, end) in zip(pieces, spans, strict=True):
        flat[begin:end] = _read_elements(piece, end - begin, dtype)
    return (_as_text_if_utf8(flat) if dtypes.is_string(dtype) else flat).reshape(shape)


def _as_array(value: Any) -> Array:
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not interop.is_tensor(value):
        raise TypeError(f"to_segments takes a tensor, not {type_name(value)}")
    return interop.to_numpy(value)


def _split(array: Array, max_bytes: int, name: str) -> list[TensorProto]:
    flat = _flatten(array)
    header = TensorProto(name=name or None, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(flat.dtype))
    data_size, room = _data_sizes(flat), max_bytes - header.ByteSize()
    if data_size(0, flat.size) <= room:
        return [_with_elements(header, flat)]
    room -= TensorProto(segment=TensorProto.Segment(begin=flat.size, end=flat.size)).ByteSize()
    pieces, begin = list[TensorProto](), 0
    while begin < flat.size or not pieces:
        end = begin + bisect.bisect(range(begin + 1, flat.size + 1), room, key=functools.partial(data_size, begin))
        if begin == end:
            raise ValueError(f"max_bytes={max_bytes} leaves no room for element {begin} beside the dims and the name")
        pieces.append(piece := _with_elements(header, flat[begin:end]))
        piece.segment.begin, piece.segment.end = begin, end
        begin = end
    return pieces


def _flatten(array: Array) -> Array:
    """Numbers in native order, or bytes as objects."""
    dtype = dtypes.native(array.dtype)
    if dtypes.is_string(dtype):
        return np.array([_encode(item) for item in array.reshape(-1).tolist()], object)
    if dtype not in _DTYPES.values():
        raise TypeError(f"the dtype {dtype} is not one that both ONNX and packcall have")
    return array.astype(dtype, copy=False).reshape(-1)


def _encode(item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise TypeError(f"an object array may hold only str or bytes, not {type_name(item)}")
    return elements.utf8(item) if isinstance(item, str) else item


def _field_size(length: int) -> int:
    """A protobuf field of `length` bytes, with its tag and its length."""
    return 1 + max(1, -(-length.bit_length() // 7)) + length


def _packed_size(count: int, dtype: dtypes.DType) -> int:
    return -(-count * dtypes.element_bits(dtype) // 8)


def _data_sizes(flat: Array) -> Callable[[int, int], int]:
    """A function for the bytes that the elements [begin, end) take in a proto."""
    if dtypes.is_number(flat.dtype):
        return lambda begin, end: _field_size(_packed_size(end - begin, flat.dtype))
    offsets = [0, *itertools.accumulate(_field_size(len(item)) for item in flat)]
    return lambda begin, end: offsets[end] - offsets[begin]


def _with_elements(header: TensorProto, flat: Array) -> TensorProto:
    piece = numpy_helper.from_array(flat, header.name)
    piece.dims[:] = header.dims
    return piece


def _check_same_tensor(pieces: list[TensorProto]) -> None:
    properties = {
        "name": [each.name for each in pieces if each.name],
        "data type": [_type_name(each.data_type) for each in pieces],
        "dims": [str(list(each.dims)) for each in pieces],
    }
    for what, values in properties.items():
        if len(different := list(dict.fromkeys(values))) > 1:
            raise ValueError(f"a mismatch in {what}: one segment has {different[0]} and another {different[1]}")


def _type_name(data_type: int) -> str:
    return TensorProto.DataType.Name(data_type) if data_type in TensorProto.DataType.values() else str(data_type)


def _check_coverage(spans: list[_Span], count: int) -> None:
    covered = 0
    for begin, end in sorted(spans):
        if not 0 <= begin <= end <= count:
            raise ValueError(f"the segment [{begin}, {end}) is not a range within the tensor's {count} elements")
        if begin > covered:
            raise ValueError(f"a gap: no segment has the elements [{covered}, {begin})")
        if begin < min(end, covered):
            raise ValueError(f"an overlap: two segments have the elements [{begin}, {min(end, covered)})")
        covered = max(covered, end)
    if covered < count:
        raise ValueError(f"a gap: no segment has the elements [{covered}, {count})")


def _check_data(piece: TensorProto, span: _Span, dtype: dtypes.DType) -> None:
    begin, end = span
    if piece.data_location == TensorProto.EXTERNAL:
        raise ValueError("the data is in an external file; load it first, with onnx.external_data_helper")
    is_string = piece.data_type == TensorProto.STRING
    field = helper.tensor_dtype_to_field(piece.data_type)
    found, raw_size = len(getattr(piece, field)), len(piece.raw_data)
    if raw_size and found:
        raise ValueError(f"a mismatch in the segment [{begin}, {end}): it has both raw_data and {field}")
    if raw_size and not is_string:
        field, found, expected = "raw_data", raw_size, _packed_size(end - begin, dtype)
    elif not is_string and dtypes.element_bits(dtype) < 8:
        expected = _packed_size(end - begin, dtype)
    else:
        expected = (end - begin) * (2 if dtype.kind == "c" else 1)
    if found != expected:
        raise ValueError(f"a mismatch in the segment [{begin}, {end}): its {field} has length {found}, not {expected}")
    if found and field in ("int32_data", "uint64_data"):
        # Other dtypes are there as their bits, packed into bytes if they are smaller.
        own = dtype.kind in "iu" and dtypes.element_bits(dtype) >= 8
        bounds = np.iinfo(dtype if own else np.dtype(f"u{dtype.itemsize}"))
        numbers = getattr(piece, field)
        lowest = bounds.min if own else -(bounds.max + 1) // 2
        if min(numbers) < lowest or max(numbers) > bounds.max:
            raise ValueError(f"a mismatch in the segment [{begin}, {end}): its {field} is out of range for {dtype}")


def _read_elements(piece: TensorProto, count: int, dtype: dtypes.DType) -> Array:
    if piece.data_type == TensorProto.STRING:
        return np.array(piece.string_data[:], object)
    raw = piece.raw_data  # Each read of it is a copy.
    if raw and dtypes.element_bits(dtype) >= 8:
        return np.frombuffer(raw, dtype)
    field = "raw_data" if raw else helper.tensor_dtype_to_field(piece.data_type)
    return numpy_helper.to_array(TensorProto(dims=[count], data_type=piece.data_type, **{field: getattr(piece, field)}))


def _as_text_if_utf8(flat: Array) -> Array:
    try:
        return np.array([item.decode() for item in flat], object)
    except UnicodeDecodeError:
        return flat
