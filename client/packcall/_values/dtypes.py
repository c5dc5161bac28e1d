"""NumPy dtypes, and DLPack's names for them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from packcall._errors import ProtocolError
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

DType = np.dtype[Any]

_FLOAT8S = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

_NUMPY_NAMES = {
    **{(pb.TYPE_CODE_INT, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(pb.TYPE_CODE_UINT, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(pb.TYPE_CODE_FLOAT, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(pb.TYPE_CODE_COMPLEX, bits): f"complex{bits}" for bits in (64, 128)},
    (pb.TYPE_CODE_BOOL, 8): "bool",
}
_ML_NAMES: dict[tuple[Any, int], str] = {
    **{(pb.TYPE_CODE_INT, bits): f"int{bits}" for bits in (2, 4)},
    **{(pb.TYPE_CODE_UINT, bits): f"uint{bits}" for bits in (2, 4)},
    **{(pb.TypeCode.Value(f"TYPE_CODE_FLOAT8_{name.upper()}"), 8): f"float8_{name}" for name in _FLOAT8S},
    (pb.TYPE_CODE_BFLOAT, 16): "bfloat16",
    (pb.TYPE_CODE_FLOAT4_E2M1FN, 4): "float4_e2m1fn",
}

_BY_CODE: dict[tuple[int, int], DType] = {key: np.dtype(name) for key, name in _NUMPY_NAMES.items()}
_CODES: dict[DType, tuple[Any, int]] = {dtype: key for key, dtype in _BY_CODE.items()}

STRING_CODES = (pb.TYPE_CODE_TEXT, pb.TYPE_CODE_BYTES)
_MAX_STRING_WIDTH = 1 << 28

_ADVICE = {
    "M": "send its name",
    "m": "send its name",
    "T": "send a list",
    "f": "convert it to float64",
    "c": "convert it to complex128",
}


@functools.cache
def load_ml_dtypes() -> Any:
    """Teach NumPy, and the tables here, bfloat16 and its kin. The import is slow, so it waits until one is met."""
    import ml_dtypes

    for key, name in _ML_NAMES.items():
        _BY_CODE[key] = dtype = np.dtype(getattr(ml_dtypes, name))
        _CODES[dtype] = key
    return ml_dtypes


def named(name: Any) -> DType:
    """As `np.dtype`, but it knows a name such as "bfloat16" before anything has imported ml_dtypes."""
    try:
        dtype: DType = np.dtype(name)
    except TypeError:
        load_ml_dtypes()
        dtype = np.dtype(name)
    return dtype


def _code_of(dtype: DType) -> tuple[Any, int] | None:
    if dtype not in _CODES and dtype.type.__module__ == "ml_dtypes":
        load_ml_dtypes()
    return _CODES.get(dtype)


def is_string(dtype: DType) -> bool:
    return dtype.kind in "USOT" and not is_number(dtype)


def is_number(dtype: DType) -> bool:
    return dtype in _CODES or _code_of(dtype) is not None


def is_plain(dtype: DType) -> bool:
    """Whether its elements are the same bytes in memory and on the wire, and any bytes are elements."""
    return is_number(dtype) and element_bits(dtype) >= 8 and dtype.kind != "b"


def element_bits(dtype: DType) -> int:
    """How many bits one number of this dtype takes on the wire."""
    code = _CODES.get(dtype) or _code_of(dtype)
    assert code is not None, dtype
    return code[1]


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def write_dtype(dtype: DType, message: pb.DType) -> None:
    known = _code_of(dtype)
    if known is not None:
        message.code, message.bits = known
    elif not dtype.isnative:
        raise ValueProblem(f"cannot send the byte order of dtype {dtype}", "use dtype.newbyteorder('=')")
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
    if message.lanes > 1:
        raise ValueProblem(f"cannot read a dtype of {message.lanes} lanes", "make the lanes a last dimension")
    known = _BY_CODE.get((code, message.bits))
    if known is not None:
        return known
    if (code, message.bits) in _ML_NAMES:
        load_ml_dtypes()
        return _BY_CODE[code, message.bits]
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
