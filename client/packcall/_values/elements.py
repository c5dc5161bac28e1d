"""The bytes of tensors whose elements are not laid out as in memory: strings, and numbers under eight bits."""

from __future__ import annotations

import functools
import struct
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall._errors import ProtocolError
from packcall._values import dtypes
from packcall._values.dtypes import DType
from packcall._values.problems import ValueProblem, type_name
from packcall.v1 import value_pb2 as pb

Array = NDArray[Any]

_LENGTH = struct.Struct("<I")


def utf8(text: str) -> bytes:
    try:
        return str.encode(text)
    except UnicodeEncodeError as error:
        raise _lone_surrogate(error) from None


def _lone_surrogate(error: UnicodeEncodeError) -> ValueProblem:
    return ValueProblem(f"cannot send a str with a lone surrogate (character {error.start})", "send it as bytes")


def from_utf8(data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise ValueProblem("text that is not UTF-8", error_class=ProtocolError) from None


@functools.lru_cache(maxsize=4096)
def plain_header(scalar_class: type, shape: tuple[int, ...]) -> bytes | None:
    """A Tensor's dtype and shape, if its elements need no `pack`. Parsing this is quicker than setting its fields.

    It takes no dtype, since a StringDType in the cache would keep all of its array's text.
    """
    names = dtypes.names_of(scalar_class)
    if names is None or not dtypes.is_plain(dtypes.named(names.numpy)):
        return None
    return pb.Tensor(dtype=pb.DType(code=names.code, bits=names.bits), shape=shape).SerializeToString()


def pack(array: Array, tensor: pb.Tensor) -> Array:
    """Write the dtype and shape of an array of strings, bools or numbers under eight bits. Returns its elements."""
    dtype = dtypes.native(array.dtype)
    dtypes.write_dtype(dtype, tensor.dtype)
    tensor.shape.extend(array.shape)
    if not dtypes.is_number(dtype):
        data, is_text = pack_strings(array)
        tensor.dtype.code = pb.TYPE_CODE_TEXT if is_text else pb.TYPE_CODE_BYTES
        return as_bytes(data)
    if (bits := dtypes.element_bits(dtype)) < 8:
        return pack_bits(array, bits)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        return np.asarray(array.view(np.uint8) != 0)  # To NumPy any other byte is true too, but not to C++.
    return array


def as_bytes(elements: Array | bytes) -> Array:
    """A part of a body, as it is on the wire. This copies only an array that is out of order."""
    if isinstance(elements, bytes):
        return np.frombuffer(elements, np.uint8)
    return np.ascontiguousarray(elements, dtypes.native(elements.dtype)).reshape(-1).view(np.uint8)


def pack_bits(array: Array, bits: int) -> Array:
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    per_byte = 8 // bits
    packed = np.zeros(-(-elements.size // per_byte), np.uint8)
    for position in range(per_byte):
        column = elements[position::per_byte]
        packed[: column.size] |= (column & ((1 << bits) - 1)) << (position * bits)
    return packed


def unpack_bits(packed: Array, bits: int, into: Array) -> None:
    """Fill `into`, a flat array of one byte for each element."""
    per_byte = 8 // bits
    for position in range(per_byte):
        column = into[position::per_byte]
        np.right_shift(packed[: column.size], position * bits, out=column)
    into &= (1 << bits) - 1


def pack_strings(array: Array) -> tuple[bytes, bool]:
    """Return the elements with their lengths, and whether they are text."""
    items = array.reshape(-1).tolist()
    is_text = not isinstance(items[0], bytes) if items else array.dtype.kind != "S"
    kind = str if is_text else bytes
    if not all(map(isinstance, items, repeat(kind))):
        culprit = next(item for item in items if not isinstance(item, kind))
        raise ValueProblem(
            f"cannot send an array of dtype {array.dtype} that holds {type_name(culprit)}",
            "it may hold only str or only bytes, so send a list",
        )
    try:
        encoded = list(map(str.encode, items)) if is_text else items
    except UnicodeEncodeError as error:
        raise _lone_surrogate(error) from None
    pieces = encoded * 2
    try:
        pieces[::2], pieces[1::2] = map(_LENGTH.pack, map(len, encoded)), encoded
    except struct.error:
        raise ValueProblem("cannot send an array with an element of 4 GiB or more", "send a list") from None
    return b"".join(pieces), is_text


def unpack_strings(data: memoryview, count: int, is_text: bool, dtype: DType) -> list[str | bytes]:
    items: list[Any] = []
    joined, read_length, end = bytes(data), _LENGTH.unpack_from, 0
    try:
        for _ in range(count):
            begin = end + 4
            end = begin + read_length(joined, end)[0]
            items.append(joined[begin:end].decode() if is_text else joined[begin:end])
    except struct.error:
        pass
    except UnicodeDecodeError:
        raise ValueProblem("text that is not UTF-8", error_class=ProtocolError) from None
    if len(items) != count or end != len(data):
        raise ValueProblem(f"{len(data)} bytes that are not {count} strings", error_class=ProtocolError)
    if dtype.kind in "US" and max(map(len, items), default=0) > dtype.itemsize // (4 if is_text else 1):
        raise ValueProblem(f"a string longer than its dtype {dtype}", error_class=ProtocolError)
    return items
