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


DATATYPES = {
    "BOOL": Datatype("bool", "bool_contents"),
    **{f"INT{bits}": Datatype(f"int{bits}", "int_contents") for bits in (8, 16, 32)},
    "INT64": Datatype("int64", "int64_contents"),
    **{f"UINT{bits}": Datatype(f"uint{bits}", "uint_contents") for bits in (8, 16, 32)},
    "UINT64": Datatype("uint64", "uint64_contents"),
    "FP16": Datatype("float16", None),
    "BF16": Datatype("bfloat16", None),
    "FP32": Datatype("float32", "fp32_contents"),
    "FP64": Datatype("float64", "fp64_contents"),
    "BYTES": Datatype("object", "bytes_contents"),
}
_NAMES = {datatype.numpy_name: name for name, datatype in DATATYPES.items()}


def name_of(dtype: dtypes.DType) -> str:
    """Empty for a dtype that the protocol lacks."""
    return "BYTES" if dtypes.is_string(dtype) else _NAMES.get(dtype.name, "")


def config_name(datatype: str) -> str:
    """What a ModelConfig calls it."""
    return "TYPE_" + {"": "INVALID", "BYTES": "STRING"}.get(datatype, datatype)
