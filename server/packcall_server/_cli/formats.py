"""The file formats of `packcall call`. A writer refuses what its format would damage."""

from __future__ import annotations

import importlib
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from google.protobuf.message import DecodeError

from packcall._values import dtypes
from packcall._values.elements import Array
from packcall._values.problems import type_name
from packcall_server._cli import rendering

# safetensors writes all of these from NumPy, but its own NumPy reader lacks the float8s.
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class DoesNotFit(Exception):
    """The format cannot hold the value."""


@dataclass(frozen=True)
class Format:
    title: str
    read: Callable[[Path], Any]
    write: Callable[[Any, Path], None]
    needs: str = ""

    def check_installed(self) -> None:
        if self.needs:
            importlib.import_module(self.needs)


def _read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        return _with_a_dtype(np.lib.format.read_array(file, allow_pickle=False))


def _with_a_dtype(array: Array) -> Array:
    if array.dtype.kind == "V" and not array.dtype.names:
        raise ValueError("NumPy saved it as nameless bytes, as it does bfloat16 and float8; use .safetensors for those")
    return array


def _write_npy(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, _for_numpy(_one_tensor(value)), allow_pickle=False)


def _read_npz(path: Path) -> dict[str, Array]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return {name: _with_a_dtype(np.asarray(array)) for name, array in archive.items()}


def _write_npz(value: Any, path: Path) -> None:
    # np.savez takes the names as keywords, so it cannot write one called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in _named_tensors(value).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _for_numpy(tensor), allow_pickle=False)


def _read_safetensors(path: Path) -> dict[str, Array]:
    tensors = {}
    for name, entry in sorted(safetensors.deserialize(path.read_bytes())):  # type: ignore[no-untyped-call]
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"the dtype {entry['dtype']} of {name!r} is not supported")
        dtype = dtypes.named(_SAFETENSORS_DTYPES[entry["dtype"]])
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return tensors


def _write_safetensors(value: Any, path: Path) -> None:
    tensors = _named_tensors(value)
    for name, tensor in tensors.items():
        if tensor.dtype.name not in _SAFETENSORS_DTYPES.values() or name == "__metadata__":
            raise DoesNotFit(f"safetensors cannot hold {name!r}, of dtype {tensor.dtype}")
    try:
        safetensors.numpy.save_file({name: np.asarray(each, order="C") for name, each in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise DoesNotFit(error) from None


def _read_pb(path: Path) -> Array:
    from packcall.onnx import from_segments

    import onnx  # isort: skip

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
    except DecodeError:
        raise ValueError("it is damaged, or holds something else") from None
    if onnx.external_data_helper.uses_external_data(tensor):
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        tensor.ClearField("data_location")
    return from_segments([tensor])


def _write_pb(value: Any, path: Path) -> None:
    from packcall.onnx import to_segments

    tensor = _one_tensor(value)
    name = next(iter(value)) if isinstance(value, dict) else ""
    try:
        first, *others = to_segments(tensor, name=str(name))
    except (TypeError, ValueError) as error:
        raise DoesNotFit(error) from None
    if others:
        raise DoesNotFit("one TensorProto holds less than 2 GiB")
    path.write_bytes(first.SerializeToString())


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _write_json(value: Any, path: Path) -> None:
    path.write_text(rendering.to_json(value) + "\n")


def _one_tensor(value: Any) -> Array:
    """The value as a tensor. A dict of one entry, as a model with one output returns, stands for that entry."""
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    return _as_tensor(value, "the result")


def _named_tensors(value: Any) -> dict[str, Array]:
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


# In the order in which a result that does not fit its file is offered to the others.
FORMATS = {
    ".npy": Format("a NumPy array", _read_npy, _write_npy),
    ".npz": Format("a NumPy archive", _read_npz, _write_npz),
    ".safetensors": Format("safetensors", _read_safetensors, _write_safetensors),
    ".pb": Format("an ONNX TensorProto", _read_pb, _write_pb, needs="packcall.onnx"),
    ".json": Format("JSON", _read_json, _write_json),
}
