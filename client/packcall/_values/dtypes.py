"""NumPy dtypes, and each format's names for them."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from packcall._errors import ProtocolError
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

DType = np.dtype[Any]


class Names(NamedTuple):
    """One dtype, in each format. A name is empty where the format lacks it."""

    numpy: str
    code: pb.TypeCode
    bits: int
    safetensors: str = ""
    inference: str = ""


NUMBERS = (
    Names("bool", pb.TYPE_CODE_BOOL, 8, "BOOL", "BOOL"),
    Names("int8", pb.TYPE_CODE_INT, 8, "I8", "INT8"),
    Names("int16", pb.TYPE_CODE_INT, 16, "I16", "INT16"),
    Names("int32", pb.TYPE_CODE_INT, 32, "I32", "INT32"),
    Names("int64", pb.TYPE_CODE_INT, 64, "I64", "INT64"),
    Names("uint8", pb.TYPE_CODE_UINT, 8, "U8", "UINT8"),
    Names("uint16", pb.TYPE_CODE_UINT, 16, "U16", "UINT16"),
    Names("uint32", pb.TYPE_CODE_UINT, 32, "U32", "UINT32"),
    Names("uint64", pb.TYPE_CODE_UINT, 64, "U64", "UINT64"),
    Names("float16", pb.TYPE_CODE_FLOAT, 16, "F16", "FP16"),
    Names("float32", pb.TYPE_CODE_FLOAT, 32, "F32", "FP32"),
    Names("float64", pb.TYPE_CODE_FLOAT, 64, "F64", "FP64"),
    Names("complex64", pb.TYPE_CODE_COMPLEX, 64, "C64"),
    Names("complex128", pb.TYPE_CODE_COMPLEX, 128),
    # The rest are ml_dtypes'.
    Names("bfloat16", pb.TYPE_CODE_BFLOAT, 16, "BF16", "BF16"),
    Names("float8_e3m4", pb.TYPE_CODE_FLOAT8_E3M4, 8),
    Names("float8_e4m3", pb.TYPE_CODE_FLOAT8_E4M3, 8),
    Names("float8_e4m3b11fnuz", pb.TYPE_CODE_FLOAT8_E4M3B11FNUZ, 8),
    Names("float8_e4m3fn", pb.TYPE_CODE_FLOAT8_E4M3FN, 8, "F8_E4M3"),
    Names("float8_e4m3fnuz", pb.TYPE_CODE_FLOAT8_E4M3FNUZ, 8, "F8_E4M3FNUZ"),
    Names("float8_e5m2", pb.TYPE_CODE_FLOAT8_E5M2, 8, "F8_E5M2"),
    Names("float8_e5m2fnuz", pb.TYPE_CODE_FLOAT8_E5M2FNUZ, 8, "F8_E5M2FNUZ"),
    Names("float8_e8m0fnu", pb.TYPE_CODE_FLOAT8_E8M0FNU, 8, "F8_E8M0"),
    Names("float4_e2m1fn", pb.TYPE_CODE_FLOAT4_E2M1FN, 4),
    Names("int2", pb.TYPE_CODE_INT, 2),
    Names("int4", pb.TYPE_CODE_INT, 4),
    Names("uint2", pb.TYPE_CODE_UINT, 2),
    Names("uint4", pb.TYPE_CODE_UINT, 4),
)
# NumPy's names, by each format's.
FROM_SAFETENSORS = {names.safetensors: names.numpy for names in NUMBERS if names.safetensors}
FROM_INFERENCE = {names.inference: names.numpy for names in NUMBERS if names.inference}

_BY_NAME = {names.numpy: names for names in NUMBERS}
_BY_CODE = {(names.code, names.bits): names for names in NUMBERS}

STRING_CODES = (pb.TYPE_CODE_TEXT, pb.TYPE_CODE_BYTES)
_MAX_STRING_WIDTH = 1 << 28

_ADVICE = {
    "M": "send its name",
    "m": "send its name",
    "T": "send a list",
    "f": "convert it to float64",
    "c": "convert it to complex128",
}


def load_ml_dtypes() -> Any:
    """Teach NumPy bfloat16 and its kin. The import is slow, so it waits until one is met."""
    return importlib.import_module("ml_dtypes")


def named(name: Any) -> DType:
    """As `np.dtype`, but it knows a name such as "bfloat16" before anything has imported ml_dtypes."""
    try:
        dtype: DType = np.dtype(name)
    except TypeError:
        load_ml_dtypes()
        dtype = np.dtype(name)
    return dtype


def _names_of(scalar_class: type) -> Names | None:
    """None for what is not among the numbers."""
    return _BY_NAME.get(np.dtype(scalar_class).name) if scalar_class.__module__ in ("numpy", "ml_dtypes") else None


names_of: Callable[[type], Names | None] = functools.cache(_names_of)


@functools.lru_cache(maxsize=256)
def number_with(code: Any, bits: int, lanes: int) -> DType | None:
    """The codes are DLPack's too. None for one that NumPy lacks, such as a vector of lanes."""
    return named(names.numpy) if lanes <= 1 and (names := _BY_CODE.get((code, bits))) else None


