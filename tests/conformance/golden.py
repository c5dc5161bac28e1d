"""Reads the golden cases, whose form README.md gives."""

import decimal
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from google.protobuf import json_format

import packcall


def cases(file, where=lambda case: True):
    loaded = json.loads(Path(__file__).with_name(f"{file}.json").read_text())
    return pytest.mark.parametrize("case", [pytest.param(case, id=case["name"]) for case in loaded if where(case)])


def serialize(message, message_type):
    if isinstance(message, str):
        return bytes.fromhex(message)
    return json_format.ParseDict(message, message_type()).SerializeToString()


def wrap(data, *field_numbers):
    """Nest bytes, valid or not, in these fields, the outermost first."""
    for number in reversed(field_numbers):
        size, length = len(data), bytearray()
        while size >= 0x80:
            length.append(size & 0x7F | 0x80)
            size >>= 7
        data = bytes([number << 3 | 2, *length, size]) + data
    return data


def native(meaning):
    match meaning:
        case list():
            return [native(item) for item in meaning]
        case {"int": text}:
            return int(text)
        case {"float": text}:
            return float(text)
        case {"complex": parts}:
            return complex(*parts)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"dtype": name}:
            return np.dtype(getattr(ml_dtypes, name, name))
        case {"engine": parts}:
            return packcall.Engine(*parts)
        case {"tuple": items}:
            return tuple(native(items))
        case {"dict": pairs}:
            return dict(native(pairs))
        case {"extension": ["packcall.decimal", text]}:
            return decimal.Decimal(text)
        case {"extension": parts}:
            return packcall.Extension(*native(parts))
        case {"tensor": {"dtype": name, "shape": shape, "elements": elements}}:
            read = _ELEMENT_READERS.get(name, lambda element: element)
            dtype = object if name in ("text", "bytes") else native({"dtype": name})
            return np.array([read(element) for element in elements], dtype).reshape(shape)
    return meaning


_ELEMENT_READERS = {
    "bytes": bytes.fromhex,
    "int64": int,
    "uint64": int,
    "complex64": lambda parts: complex(*parts),
    "complex128": lambda parts: complex(*parts),
}


def exact(value):
    """A form that compares types, order, NaN and the sign of zero too."""
    match value:
        case np.ndarray():
            return "tensor", value.dtype, value.shape, exact(value.tolist())
        case list() | tuple():
            return type(value), [exact(item) for item in value]
        case dict():
            return dict, exact(list(value.items()))
    return type(value), repr(value)
