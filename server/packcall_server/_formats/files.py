"""A file, uploaded or named on the command line, into the value that its parameter asks for."""

from __future__ import annotations

import math
import os
from typing import IO, Any

import numpy as np

from packcall._errors import BadArgument, PackcallError
from packcall._values.decode import Importer, past_limit
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem
from packcall_server._formats import images, json_values, tensor_files
from packcall_server._formats.expected import Expected

JSON = "application/json"
NPY = "application/x-npy"
NPZ = "application/x-npz"
SAFETENSORS = "application/x-safetensors"
IMAGE = "image/*"

BY_SUFFIX = {
    ".npy": NPY,
    ".npz": NPZ,
    ".safetensors": SAFETENSORS,
    ".json": JSON,
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"), IMAGE),
}
_TITLES = {NPY: "a NumPy array", NPZ: "a NumPy archive", SAFETENSORS: "safetensors"}
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_ENTRY_MAGIC = b"PK\x01\x02"
# What the Python objects take that are made of each.
_BYTES_PER_STRING, _BYTES_PER_TENSOR, _BYTES_PER_HEADER_BYTE = 256, 1024, 24


def format_of(filename: str, media_type: str = "") -> str | None:
    """The name counts first, since curl and browsers call most files application/octet-stream."""
    by_type = media_type if media_type in BY_SUFFIX.values() else IMAGE if media_type.startswith("image/") else None
    return BY_SUFFIX.get(os.path.splitext(filename)[1].lower(), by_type)


def read(file: IO[bytes], file_format: str | None, expected: Expected, importer: Importer) -> Any:
    """One file for a list is its only item, unless it is JSON."""
    if (item := expected.item) is not None and file_format != JSON:
        return [read(file, file_format, item, importer)]
    wanted = expected.kinds
    if file_format is None:
        file_format = NPY if file.read(len(_NPY_MAGIC)) == _NPY_MAGIC else None
        file.seek(0)
    is_image = file_format == IMAGE or (file_format is None and "image" in wanted and "bytes" not in wanted)
    if "bytes" in wanted and not (file_format and "tensor" in wanted) and not (is_image and "image" in wanted):
        return file.read()
    if wanted == {"str"} or (file_format is None and "str" in wanted):
        return _text(file.read(), importer)
    if is_image:
        image = images.read(file.read(), importer.reserve)
        return images.pixels(image) if "tensor" in wanted and "image" not in wanted else image
    if file_format == JSON:
        return json_values.parse(file.read(), "the file", expected, importer)
    if file_format is not None:
        tensors = _tensors(file, file_format, importer)
        stands_for_one = "tensor" in wanted and "dict" not in wanted and type(tensors) is dict and len(tensors) == 1
        return next(iter(tensors.values())) if stands_for_one else tensors
    if "any" not in wanted:
        raise ValueProblem("a file of no known format", f"name it {', '.join(BY_SUFFIX)}", BadArgument)
    return file.read()


def _text(data: bytes, importer: Importer) -> str:
    importer.reserve(len(data) * (2 if data.isascii() else 8))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueProblem(f"cannot read the file as UTF-8 text (byte {error.start})", "", BadArgument) from None


def _tensors(file: IO[bytes], file_format: str, importer: Importer) -> Any:
    try:
        if file_format == NPY:
            return _counted(tensor_files.read_npy(file), importer)
        if file_format == NPZ:
            return _read_npz(file, importer)
        data = file.read()
        header_size = int.from_bytes(data[:8], "little")
        importer.reserve(_BYTES_PER_HEADER_BYTE * header_size if header_size < len(data) else 0)
        return tensor_files.read_safetensors(data)
    except (PackcallError, ValueProblem):
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise ValueProblem(f"cannot read the file as {_TITLES[file_format]} ({error})", "", BadArgument) from None


def _read_npz(file: IO[bytes], importer: Importer) -> dict[str, Array]:
    entries = sum(piece.count(_ZIP_ENTRY_MAGIC) for piece in iter(lambda: file.read(1 << 20), b""))
    importer.reserve(_BYTES_PER_TENSOR * entries)
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        members = archive.zip.infolist()  # type: ignore[union-attr]
        importer.reserve(2 * sum(each.file_size for each in members))
        return {
            each.filename.removesuffix(".npy"): _counted(tensor_files.read_npy(archive.zip.open(each)), importer)  # type: ignore[union-attr]
            for each in members
        }


def _counted(array: Array, importer: Importer) -> Array:
    """Its strings become Python objects on their way to the function, even those that take no room in the file."""
    if (count := array.size * _strings_in(array.dtype)) > (most := importer.limits.max_values):
        raise past_limit("values", "--max-values", most)
    importer.reserve(count * _BYTES_PER_STRING)
    return array


def _strings_in(dtype: np.dtype[Any]) -> int:
    if dtype.names:
        return sum(_strings_in(dtype[name]) for name in dtype.names)
    if dtype.subdtype:
        return math.prod(dtype.shape) * _strings_in(dtype.base)
    return int(dtype.kind in "USV")
