"""NumPy arrays as tvm-ffi tensors and back, on the same memory.

NumPy's DLPack knows only NumPy's own dtypes, so bfloat16 and the float8s cross as integers and are relabelled.
"""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np
import tvm_ffi

from packcall._errors import nearest_builtin
from packcall._values import buffers, dtypes
from packcall._values.elements import Array
from packcall._values.mappings import writable_if_private

_CPU = 1


class _DLTensor(ctypes.Structure):
    """The start of DLPack's DLTensor, and so of its DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_set_capsule_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)
_SetError = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_Allocator = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_DLTensor), ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p, _SetError
)


@functools.cache
def native_dtype(dtype: dtypes.DType) -> Any:
    names = _names_of(dtype)
    return tvm_ffi.dtype.from_dlpack_data_type((names.code, names.bits, 1))


def from_array(array: Array) -> Any:
    """Something that tvm-ffi takes as a tensor."""
    array = writable_if_private(array)
    dtype = array.dtype
    if not (array.flags.writeable and dtype.isnative):
        # DLPack as tvm-ffi reads it can say neither "read-only" nor "big-endian".
        array = array.astype(dtype := dtypes.native(dtype))
    if (names := _names_of(dtype)).bits < 8:
        raise TypeError(f"NumPy holds {dtype} a byte each and DLPack packs it; pack it yourself, and pass uint8")
    if not dtypes.is_foreign(dtype):
        return array
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__()
    _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")).code = names.code
    return tvm_ffi.from_dlpack(capsule)


def to_array(tensor: Any) -> Array | None:
    """None for a tensor that NumPy cannot view."""
    dtype = _dtype_of(tensor)
    if dtype is None or dtypes.element_bits(dtype) < 8 or tensor.__dlpack_device__()[0] != _CPU:
        return None
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    array = np.asarray(_Memory(tensor, dtype.itemsize)).view(dtype)
    return array.copy() if is_borrowed(tensor) else array


def is_borrowed(tensor: Any) -> bool:
    """A TensorView owns nothing, and is good only until the callback that it was passed to returns."""
    return not tensor.__chandle__()


def _dtype_of(tensor: Any) -> dtypes.DType | None:
    if is_borrowed(tensor):
        return dtypes.number_with(tensor.dtype.type_code, tensor.dtype.bits, tensor.dtype.lanes)
    capsule = tensor.__dlpack__()  # `tensor.dtype` fails for complex numbers, which tvm-ffi has no name for.
    described = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return dtypes.number_with(described.code, described.bits, described.lanes)


def provide_allocator() -> None:
    """Kernels ask the caller's framework for their outputs, with TVMFFIEnvTensorAlloc. NumPy offers no allocator."""
    installed = ctypes.CFUNCTYPE(ctypes.c_void_p)(("TVMFFIEnvGetDLPackManagedTensorAllocator", tvm_ffi.LIB))
    if not installed():
        tvm_ffi.LIB.TVMFFIEnvSetDLPackManagedTensorAllocator(_ALLOCATOR, 1, None)


def _allocate(prototype: Any, out: Any, error_context: int, set_error: Any) -> int:
    try:
        wanted = prototype.contents
        dtype = dtypes.number_with(wanted.code, wanted.bits, wanted.lanes)
        if dtype is None or wanted.device[0] != _CPU:
            raise TypeError("without a torch tensor among its arguments, a kernel can allocate only NumPy arrays")
        shape = wanted.shape[: wanted.ndim]
        memory = buffers.allocate(math.prod(shape) * dtype.itemsize)
        memory.fill(0)  # It may have held another client's tensor, and the kernel need not write all of it.
        capsule = tvm_ffi.from_dlpack(from_array(np.ndarray(shape, dtype, memory))).__dlpack__(max_version=(1, 0))
        out[0] = _capsule_pointer(capsule, b"dltensor_versioned")
        _set_capsule_destructor(capsule, None)
    except Exception as error:
        set_error(error_context, nearest_builtin(error).encode() or b"RuntimeError", str(error).encode())
        return -1
    return 0


_ALLOCATOR = _Allocator(_allocate)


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


def _names_of(dtype: dtypes.DType) -> dtypes.Names:
    if not dtype.isnative or (names := dtypes.names_of(dtype.type)) is None:
        raise TypeError(f"native code takes no dtype {dtype}; pass numbers, or a list of strings")
    return names
