"""The file formats that `--out` writes. A writer refuses what its format would damage."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from google.protobuf.message import DecodeError

from packcall._values.elements import Array
from packcall_server._cli import rendering
from packcall_server._formats import images, tensor_files
from packcall_server._formats.tensor_files import DoesNotFit


def _write_npy(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        tensor_files.write_npy(value, file)


def _write_npz(value: Any, path: Path) -> None:
    # np.savez takes the names as keywords, so it cannot write one called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensor_files.named_tensors(value).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                tensor_files.write_npy(tensor, member)


def _write_safetensors(value: Any, path: Path) -> None:
    try:
        safetensors.numpy.save_file(tensor_files.for_safetensors(value), path, tensor_files.header_of(value))
    except safetensors.SafetensorError as error:
        raise DoesNotFit(error) from None


def read_pb(path: Path) -> Array:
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

    tensor = tensor_files.one_tensor(value)
    name = next(iter(value)) if isinstance(value, dict) else ""
    try:
        first, *others = to_segments(tensor, name=str(name))
    except (TypeError, ValueError) as error:
        raise DoesNotFit(error) from None
    if others:
        raise DoesNotFit("one TensorProto holds less than 2 GiB")
    path.write_bytes(first.SerializeToString())


def _write_png(value: Any, path: Path) -> None:
    path.write_bytes(images.to_png(value))


def _write_json(value: Any, path: Path) -> None:
    path.write_text(rendering.to_json(value) + "\n")


# In the order in which a result that does not fit its file is offered to the others.
WRITERS: dict[str, Callable[[Any, Path], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
    ".pb": _write_pb,
    ".png": _write_png,
    ".json": _write_json,
}
# The modules that those need which come with an extra.
NEEDS = {".pb": "packcall.onnx", ".png": "PIL"}
