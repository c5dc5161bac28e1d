"""Python values into a protobuf tree, with the large ones set aside, uncopied, as the parts of a body."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import sys
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packcall._values import dtypes, elements, extensions, fields, interop, repeats, well_known
from packcall._values.columns.writer import FEWEST, ColumnWriter
from packcall._values.elements import Array
from packcall._values.engine import Engine
from packcall._values.keys import can_be_key
from packcall._values.problems import ValueProblem, contains_itself, type_name
from packcall._values.scalars import write_scalars
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

MAX_DEPTH = 30

Part = Array | bytes

# Inline bytes are copied a few more times than a body's, but need no message of their own.
_INLINE_BUDGET = 96 << 10
_ALWAYS_INLINE = 64

_STANDARD_DICTS = (collections.Counter, collections.OrderedDict, collections.defaultdict)

_ADVICE = {
    "range": "send a list",
    "generator": "send a list",
    "memoryview": "send bytes, or an array of uint8",
}


class Exporter:
    """Writes what travels by reference. Each end has its own; this one exports nothing."""

    # A model goes whole as an argument, and otherwise as pydantic serializes it.
    sends_arguments = False

    def may_own(self, value: object) -> bool:
        """If not, `export_owned` takes no instance of its class, so a list of them can go as columns."""
        return self is not NO_EXPORTS

    def export_owned(self, value: object, message: pb.Value) -> bool:
        """Write `value` if it is, or belongs behind, a ref."""
        return False

    def export_callable(self, value: Callable[..., Any], message: pb.Value) -> bool:
        return False

    def export_stream(self, value: Iterator[Any] | AsyncIterator[Any], message: pb.Value) -> bool:
        return False

    def forget_streams(self) -> None:
        """The payload has failed, and a part of it is written again to find where."""


NO_EXPORTS = Exporter()


class Encoder:
    """Fills one payload. `parts` then holds its body, which borrows the arrays that were added.

    `columns` is for a peer that has that feature, and never for what is stored or hashed.
    """

    def __init__(
        self,
        payload: Payload,
        exporter: Exporter = NO_EXPORTS,
        *,
        inline_bytes: int = _INLINE_BUDGET,
        columns: bool = False,
    ) -> None:
        payload.SetInParent()
        self.payload = payload
        self.parts: list[Part] = []
        self.body_size = 0
        self._exporter = exporter
        self._inline_left = inline_bytes
        self._writes_columns = columns
        # The containers that are being written, outermost first, by their ids.
        self._open: dict[int, object] = {}
        self._host_copies: dict[Hashable, tuple[Any, Array]] = {}

    def add_arguments(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            self.write_items(args, self.payload.values)
        except ValueProblem as problem:
            raise problem.at("args") from None
        for name, value in kwargs.items():
            try:
                self._write(value, self.payload.keywords.add(name=elements.utf8(name).decode()).value)
            except ValueProblem as problem:
                problem.within(name)
                raise problem.at("kwargs") from None
        self._host_copies.clear()

    def add(self, value: Any, root: str, *, is_call: bool = False) -> None:
        """Append one value, or the arguments of one call of a map. If that fails, the payload is as it was."""
        values = self.payload.values
        count, part_count, body_size = len(values), len(self.parts), self.body_size
        try:
            write = Encoder._write_call if is_call else _WRITERS.get(type(value), Encoder._write_other)
            write(self, value, values.add())
        except BaseException as error:
            del values[count:], self.parts[part_count:]
            self._open.clear()
            self.body_size = body_size
            if isinstance(error, ValueProblem):
                raise error.at(root) from None
            raise
        finally:
            self._host_copies.clear()  # Their owner may change them before the next.

    def snapshot(self) -> None:
        """Stop borrowing: copy the arrays, so that their owner may change them."""
        originals, copies = repeats.find(self.parts), list[Part]()
        for index, part in enumerate(self.parts):
            copies.append(
                copies[originals[index]] if index in originals else part if isinstance(part, bytes) else part.copy()
            )
        self.parts = copies

    def _write(self, value: Any, message: pb.Value) -> None:
        _WRITERS.get(type(value), Encoder._write_other)(self, value, message)

    def _write_within(self, outers: dict[int, object], value: Any, message: pb.Value) -> None:
        """Write a value that is inside another Encoder's containers."""
        self._open = outers
        self._write(value, message)

    def _write_none(self, value: None, message: pb.Value) -> None:
        message.none.SetInParent()

    def _write_bool(self, value: bool, message: pb.Value) -> None:
        message.boolean = value

    def _write_int(self, value: int, message: pb.Value) -> None:
        if -(1 << 63) <= value < 1 << 63:
            message.int64 = value
        elif 0 < value < 1 << 64:
            message.uint64 = value
        else:
            self._write_well_known("packcall.int", value, message)

    def _write_float(self, value: float, message: pb.Value) -> None:
        message.float64 = value

    def _write_complex(self, value: complex, message: pb.Value) -> None:
        message.complex.real, message.complex.imag = value.real, value.imag

    def _write_str(self, value: str, message: pb.Value) -> None:
        if len(value) <= _ALWAYS_INLINE and value.isascii():
            self._inline_left -= len(value)
            message.text = value
            return
        data = elements.utf8(value)
        if self._fits_inline(len(data)):
            message.text = value
        else:
            self._set_aside(data, len(data), message.text_segment)

    def _write_bytes(self, value: bytes, message: pb.Value) -> None:
        if self._fits_inline(len(value)):
            message.binary = value
        else:
            self._set_aside(value, len(value), message.binary_segment)

    def _write_engine(self, value: Engine, message: pb.Value) -> None:
        message.engine.kind, message.engine.index = value.kind, value.index

    def _write_array(self, array: Array, message: pb.Value) -> None:
        if array.dtype.kind in "MmV" and (name := well_known.name_for_dtype(array.dtype)):
            self._write_well_known(name, array, message)
        else:
            self.write_tensor(array, message.tensor)

    def write_tensor(self, array: Array, tensor: pb.Tensor) -> None:
        if header := elements.plain_header(array.dtype.type, array.shape):  # type: ignore[arg-type]
            tensor.MergeFromString(header)
        else:
            array = elements.pack(array, tensor)
        if self._fits_inline(array.nbytes):
            tensor.data = (array if array.dtype.isnative else elements.as_bytes(array)).tobytes()
        else:
            self._set_aside(array, array.nbytes, tensor.segment)

    def write_pieces(self, arrays: Sequence[Array], size: int, tensor: pb.Tensor) -> None:
        """The elements of plain arrays of one dtype, end to end in the body, as one tensor."""
        dtypes.write_dtype(arrays[0].dtype, tensor.dtype)
        tensor.shape.append(size // arrays[0].itemsize)
        self._set_aside(arrays[0], size, tensor.segment)
        self.parts += arrays[1:]

    def _write_call(self, args: tuple[Any, ...], message: pb.Value) -> None:
        if not (args and write_scalars(args, message.tuple.items)):
            self._write_sequence(args, message, may_be_column=False)

    def _write_sequence(self, value: Sequence[Any], message: pb.Value, may_be_column: bool = True) -> None:
        if may_be_column and len(value) >= FEWEST and self._write_column(value, message):
            return
        self.enter(value)
        sequence = message.list if isinstance(value, list) else message.tuple
        sequence.SetInParent()
        self.write_items(value, sequence.items)
        self._open.popitem()

    def _write_column(self, value: Any, message: pb.Value) -> bool:
        outers = self._open.copy()
        try:
            return self._writes_columns and ColumnWriter(self).write_container(value, message.column)
        except ValueProblem:
            # An item at a time, it fails with the path of its first fault.
            self._exporter.forget_streams()
            Encoder(Payload(), self._exporter)._write_within(outers, value, pb.Value())
            raise

    def write_items(self, items: Iterable[Any], messages: Any) -> None:
        add, writer_for, other = messages.add, _WRITERS.get, Encoder._write_other
        try:
            for item in items:
                message = add()
                writer_for(type(item), other)(self, item, message)
        except ValueProblem as problem:
            problem.within(len(messages) - 1)
            raise

    def _write_dict(self, value: Mapping[Any, Any], message: pb.Value, owner: object = None) -> None:
        """`owner` is the instance that it stands for."""
        if owner is None and len(value) >= FEWEST and self._write_column(value, message):
            return
        self.enter(value if owner is None else owner)
        written = message.dict
        written.SetInParent()
        add, writer_for, other = written.entries.add, _WRITERS.get, Encoder._write_other
        for key, item in value.items():
            entry = add()
            try:
                writer_for(type(key), other)(self, key, entry.key)
                if type(key) is not str and not can_be_key(entry.key):
                    raise ValueProblem(f"cannot send {type_name(key)} as a key", "use a str, a number or a tuple")
                writer_for(type(item), other)(self, item, entry.value)
            except ValueProblem as problem:
                problem.within(key)
                raise
        if type(value) is fields.Fields:
            written.from_instance = True
            written.unset.extend(value.unset)
        elif type(value) is not dict and _has_metadata(value):
            # All inline, since a peer that skips it would miss its segments.
            encoder = Encoder(Payload(), inline_bytes=sys.maxsize)
            encoder._write_within(self._open, vars(value)["_metadata"], written.metadata)
        self._open.popitem()

    def _write_extension(self, value: extensions.Extension, message: pb.Value, owner: object = None) -> None:
        self.enter(value if owner is None else owner)
        if not isinstance(value.name, str):
            raise ValueProblem(f"cannot send an Extension whose name is {type_name(value.name)}", "name it with a str")
        message.extension.name = elements.utf8(value.name).decode()
        self._write(value.value, message.extension.value)
        self._open.popitem()

    def _write_well_known(self, name: str, value: Any, message: pb.Value) -> None:
        packed = extensions.Extension(name, well_known.pack(name, value))
        try:
            self._write_extension(packed, message, value)
        except ValueProblem as problem:
            problem.steps = well_known.users_steps(name, value, problem.steps)
            raise
        if isinstance(value, set | frozenset) and not can_be_key(message.extension.value):
            raise ValueProblem("cannot send a set with a member that would arrive as a dict or array", "send a list")

    def _write_other(self, value: Any, message: pb.Value) -> None:
        if self._exporter.export_owned(value, message):
            return
        if registration := extensions.registration_for(value):
            self._write_extension(extensions.Extension(registration.name, _pack(registration, value)), message, value)
        elif interop.is_torch(value) and not interop.is_sparse_torch(value):
            self._write_array(self._on_host(value), message)
        elif name := well_known.name_for(value):
            self._write_well_known(name, value, message)
        elif (dtype := interop.as_dtype(value)) is not None:
            message.dtype.SetInParent()
            dtypes.write_dtype(dtype, message.dtype)
        elif isinstance(value, (list, tuple)):
            self._write_sequence(value, message)
        elif isinstance(value, Mapping):
            self._write_dict(value, message)
        elif convert := self._plain_converter_for(value):
            self._write_in_place_of(value, convert(value), message)
        elif interop.is_tensor(value):
            self._write_array(interop.to_numpy(value), message)
        elif not self._export(value, message):
            name = type_name(value)
            general = "convert it to plain values, or teach both ends its type with packcall.register_type"
            advice = "send what its read() returns" if hasattr(value, "readline") else _ADVICE.get(name, general)
            raise ValueProblem(f"cannot send {name}", advice)

    def _write_in_place_of(self, value: Any, plain: Any, message: pb.Value) -> None:
        """A cycle may lead back to `value`, where `plain` would be made anew."""
        if type(plain) in (dict, fields.Fields):
            self._write_dict(plain, message, value)
        elif type(plain) in _WRITERS:
            self._write(plain, message)
        else:
            self.enter(value)
            self._write(plain, message)
            self.leave()

    def converter_for(self, value: Any) -> Callable[[Any], Any] | None:
        """What makes of each instance of its class the value that a column may hold for it, if any does."""
        if type(value) in _WRITERS or self._exporter.may_own(value) or extensions.registration_for(value):
            return None
        if name := well_known.name_for(value):
            return functools.partial(well_known.pack, name) if name in well_known.SMALL else None
        if isinstance(value, Mapping):
            return _as_dict if type(value) in _STANDARD_DICTS else None
        return self._plain_converter_for(value)

    def _plain_converter_for(self, value: Any) -> Callable[[Any], Any] | None:
        if isinstance(value, np.generic) and not isinstance(value, (str, bytes)):
            dtypes.write_dtype(value.dtype, pb.DType())  # Refuses what would be damaged, such as a longdouble.
            return type(value.item())
        for base in type(value).__mro__:
            if base in _AS_BASE:
                return _AS_BASE[base]
        if fields.has_plain_form(value) and not interop.is_tensor(value):
            return functools.partial(fields.plain_form, is_argument=self._exporter.sends_arguments)
        return None

    def _export(self, value: Any, message: pb.Value) -> bool:
        if callable(value):
            return not isinstance(value, type) and self._exporter.export_callable(value, message)
        # A file is an iterator too, but its sender seldom means its lines.
        is_stream = isinstance(value, Iterator | AsyncIterator) and not hasattr(value, "readline")
        return is_stream and self._exporter.export_stream(value, message)

    def _on_host(self, tensor: Any) -> Array:
        """Tied tensors that must be copied, as from a GPU, share one copy, by which they are seen to be tied."""
        place = interop.place_if_copied(tensor)
        if place is None:
            return interop.to_numpy(tensor)
        if place not in self._host_copies:
            # The tensor is held, so that no other comes to be at its place.
            self._host_copies[place] = tensor, interop.to_numpy(tensor)
        return self._host_copies[place][1]

    def enter(self, container: object) -> None:
        if (identity := id(container)) in self._open:
            raise contains_itself(container)
        if len(self._open) >= MAX_DEPTH:
            raise ValueProblem(f"cannot send {type_name(container)} nested over {MAX_DEPTH} deep", "flatten it")
        self._open[identity] = container

    def leave(self) -> None:
        self._open.popitem()

    def _fits_inline(self, size: int) -> bool:
        if size > self._inline_left and size > _ALWAYS_INLINE:
            return False
        self._inline_left -= size
        return True

    def _set_aside(self, part: Part, size: int, segment: pb.Segment) -> None:
        segment.begin = self.body_size
        segment.end = self.body_size = self.body_size + size
        self.parts.append(part)


def _has_metadata(mapping: object) -> bool:
    """As a state_dict of torch's does, whose modules' versions decide how it loads."""
    return type(mapping) is collections.OrderedDict and hasattr(mapping, "_metadata")


def _as_dict(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return mapping if _has_metadata(mapping) else dict(mapping)


def _pack(registration: extensions.Registration, value: object) -> Any:
    try:
        return registration.pack(value)
    except Exception as error:
        raise ValueProblem(f"cannot pack {type_name(value)} as {registration.name!r} ({error!r})") from None


_WRITERS: dict[type, Callable[[Encoder, Any, pb.Value], None]] = {
    type(None): Encoder._write_none,
    bool: Encoder._write_bool,
    int: Encoder._write_int,
    float: Encoder._write_float,
    complex: Encoder._write_complex,
    str: Encoder._write_str,
    bytes: Encoder._write_bytes,
    list: Encoder._write_sequence,
    tuple: Encoder._write_sequence,
    dict: Encoder._write_dict,
    fields.Fields: Encoder._write_dict,
    np.ndarray: Encoder._write_array,
    Engine: Encoder._write_engine,
    extensions.Extension: Encoder._write_extension,
}

# The base's own methods give a subclass's plain value, whatever the subclass overrides.
_AS_BASE: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    complex: complex,
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    list: list,
    tuple: tuple,
    enum.Enum: operator.attrgetter("value"),
}
