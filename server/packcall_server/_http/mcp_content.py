"""A result as a model can read it: JSON of a bounded length, and its pictures beside it."""

from __future__ import annotations

import base64
import contextlib
import io
import itertools
import json
import math
from typing import Any

import numpy as np
from mcp import types
from PIL import Image

from packcall_server._formats import images
from packcall_server._formats.json_form import to_json
from packcall_server._http import views

MOST_CHARACTERS = 40_000
MOST_PICTURES = 8
# Models scale a larger picture down themselves.
_LONGEST_SIDE = 1568
# For all pictures. The SDK's client refuses an event of over 1 MiB.
_PICTURE_BYTES = 500_000
# Pixels that are this few may be a table, so they are given as numbers.
_FEW_PIXELS = 1024
# A text may keep this many characters for each item that a list may.
_CHARACTERS_PER_ITEM = 16
_LONGEST_KEY = 10_000
_MOST_WRITTEN = 1 << 18


class _TooLong(Exception): ...


class Excerpt:
    """The JSON of a received value. If that is too long, each long part of it keeps only its beginning."""

    def __init__(self, value: Any, room: int = MOST_CHARACTERS) -> None:
        self._most_items = room
        # By id, each long value of another kind, such as a table, and its JSON as lists and dicts.
        self._as_plain: dict[int, tuple[Any, Any]] = {}
        while True:
            self.pictures: list[Any] = []
            self.is_cut, self._values_left = False, room
            with contextlib.suppress(_TooLong):
                self.text = _readable(to_json(self._shortened(value)))
                if len(self.text) <= room:
                    return
            self._most_items = self._most_items * 2 // 3

    def _shortened(self, value: Any) -> Any:
        most = self._most_items
        self._count(1)
        if (picture := _picture(value)) is not None and len(self.pictures) < MOST_PICTURES:
            self.pictures.append(picture)
            if images.is_image(value) or value.size > _FEW_PIXELS:
                return {"image": len(self.pictures), "width": picture.width, "height": picture.height}
        elif images.is_image(value):
            return self._left_out(f"an image of {value.width} by {value.height}")
        if isinstance(value, np.ndarray) and value.ndim:
            if math.prod(size or 1 for size in value.shape) > most:
                first = self._shortened(value.flat[: min(most, value.size)]) if most and value.size else []
                rest = self._left_out(f"{value.size - min(most, value.size)} more elements")
                return {"dtype": value.dtype, "shape": value.shape, "first": first, "rest": rest}
            if value.dtype.kind in "biuf":
                self._count(value.size)
                return value
        elif hasattr(value, "shape") and (count := views.count_elements(value)) > _MOST_WRITTEN:
            # A table or a sparse tensor, whose whole JSON would take ten times its memory.
            rows = most // value.shape[1] if views.is_table(value) else 0
            first = self._shortened(json.loads(to_json(value[:rows]))) if rows else []
            rest = self._left_out(f"{len(value) - rows} more rows" if rows else f"{count} elements")
            return {"shape": tuple(value.shape), "first": first, "rest": rest}
        if isinstance(value, list | tuple | set | frozenset) and (len(value) > most or isinstance(value, list | tuple)):
            items = [self._shortened(item) for item in itertools.islice(value, most)]
            return [*items, self._left_out(f"{len(value) - most} more items")] if len(value) > most else items
        if isinstance(value, dict):
            entries = {
                self._shortened_leaf(key, _LONGEST_KEY) if isinstance(key, str) else key: self._shortened(item)
                for key, item in itertools.islice(value.items(), most)
            }
            return entries | {"...": self._left_out(f"{len(value) - most} more keys")} if len(value) > most else entries
        return self._shortened_leaf(value, most * _CHARACTERS_PER_ITEM)

    def _shortened_leaf(self, value: Any, most: int) -> Any:
        if isinstance(value, bytes | bytearray) and len(value) > most:
            return self._left_out(f"{len(value)} bytes")
        if id(value) in self._as_plain:
            return self._shortened(self._as_plain[id(value)][1])
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
            return value
        text = value if isinstance(value, str) else to_json(value)
        if len(text) <= max(most, 80):
            return value
        if isinstance(value, str | int):
            return text[:most] + self._left_out(f"{len(text) - most} more characters")
        self._as_plain[id(value)] = value, json.loads(text)
        return self._shortened_leaf(value, most)

    def _count(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise _TooLong

    def _left_out(self, what: str) -> str:
        self.is_cut = True
        return f"[cut: {what}]"


def result_of(value: Any, was_stopped: bool = False) -> types.CallToolResult:
    excerpt = Excerpt(value)
    content: list[types.ContentBlock] = [types.TextContent(text=excerpt.text)]
    content += [_image_content(each, _PICTURE_BYTES // len(excerpt.pictures)) for each in excerpt.pictures]
    if excerpt.is_cut or was_stopped:
        how = "The generator was stopped, and may have more items" if was_stopped else "Each place says [cut: ...]"
        content.append(types.TextContent(text=f"The result was cut, as it is too large to read. {how}."))
    return types.CallToolResult(content=content)


def _readable(text: str) -> str:
    """A model reads letters far better than their escapes."""
    with contextlib.suppress(ValueError):  # An int of more digits than Python reads.
        if "\\u" in text:
            return json.dumps(json.loads(text), ensure_ascii=False).encode(errors="backslashreplace").decode()
    return text


def _picture(value: Any) -> Any:
    if images.is_image(value):
        # Samples of more than 8 bits have no one way to be shown.
        is_shown = value.width and value.height and value.mode[0] not in "IF"
        return Image.fromarray(images.pixels(value)) if is_shown else None
    if images.looks_like_pixels(value) and (value.ndim == 3 or value.size > _FEW_PIXELS):
        return images.as_image(value)
    return None


def _image_content(picture: Any, most_bytes: int) -> types.ImageContent:
    """Exact if that fits, then as a JPEG, and then smaller."""
    side = min(_LONGEST_SIDE, max(picture.size))
    while True:
        picture.thumbnail((side, side))
        for name in ("png", "jpeg") if picture.mode in ("1", "L", "RGB") else ("png",):
            picture.save(file := io.BytesIO(), name)
            if file.tell() <= most_bytes:
                return types.ImageContent(data=base64.b64encode(file.getvalue()).decode(), mime_type=f"image/{name}")
        side = side * 2 // 3
