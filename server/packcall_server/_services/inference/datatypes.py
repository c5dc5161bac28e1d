"""The protocol's names for dtypes."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from packcall._values import dtypes


class Datatype(NamedTuple):
    dtype: dtypes.DType
    # Its field in InferTensorContents.
    field: str | None


DATATYPES = {
    "BOOL": Datatype(np.dtype(bool), "bool_contents"),
    **{f"INT{bits}": Datatype(np.dtype(f"int{bits}"), "int_contents") for bits in (8, 16, 32)},
    "INT64": Datatype(np.dtype(np.int64), "int64_contents"),
    **{f"UINT{bits}": Datatype(np.dtype(f"uint{bits}"), "uint_contents") for bits in (8, 16, 32)},
    "UINT64": Datatype(np.dtype(np.uint64), "uint64_contents"),
    "FP16": Datatype(np.dtype(np.float16), None),
    "BF16": Datatype(np.dtype(ml_dtypes.bfloat16), None),
    "FP32": Datatype(np.dtype(np.float32), "fp32_contents"),
    "FP64": Datatype(np.dtype(np.float64), "fp64_contents"),
    "BYTES": Datatype(np.dtype(object), "bytes_contents"),
}
_NAMES = {datatype.dtype: name for name, datatype in DATATYPES.items()}


def name_of(dtype: dtypes.DType) -> str:
    """Empty for a dtype that the protocol lacks."""
    dtype = dtypes.native(dtype)
    return "BYTES" if dtypes.is_string(dtype) else _NAMES.get(dtype, "")


def config_name(datatype: str) -> str:
    """What a ModelConfig calls it."""
    return "TYPE_" + {"": "INVALID", "BYTES": "STRING"}.get(datatype, datatype)
