"""Tensors as .npy and safetensors, for files and for HTTP bodies. A writer refuses what its format would damage."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import safetensors.numpy

from packcall._values import dtypes
from packcall._values.elements import Array
from packcall._values.problems import type_name

# Where a header keeps its metadata, and where that is kept in a state_dict's `_metadata`.
HEADER_KEY = "__metadata__"


class DoesNotFit(Exception):
    """The format cannot hold the value."""


def read_npy(file: IO[bytes]) -> Array:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype.kind == "V" and not array.dtype.names:
        raise ValueError("NumPy saved it as nameless bytes, as it does bfloat16 and float8; use .safetensors for those")
    return array


def write_npy(value: Any, file: IO[bytes]) -> None:
    np.save(file, _for_numpy(one_tensor(value)), allow_pickle=False)


def to_npy(value: Any) -> bytes:
    write_npy(value, file := io.BytesIO())
    return file.getvalue()


def to_safetensors(value: Any) -> bytes:
    try:
        return safetensors.numpy.save(for_safetensors(value))
    except safetensors.SafetensorError as error:
        raise DoesNotFit(error) from None


def read_safetensors(data: bytes) -> dict[str, Array]:
    tensors = {}
    for name, entry in sorted(safetensors.deserialize(data)):  # type: ignore[no-untyped-call]
        if entry["dtype"] not in dtypes.FROM_SAFETENSORS:
            raise ValueError(f"the dtype {entry['dtype']} of {name!r} is not supported")
        dtype = dtypes.named(dtypes.FROM_SAFETENSORS[entry["dtype"]])
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return tensors


def for_safetensors(value: Any) -> dict[str, Array]:
    """What to give to safetensors' own writers."""
    tensors = named_tensors(value)
    for name, tensor in tensors.items():
        if tensor.dtype.name not in dtypes.FROM_SAFETENSORS.values() or name == HEADER_KEY:
            raise DoesNotFit(f"safetensors cannot hold {name!r}, of dtype {tensor.dtype}")
    return {name: np.asarray(each, order="C") for name, each in tensors.items()}


def header_of(value: Any) -> dict[str, str] | None:
    """The metadata of the safetensors file that a checkpoint was read from."""
    header: dict[str, str] | None = getattr(value, "_metadata", {}).get(HEADER_KEY) if isinstance(value, dict) else None
    return header


def one_tensor(value: Any) -> Array:
    """The value as a tensor. A dict of one entry, as a model with one output returns, stands for that entry."""
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    return _as_tensor(value, "the result")


def named_tensors(value: Any) -> dict[str, Array]:
    if isinstance(value, list | tuple) and any(isinstance(item, np.ndarray) for item in value):
        value = {str(index): item for index, item in enumerate(value)}
    elif not isinstance(value, dict):
        value = {"result": value}
    for name in value:
        if not (isinstance(name, str) and name.isprintable()):
            raise DoesNotFit(f"the key {name!r} cannot name a tensor")
    return {name: _as_tensor(item, repr(name)) for name, item in value.items()}


def _as_tensor(value: Any, where: str) -> Array:
    if isinstance(value, np.ndarray):
        return value
    leaves = list(_leaves(value))
    kinds = {leaf.dtype if isinstance(leaf, np.ndarray) else type(leaf) for leaf in leaves}
    is_uniform = len(kinds) <= 1 or kinds == {int, float}
    if not (is_uniform and all(isinstance(leaf, np.ndarray | int | float | complex | str) for leaf in leaves)):
        raise DoesNotFit(f"{where} is of type {type_name(value)}, and is not a tensor")
    try:
        tensor = np.array(value, object if kinds == {str} else None)
    except ValueError:
        raise DoesNotFit(f"{where} has rows of different shapes") from None
    if tensor.dtype.kind == "f" and any(isinstance(leaf, int) and float(leaf) != leaf for leaf in leaves):
        raise DoesNotFit(f"no one dtype holds all the numbers of {where}")
    return tensor


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _for_numpy(tensor: Array) -> Array:
    """NumPy would pickle strings of varying length, and write ml_dtypes' numbers as nameless bytes."""
    if tensor.dtype.kind in "OT":
        items = tensor.reshape(-1).tolist()
        if all(isinstance(item, str | bytes) for item in items):
            fixed = np.array(items or np.empty(0, str))
            if fixed.tolist() == items:
                return fixed.reshape(tensor.shape)
        raise DoesNotFit("NumPy files cannot hold ragged rows, or strings that end in NUL")
    if tensor.dtype.type.__module__ != "numpy":
        raise DoesNotFit(f"NumPy files cannot hold {tensor.dtype}")
    return tensor
