"""An ONNX model as one function, run by onnxruntime."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np

from packcall import _resources
from packcall._values import dtypes, elements
from packcall._values.elements import Array
from packcall_server._binding import TensorSpec
from packcall_server._loaders.registry import Registry

try:
    import onnx
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper
except ModuleNotFoundError as missing:
    advice = "install packcall with its `onnx` extra, or run: pip install onnx onnxruntime"
    raise ModuleNotFoundError(f"{missing}; {advice}", name=missing.name) from None

Shape = tuple[int | str | None, ...] | None

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_LOG_ONLY_FATAL = 4
# What exporters call a dimension that they know nothing about.
_UNNAMED = ("", "?", "*", "-1", "None")
_TYPE = re.compile(r"(tensor|seq|optional)\((.+)\)")


class _Label(str):
    """A dimension's name, for people to read. It equals no other, since onnxruntime holds no name to one size."""

    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__


def load_model(registry: Registry, path: Path, *, isolate: bool, name: str) -> None:
    """Register the model under this name, or else its file's."""
    model = Model(path, name)
    if isolate:
        del model._session  # Each worker loads its own. This one was needed only for the signature.
    registry.function(name or path.stem, process=isolate)(model)
    registry._record_artifact(name or path.stem, "model", path)


class Model:
    """Takes the model's inputs by position or by name, and returns a dict of its outputs."""

    def __init__(self, path: Path, name: str) -> None:
        self._file = path
        self._worker_target = f"{name}={path}" if name else str(path)
        session = self._session
        inputs, outputs = session.get_inputs(), session.get_outputs()
        overridable = session.get_overridable_initializers()
        self._input_names = [node.name for node in inputs]
        self._output_names = [node.name for node in outputs]
        self._returns_ml_dtypes = any(_is_ml_dtype(_tensor_dtype(node.type)) for node in outputs)
        if self._returns_ml_dtypes:
            _check_exchangeable([*inputs, *overridable], outputs)
        self.__doc__ = _describe(path, session)
        shapes = _shapes(path, [*outputs, *inputs, *overridable])
        self.__signature__ = _signature(inputs, overridable, outputs, shapes)
        # For the inference protocol's metadata. The signature would enforce them.
        self._output_shapes = {name: shapes[name] for name in self._output_names}

    @functools.cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        # It would write to standard error past our log format, and every error also comes as an exception.
        options.log_severity_level = _LOG_ONLY_FATAL
        if _resources.cpu_count() < (os.cpu_count() or 1):
            options.intra_op_num_threads = _resources.cpu_count()  # It sees the host's cores, not a container's.
        providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        return onnxruntime.InferenceSession(str(self._file), options, providers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = dict(zip(self._input_names, args, strict=False)) | kwargs
        feed = {name: _for_runtime(value) for name, value in given.items() if value is not None}
        if self._returns_ml_dtypes:
            feed = {name: _as_ort_value(value) for name, value in feed.items()}
            results = [_from_ort_value(value) for value in self._session.run_with_ort_values(None, feed)]
        else:
            results = self._session.run(None, feed)
        return dict(zip(self._output_names, results, strict=True))


def _shapes(path: Path, nodes: list[Any]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {node.name: tuple(map(_dimension, node.shape)) or None for node in nodes}
    # onnxruntime reports a scalar and an unknown rank alike, as [], so only the file can tell them apart.
    if None in shapes.values():
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
        for declared in (*graph.input, *graph.output):
            tensor = declared.type.tensor_type
            if tensor.HasField("shape") and not tensor.shape.dim and not shapes.get(declared.name):
                shapes[declared.name] = ()
    return shapes


def _dimension(size: int | str | None) -> int | str | None:
    if size in _UNNAMED:
        return None
    return _Label(size) if isinstance(size, str) else size


def _signature(
    inputs: list[Any], overridable: list[Any], outputs: list[Any], shapes: dict[str, Shape]
) -> inspect.Signature:
    parameters = []
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for node in inputs:
        if _is_optional(node):
            kind = inspect.Parameter.KEYWORD_ONLY  # From here on, since a required input may follow.
        parameters.append(_parameter(node, shapes[node.name], kind, _is_optional(node)))
    parameters += [_parameter(node, shapes[node.name], inspect.Parameter.KEYWORD_ONLY, True) for node in overridable]
    # Without shapes: onnxruntime does not hold a model to those that it declares for outputs, and many are wrong.
    fields = {node.name: Any if _is_optional(node) else _annotation(node.type, None) for node in outputs}
    return inspect.Signature(parameters, return_annotation=TypedDict("Outputs", fields))  # type: ignore[operator]


def _is_optional(node: Any) -> bool:
    return bool(node.type.startswith("optional"))


def _parameter(node: Any, shape: Shape, kind: Any, is_optional: bool) -> inspect.Parameter:
    annotation = _annotation(node.type, shape)
    parameter = inspect.Parameter(
        "input",
        kind,
        default=None if is_optional else inspect.Parameter.empty,
        annotation=annotation,
    )
    parameter._name = node.name  # type: ignore[attr-defined]  # The constructor refuses "input.1" and "class".
    return parameter


def _annotation(onnx_type: str, shape: Shape) -> Any:
    match = _TYPE.fullmatch(onnx_type)
    if match is None:
        return Any
    if match[1] == "tensor":
        return Annotated[np.ndarray, TensorSpec(_tensor_dtype(onnx_type), shape)]
    if match[1] == "optional":
        return _annotation(match[2], shape)
    item = _annotation(match[2], None)  # onnxruntime lets a sequence's tensors have any shapes.
    return list[item]  # type: ignore[valid-type]


def _tensor_dtype(onnx_type: str) -> dtypes.DType | None:
    match = _TYPE.fullmatch(onnx_type)
    if match is None or match[1] != "tensor":
        return None
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(match[2].upper()))


def _is_ml_dtype(dtype: dtypes.DType | None) -> bool:
    """onnxruntime's NumPy interface refuses these, or passes them off as uint8."""
    return dtype is not None and dtypes.is_foreign(dtype)


def _check_exchangeable(inputs: list[Any], outputs: list[Any]) -> None:
    """What `run_with_ort_values` cannot carry."""
    for node in inputs:
        if (dtype := _tensor_dtype(node.type)) is None or not dtypes.is_number(dtype):
            raise ValueError(f"onnxruntime's Python interface cannot feed this model its {node.type} {node.name!r}")
    for node in outputs:
        if _tensor_dtype(node.type) is None:
            raise ValueError(f"onnxruntime's Python interface cannot return this model's {node.type} {node.name!r}")


def _describe(path: Path, session: Any) -> str:
    outputs = (f"{node.name}: {_declared_type(node)}" for node in session.get_outputs())
    summary = f"The ONNX model {path.name}. Returns {', '.join(outputs)}."
    return f"{summary}\n\n{session.get_modelmeta().description}".rstrip()


def _declared_type(node: Any) -> str:
    dtype = _tensor_dtype(node.type)
    return str(node.type if dtype is None else TensorSpec(dtype, node.shape or None))


def _for_runtime(value: Any) -> Any:
    if isinstance(value, list):
        return [_for_runtime(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if dtypes.is_string(value.dtype):
        # onnxruntime reads only objects of type str rightly: it overruns dtype S, and takes the repr of bytes.
        items = [item.decode() if isinstance(item, bytes) else item for item in value.reshape(-1).tolist()]
        return np.array(items, object).reshape(value.shape)
    return _as_ort_value(value) if _is_ml_dtype(value.dtype) else value


def _as_ort_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    if (bits := dtypes.element_bits(value.dtype)) < 8:
        # onnxruntime takes the shape from the array, and the packed elements from the start of its memory.
        packed = elements.pack_bits(value, bits)
        value = np.empty(value.shape, np.uint8)
        value.reshape(-1)[: packed.size] = packed
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(np.asarray(value, order="C"), data_type)


def _from_ort_value(value: Any) -> Array:
    if not _is_ml_dtype(_tensor_dtype(value.data_type())):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data))
