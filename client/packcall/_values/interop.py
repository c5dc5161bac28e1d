"""Other libraries' tensors as NumPy arrays, and back. Nothing here copies a tensor that is in CPU memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from packcall._values.dtypes import DType, element_bits, is_number, named
from packcall._values.elements import Array
from packcall._values.engine import CPU, Engine
from packcall._values.problems import ValueProblem, type_name

# An attribute that marks an array-like as meaning more than its elements, and how to send it whole.
_MORE_THAN_ELEMENTS = {
    "columns": ("its columns", "send a dict of columns, or .to_numpy()"),
    "iloc": ("its index", "send .to_dict(), or .to_numpy()"),
    "categories": ("its categories", "send its codes and categories"),
    "coords": ("its coordinates", "send .to_dict(), or .to_numpy()"),
    "mask": ("its mask", "send its data and mask, or .filled()"),
    "unit": ("its unit", "send its value and unit"),
    "units": ("its units", "send its magnitude and units"),
}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: object) -> bool:
    cls = type(value)
    return not isinstance(value, np.generic) and (hasattr(cls, "__dlpack__") or hasattr(cls, "__array__"))


def engine_of(tensor: Any) -> Engine:
    return Engine(tensor.device.type, tensor.device.index or 0) if is_torch(tensor) else CPU


def as_dtype(value: Any) -> DType | None:
    """The dtype that a dtype, a NumPy scalar class or a torch dtype names; None for anything else."""
    torch = sys.modules.get("torch")
    is_torch_dtype = torch is not None and isinstance(value, torch.dtype)
    if not (
        is_torch_dtype or isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    ):
        return None
    try:
        return named(str(value).removeprefix("torch.") if is_torch_dtype else value)
    except TypeError:
        raise ValueProblem(f"cannot send dtype {value}", "convert to a portable dtype") from None


def to_numpy(tensor: Any) -> Array:
    if type(tensor) is np.ndarray:
        return tensor
    try:
        if is_torch(tensor):
            return _from_torch(tensor)
        for attribute, (lost, advice) in _MORE_THAN_ELEMENTS.items():
            if getattr(tensor, attribute, None) is not None:
                raise ValueProblem(f"cannot send {type_name(tensor)} without losing {lost}", advice)
        # A structured NumPy dtype has its own refusal.
        if not isinstance(tensor, np.ndarray) and getattr(getattr(tensor, "dtype", None), "fields", None):
            raise ValueProblem(f"cannot send {type_name(tensor)} without losing its fields", "send a dict of them")
        if _has_nulls(tensor):
            raise ValueProblem(f"cannot send {type_name(tensor)} without losing its nulls", "fill them, or send a list")
        return _from_protocols(tensor)
    except (ValueProblem, MemoryError):
        raise
    except Exception as error:  # Each library has its own.
        raise ValueProblem(f"cannot read {type_name(tensor)} as an array ({error})", "send a NumPy array") from None


def to_torch(array: Array) -> Any:
    """A torch tensor on the same memory, or None if torch lacks the dtype or cannot view the array."""
    import torch

    dtype = array.dtype
    target = getattr(torch, dtype.name, None) if is_number(dtype) and element_bits(dtype) >= 8 else None
    if target is None or not array.flags.writeable or any(stride < 0 for stride in array.strides):
        return None
    if dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{dtype.itemsize * 8}")).view(target)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    dtype = as_dtype(tensor.dtype)
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if dtype is not None and dtype.type.__module__ != "numpy":
        return np.asarray(tensor.view(getattr(torch, f"int{dtype.itemsize * 8}")).numpy()).view(dtype)
    return np.asarray(tensor.numpy())


def _has_nulls(column: Any) -> bool:
    """Arrow, polars and pandas would turn them into NaN, and a column's ints into floats."""
    if hasattr(getattr(column, "dtype", None), "na_value"):
        return bool(column.isna().any())
    count = getattr(column, "null_count", 0)
    if count() if callable(count) else count:
        return True
    return hasattr(getattr(column, "dtype", None), "inner") and _has_nulls(column.explode())


def _from_protocols(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        # NumPy's DLPack knows neither bfloat16 nor other devices.
        if "torch" in sys.modules and not hasattr(tensor, "__array__"):
            return _from_torch(sys.modules["torch"].from_dlpack(tensor))
        if not hasattr(tensor, "__array__"):
            raise
        return np.asarray(tensor)
