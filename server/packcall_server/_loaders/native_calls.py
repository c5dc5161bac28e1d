"""Calling a tvm-ffi function with packcall's values."""

from __future__ import annotations

import builtins
import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from packcall._errors import capture, nearest_builtin, remote_error
from packcall._values import dtypes, interop
from packcall._values.engine import Engine
from packcall._values.scalars import SCALAR_TYPES
from packcall_server._loaders import native_tensors
from packcall_server._refs.kept import Kept

# Functions, tensors and errors are not tvm_ffi.Objects.
_AnyObject = tvm_ffi.core.CObject
_loads = itertools.count(1)

# What callbacks raised during one call, each beside the error that native code was given in its place.
_Raised = list[tuple[Any, BaseException]]


def open_library(path: Path) -> Any:
    # dlopen answers a path that it has seen with the old code, though the file was rebuilt. A new spelling of the
    # path makes it look at the file.
    spelling = f"{path.parent}{'/' * next(_loads)}{path.name}"
    try:
        # This finds a missing symbol now, where tvm-ffi's lazy binding would end the process in a call.
        # It also keeps the code loaded for as long as an object may need its destructor.
        ctypes.CDLL(spelling)
    except OSError as error:
        raise ValueError(f"cannot load {path.name}: {str(error).removeprefix(f'{spelling}: ')}") from None
    native_tensors.provide_allocator()
    # load_module would take the 1 of kernels.so.1 for the file's format.
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(spelling, "so")


class NativeFunction:
    """A native function. It takes its arguments by position."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        raised: _Raised = []
        try:
            result = self.function(*[each if type(each) in SCALAR_TYPES else _to_native(each, raised) for each in args])
        except Exception as error:
            native = getattr(error, "__tvm_ffi_error__", None)
            if native is None:
                raise
            raise _restore(native, raised, error) from None
        finally:
            raised.clear()  # A traceback in it would keep the call's tensors in a cycle.
        return result if type(result) in SCALAR_TYPES else _from_native(result)


class NativeObject:
    """Hides an object that would pass for something else: a module for a function, a packed tensor for an array."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _to_native(value: Any, raised: _Raised) -> Any:
    if isinstance(value, np.ndarray):
        return native_tensors.from_array(value)
    if type(value) in SCALAR_TYPES or isinstance(value, _AnyObject):
        return value
    if isinstance(value, list | tuple):
        return tuple([_to_native(item, raised) for item in value])
    if isinstance(value, dict):
        return {_to_native(key, raised): _to_native(item, raised) for key, item in value.items()}
    if interop.is_torch(value):
        return value.detach() if value.requires_grad else value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return native_tensors.native_dtype(value)
    if isinstance(value, Engine):
        return tvm_ffi.device(value.kind, value.index)
    if isinstance(value, NativeFunction):
        return value.function
    if isinstance(value, Kept | NativeObject):
        return _to_native(value.value, raised)
    return functools.partial(_call_back, value, raised) if callable(value) else value


def _from_native(value: Any) -> Any:
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, tvm_ffi.Tensor):
        return _from_tensor(value)
    if isinstance(value, tvm_ffi.dtype):
        dtype = dtypes.number_with(value.type_code, value.bits, value.lanes)
        return str(value) if dtype is None else dtype
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else bytes(value)
    if isinstance(value, tvm_ffi.Shape):
        return tuple(value)
    if isinstance(value, tvm_ffi.Device):
        return Engine(value.type, value.index)
    if isinstance(value, ctypes.c_void_p):
        raise TypeError("native code gave a raw pointer, which cannot be sent; wrap it in a tvm::ffi::Object")
    if not isinstance(value, _AnyObject):
        return value
    if isinstance(value, tvm_ffi.Function):
        return NativeFunction(value)
    if isinstance(value, Mapping):
        return {_as_key(_from_native(key)): _from_native(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_from_native(item) for item in value]
    return Kept(NativeObject(value) if callable(value) else value)


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _from_tensor(tensor: Any) -> Any:
    array = native_tensors.to_array(tensor)
    if array is not None:
        return array
    if native_tensors.is_borrowed(tensor):
        raise TypeError(f"cannot send a TensorView of {tensor.dtype} on {tensor.device}; pass a tvm::ffi::Tensor")
    if tensor.device.type == "cuda":
        try:
            import torch
        except ImportError:
            pass
        else:
            return torch.from_dlpack(tensor)
    return Kept(NativeObject(tensor))


def _call_back(callback: Callable[..., Any], raised: _Raised, *args: Any) -> Any:
    try:
        return _to_native(callback(*map(_from_native, args)), raised)
    except BaseException as error:
        described = capture(error)
        native = tvm_ffi.core.Error(described.kind, described.message, "")
        raised[:] = [(native, error)]
    # tvm-ffi itself would turn every class but a few builtins into RuntimeError.
    raise native.py_error()


def _restore(native: Any, raised: _Raised, error: Exception) -> BaseException:
    """What a callback raised, if that is what came out. Otherwise an error of the native one's kind."""
    for given, original in raised:
        if given.same_as(native):
            return original
    builtin = getattr(builtins, native.kind, None)
    if isinstance(builtin, type) and issubclass(builtin, Exception):
        error = builtin.__new__(builtin).with_traceback(error.__traceback__)
    return remote_error(native.kind, native.message, builtin=nearest_builtin(error)).with_traceback(error.__traceback__)