def is_string(dtype: DType) -> bool:
    return dtype.kind in "USOT" and not is_number(dtype)


def is_number(dtype: DType) -> bool:
    return dtype.isnative and names_of(dtype.type) is not None


def is_foreign(dtype: DType) -> bool:
    """Whether it is not NumPy's own, so that other libraries do not know it."""
    return dtype.type.__module__ != "numpy"


def element_bits(dtype: DType) -> int:
    """How many bits one element takes on the wire, or 0 if it is no number."""
    return names.bits if dtype.isnative and (names := names_of(dtype.type)) else 0


def is_plain(dtype: DType) -> bool:
    """Whether its elements are the same bytes in memory and on the wire, and any bytes are elements."""
    return element_bits(dtype) >= 8 and dtype.kind != "b"


def can_have_shape(dtype: DType, shape: Sequence[int]) -> bool:
    """NumPy refuses one whose size overflows, even if a dimension of 0 makes it empty."""
    return min(shape, default=0) >= 0 and not math.prod(filter(None, shape)) * (dtype.itemsize or 1) >> 63


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def write_dtype(dtype: DType, message: pb.DType) -> None:
    if not dtype.isnative:
        raise ValueProblem(f"cannot send the byte order of dtype {dtype}", "use dtype.newbyteorder('=')")
    if names := names_of(dtype.type):
        message.code, message.bits = names.code, names.bits
    elif dtype.kind in "US":
        message.code = pb.TYPE_CODE_TEXT if dtype.kind == "U" else pb.TYPE_CODE_BYTES
        message.storage = pb.STRING_STORAGE_FIXED
        message.width = dtype.itemsize // 4 if dtype.kind == "U" else dtype.itemsize
    elif dtype.kind == "T" and not hasattr(dtype, "na_object"):
        message.code, message.storage = pb.TYPE_CODE_TEXT, pb.STRING_STORAGE_VARIABLE
    elif dtype.kind == "O":
        message.code = pb.TYPE_CODE_TEXT
    elif dtype.names:
        raise ValueProblem(f"cannot send dtype {dtype}", "send an empty array of it")
    else:
        raise ValueProblem(f"cannot send dtype {dtype}", _ADVICE.get(dtype.kind, "convert it to a portable dtype"))


def read_dtype(message: pb.DType) -> DType:
    code = message.code
    if (number := number_with(code, message.bits, message.lanes)) is not None:
        return number
    if message.lanes > 1:
        raise ValueProblem(f"cannot read a dtype of {message.lanes} lanes", "make the lanes a last dimension")
    if not (code or message.bits):
        raise ValueProblem("cannot read a dtype that is empty or missing", "give its code and bits")
    if code not in STRING_CODES:
        raise ValueProblem(f"cannot read the dtype with code {code} and {message.bits} bits")
    if message.storage == pb.STRING_STORAGE_FIXED:
        if message.width > _MAX_STRING_WIDTH:
            raise ValueProblem(f"a string width of {message.width}", error_class=ProtocolError)
        return np.dtype(f"{'U' if code == pb.TYPE_CODE_TEXT else 'S'}{message.width}")
    has_string_dtype = hasattr(np.dtypes, "StringDType")
    if message.storage == pb.STRING_STORAGE_VARIABLE and code == pb.TYPE_CODE_TEXT and has_string_dtype:
        return np.dtype("T")
    return np.dtype(object)
