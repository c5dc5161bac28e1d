"""An uploaded file into the value that its parameter asks for."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Collection
from typing import Any

from packcall._errors import BadArgument, PackcallError
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem
from packcall_server._formats import images, tensor_files
from packcall_server._http.replies import JSON, NPY, SAFETENSORS

IMAGE = "image/*"

_BY_SUFFIX = {
    ".npy": NPY,
    ".safetensors": SAFETENSORS,
    ".json": JSON,
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"), IMAGE),
}


def format_of(filename: str, media_type: str, data: bytes) -> str | None:
    """The name counts first, since curl and browsers call most files application/octet-stream."""
    if by_name := _BY_SUFFIX.get(os.path.splitext(filename)[1].lower()):
        return by_name
    if media_type in (NPY, SAFETENSORS, JSON):
        return media_type
    return IMAGE if media_type.startswith("image/") else NPY if data.startswith(b"\x93NUMPY") else None


def read(data: bytes, file_format: str | None, wanted: Collection[str], importer: Importer) -> Any:
    """`wanted` has the kinds of value that the annotation allows, and is empty if it allows any."""
    wants_tensor = "tensor" in wanted
    if file_format == NPY and (wants_tensor or "bytes" not in wanted):
        return _guarded("a NumPy array", lambda: tensor_files.read_npy(io.BytesIO(data)))
    if file_format == SAFETENSORS and (wants_tensor or "bytes" not in wanted):
        tensors = _guarded("safetensors", lambda: tensor_files.read_safetensors(data))
        return next(iter(tensors.values())) if wants_tensor and len(tensors) == 1 else tensors
    if file_format == IMAGE and wants_tensor and "image" not in wanted:
        return images.pixels(read_image(data, importer))
    if "bytes" in wanted and not (file_format == IMAGE and "image" in wanted):
        return data
    if file_format == IMAGE or "image" in wanted:
        return read_image(data, importer)
    if "string" in wanted:
        return _guarded("UTF-8 text", lambda: data.decode("utf-8-sig"))
    if wanted:
        raise ValueProblem("a file of no known format", f"name it {', '.join(_BY_SUFFIX)}", BadArgument)
    return data


def read_image(data: bytes, importer: Importer) -> Any:
    return _guarded("an image", lambda: images.read(data, importer.reserve))


def _guarded(title: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except PackcallError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise ValueProblem(f"cannot read the file as {title} ({error})", error_class=BadArgument) from None
