"""PIL images, as their pixels, and camera frames, as JPEG."""

from __future__ import annotations

import io
import numbers
from typing import Any

import numpy as np
from PIL import Image, ImageMode, JpegImagePlugin

from packcall._values import buffers
from packcall._values.elements import Array
from packcall._values.jpeg import Jpeg
from packcall._values.problems import ValueProblem, quoted
from packcall._values.well_known.parts import NONE, Reserve, entries, raw_bytes

# Pillow keeps four bytes for a pixel of several bands, and a pointer for each row.
_PIXEL_BYTES, _ROW_BYTES = 4, 8
# Pillow's copy, the array, and a progressive JPEG's coefficients.
_JPEG_BYTES_PER_SAMPLE = 5
_STRIP_BYTES = 1 << 20
# An image of one of these that is made from a buffer shares its memory.
_SHARED_MODES = ("L", "P", "RGBA", "CMYK", "I;16")


def pack_image(image: Image.Image) -> dict[str, Any]:
    # An MPO is a phone's JPEG, whose other frames are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        advice = "send image.copy() for the current one, or a list of such copies"
        raise ValueProblem("cannot send an image of several pages or frames", advice)
    image.load()
    packed = {"mode": image.mode, "pixels": _pixels(image)}
    if image.mode in ("P", "PA") and image.palette is not None:
        mode = image.palette.mode
        packed["palette"] = np.array(image.getpalette(mode), np.uint8).reshape(-1, len(mode))
    info = {key: _plain(item) for key, item in image.info.items() if isinstance(key, str)}
    if info := {key: item for key, item in info.items() if item is not None}:
        packed["info"] = info
    return packed


def unpack_image(packed: Any, reserve: Reserve) -> Image.Image:
    mode, pixels, palette, info = entries(
        packed, mode=str, pixels=np.ndarray, palette=(np.ndarray, NONE), info=(dict, NONE)
    )
    if mode not in Image.MODES:
        raise ValueError(f"{quoted(mode)} is not a mode")
    dtype, bands = _layout(mode)
    if pixels.dtype != dtype.newbyteorder("=") or pixels.ndim < 2 or pixels.shape[2:] != bands:
        raise ValueError(f"{pixels.dtype}{list(pixels.shape)} are not pixels of the mode {mode}")
    height, width = pixels.shape[:2]
    reserve(height * (width * (_PIXEL_BYTES if bands else dtype.itemsize) + _ROW_BYTES))
    image = Image.new(mode, (width, height), None)
    if pixels.size:
        data = pixels.astype(dtype, copy=False).reshape(-1).view(np.uint8).data
        image.frombytes(data, "raw", "1;8" if mode == "1" else mode)
    if palette is not None:
        if mode not in ("P", "PA") or palette.dtype != np.uint8 or palette.shape[1:] not in ((3,), (4,)):
            raise ValueError(f"{palette.dtype}{list(palette.shape)} is not a palette of the mode {mode}")
        image.putpalette(palette.tobytes(), "RGBA"[: palette.shape[1]])
    image.info = info or {}
    return image


def pack_jpeg(value: Jpeg) -> bytes:
    return value.data


def unpack_jpeg(packed: Any, reserve: Reserve) -> Array:
    # Image.open would try every other format too, and has a limit of its own.
    with JpegImagePlugin.JpegImageFile(io.BytesIO(raw_bytes(packed).data)) as image:
        if image.mode not in ("L", "RGB"):
            raise ValueError(f"it is {image.mode}, not grey or RGB")
        reserve(image.width * image.height * len(image.mode) * _JPEG_BYTES_PER_SAMPLE)
        image.load()
        return _pixels(image)


def _layout(mode: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """A sample's dtype, and the dimensions after the height and the width."""
    descriptor = ImageMode.getmode(mode)
    return np.dtype(descriptor.typestr), (len(descriptor.bands),) if len(descriptor.bands) > 1 else ()


def _pixels(image: Image.Image) -> Array:
    dtype, bands = _layout(image.mode)
    width, height = image.size
    row_bytes = width * dtype.itemsize * (bands[0] if bands else 1)
    pixels: Array = np.ndarray((height, width, *bands), dtype, buffers.allocate(height * row_bytes))
    if image.mode in _SHARED_MODES and pixels.size:
        target = Image.frombuffer(image.mode, image.size, pixels.data, "raw", image.mode, 0, 1)  # type: ignore[arg-type]
        target.readonly = 0
        target.paste(image)
        return pixels
    # By strips, since Pillow would make two whole copies on the way.
    step = _STRIP_BYTES // (row_bytes or 1) + 1
    for top in range(0, height if width else 0, step):
        pixels[top : top + step] = image if step >= height else image.crop((0, top, width, min(top + step, height)))
    return pixels


def _plain(item: Any) -> Any:
    """An entry of `info` as text, bytes, a number or a tuple of them. None for a reader's own objects."""
    if isinstance(item, tuple):
        plain = tuple(map(_plain, item))
        return None if None in plain else plain
    if isinstance(item, str | bytes | int):
        return item
    return float(item) if isinstance(item, numbers.Real) else None
