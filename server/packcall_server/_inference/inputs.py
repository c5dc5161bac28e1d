"""A request's inputs as arrays. A declared shape is checked before any memory is taken for it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from packcall._errors import BadArgument, ProtocolError
from packcall._protocol import framing
from packcall._values import buffers, elements
from packcall._values.decode import Importer, past_limit
from packcall._values.dtypes import DType
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted
from packcall_server._inference import fields, messages
from packcall_server._inference.datatypes import DATATYPES

_OBJECT_BYTES = 64
# protobuf holds the GIL while it parses, so it gets varints this many bytes at a time.
_SLICE_BYTES = 64 << 10
_CONTENTS = messages.InferTensorContents.DESCRIPTOR


class InputReader:
    """Serves one request, whose own bytes the call has already claimed. It raises ValueProblem for a bad input."""

    def __init__(self, importer: Importer) -> None:
        self.reserve = importer.reserve
        self._limits = importer.limits
        self._values = 0

    def read(self, described: Any, raw: memoryview | None, typed: Sequence[memoryview]) -> Array:
        if described.datatype not in DATATYPES:
            raise ValueProblem(f"the unknown datatype {quoted(described.datatype)}", f"use {', '.join(DATATYPES)}")
        if len(described.shape) > self._limits.max_rank:
            raise past_limit(f"a tensor of rank {len(described.shape)}", "--max-rank", self._limits.max_rank)
        shape = list(described.shape)
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 59:
            raise _bad(f"the impossible shape {shape}")
        if raw is not None and typed:
            raise _bad("both contents and raw_input_contents", "send one or the other")
        self.count_values(1)
        if raw is not None:
            return self._from_raw(raw, described.datatype, shape).reshape(shape)
        return self._from_typed(typed, described.datatype, shape).reshape(shape)

    def count_values(self, count: int) -> None:
        """Account for Python objects that are about to be made."""
        self._values += count
        if self._values > self._limits.max_values:
            raise past_limit("values", "--max-values", self._limits.max_values)
        if count > 1:
            self.reserve(count * _OBJECT_BYTES)

    def _from_raw(self, data: memoryview, datatype: str, shape: list[int]) -> Array:
        dtype, count = DATATYPES[datatype].dtype, math.prod(shape)
        if datatype == "BYTES":
            problem = _bad(f"{len(data)} bytes that are not {count} BYTES elements", "each follows its 4-byte length")
            if count * 4 > len(data):
                raise problem
            self.count_values(count)
            try:
                return object_array(elements.unpack_strings(data, count, False, dtype))
            except ValueProblem:
                raise problem from None
        if len(data) != count * dtype.itemsize:
            raise _bad(f"{len(data)} bytes where {datatype}{shape} takes {count * dtype.itemsize}")
        memory = buffers.allocate(len(data))
        memory[:] = np.frombuffer(data, np.uint8)  # NumPy lets go of the GIL for this.
        if datatype == "BOOL":
            np.minimum(memory, 1, out=memory)
        return memory.view(dtype)

    def _from_typed(self, typed: Sequence[memoryview], datatype: str, shape: list[int]) -> Array:
        dtype, name = DATATYPES[datatype].dtype, DATATYPES[datatype].field
        count, size = math.prod(shape), sum(map(len, typed))
        if name is None and (count or size):
            raise _bad(f"no raw_input_contents for {datatype}", "it has no field in contents")
        if count > size:  # An element takes a byte or more.
            raise _wrong_count(datatype, shape, "fewer")
        runs = self._runs(typed, datatype)
        if datatype == "BYTES":
            self.count_values(count)
            items = [bytes(run) for _, run in zip(range(count + 1), runs, strict=False)]
            if len(items) != count:
                raise _wrong_count(datatype, shape, "fewer" if len(items) < count else "more")
            return object_array(items)
        self.reserve(max(0, count * dtype.itemsize - size))
        array, filled = buffers.allocate(count * dtype.itemsize).view(dtype), 0
        for run in _joined(runs):
            for numbers in _numbers(run, str(name), dtype):
                if filled + len(numbers) > count:
                    raise _wrong_count(datatype, shape, "more")
                place = array[filled : filled + len(numbers)]
                place[:] = numbers
                if numbers.dtype != dtype and (wrong := numbers[place != numbers]).size:
                    raise _bad(f"{wrong[0]} is out of range for {datatype}")
                filled += len(numbers)
        if filled < count:
            raise _wrong_count(datatype, shape, "fewer")
        return array

    def _runs(self, typed: Sequence[memoryview], datatype: str) -> Iterator[memoryview]:
        """Each string, or each run of packed numbers. A number that was not packed is a run of one."""
        name = DATATYPES[datatype].field
        unpacked = {"FP32": fields.FIXED32, "FP64": fields.FIXED64, "BYTES": fields.DELIMITED}
        for contents in typed:
            for index, field in enumerate(fields.scan(contents)):
                known = _CONTENTS.fields_by_number.get(field.number)
                if index and not (known and datatype == "BYTES"):
                    self.count_values(1)  # Each takes Python's time, though not its memory.
                if known is None:
                    continue
                if known.name != name:
                    raise _bad(f"{known.name} for {datatype}", f"use {name}")
                if field.wire_type not in (fields.DELIMITED, unpacked.get(datatype, fields.VARINT)):
                    raise ProtocolError("bytes that are no InferTensorContents")
                yield field.value


def object_array(items: Sequence[Any]) -> Array:
    array = buffers.allocate_references(len(items), object)
    array[:] = items
    return array


def _joined(runs: Iterator[memoryview]) -> Iterator[memoryview]:
    """The same bytes, with short runs put together."""
    short = bytearray()
    for run in runs:
        is_long = len(run) >= _SLICE_BYTES
        if not is_long:
            short += run
        if is_long or len(short) >= _SLICE_BYTES:
            yield memoryview(short)
            short = bytearray()
        if is_long:
            yield run
    yield memoryview(short)


def _numbers(run: memoryview, name: str, dtype: DType) -> Iterator[Array]:
    if dtype.kind == "f":
        if len(run) % dtype.itemsize:
            raise ProtocolError("bytes that are no InferTensorContents")
        yield np.frombuffer(run, dtype)
        return
    while run:
        end = min(len(run), _SLICE_BYTES)
        while end < min(len(run), _SLICE_BYTES + fields.LONGEST_VARINT) and run[end - 1] >= 0x80:
            end += 1
        piece = fields.prefix(_CONTENTS.fields_by_name[name].number, end) + run[:end]
        numbers = getattr(framing.parse(messages.InferTensorContents, piece), name)
        yield np.fromiter(numbers, np.uint64 if dtype.kind == "u" else np.int64, len(numbers))
        run = run[end:]


def _wrong_count(datatype: str, shape: list[int], comparison: str) -> ValueProblem:
    return _bad(f"{comparison} {DATATYPES[datatype].field} than the {math.prod(shape)} of {datatype}{shape}")


def _bad(what: str, advice: str = "") -> ValueProblem:
    return ValueProblem(what, advice, BadArgument)
