"""Camera frames that travel compressed."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from packcall._errors import UnsupportedValue
from packcall._values import interop
from packcall._values.problems import ValueProblem, type_name

_LONGEST_SIDE = 65500


class Jpeg:
    """An image that travels as JPEG, which is lossy, and arrives as a uint8 array. It needs Pillow.

    `array` is uint8, of the shape (height, width, 3) for RGB or (height, width) for grey. `quality` is from 1 to 100.
    It is compressed here and now, so the camera may reuse its buffer.
    """

    __slots__ = ("_shape", "data")

    def __init__(self, array: Any, quality: int = 90) -> None:
        if isinstance(quality, bool) or not isinstance(quality, int | np.integer) or not 1 <= quality <= 100:
            raise ValueError(f"quality is an int from 1 to 100, not {quality!r}")
        if not (interop.is_tensor(array) or getattr(array, "mode", None) in ("L", "RGB")):
            raise TypeError(f"Jpeg takes an array, or a PIL image of the mode RGB or L, not {type_name(array)}")
        try:
            pixels = interop.to_numpy(array)
        except ValueProblem as problem:
            raise UnsupportedValue(problem.describe("array")) from None
        is_image = pixels.dtype == np.uint8 and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
        if not is_image or not all(0 < side <= _LONGEST_SIDE for side in pixels.shape):
            raise ValueError(
                f"Jpeg takes uint8 of the shape (height, width, 3) or (height, width), with sides from 1 to "
                f"{_LONGEST_SIDE}, not {pixels.dtype}{list(pixels.shape)}"
            )
        try:
            from PIL import Image
        except ImportError:
            raise ImportError("packcall.Jpeg needs Pillow: pip install pillow") from None
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=int(quality))
        self.data = file.getvalue()
        self._shape = pixels.shape

    def __repr__(self) -> str:
        return f"<Jpeg of uint8{list(self._shape)} in {len(self.data)} bytes>"
