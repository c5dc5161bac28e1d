"""NumPy arrays as tvm-ffi tensors and back, on the same memory.

NumPy's DLPack knows only NumPy's own dtypes, so bfloat16 and the float8s cross as integers and are relabelled.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
import tvm_ffi

from packcall._values import dtypes
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

_CPU = 1


class _DLTensor(ctypes.Structure):
    """The start of DLPack's DLManagedTensor, as far as its dtype."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


_capsule_tensor = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def native_dtype(dtype: dtypes.DType) -> Any:
    if not dtypes.is_number(dtype):
        raise TypeError(f"native code takes no dtype {dtype}; pass numbers, or a list of strings")
    return tvm_ffi.dtype(dtype.name)


@functools.cache
def numpy_dtype(dtype: Any) -> dtypes.DType | None:
    """None for one that NumPy lacks, such as a vector of lanes."""
    message = pb.DType(code=dtype.type_code, bits=dtype.bits, lanes=dtype.lanes)
    try:
        found = dtypes.read_dtype(message)
    except ValueProblem:
        return None
    return found if dtypes.is_number(found) else None


def from_array(array: Array) -> Any:
    """Something that tvm-ffi takes as a tensor."""
    dtype = array.dtype
    if not (array.flags.writeable and dtype.isnative):
        # DLPack as tvm-ffi reads it can say neither "read-only" nor "big-endian".
        array = array.astype(dtype := dtypes.native(dtype))
    code = _foreign_code(dtype)
    if code is None:
        return array
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__()
    _capsule_tensor(capsule, b"dltensor").contents.code = code
    return tvm_ffi.from_dlpack(capsule)


def to_array(tensor: Any) -> Array | None:
    """None for a tensor that NumPy cannot view."""
    dtype = numpy_dtype(tensor.dtype)
    if dtype is None or dtypes.element_bits(dtype) < 8 or tensor.__dlpack_device__()[0] != _CPU:
        return None
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    array = np.asarray(_Memory(tensor, dtype.itemsize)).view(dtype)
    return array.copy() if is_borrowed(tensor) else array


def is_borrowed(tensor: Any) -> bool:
    """A TensorView owns nothing, and is good only until the callback that it was passed to returns."""
    return not tensor.__chandle__()


class _Memory:
    """Shows a tensor's elements to NumPy as plain bytes, and keeps it alive. NumPy's DLPack would be read-only."""

    def __init__(self, tensor: Any, itemsize: int) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{itemsize}",
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple(stride * itemsize for stride in tensor.strides),
        }


@functools.cache
def _foreign_code(dtype: dtypes.DType) -> int | None:
    """DLPack's code for a dtype that is not NumPy's own."""
    code: int = native_dtype(dtype).type_code
    if dtypes.element_bits(dtype) < 8:
        raise TypeError(f"NumPy holds {dtype} a byte each and DLPack packs it; pack it yourself, and pass uint8")
    return None if dtype.type.__module__ == "numpy" else code
