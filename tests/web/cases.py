"""Values and files that every way in must give a function alike: Python, HTTP, the command line and the page."""

import dataclasses
import datetime
import enum
import io
import math
import uuid
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image

from tests.web.client import image_file, npy


class Speed(enum.Enum):
    SLOW = enum.auto()
    FAST = enum.auto()


@dataclasses.dataclass
class Clip:
    data: bytes
    length: datetime.timedelta
    gain: float = 1.0


class Span(NamedTuple):
    low: float
    high: float


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
PALETTED = Image.fromarray(PIXELS).quantize()
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6

# An annotation, a value, and its JSON. That is what a result looks like, too.
VALUES = {
    "text": (str, "12", '"12"'),
    "none": (str | None, None, "null"),
    "infinite": (float, -math.inf, '"-Infinity"'),
    "word": (float | str, "NaN", '"NaN"'),
    "floats": (list[float | None], [math.nan, None, 0.1], '["NaN", null, 0.1]'),
    "words": (list[str] | list[float], ["NaN"], '["NaN"]'),
    "complex": (complex, complex(1, math.inf), '{"real": 1.0, "imag": "Infinity"}'),
    "bytes": (bytes, b"\xff", '{"base64": "/w=="}'),
    "lookalike": (dict, {"base64": "/w=="}, '{"base64": "/w=="}'),
    "decimal": (Decimal, Decimal("1.10"), '"1.10"'),
    "uuid": (uuid.UUID, uuid.UUID(int=1), '"00000000-0000-0000-0000-000000000001"'),
    "moment": (datetime.datetime, datetime.datetime(2030, 1, 31, 1, 2), '"2030-01-31T01:02:00"'),
    "duration": (datetime.timedelta, -datetime.timedelta(days=1, microseconds=50), '"-P1DT0.00005S"'),
    "times": (list[datetime.date | datetime.timedelta], [datetime.timedelta(0), datetime.date(2030, 1, 31)],
              '["PT0S", "2030-01-31"]'),
    "int keys": (dict[int, bytes], {-1: b"\xff"}, '{"-1": {"base64": "/w=="}}'),
    "float keys": (dict[float, bool], {0.5: True}, '{"0.5": true}'),
    "tuple keys": (dict[tuple[int, str], int], {(1, "["): 2}, '{"[1, \\"[\\"]": 2}'),
    "enum keys": (dict[Speed, int], {Speed.FAST: 1}, '{"2": 1}'),
    "clashing keys": (dict[int | str, int], {1: 2, "1": 3}, '[[1, 2], ["1", 3]]'),
    "enum": (Speed, Speed.FAST, "2"),
    "literal": (Literal["1", 2], "1", '"1"'),
    "set": (set[float], {math.inf}, '["Infinity"]'),
    "tuple": (tuple[bytes, str], (b"", "NaN"), '[{"base64": ""}, "NaN"]'),
    "named tuple": (Span, Span(0.0, math.inf), '[0.0, "Infinity"]'),
    "dataclass": (Clip, Clip(b"hi", datetime.timedelta(seconds=1.5), math.inf),
                  '{"data": {"base64": "aGk="}, "length": "PT1.5S", "gain": "Infinity"}'),
    "tensor": (NDArray[np.float32], np.float32([[0.1, np.nan]]), '[[0.10000000149011612, "NaN"]]'),
    "complex tensor": (np.ndarray, np.array([1j]), '[{"real": 0.0, "imag": 1.0}]'),
    "text tensor": (np.ndarray, np.array([["NaN"], ["a"]]), '[["NaN"], ["a"]]'),
}  # fmt: skip


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


# An annotation, a file's name and bytes, and the value.
FILES = {
    "npy": (NDArray[np.float64], "x.npy", npy(MATRIX), MATRIX.astype(np.float64)),
    "npz": (Any, "x.npz", npz(a=MATRIX), {"a": MATRIX}),
    "one of safetensors": (np.ndarray, "x.safetensors", safetensors.numpy.save({"a": MATRIX}), MATRIX),
    "safetensors": (dict[str, np.ndarray], "x.safetensors", safetensors.numpy.save({"a": MATRIX}), {"a": MATRIX}),
    "photo's pixels": (np.ndarray, "x.png", image_file(Image.fromarray(PIXELS), exif=SIDEWAYS), np.rot90(PIXELS, -1)),
    "photo": (Image.Image, "x.png", image_file(Image.fromarray(PIXELS), exif=SIDEWAYS),
              Image.fromarray(np.rot90(PIXELS, -1))),
    "palette": (np.ndarray, "x.gif", image_file(PALETTED, "GIF"), np.asarray(PALETTED.convert("RGB"))),
    "deep grey": (np.ndarray, "x.png", image_file(Image.fromarray(np.uint16([[4095]]))), np.uint16([[4095]])),
    "list of one": (list[Image.Image], "x.bmp", image_file(Image.fromarray(PIXELS), "BMP"), [Image.fromarray(PIXELS)]),
    "image's bytes": (bytes, "x.png", b"not read", b"not read"),
    "unknown": (Any, "x.dat", b"\xff", b"\xff"),
    "json": (Any, "x.json", '{"é": [1, 2.5]}\r\n'.encode("utf-16"), {"é": [1, 2.5]}),
}  # fmt: skip


def serve_cases(app, cases):
    """Each is served under its name. The list that this returns gets a fingerprint of each argument."""
    received = []

    def serve(name, annotation):
        @app.function(name)
        def same(x: annotation) -> annotation:
            received.append(fingerprint(x))
            return x

    for name, (annotation, *_) in cases.items():
        serve(name, annotation)
    return received


def fingerprint(value):
    if isinstance(value, Image.Image):
        return f"{value.mode} {np.asarray(value).tolist()}"
    if isinstance(value, np.ndarray):
        return f"{'text' if value.dtype.kind in 'UO' else value.dtype} {value.tolist()}"
    return f"[{', '.join(map(fingerprint, value))}]" if type(value) is list else repr(value)
