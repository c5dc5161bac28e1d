"""Image files into values and back. Pillow is imported only when one is met."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._values.elements import Array
from packcall._values.problems import type_name
from packcall_server._formats.tensor_files import DoesNotFit

# Some of Pillow's other readers start programs, such as Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")
# Pillow's own pixels, and the copies that are made of them on the way to the function.
_BYTES_PER_PIXEL = 16


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return isinstance(value, getattr(module, "Image", ()))


def looks_like_pixels(value: object) -> bool:
    """Whether it is an array of rows, columns and perhaps RGB or RGBA, a byte each."""
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.size):
        return False
    return value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (1, 3, 4))


def read(data: bytes, reserve: Callable[[int], None]) -> Any:
    """The image, upright as a viewer shows it. `reserve` may refuse the memory, before it is taken."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    reserve(image.width * image.height * _BYTES_PER_PIXEL)
    return ImageOps.exif_transpose(image)


def pixels(image: Any) -> Array:
    """Colours, never indices into a palette or inks."""
    if image.mode in ("P", "PA", "CMYK", "YCbCr"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def as_image(value: Any) -> Any:
    from PIL import Image

    if looks_like_pixels(value):
        return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    if not is_image(value):
        kind = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"of type {type_name(value)}"
        raise DoesNotFit(f"the result is {kind}, and neither an image nor uint8[height, width] with 1, 3 or 4 channels")
    return value


def to_png(value: Any) -> bytes:
    image = as_image(value)
    if image.mode not in _PNG_MODES or not (image.width and image.height):
        raise DoesNotFit(f"PNG cannot hold an image of mode {image.mode} and size {image.size}")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
