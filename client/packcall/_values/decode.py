"""A protobuf tree and its received body into Python values. The tree is not trusted."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np

from packcall._errors import BadArgument, LimitExceeded, ProtocolError
from packcall._values import buffers, dtypes, elements, extensions, fields, interop, keys, well_known
from packcall._values.columns.reader import ColumnReader
from packcall._values.elements import Array
from packcall._values.encode import MAX_DEPTH
from packcall._values.engine import Engine
from packcall._values.problems import ValueProblem, quoted
from packcall._values.scalars import SCALAR_KINDS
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
        self.parts = parts
        self.importer = importer
        self._limits = importer.limits
        self._values_left = self._limits.max_values
        self.wants_torch = importer.wants_torch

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
        content = getattr(message, kind := message.WhichOneof("kind") or _refuse_no_kind())
        return content if kind in SCALAR_KINDS else _READERS[kind](self, content)

    def read_items(self, messages: Sequence[pb.Value]) -> list[Any]:
        items: list[Any] = []
        try:
            # Iterating over protobuf's own container ends in an exception, which is slow.
            for message in messages[:] if len(messages) <= _FEW_VALUES else messages:
                content = getattr(message, kind := message.WhichOneof("kind") or _refuse_no_kind())
                items.append(content if kind in SCALAR_KINDS else _READERS[kind](self, content))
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
        try:
            values = self.read_items([entry.value for entry in entries])
        except ValueProblem as problem:
            problem.within(names[problem.steps.pop()])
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
        name, wants_torch = message.name, self.wants_torch
        is_well_known = name in well_known.NAMES and name not in extensions.by_name
        self.descend(0)
        self.wants_torch = wants_torch and not is_well_known
        try:
            packed = self._read(message.value)
        except ValueProblem as problem:
            if is_well_known:
                problem.steps.clear()  # They lead through our own form of it.
            raise
        finally:
            self.wants_torch = wants_torch
        self.depth -= 1
        value = self.unpack(name, packed)
        return interop.torch_if_able(value) if wants_torch and is_well_known and type(value) is np.ndarray else value

    def unpack(self, name: str, value: Any) -> Any:
        if (registration := extensions.by_name.get(name)) is None:
            return well_known.unpack(name, value, self.importer.reserve)
        try:
            return registration.unpack(value)
        except Exception as error:
            raise ValueProblem(f"cannot unpack a {quoted(name)} ({error!r})") from None

    def _read_tensor(self, message: pb.Tensor) -> Any:
        sizes = message.shape
        self.check_rank(len(sizes))
        data = self.part(message.segment) if message.HasField("segment") else buffers.copy_of(message.data)
        array = self.build(data, tuple(sizes[:]), message.dtype)
        return interop.torch_if_able(array) if self.wants_torch else array

    def check_rank(self, rank: int) -> None:
        if rank > self._limits.max_rank:
            raise past_limit(f"a tensor of rank {rank}", "--max-rank", self._limits.max_rank)

    def build(self, data: Array, shape: Shape, element: pb.DType) -> Array:
        """An array on the memory of `data`, if its elements lie there as NumPy has them."""
        if (layout := _layout(element.code, bits := element.bits, element.lanes, shape)) is None:
            return self._build_strings(data, shape, element)
        dtype, count = layout
        if len(data) != (count * bits + 7) // 8:
            raise ValueProblem(f"{len(data)} bytes for {dtype} of shape {shape}", error_class=ProtocolError)
        if bits < 8:
            self.importer.reserve(count)
            packed, data = data, buffers.allocate(count)
            elements.unpack_bits(packed, bits, data)
        elif dtype.kind == "b" and data.max(initial=0) > 1:
            raise ValueProblem("a bool that is neither 0 nor 1", error_class=ProtocolError)
        return np.ndarray(shape, dtype, data)

    def _build_strings(self, data: Array, shape: Shape, element: pb.DType) -> Array:
        dtype = dtypes.read_dtype(element)
        count = _count_elements(dtype, shape)
        if count * 4 > len(data):
            raise ValueProblem(f"{len(data)} bytes that are not {count} strings", error_class=ProtocolError)
        self._count(count)
        self.importer.reserve(2 * len(data) + count * dtype.itemsize)
        items = elements.unpack_strings(data.data, count, element.code == pb.TYPE_CODE_TEXT, dtype)
        if dtype.kind in "US" and dtype.itemsize:
            array: Array = np.ndarray(shape, dtype, buffers.allocate(count * dtype.itemsize))
        else:
            array = buffers.allocate_references(count, dtype).reshape(shape)
        array.reshape(-1)[:] = items
        return array

    def _read_text(self, segment: pb.Segment) -> str:
        part = self.part(segment)
        self.importer.reserve(len(part))
        return elements.from_utf8(part.data)

    def _read_engine(self, message: pb.Engine) -> Engine:
        try:
            return Engine(message.kind, message.index)
        except ValueError as error:
            raise ValueProblem("cannot read an engine", str(error)) from None

    def part(self, segment: pb.Segment) -> Any:
        part = self.parts.get(span_of(segment))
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
            self.importer.reserve(values * _OBJECT_BYTES)


@functools.lru_cache(maxsize=4096)
def _layout(code: Any, bits: int, lanes: int, shape: Shape) -> tuple[dtypes.DType, int] | None:
    """A tensor's dtype and its count of elements, if they are numbers."""
    dtype = dtypes.number_with(code, bits, lanes)
    return None if dtype is None else (dtype, _count_elements(dtype, shape))


def _count_elements(dtype: dtypes.DType, shape: Shape) -> int:
    if not dtypes.can_have_shape(dtype, shape):
        raise ValueProblem(f"the impossible shape {shape}", error_class=ProtocolError)
    return math.prod(shape)


def _refuse_no_kind() -> NoReturn:
    raise ValueProblem("cannot read a value of no known kind", "it is empty, or the other end is newer")


def past_limit(what: str, flag: str, limit: int) -> ValueProblem:
    return ValueProblem(f"{what} past {flag} ({limit})", error_class=LimitExceeded)


span_of: Callable[[pb.Segment], Span] = attrgetter("begin", "end")

_READERS: dict[str, Callable[[Decoder, Any], Any]] = {
    "none": lambda decoder, message: None,
    "complex": lambda decoder, message: complex(message.real, message.imag),
    "text_segment": Decoder._read_text,
    "binary_segment": lambda decoder, message: decoder.part(message).finish(),
    "dtype": lambda decoder, message: dtypes.read_dtype(message),
    "engine": Decoder._read_engine,
    "tensor": Decoder._read_tensor,
    "list": Decoder._read_list,
    "tuple": lambda decoder, message: tuple(decoder._read_list(message)),
    "dict": Decoder._read_dict,
    "column": Decoder._read_column,
    "ref": lambda decoder, message: decoder.importer.import_ref(message),
    "callback": lambda decoder, message: decoder.importer.import_callback(message),
    "stream": lambda decoder, message: decoder.importer.import_stream(message),
    "extension": Decoder._read_extension,
}
