"""A result, cut down to what the page shows of it. Numbers go as text, since JavaScript would round some."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import math
from typing import Any

import numpy as np

from packcall._values import dtypes, well_known
from packcall._values.elements import Array
from packcall._values.extensions import Extension, registration_for
from packcall_server._binding import trees
from packcall_server._formats import images, tensor_files
from packcall_server._formats.codec import as_received
from packcall_server._formats.json_form import to_json
from packcall_server._formats.tensor_files import DoesNotFit

View = dict[str, Any]

_MOST_VALUES = 2000
_MOST_ITEMS = 200
_MOST_PICTURES = 32
_MOST_ELEMENTS = 100
_MOST_CHARACTERS = 100_000
_SHOWN_BYTES = 48
# The page saves what it shows from files that come with it, as far as these go.
_MOST_FILE_BYTES = 64 << 20
_MOST_JSON_ELEMENTS = 1 << 18
_THUMBNAIL_SIZE = 1024, 1024
# A grey picture that is nowhere brighter is a mask or a map of labels.
_DARK = 127
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_TABLES = ("packcall.dataframe", "packcall.table", "packcall.record_batch")


def message(key: str, value: Any) -> bytes:
    """A line with the value's view, and with all of its JSON unless that is large."""
    viewer = _Viewer()
    view = viewer.view(value)
    is_small = count_elements(value) + viewer.file_bytes // 8 <= _MOST_JSON_ELEMENTS
    text = to_json(value) if is_small else ""
    return json.dumps({key: view, "json": text if len(text) <= _MOST_FILE_BYTES else ""}).encode() + b"\n"


def count_elements(value: Any) -> int:
    """Of its tensors and tables. A row of no elements counts, since it is written."""
    return sum(map(_elements_in, trees.leaves(value)))


def _elements_in(leaf: Any) -> int:
    if hasattr(leaf, "shape") and (name := well_known.name_for(leaf)) and name.endswith("_sparse"):
        return count_elements(well_known.pack(name, leaf))
    return math.prod(itertools.takewhile(bool, leaf.shape)) if trees.is_array(leaf) or is_table(leaf) else 0


def is_table(value: Any) -> bool:
    return hasattr(value, "columns") and well_known.name_for(value) in _TABLES


