"""Image files into values and back. Pillow is imported only when one is met."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._errors import BadArgument, PackcallError
from packcall._values.elements import Array
from packcall._values.problems import ValueProblem, type_name
from packcall_server._formats.tensor_files import DoesNotFit

# Some of Pillow's other readers start programs, such as Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")
_TIFF_MODES = ("I", "F", "CMYK", "LAB")
# Pillow's own pixels, and the copies that are made of them on the way to the function.
_BYTES_PER_PIXEL = 16
_PNG_BIT_DEPTH_AT = 24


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
    try:
        return _read(data, reserve)
    except PackcallError:
        raise
    except Exception as error:  # Pillow has many for a damaged file.
        raise ValueProblem(f"cannot read the file as an image ({error})", error_class=BadArgument) from None


def _read(data: bytes, reserve: Callable[[int], None]) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    # An MPO is a phone's JPEG, whose other frames are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError("it has several pages or frames; send each as a file, or annotate the parameter as bytes")
    reserve(image.width * image.height * _BYTES_PER_PIXEL)
    if loss := _loss_in_reading(image, data):
        raise ValueError(f"Pillow would change its {loss}; send it as .npy, or annotate the parameter as bytes")
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _loss_in_reading(image: Any, data: bytes) -> str:
    from PIL import ExifTags, ImageMode

    mode = ImageMode.getmode(image.mode)
    dtype, bits = np.dtype(mode.typestr), data[_PNG_BIT_DEPTH_AT] if image.format == "PNG" else 1
    if image.format == "TIFF":
        tags, names = image.tag_v2, ExifTags.Base
        bits, is_signed = max(tags.get(names.BitsPerSample, [1])), 2 in tags.get(names.SampleFormat, [])
        if (count := tags.get(names.SamplesPerPixel, 1)) > len(mode.bands):
            return f"{count} channels to {len(mode.bands)}"
        if bits == 8 * dtype.itemsize and dtype.kind == ("u" if is_signed else "i"):
            return f"{'' if is_signed else 'un'}signed samples to {dtype}"
    return f"{bits}-bit samples to {dtype}" if bits > 8 * dtype.itemsize else ""


def pixels(image: Any) -> Array:
    """As a viewer shows them: upright, and colours, never indices into a palette or inks."""
    from PIL import ExifTags, ImageOps

    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB"):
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
    return _to_file(as_image(value), "PNG", _PNG_MODES, compress_level=1)


def to_exact_file(value: Any) -> tuple[str, bytes]:
    """The format, in lower case, and the bytes. It is PNG if that holds the image."""
    image = as_image(value)
    return ("png", to_png(image)) if image.mode in _PNG_MODES else ("tiff", _to_file(image, "TIFF", _TIFF_MODES))


def _to_file(image: Any, file_format: str, modes: tuple[str, ...], **options: Any) -> bytes:
    if image.mode not in modes or not (image.width and image.height):
        raise DoesNotFit(f"{file_format} cannot hold an image of mode {image.mode} and size {image.size}")
    file = io.BytesIO()
    image.save(file, file_format, exif=image.info.get("exif", b""), **options)  # EXIF says which side is up.
    return file.getvalue()
