"""Other libraries' tensors as NumPy arrays, and back. Nothing here copies a tensor that is in CPU memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from packcall._values.dtypes import DType, element_bits, is_foreign, named
from packcall._values.elements import Array
from packcall._values.engine import CPU, Engine
from packcall._values.losses import loss_as_array
from packcall._values.mappings import writable_if_private
from packcall._values.problems import ValueProblem, type_name

_DLPACK_CPU = (1, 0)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_sparse_torch(value: Any) -> bool:
    return is_torch(value) and value.layout is not sys.modules["torch"].strided and "sparse" in str(value.layout)


def place_if_copied(tensor: Any) -> Hashable | None:
    """What is equal for two torch tensors just if they are the same elements. None for one that NumPy can view."""
    flags = tensor.is_conj(), tensor.is_neg()
    if (tensor.is_cpu and not any(flags)) or tensor.is_nested:
        return None
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # It has no memory of its own.
        return None
    return (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), flags) if address else None


def wait_for_device(tensor: Any) -> None:
    """A torch tensor does not say which CUDA stream is still writing or reading it, so wait for them all."""
    if tensor.is_cuda:
        sys.modules["torch"].cuda.synchronize(tensor.device)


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
        if loss := loss_as_array(tensor):
            raise ValueProblem(f"cannot send {type_name(tensor)} without losing its {loss[0]}", loss[1])
        return _from_protocols(tensor)
    except (ValueProblem, MemoryError):
        raise
    except Exception as error:  # Each library has its own.
        raise ValueProblem(f"cannot read {type_name(tensor)} as an array ({error})", "send a NumPy array") from None


def to_torch(array: Array) -> Any:
    """A torch tensor on the same memory, or None if torch lacks the dtype or cannot view the array."""
    import torch

    array, dtype = writable_if_private(array), array.dtype
    target = getattr(torch, dtype.name, None) if element_bits(dtype) >= 8 else None
    if target is None or not array.flags.writeable or any(stride < 0 for stride in array.strides):
        return None
    if not is_foreign(dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{dtype.itemsize * 8}")).view(target)


def torch_if_able(array: Array) -> Any:
    tensor = to_torch(array)
    return array if tensor is None else tensor


def _from_torch(tensor: Any) -> Array:
    wait_for_device(tensor)
    foreign = _as_foreign_dtype(tensor.dtype)
    if foreign is None:
        return np.asarray(tensor.numpy(force=True))
    words = getattr(sys.modules["torch"], f"int{foreign.itemsize * 8}")
    return np.asarray(tensor.detach().resolve_neg().view(words).numpy(force=True)).view(foreign)


@functools.cache
def _as_foreign_dtype(torch_dtype: Any) -> DType | None:
    """ml_dtypes' own for it, which torch does not know of; or None if NumPy has one."""
    dtype = as_dtype(torch_dtype)
    return dtype if dtype is not None and is_foreign(dtype) else None


class _OnHost:
    """Asks a DLPack producer for a copy in CPU memory, which NumPy does only from 2.1 on, and only if it is told to."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(self, **options: Any) -> Any:
        return self._producer.__dlpack__(max_version=options.get("max_version"), dl_device=_DLPACK_CPU, copy=True)


def _from_protocols(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    errors = []
    for read in _readers(tensor):
        try:
            return read(tensor)
        except MemoryError:
            raise
        except Exception as error:  # Each library has its own.
            errors.append(error)
    raise errors[0]


def _readers(tensor: Any) -> Iterator[Callable[[Any], Array]]:
    """NumPy's DLPack knows neither bfloat16 nor other devices."""
    yield np.from_dlpack
    yield lambda tensor: np.from_dlpack(_OnHost(tensor))
    if hasattr(tensor, "__array__"):
        yield np.asarray
    if torch := sys.modules.get("torch"):
        yield lambda tensor: _from_torch(torch.from_dlpack(tensor))
        yield lambda tensor: _from_torch(torch.from_dlpack(_OnHost(tensor)))


def tell_autograd(tensor: Any) -> None:
    """So that a backward pass which needs the old values fails, as after any other change in place."""
    if is_torch(tensor) and not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
