"""Converters for NumPy arrays and torch tensors. Neither copies a tensor that it can view."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from packcall._values import dtypes, interop
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, quoted
from packcall_server._binding import arrays
from packcall_server._binding.converter import Converter, Scope, kind_of
from packcall_server._binding.description import Kind
from packcall_server._binding.tensor_spec import TensorSpec
from packcall_server._formats import images

Shape = tuple[int | str | None, ...]

_DLPACK_CPU = 1
_IN_PLACE = "a ref's tensor is passed in place, so it cannot be converted"


class NumpyTensor(Converter):
    """Its subclasses give tensors of their library's class, `own`."""

    kind = Kind.TENSOR
    _floats: dtypes.DType | None = None

    def __init__(self, text: str, own: type = np.ndarray, elements: arrays.Elements = arrays.ANY) -> None:
        super().__init__(text)
        self._own = own
        self._hold_to(elements, None)

    def narrowed(self, spec: TensorSpec) -> Converter:
        elements = self._elements
        if spec.dtype is not None:
            scalar = np.str_ if spec.dtype.kind == "T" else spec.dtype.type
            elements = arrays.Elements([scalar], text_only=spec.dtype.kind == "O")
        shape = self.spec.shape if spec.shape is None else spec.shape
        narrowed = copy.copy(self)
        narrowed.text = str(TensorSpec(elements.only, shape))
        narrowed._hold_to(elements, shape)
        return narrowed

    def _hold_to(self, elements: arrays.Elements, shape: Shape | None) -> None:
        is_text = elements.only is not None and dtypes.is_string(elements.only)
        self._elements = elements
        self.spec = TensorSpec(np.dtype(object) if is_text else elements.only, shape)
        self.passes = frozenset([self._own] if not elements.classes and shape is None else [])

    def convert(self, value: Any, scope: Scope) -> Any:
        if scope.exact and not isinstance(value, self._own):
            raise self.mismatch(value)
        return self._to_array(value, scope)

    def _to_array(self, value: Any, scope: Scope) -> Array:
        if isinstance(value, np.ndarray):
            array = value
        elif isinstance(value, (list, tuple)) or (self.spec.shape == () and isinstance(value, arrays.SCALARS)):
            array = arrays.from_lists(value, self._elements, scope, self._floats)
        elif isinstance(value, np.generic):  # What NumPy's arithmetic makes of an array of shape ().
            array = np.asarray(value)
        elif images.is_image(value) and not scope.is_result:
            scope.reserve(value.width * value.height * 8)
            array = np.array(images.pixels(value))
        elif interop.is_tensor(value):
            array = self._view(value, scope)
        else:
            raise self.mismatch(value)
        self._check_shape(array, scope)
        if self._has_right_dtype(array):
            return array
        in_place = id(value) in scope.in_place
        converted = None if in_place or scope.exact else arrays.cast(array, self._elements, scope)
        if converted is None:
            raise self._wrong(array, _IN_PLACE if in_place else "only a lossless cast is implied")
        return converted

    def _has_right_dtype(self, array: Array) -> bool:
        if self._elements.text_only:
            return array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat)
        return self._elements.allows(array.dtype)

    def _view(self, tensor: Any, scope: Scope) -> Array:
        if not scope.is_result and (device := _device_unless_cpu(tensor)):
            what = f"expected {self.text}, got a tensor on {device}"
            raise ValueProblem(what, "a NumPy array cannot view it, so annotate the parameter as torch.Tensor")
        array = interop.to_numpy(tensor)
        # Two views of one tensor share memory, and two copies don't.
        if id(tensor) in scope.in_place and array.size and not np.may_share_memory(array, interop.to_numpy(tensor)):
            raise ValueProblem(f"expected {self.text}, got {kind_of(tensor)} that NumPy cannot view", _IN_PLACE)
        return array

    def _check_shape(self, tensor: Any, scope: Scope) -> None:
        if (wanted := self.spec.shape) is None:
            return
        if len(tensor.shape) != len(wanted):
            raise self._wrong(tensor)
        for size, dimension in zip(tensor.shape, wanted, strict=True):
            if not isinstance(dimension, str):
                if dimension not in (None, size):
                    raise self._wrong(tensor)
            elif dimension not in scope.sizes:
                if not scope.is_result:
                    scope.sizes = {**scope.sizes, dimension: size}
            elif scope.sizes[dimension] != size:
                raise self._wrong(tensor, f"{quoted(dimension)} is already {scope.sizes[dimension]} in this call")

    def _wrong(self, tensor: Any, advice: str = "") -> ValueProblem:
        return ValueProblem(f"expected {self.text}, got {dtype_and_shape(tensor)}", advice)


class TorchTensor(NumpyTensor):
    _floats = np.dtype(np.float32)  # As torch.tensor makes of a list.

    def convert(self, value: Any, scope: Scope) -> Any:
        if interop.is_torch(value):
            dtype = interop.as_dtype(value.dtype) if self._elements.classes else None
            if dtype is None or self._elements.allows(dtype):
                self._check_shape(value, scope)
                return value
            if id(value) in scope.in_place:
                raise self._wrong(value, _IN_PLACE)
        if scope.exact:
            raise self.mismatch(value)
        array = self._to_array(value, scope)
        tensor = as_torch(array, may_copy=id(value) not in scope.in_place)
        if tensor is not None:
            return tensor
        if as_torch(np.empty(0, array.dtype)) is None:
            raise self._wrong(array, f"torch has no dtype {dtypes.native(array.dtype)}")
        raise ValueProblem(f"expected {self.text}, got an array that torch cannot view", _IN_PLACE)


def as_torch(array: Array, may_copy: bool = True) -> Any:
    """On the same memory if torch can view it. None if torch lacks the dtype."""
    tensor = interop.to_torch(array) if array.dtype.isnative else None
    dtype = dtypes.native(array.dtype)
    if tensor is None and may_copy and interop.to_torch(np.empty(0, dtype)) is not None:
        return interop.to_torch(np.array(array, dtype, order="C"))
    return tensor


def dtype_and_shape(tensor: Any) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _device_unless_cpu(tensor: Any) -> str:
    if interop.is_torch(tensor):
        return "" if tensor.device.type == "cpu" else str(interop.engine_of(tensor))
    on_cpu = not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] == _DLPACK_CPU
    return "" if on_cpu else "another device"
