"""A function seen as a model: how inputs reach its parameters, and what its metadata says.

The protocol has only tensors. Whether a parameter wants one as a number, a string or a list is asked of its converter.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packcall._errors import BadArgument, FunctionNotFound, UnsupportedValue
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted
from packcall_server._binding import Converter, Kind
from packcall_server._binding.converter import ANYTHING
from packcall_server._inference import datatypes, messages
from packcall_server._inference.inputs import InputReader, object_array
from packcall_server._registry.catalog import Catalog

Shape = Sequence[int | str | None] | None

VERSION = "1"

_SHORT_LIST = 256
_LISTS = Kind.ITEMS, Kind.STREAM, Kind.TUPLE


class FunctionAsModel:
    def __init__(self, catalog: Catalog, name: str, version: str) -> None:
        served = catalog.find(name)
        if version not in ("", VERSION):
            raise FunctionNotFound(f"{name} has no version {quoted(version)}; a function has only version {VERSION}")
        if served.is_class or served.routine.is_generator:
            what = "a class" if served.is_class else "a generator"
            raise UnsupportedValue(f"{name} is {what}, which the inference protocol cannot call; use a packcall client")
        self.name = name
        # What an ONNX model declares. Its annotations leave these out, since they are not enforced.
        self._output_shapes: Mapping[str, Shape] = getattr(served.function, "_output_shapes", {})
        self._parameters = parameters = served.routine.signature.parameters
        self._named = {each.name: each for each in (*parameters.positional, *parameters.by_name.values())}
        # A native function's parameters have no names.
        self._takes_in_order = not self._named and parameters.more_kwargs is None and parameters.more_args is not None

    def takes(self, name: str) -> bool:
        return name in self._named

    def arguments(self, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Each is a keyword, but for the parameters that cannot be one."""
        if self._takes_in_order:
            return list(kwargs.values()), {}
        positional = [each for each in self._parameters.positional if each.name not in self._parameters.by_name]
        while positional and positional[-1].name not in kwargs:
            positional.pop()
        if missing := [quoted(each.name) for each in positional if each.is_required and each.name not in kwargs]:
            raise BadArgument(f"{self.name} is missing the input {', '.join(missing)}")
        return [kwargs.pop(each.name, each.default) for each in positional], kwargs

    def outputs(self) -> dict[str, Converter] | None:
        """None if the annotation does not say what they are called."""
        result = self._parameters.result
        parts = result.named_parts()
        if parts is not None and list(parts) == ["output"] and result.tensor_spec() is None:
            may_have_several = result.fits({}) or result.fits([np.zeros(1)])
            return None if may_have_several else parts
        return parts

    def describe(self) -> Any:
        return messages.ModelMetadataResponse(
            name=self.name,
            versions=[VERSION],
            platform="packcall",
            inputs=[_metadata(name, each.converter) for name, each in self._named.items()],
            outputs=[
                _metadata(name, part, self._output_shapes.get(name)) for name, part in (self.outputs() or {}).items()
            ],
        )

    def config(self) -> Any:
        """The same, as Triton's clients ask for it."""

        def tensor(each: Any) -> dict[str, Any]:
            return {"name": each.name, "data_type": datatypes.config_name(each.datatype), "dims": each.shape}

        model = self.describe()
        inputs = [{**tensor(each), "optional": not self._named[each.name].is_required} for each in model.inputs]
        outputs = [tensor(each) for each in model.outputs]
        return messages.ModelConfigResponse(
            config={"name": model.name, "platform": model.platform, "input": inputs, "output": outputs}
        )

    def adapt(self, name: str, array: Array, reader: InputReader) -> Any:
        others = self._parameters.more_args if self._takes_in_order else self._parameters.more_kwargs
        converter = self._named[name].converter if name in self._named else others or ANYTHING
        if converter.accepts_anything:
            return array.item() if self._takes_in_order and array.ndim == 0 else array
        if type(array) in converter.passes or (array.dtype != object and converter.tensor_spec() is not None):
            return array
        for form in _forms(array, converter, reader):
            if converter.fits(form):
                return form
        if array.dtype == object:
            array = _as_text(array, reader)
            for form in _forms(array, converter, reader):
                if converter.fits(form):
                    return form
        # Binding will refuse it, in terms of the form that was most likely meant.
        return array.item() if array.size == 1 and converter.tensor_spec() is None else array


def _forms(array: Array, converter: Converter, reader: InputReader) -> Iterator[Any]:
    """What a tensor may stand for, the most likely first."""
    is_tensor = converter.tensor_spec() is not None
    # Iterable[str] would take an array of bytes without looking inside.
    if is_tensor or array.dtype != object:
        yield array
    if is_tensor:
        return
    if array.size == 1:
        yield array.item()
    if array.size <= _SHORT_LIST or converter.fits([]):
        reader.count_values(_list_values(array))
        yield array.tolist()
        if array.ndim != 1 and all(size == 1 for size in array.shape[1:]):
            yield array.reshape(-1).tolist()  # Triton's habit is a column of shape [n, 1].


def _list_values(array: Array) -> int:
    """How many objects `tolist` makes. Even an array with no elements may have any number of empty rows."""
    total, rows = 0, 1
    for size in array.shape:
        rows *= size
        total += rows
    return total - array.size if array.dtype == object else total


def _as_text(array: Array, reader: InputReader) -> Array:
    reader.reserve(sum(map(len, array.flat)))
    try:
        return object_array([item.decode() for item in array.flat]).reshape(array.shape)
    except UnicodeDecodeError:
        raise ValueProblem("BYTES that are not UTF-8", "this parameter takes no bytes", BadArgument) from None


def _metadata(name: str, converter: Converter, declared: Shape = None) -> dict[str, Any]:
    """The protocol cannot say that a rank is open. [-1] is the custom."""
    if (spec := converter.tensor_spec()) is not None:
        sizes = declared if spec.shape is None else spec.shape
        shape = [-1] if sizes is None else [size if isinstance(size, int) else -1 for size in sizes]
        return {"name": name, "datatype": "" if spec.dtype is None else datatypes.name_of(spec.dtype), "shape": shape}
    rank, datatype = min(_elements(converter, 0, ()), key=lambda found: (found[0], found[1] != "FP64"), default=(1, ""))
    return {"name": name, "datatype": datatype, "shape": [-1] * rank}


def _elements(converter: Converter, rank: int, outer: tuple[Converter, ...]) -> Iterator[tuple[int, str]]:
    """Each rank and datatype that plain values, and lists of them, may have. An alias may contain itself."""
    described = converter.describe()
    if described.kind in (Kind.CLASS, Kind.CHOICE):
        for cls in map(type, described.choices) if described.kind is Kind.CHOICE else [described.cls]:
            if datatype := datatypes.name_for_class(cls):
                yield rank, datatype
    elif described.kind is Kind.TENSOR and described.spec.dtype is not None:
        yield rank + len(described.spec.shape or ()), datatypes.name_of(described.spec.dtype)
    elif described.kind in (*_LISTS, Kind.UNION, Kind.ALIAS) and converter not in outer:
        for part in described.parts:
            yield from _elements(part, rank + (described.kind in _LISTS), (*outer, converter))
