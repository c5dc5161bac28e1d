"""A result, cut down to what the page shows of it. Numbers go as text, since JavaScript would round some."""

from __future__ import annotations

import base64
import io
import itertools
from typing import Any

import numpy as np

from packcall._values import dtypes
from packcall._values.elements import Array
from packcall._values.extensions import Extension, registration_for
from packcall_server._formats import images
from packcall_server._formats.codec import as_received
from packcall_server._formats.json_form import to_json

View = dict[str, Any]

_MOST_VALUES = 2000
_MOST_ITEMS = 200
_MOST_PICTURES = 32
_MOST_ELEMENTS = 100
_MOST_CHARACTERS = 100_000
_PICTURE_SIZE = 1024, 1024
_SHOWN_BYTES = 48


def of(value: Any) -> View:
    return _Viewer().view(value)


class _Viewer:
    def __init__(self) -> None:
        self._values_left = _MOST_VALUES
        self._pictures_left = _MOST_PICTURES

    def view(self, value: Any) -> View:
        """It has any of `title`, `picture`, `text` (prose), `code`, and `entries`, with how many `more` there are."""
        self._values_left -= 1
        if value is None or isinstance(value, bool | float):
            return {"code": repr(value)}
        if isinstance(value, int):
            return {"code": to_json(value)}
        if isinstance(value, str):
            return {"text": _cut(value)} if value else {"code": '""'}
        if isinstance(value, bytes | bytearray):
            dots = " …" if len(value) > _SHOWN_BYTES else ""
            return {"title": f"{len(value):,} bytes", "code": value[:_SHOWN_BYTES].hex(" ") + dots}
        if isinstance(value, np.ndarray):
            return self._tensor(value)
        if images.is_image(value):
            return {"title": f"{value.mode} image, {value.width} × {value.height}", **self._picture(value)}  # noqa: RUF001
        if type(value) in (dict, list, tuple, set, frozenset):
            return self._collection(value)
        if isinstance(value, Extension):
            return {"title": value.name, "entries": [["value", self.view(value.value)]]}
        if registration := registration_for(value):
            return self.view(Extension(registration.name, as_received(registration.pack(value))))
        return {"title": type(value).__name__, "code": _cut(str(value))}

    def _collection(self, value: Any) -> View:
        is_dict = isinstance(value, dict)
        if not value:
            return {"code": repr(value)}
        if not is_dict and len(value) <= _MOST_ITEMS and all(type(item) in (bool, int, float) for item in value):
            return {"code": "[" + ", ".join(self.view(item)["code"] for item in value) + "]"}
        pairs = itertools.islice(value.items() if is_dict else enumerate(value), _MOST_ITEMS)
        wanted = itertools.takewhile(lambda _: self._values_left > 0, pairs)
        entries = [[_cut(key if isinstance(key, str) else repr(key)), self.view(item)] for key, item in wanted]
        return {"entries": entries, "more": len(value) - len(entries)}

    def _tensor(self, array: Array) -> View:
        title = f"{'str' if array.dtype.kind in 'OTU' else array.dtype}{list(array.shape)}"
        if array.size > 1 and dtypes.is_number(array.dtype) and array.dtype.kind not in "bc":
            with np.errstate(all="ignore"):
                title += f", from {array.min()!s} to {array.max()!s}"
        view = {"title": title}
        # A few small ints are more likely a matrix than a picture.
        if images.looks_like_pixels(array) and (array.ndim == 3 or min(array.shape) > 16):
            view |= self._picture(array)
            if array.size > _MOST_ELEMENTS:
                return view
        heading = ""
        if array.ndim > 2 and array.size > _MOST_ELEMENTS:
            first = [0] * (array.ndim - 2)
            heading, array = f"at {first}:\n", array[tuple(first)]
        return view | {"code": heading + _cut(np.array2string(array, 80, 5, separator=", ", threshold=_MOST_ELEMENTS))}

    def _picture(self, value: Any) -> View:
        self._pictures_left -= 1
        image = images.as_image(value)
        if self._pictures_left < 0 or not (image.width and image.height):
            return {}
        if image.mode in ("I", "F") or image.mode.startswith("I;"):
            levels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
            image = images.as_image(np.interp(levels, (levels.min(), levels.max()), (0, 255)).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail(_PICTURE_SIZE)
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1)
        return {"picture": base64.b64encode(file.getvalue()).decode()}


def _cut(text: str) -> str:
    left_out = len(text) - _MOST_CHARACTERS
    return text if left_out <= 0 else f"{text[:_MOST_CHARACTERS]}… ({left_out:,} more characters)"
