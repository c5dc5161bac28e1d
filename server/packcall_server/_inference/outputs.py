"""A function's result as a ModelInferResponse."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from packcall._errors import BadArgument, LimitExceeded, UnsupportedValue
from packcall._protocol.source import views_of
from packcall._values import dtypes, elements, interop
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall_server._binding import arrays, trees
from packcall_server._inference import datatypes, fields, messages
from packcall_server._inference.function_as_model import VERSION, FunctionAsModel
from packcall_server._refs.kept import Kept
from packcall_server._refs.remote import RemoteValue

_RAW = messages.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_LARGEST_MESSAGE = 2**31 - 1
_ADVICE = "an output is a tensor, a number, a string or a list of those; a packcall client takes more"


class Response:
    """A Reply. It copies the result once, straight into the message, and so borrows nothing."""

    body_size = 0

    def __init__(self, model: FunctionAsModel, request: Any) -> None:
        self.data = b""
        self._model = model
        self._header = messages.ModelInferResponse(model_name=model.name, model_version=VERSION, id=request.id)
        self._requested = [output.name for output in request.outputs]

    def add(self, value: Any, root: str) -> None:
        outputs = _by_name(value)
        check_requested(self._requested, outputs)
        pieces: list[Any] = []
        for name in self._requested or outputs:
            try:
                array = _as_array(outputs[name])
                if not (datatype := datatypes.name_of(array.dtype)):
                    raise ValueProblem(f"the inference protocol has no datatype for {array.dtype}")
                if not array.size and isinstance(outputs[name], list | tuple):
                    declared = {each.name: each.datatype for each in self._model.describe().outputs}
                    datatype = declared.get(name) or datatype
                self._header.outputs.add(name=name, datatype=datatype, shape=array.shape)
                is_string = dtypes.is_string(dtypes.native(array.dtype))
                contents = elements.pack_strings(array)[0] if is_string else array
            except ValueProblem as problem:
                raise problem.at(f"output {quoted(name)}") from None
            pieces += (fields.prefix(_RAW, _size_of(contents)), contents)
        pieces.insert(0, self._header.SerializeToString())
        if (size := sum(map(_size_of, pieces))) > _LARGEST_MESSAGE:
            raise LimitExceeded(f"outputs of {size} bytes do not fit in one message; use a packcall client")
        self.data = b"".join(views_of(pieces))

    def snapshot(self) -> None:
        pass


def check_requested(requested: Sequence[str], present: Collection[str]) -> None:
    for name in requested:
        if name not in present:
            raise BadArgument(f"no output named {quoted(name)}; the outputs are [{', '.join(map(quoted, present))}]")


def _by_name(result: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(result) and not (isinstance(result, type) or interop.is_tensor(result)):
        result = trees.children(result)
    if isinstance(result, Mapping):
        if not all(isinstance(name, str) for name in result):
            raise UnsupportedValue("a dict's keys name the outputs, so each must be a str")
        outputs = dict(result)
    elif isinstance(result, tuple) or (isinstance(result, list) and any(map(interop.is_tensor, result))):
        outputs = {f"output_{index}": item for index, item in enumerate(result)}
    else:
        outputs = {"output": result}
    return {name: output for name, output in outputs.items() if output is not None}


def _as_array(value: Any) -> Array:
    if interop.is_tensor(value):
        return interop.to_numpy(value)
    if isinstance(value, np.generic):
        return np.asarray(value)
    if not isinstance(value, (*arrays.SCALARS, list, tuple)):
        what = "an object that stays on the server" if isinstance(value, Kept | RemoteValue) else type_name(value)
        raise ValueProblem(f"cannot send {what}", _ADVICE)
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    # As objects, since a fixed-width array would pad strings and drop their trailing NULs.
    array = arrays.from_lists(value, arrays.Elements([np.object_] if isinstance(first, str | bytes) else []))
    # NumPy's scalars keep their dtype, if they agree on one.
    return own if isinstance(first, np.number) and (own := np.array(value)).dtype == first.dtype else array


def _size_of(piece: bytes | Array) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes
