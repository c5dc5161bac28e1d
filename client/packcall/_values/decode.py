"""A protobuf tree and its received body into Python values. The tree is not trusted."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from packcall._errors import BadArgument, LimitExceeded, ProtocolError
from packcall._values import buffers, dtypes, elements, extensions, fields, interop, keys, well_known
from packcall._values.columns.reader import ColumnReader
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall._values.engine import Engine
from packcall._values.problems import ValueProblem, quoted
from packcall._values.scalars import SCALAR_KINDS as SCALAR_KINDS
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

Span = tuple[int, int]
Shape = tuple[int, ...]
Filled = Array | buffers.BytesBuffer

_OBJECT_BYTES = 64
_FEW_VALUES = 256


@dataclass(frozen=True)
class ValueLimits:
    max_depth: int = MAX_DEPTH
    max_values: int = 1 << 24
    max_rank: int = 32


class Importer:
    """Reads what travels by reference, and accounts for memory. Each end has its own; this one reads no reference."""

    limits = ValueLimits()
    wants_torch = False

    def import_ref(self, ref: pb.Ref) -> Any:
        raise ValueProblem("a ref where none may be", error_class=ProtocolError)

    def import_callback(self, callback: pb.Callback) -> Any:
        raise ValueProblem("a callback where none may be", error_class=ProtocolError)

    def import_stream(self, stream: pb.Stream) -> Any:
        raise ValueProblem("a stream where none may be", error_class=ProtocolError)

    def reserve(self, size: int) -> None:
        """Called before decoding takes `size` bytes beyond the body's own. May refuse."""


NO_IMPORTS = Importer()


