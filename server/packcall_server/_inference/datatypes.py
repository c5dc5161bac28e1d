"""The protocol's names for dtypes."""

from __future__ import annotations

from typing import NamedTuple

from packcall._values import dtypes


class Datatype(NamedTuple):
    numpy_name: str
    # Its field in InferTensorContents.
    field: str | None

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.named(self.numpy_name)


_FIELDS = {
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
DATATYPES = {
    name: Datatype(numpy_name, _FIELDS.get(name))
    for name, numpy_name in (dtypes.FROM_INFERENCE | {"BYTES": "object"}).items()
}
_NAMES = {datatype.numpy_name: name for name, datatype in DATATYPES.items()}
_OF_CLASSES = {bool: "BOOL", int: "INT64", float: "FP64", str: "BYTES", bytes: "BYTES", bytearray: "BYTES"}


def name_of(dtype: dtypes.DType) -> str:
    """Empty for a dtype that the protocol lacks."""
    return "BYTES" if dtypes.is_string(dtype) else _NAMES.get(dtype.name, "")


def name_for_class(cls: type) -> str:
    """Of one of Python's scalars, or of NumPy's, which are named as their dtypes."""
    return _OF_CLASSES.get(cls) or _NAMES.get(cls.__name__, "")


def config_name(datatype: str) -> str:
    """What a ModelConfig calls it."""
    return "TYPE_" + {"": "INVALID", "BYTES": "STRING"}.get(datatype, datatype)
