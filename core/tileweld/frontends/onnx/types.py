"""ONNX's element types, and the tensor types that hold them on a device."""

import functools
from typing import Any

import numpy as np
from onnx import TensorProto

from tileweld.dtypes import DTYPES, FLOAT32, INT8, INT32, UINT8
from tileweld.errors import GraphError, LimitError
from tileweld.graph import arrays, ops
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.primitives import Bitcast
from tileweld.graph.tensor import Array, Tensor, check_limits

INT64, UINT32, UINT64, FLOAT64 = map(np.dtype, ("int64", "uint32", "uint64", "float64"))
SIGN = -(2**31)

#: NumPy's or ml_dtypes' name for each of ONNX's numbers.
NAMES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16"},
    **{11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz"},
    **{19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu"},
    **{25: "uint2", 26: "int2"},
}
CODES = {name: code for code, name in NAMES.items()}
#: Attributes that hold the number of a result's type.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def _extensions() -> Any:
    """ml_dtypes takes long to import, and few models need it."""
    import ml_dtypes

    return ml_dtypes


def numpy_type(code: int) -> np.dtype:
    if code not in NAMES:
        raise GraphError(f"Tileweld lacks the type {type_name(code)}")
    return np.dtype(NAMES[code] if code < 16 else getattr(_extensions(), NAMES[code]))


def type_name(code: int) -> str:
    if code in NAMES:
        return NAMES[code]
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def limits(dtype: np.dtype) -> Any:
    """Its `finfo` or `iinfo`."""
    module = np if CODES[dtype.name] < 16 else _extensions()
    return module.finfo(dtype) if is_float(dtype) else module.iinfo(dtype)


@functools.cache
def bits_of(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize if CODES[dtype.name] < 16 else int(limits(dtype).bits)


@functools.cache
def carrier(dtype: np.dtype) -> np.dtype:
    """The type of the tensor that holds it. That holds the bits of a uint32, and the value of any other."""
    if dtype in DTYPES:
        return dtype
    if is_float(dtype):
        return FLOAT32
    return INT32 if dtype.itemsize > 1 else INT8 if limits(dtype).min else UINT8


def carried(array: Array, name: str) -> Array:
    """A constant in its carrier's type."""
    if array.dtype in DTYPES:
        return array
    check_limits(array.shape)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    if array.dtype == FLOAT64:
        # Masks are filled with the type's least number.
        core = np.where(np.isinf(core), core, np.clip(core, limits(FLOAT32).min, limits(FLOAT32).max))
    elif array.dtype in (INT64, UINT64):
        try:
            core = arrays.convert(core, INT32, repr(name))
        except GraphError as error:
            raise LimitError(
                f"{error}, and a device computes {array.dtype} in int32. Keep such values out of the model"
            ) from None
    return np.broadcast_to(core.astype(carrier(array.dtype), copy=False), array.shape)


def wrapped(x: Tensor, dtype: np.dtype) -> Tensor:
    """Keeps the low bits of a carrier, as an integer type that is narrower than it would."""
    if (spare := 8 * x.dtype.itemsize - bits_of(dtype)) <= 0:
        return x
    return x << spare >> spare if limits(dtype).min else x & int(limits(dtype).max)


def unsigned_to_float(x: Tensor) -> Tensor:
    """Of two exact halves, so that it rounds once."""
    return ops.cast(unsigned_shift(x, 16), FLOAT32) * 65536 + ops.cast(x & 0xFFFF, FLOAT32)


def rounded(x: Tensor, dtype: np.dtype, saturate: bool = True, mode: str = "up") -> Tensor:
    """Rounds float32 to the values of bfloat16, or of a float of 8 bits or fewer."""
    info = limits(dtype)
    dropped, least, most = 23 - info.nmant, float(info.smallest_normal), float(info.max)
    bits = apply(Bitcast(INT32), x)
    if not info.nmant:
        # Powers of two. The least is subnormal in float32, so no float arithmetic may touch it.
        size = ops.minimum(bits & ~SIGN, 255 << 23)
        power = size + {"up": (1 << 23) - 1, "down": 0, "nearest": 1 << 22}[mode] & 255 << 23
        valid = ops.equal(x, x) & (((size > 0) & (power < 255 << 23)) | saturate)
        return apply(Bitcast(FLOAT32), ops.where(valid, ops.clip(power, 1 << 22, 254 << 23), 511 << 22))
    bits = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
    y = ops.where(ops.equal(x, x), apply(Bitcast(FLOAT32), bits & -(1 << dropped)), x)
    if info.bits == 16:
        return y
    step = least * 2.0**-info.nmant
    y = ops.where(abs(x) < least, ops.round(x * (1 / step)) * step, y)
    if saturate or info.bits < 8:
        return ops.clip(y, float(info.min), most)
    return ops.where(abs(y) > most, y * np.inf if dtype.name == "float8_e5m2" else np.nan, y)