class _Viewer:
    def __init__(self) -> None:
        self.file_bytes = 0
        self._values_left = _MOST_VALUES
        self._pictures_left = _MOST_PICTURES

    def view(self, value: Any) -> View:
        """It has any of `title`, `picture`, `text` (prose), `code`, and `entries`, with how many `more` there are.

        With a `suffix` it can be saved: as its `file`, or else as its picture.
        """
        self._values_left -= 1
        if value is None or isinstance(value, bool | float):
            return {"code": repr(value)}
        if isinstance(value, int):
            return {"code": to_json(value)}
        if isinstance(value, str):
            return {"text": _cut(value)} if value else {"code": '""'}
        if isinstance(value, bytes | bytearray):
            code = value[:_SHOWN_BYTES].hex(" ") + (" …" if len(value) > _SHOWN_BYTES else "")
            file = {"suffix": ".bin", "file": _base64(value)} if self._has_room(len(value)) else {}
            return {"title": f"{len(value):,} bytes", "code": code, **file}
        if isinstance(value, np.ndarray):
            return self._tensor(value)
        if images.is_image(value):
            return self._image(value)
        if (isinstance(value, dict) and not well_known.name_for(value)) or type(value) in _BRACKETS:
            return self._collection(value)
        if is_table(value):  # Its own text would round the numbers.
            title = f"{type(value).__name__}, {len(value):,} rows"
            title += f", the first {_MOST_ITEMS} shown" if len(value) > _MOST_ITEMS else ""
            return self.view(json.loads(to_json(value[:_MOST_ITEMS]))) | {"title": title}
        if isinstance(value, Extension):
            return {"title": value.name, "entries": [["value", self.view(value.value)]]}
        if registration := registration_for(value):
            return self.view(Extension(registration.name, as_received(registration.pack(value))))
        return {"title": type(value).__name__, "code": _cut(str(value))}

    def _has_room(self, size: int) -> bool:
        self.file_bytes += size
        return self.file_bytes <= _MOST_FILE_BYTES

    def _collection(self, value: Any) -> View:
        cls = dict if isinstance(value, dict) else type(value)
        if not value:
            return {"code": repr(value)}
        if cls is not dict and len(value) <= _MOST_ITEMS and all(type(item) in (bool, int, float) for item in value):
            items = ", ".join(self.view(item)["code"] for item in value) + "," * (cls is tuple and len(value) == 1)
            return {"code": items.join(_BRACKETS[cls])}
        pairs = itertools.islice(value.items() if cls is dict else enumerate(value), _MOST_ITEMS)
        wanted = itertools.takewhile(lambda _: self._values_left > 0, pairs)
        entries = [[_cut(key if isinstance(key, str) else repr(key)), self.view(item)] for key, item in wanted]
        title = {} if cls in (dict, list) else {"title": cls.__name__}
        return {**title, "entries": entries, "more": len(value) - len(entries)}

    def _tensor(self, array: Array) -> View:
        title = f"{'str' if array.dtype.kind in 'OTU' else array.dtype}{list(array.shape)}"
        if array.size > 1 and dtypes.is_number(array.dtype) and array.dtype.kind not in "bc":
            with np.errstate(all="ignore"):
                title += f", from {array.min()!s} to {array.max()!s}"
        view = {"title": title} | (_tensor_file(array) if self._has_room(array.nbytes) else {})
        pixels = array.view(np.uint8) if array.dtype.kind == "b" and array.ndim == 2 else array
        # A few small ints are more likely a matrix than a picture.
        if images.looks_like_pixels(pixels) and (array.ndim == 3 or min(array.shape) > 16):
            view |= self._picture(images.as_image(pixels), title, self._has_room(array.nbytes))
            if array.size > _MOST_ELEMENTS:
                return view
        heading = ""
        if array.ndim > 2 and array.size > _MOST_ELEMENTS:
            first = [0] * (array.ndim - 2)
            heading, array = f"at {first}:\n", array[tuple(first)]
        text = np.array2string(array, 80, separator=", ", threshold=_MOST_ELEMENTS, floatmode="unique")
        return view | {"code": heading + _cut(text)}

    def _image(self, image: Any) -> View:
        title = f"{image.mode} image, {image.width} × {image.height}"  # noqa: RUF001
        has_room = self._has_room(image.width * image.height * len(image.getbands()))
        with contextlib.suppress(DoesNotFit):
            if has_room:
                file_format, data = images.to_exact_file(image)
                saved = {"title": title, "suffix": f".{file_format}"}
                if file_format == "png" and not _needs_stretching(image):
                    return saved | {"picture": _base64(data)}
                return saved | {"file": _base64(data)} | self._picture(image, title, is_whole=True)
        return {"title": title} | self._picture(image, title, has_room)

    def _picture(self, image: Any, title: str, is_whole: bool) -> View:
        self._pictures_left -= 1
        if self._pictures_left < 0 or not (image.width and image.height):
            return {}
        if _needs_stretching(image):
            levels = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
            low, high = min(levels.min(), 0), levels.max()
            image = images.as_image(np.interp(levels, (low, max(high, low + 1e-300)), (0, 255)).astype(np.uint8))
            title += f"; white is {high:g}"
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if not is_whole:
            image.thumbnail(_THUMBNAIL_SIZE)
            title += "; scaled down, and too large to save from here"
        return {"title": title, "picture": _base64(images.to_png(image))}


def _needs_stretching(image: Any) -> bool:
    return image.mode[0] in "IF" or (image.mode == "L" and 0 < image.getextrema()[1] <= _DARK)


def _tensor_file(array: Array) -> View:
    for suffix, write in ((".npy", tensor_files.to_npy), (".safetensors", tensor_files.to_safetensors)):
        with contextlib.suppress(DoesNotFit):
            return {"suffix": suffix, "file": _base64(write(array))}
    return {}


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _cut(text: str) -> str:
    left_out = len(text) - _MOST_CHARACTERS
    return text if left_out <= 0 else f"{text[:_MOST_CHARACTERS]}… ({left_out:,} more characters)"
