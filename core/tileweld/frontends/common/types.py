"""Element types that tensors lack, and the tensor types that carry them on a device."""

import functools
from typing import Any

import numpy as np

from tileweld.dtypes import DTYPES, FLOAT32, INT8, INT32, UINT8
from tileweld.errors import GraphError, LimitError
from tileweld.graph import arrays, ops
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.primitives import Bitcast
from tileweld.graph.tensor import Array, Tensor, check_limits

INT64, UINT32, UINT64, FLOAT64 = map(np.dtype, ("int64", "uint32", "uint64", "float64"))
SIGN = -(2**31)


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def limits(dtype: np.dtype) -> Any:
    """Its `finfo` or `iinfo`."""
    module = np if hasattr(np, dtype.name) else __import__("ml_dtypes")
    return module.finfo(dtype) if is_float(dtype) else module.iinfo(dtype)


@functools.cache
def bits_of(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize if hasattr(np, dtype.name) else int(limits(dtype).bits)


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