class Decoder:
    """Reads one payload. `parts` holds the bytes of each of its segments."""

    depth = 0
    _most_unreserved = _FEW_VALUES

    def __init__(self, payload: Payload, parts: Mapping[Span, Filled], importer: Importer = NO_IMPORTS) -> None:
        self.payload = payload
        self._parts = parts
        self._importer = importer
        self._limits = importer.limits
        self._values_left = self._limits.max_values
        self._wants_torch = importer.wants_torch

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        args = self.values(self.payload.values, "args")
        kwargs: dict[str, Any] = {}
        for keyword in self.payload.keywords or ():
            try:
                if keyword.name in kwargs:
                    raise ValueProblem("a repeated keyword", error_class=BadArgument)
                self._count(1)
                kwargs[keyword.name] = self._read(keyword.value)
            except ValueProblem as problem:
                problem.within(keyword.name)
                raise problem.at("kwargs") from None
        return args, kwargs

    def values(self, messages: Sequence[pb.Value], root: str) -> list[Any]:
        try:
            self._count(len(messages))
            return self.read_items(messages)
        except ValueProblem as problem:
            raise problem.at(root) from None

    def value(self, message: pb.Value, root: str) -> Any:
        self.depth = 0
        try:
            return self._read(message)
        except ValueProblem as problem:
            raise problem.at(root) from None

    def only_value(self, root: str) -> Any:
        values = self.payload.values
        if len(values) != 1:
            raise ProtocolError(f"{len(values)} values where one {root} belongs")
        return self.value(values[0], root)

    def _read(self, message: pb.Value) -> Any:
        kind = message.WhichOneof("kind")
        if kind in SCALAR_KINDS:
            return getattr(message, kind)
        if kind is None:
            raise ValueProblem("cannot read a value of no known kind", "it is empty, or the other end is newer")
        return _READERS[kind](self, getattr(message, kind))

    def read_items(self, messages: Sequence[pb.Value]) -> list[Any]:
        items: list[Any] = []
        try:
            # Iterating over protobuf's own container ends in an exception, which is slow.
            for message in messages[:] if len(messages) <= _FEW_VALUES else messages:
                kind = message.WhichOneof("kind")
                items.append(getattr(message, kind) if kind in SCALAR_KINDS else self._read(message))
        except ValueProblem as problem:
            problem.within(len(items))
            raise
        return items

    def _read_list(self, message: pb.Sequence) -> list[Any]:
        messages = message.items
        self.descend(len(messages))
        items = self.read_items(messages)
        self.depth -= 1
        return items

    def _read_dict(self, message: pb.Dict) -> dict[Any, Any]:
        self.descend(2 * len(message.entries))
        entries = message.entries[:]
        names = [entry.key.text or self._read(entry.key) for entry in entries]
        values: list[Any] = []
        try:
            for entry in entries:
                values.append(self._read(entry.value))
        except ValueProblem as problem:
            problem.within(names[len(values)])
            raise
        result = keys.make_dict(names, values)
        if message.HasField("metadata"):
            result = collections.OrderedDict(result)
            vars(result)["_metadata"] = self._read(message.metadata)
        self.depth -= 1
        return fields.marked(result, message.unset[:]) if message.from_instance else result

    def _read_column(self, message: pb.Column) -> Any:
        self._most_unreserved = 0  # A few bytes of it can stand for any number of values.
        return ColumnReader(self).read_container(message)

    def _read_extension(self, message: pb.Extension) -> Any:
        name = message.name
        if name in well_known.NAMES and name not in extensions.by_name:
            return self._read_well_known(name, message.value)
        return self.unpack(name, self._read_inside(message.value))

    def unpack(self, name: str, value: Any) -> Any:
        if (registration := extensions.by_name.get(name)) is None:
            is_known = name in well_known.NAMES
            return well_known.unpack(name, value, self.reserve) if is_known else extensions.Extension(name, value)
        try:
            return registration.unpack(value)
        except Exception as error:
            raise ValueProblem(f"cannot unpack a {quoted(name)} ({error!r})") from None

    def _read_well_known(self, name: str, message: pb.Value) -> Any:
        wants_torch, self._wants_torch = self._wants_torch, False
        try:
            packed = self._read_inside(message)
        except ValueProblem as problem:
            problem.steps.clear()  # They lead through our own form of it.
            raise
        finally:
            self._wants_torch = wants_torch
        value = self.unpack(name, packed)
        return self.import_tensor(value) if type(value) is np.ndarray else value

    def _read_inside(self, message: pb.Value) -> Any:
        self.descend(0)
        value = self._read(message)
        self.depth -= 1
        return value

    def _read_tensor(self, message: pb.Tensor) -> Any:
        sizes, element = message.shape, message.dtype
        self.check_rank(len(sizes))
        shape = tuple(sizes[:])
        data = self._part(message.segment) if message.HasField("segment") else buffers.copy_of(message.data)
        plain = _plain_layout(element.code, element.bits, element.lanes, shape)
        array = (
            np.ndarray(shape, plain[0], data) if plain and plain[1] == len(data) else self._build(data, shape, element)
        )
        return _torch_if_it_can_be(array) if self._wants_torch else array

    def read_vector(self, message: pb.Tensor) -> Array:
        """A column's numbers, where they lie."""
        dtype, sizes = dtypes.read_dtype(message.dtype), message.shape
        if len(sizes) != 1 or not dtypes.is_number(dtype) or dtypes.element_bits(dtype) < 8:
            raise ValueProblem("a column with a tensor of the wrong rank or dtype", error_class=ProtocolError)
        data = self._part(message.segment) if message.HasField("segment") else message.data
        if dtype.kind == "b" or sizes[0] * dtype.itemsize != len(data):
            return self._build(np.frombuffer(data, np.uint8), (sizes[0],), message.dtype)
        return np.frombuffer(data, dtype)

    def read_pieces(self, message: pb.Tensor, sizes: Sequence[int]) -> list[Array]:
        """The bytes of a column's tensors, which have come each into its own memory."""
        spans = spans_of_pieces(message.segment, sizes)
        if not (message.HasField("segment") and all(map(self._parts.__contains__, spans))):
            raise ValueProblem("a column's pieces outside the body", error_class=ProtocolError)
        return list(map(self._parts.__getitem__, spans))  # type: ignore[arg-type]

    def import_tensor(self, array: Array) -> Any:
        return _torch_if_it_can_be(array) if self._wants_torch else array

    def reserve(self, size: int) -> None:
        self._importer.reserve(size)

    def check_rank(self, rank: int) -> None:
        if rank > self._limits.max_rank:
            raise past_limit(f"a tensor of rank {rank}", "--max-rank", self._limits.max_rank)

    def _build(self, data: Array, shape: Shape, element: pb.DType) -> Array:
        dtype, count = dtypes.read_dtype(element), math.prod(shape)
        if not dtypes.can_have_shape(dtype, shape):
            raise ValueProblem(f"the impossible shape {shape}", error_class=ProtocolError)
        if not dtypes.is_number(dtype):
            return self._build_strings(data, shape, dtype, element.code == pb.TYPE_CODE_TEXT)
        bits = dtypes.element_bits(dtype)
        if len(data) != (count * bits + 7) // 8:
            raise ValueProblem(f"{len(data)} bytes for {dtype} of shape {shape}", error_class=ProtocolError)
        if bits < 8:
            self._importer.reserve(count)
            packed, data = data, buffers.allocate(count)
            elements.unpack_bits(packed, bits, data)
        elif dtype.kind == "b" and data.max(initial=0) > 1:
            raise ValueProblem("a bool that is neither 0 nor 1", error_class=ProtocolError)
        return np.ndarray(shape, dtype, data)

    def _build_strings(self, data: Array, shape: Shape, dtype: dtypes.DType, is_text: bool) -> Array:
        count = math.prod(shape)
        if count * 4 > len(data):
            raise ValueProblem(f"{len(data)} bytes that are not {count} strings", error_class=ProtocolError)
        self._count(count)
        self._importer.reserve(2 * len(data) + count * dtype.itemsize)
        items = elements.unpack_strings(data.data, count, is_text, dtype)
        if dtype.kind in "US" and dtype.itemsize:
            array: Array = np.ndarray(shape, dtype, buffers.allocate(count * dtype.itemsize))
        else:
            array = buffers.allocate_references(count, dtype).reshape(shape)
        array.reshape(-1)[:] = items
        return array

    def _read_text(self, segment: pb.Segment) -> str:
        part = self._part(segment)
        self._importer.reserve(len(part))
        return elements.from_utf8(part.data)

    def _read_engine(self, message: pb.Engine) -> Engine:
        try:
            return Engine(message.kind, message.index)
        except ValueError as error:
            raise ValueProblem("cannot read an engine", str(error)) from None

    def _part(self, segment: pb.Segment) -> Any:
        part = self._parts.get(span_of(segment))
        if part is None:
            raise ValueProblem("a segment outside the body", "only Exchange has bodies", ProtocolError)
        return part

    def descend(self, values: int) -> None:
        """Into a container of so many values. The caller lessens `depth` when it leaves."""
        self.depth += 1
        if self.depth > self._limits.max_depth:
            raise past_limit("nesting", "--max-depth", self._limits.max_depth)
        self._count(values)

    def _count(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise past_limit("values", "--max-values", self._limits.max_values)
        if values > self._most_unreserved:
            self._importer.reserve(values * _OBJECT_BYTES)


@functools.lru_cache(maxsize=4096)
def _plain_layout(code: Any, bits: int, lanes: int, shape: Shape) -> tuple[dtypes.DType, int] | None:
    """A tensor's dtype and length, if any bytes of that length are such a tensor as they stand."""
    dtype = dtypes.read_dtype(pb.DType(code=code, bits=bits, lanes=lanes))
    return (dtype, math.prod(shape) * dtype.itemsize) if dtypes.is_plain(dtype) and min(shape, default=1) > 0 else None


def _torch_if_it_can_be(array: Array) -> Any:
    tensor = interop.to_torch(array)
    return array if tensor is None else tensor


def spans_of_pieces(segment: pb.Segment, sizes: Sequence[int]) -> list[Span]:
    if sum(sizes) != segment.end - segment.begin:
        raise ValueProblem("a column whose pieces are not its segment", error_class=ProtocolError)
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=segment.begin)))


def past_limit(what: str, flag: str, limit: int) -> ValueProblem:
    return ValueProblem(f"{what} past {flag} ({limit})", error_class=LimitExceeded)


span_of: Callable[[pb.Segment], Span] = attrgetter("begin", "end")

_READERS: dict[str, Callable[[Decoder, Any], Any]] = {
    "none": lambda decoder, message: None,
    "complex": lambda decoder, message: complex(message.real, message.imag),
    "text_segment": Decoder._read_text,
    "binary_segment": lambda decoder, message: decoder._part(message).finish(),
    "dtype": lambda decoder, message: dtypes.read_dtype(message),
    "engine": Decoder._read_engine,
    "tensor": Decoder._read_tensor,
    "list": Decoder._read_list,
    "tuple": lambda decoder, message: tuple(decoder._read_list(message)),
    "dict": Decoder._read_dict,
    "column": Decoder._read_column,
    "ref": lambda decoder, message: decoder._importer.import_ref(message),
    "callback": lambda decoder, message: decoder._importer.import_callback(message),
    "stream": lambda decoder, message: decoder._importer.import_stream(message),
    "extension": Decoder._read_extension,
}
