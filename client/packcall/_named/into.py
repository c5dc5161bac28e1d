"""`fetch(keys=, out=)`: which branch of a version is wanted, and the caller's own tensors to receive it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from packcall._calls.destination import Destination
from packcall._errors import BadArgument, NotFound
from packcall._values import dtypes, interop
from packcall._values.decode import Decoder, Span, span_of
from packcall._values.elements import Array
from packcall._values.manifest import Version, segments
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload


class _Target(NamedTuple):
    tensor: Any
    array: Array
    # None if the value's tensor is empty.
    span: Span | None
    # Its bytes, if they can be received straight into it.
    memory: Array | None


def select(root: pb.Value, keys: Sequence[Any], version: Version) -> pb.Value:
    what = f"version {version.number} of {quoted(version.name)}"
    if not root.HasField("dict"):
        raise BadArgument(f"keys= needs a dict, and {what} is not one")
    entries = _entries(root)
    for key in keys:
        if key not in entries:
            raise NotFound(f"{what} has no key {quoted(key) if isinstance(key, str) else repr(key)}")
    branch = pb.Value(dict=pb.Dict(entries=[entries[key] for key in dict.fromkeys(keys)]))
    if root.dict.HasField("metadata"):
        branch.dict.metadata.CopyFrom(root.dict.metadata)
    return branch


def memory_in(
    out: Any, root: pb.Value, may_have_more: bool, hashes: Mapping[Span, list[bytes]]
) -> list[tuple[Span, Array]]:
    """Check that `out` mirrors the value. Return the memory that each segment can be received straight into."""
    found: list[_Target] = []
    try:
        _match(out, root, found, may_have_more)
    except ValueProblem as problem:
        raise BadArgument(problem.describe("out")) from None
    # Runs of tensors whose addresses overlap.
    runs: list[list[_Target]] = []
    end = 0
    for target in sorted((each for each in found if each.span), key=lambda each: _bounds(each.array)):
        low, high = _bounds(target.array)
        runs += [] if low < end else [[]]
        runs[-1].append(target)
        end = max(end, high)
    direct = []
    for first, *others in runs:
        twins = [each for each in others if each.array.__array_interface__ == first.array.__array_interface__]
        assert first.span is not None
        if any(each.span and hashes[each.span] != hashes[first.span] for each in twins):
            raise BadArgument("two tensors of out= share their memory, and the version has a value for each")
        # Other overlaps are filled at the end, in the value's order, as `load_state_dict` does it.
        if first.memory is not None and len(twins) == len(others):
            direct.append((first.span, first.memory))
    for target in found:
        interop.tell_autograd(target.tensor)
    return direct


def filled(out: Any, value: Any) -> Any:
    """The value, made of the tensors of `out`."""
    if interop.is_tensor(out):
        interop.tell_autograd(out)
        return Destination(out).fill(value)
    if isinstance(value, dict) and isinstance(out, Mapping):
        value.update({key: filled(out.get(key), item) for key, item in value.items()})
    if isinstance(value, list | tuple) and isinstance(out, list | tuple) and len(out) == len(value):
        return type(value)(map(filled, out, value))
    return value


def _entries(message: pb.Value) -> dict[Any, pb.DictEntry]:
    decoder = Decoder(Payload(), {})
    small = (entry for entry in message.dict.entries if not any(segments(entry.key)))
    return {decoder.value(entry.key, "a key"): entry for entry in small}


def _match(out: Any, message: pb.Value, found: list[_Target], may_have_more: bool = False) -> None:
    kind = message.WhichOneof("kind")
    if kind == "tensor":
        return _match_tensor(out, message, found)
    if kind not in ("dict", "list", "tuple"):
        if interop.is_tensor(out) and kind != "extension":
            raise ValueProblem("a tensor where the value has none")
        if interop.is_tensor(out) and message.extension.name in _SPARSE:
            raise ValueProblem("a tensor where the value has a sparse one", "put None there, and it is returned")
        return None
    if kind == "dict":
        inside = {key: entry.value for key, entry in _entries(message).items()}
    else:
        inside = dict(enumerate(getattr(message, kind).items))
    places = out if isinstance(out, Mapping) else dict(enumerate(out)) if isinstance(out, list | tuple) else {}
    if interop.is_tensor(out) or (places and isinstance(out, Mapping) != (kind == "dict")):
        raise ValueProblem(f"{type_name(out)} where the value has a {kind}")
    if places and kind != "dict" and len(places) != len(inside):
        raise ValueProblem(f"{len(places)} items where the value has {len(inside)}")
    for step in inside if may_have_more else {**inside, **places}:
        try:
            _match(places.get(step), inside.get(step, _NO_VALUE), found)
        except ValueProblem as problem:
            problem.within(step)
            raise
    return None


def _match_tensor(out: Any, message: pb.Value, found: list[_Target]) -> None:
    dtype, shape = dtypes.read_dtype(message.tensor.dtype), list(message.tensor.shape)
    if not interop.is_tensor(out):
        raise ValueProblem(f"no tensor for the value's {dtype}{shape}")
    destination, array = Destination(out), interop.to_numpy(out)
    if dtypes.native(array.dtype) != dtype or list(array.shape) != shape:
        raise ValueProblem(f"{array.dtype}{list(array.shape)} where the value has {dtype}{shape}")
    if any(stride == 0 and size > 1 for stride, size in zip(array.strides, shape, strict=True)) and array.size:
        raise ValueProblem("an expanded tensor, whose elements share their memory,")
    span = span_of(message.tensor.segment) if message.tensor.HasField("segment") else None
    found.append(_Target(out, array, span, destination.bytes_for(Payload(values=[message]))))


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


_SPARSE = ("packcall.torch_sparse", "packcall.scipy_sparse")
_NO_VALUE = pb.Value(none=pb.NoneValue())
