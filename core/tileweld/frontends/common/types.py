"""Element types that tensors lack, and the tensor types that carry them on a device."""

import numpy as np

from tileweld.dtypes import DTYPES, FLOAT32, FLOAT64, INT32, carrier, element_type, limits
from tileweld.graph import ops
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.primitives import Bitcast
from tileweld.graph.tensor import Array, Tensor, check_limits

SIGN = -(2**31)


def bits_of(dtype: np.dtype) -> int:
    return element_type(dtype).bits


def carried(array: Array) -> Array:
    """A constant in its carrier's type."""
    if array.dtype in DTYPES:
        return array
    check_limits(array.shape)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    if array.dtype == FLOAT64:
        # Masks are filled with the type's least number.
        core = np.where(np.isinf(core), core, np.clip(core, limits(FLOAT32).min, limits(FLOAT32).max))
    return np.broadcast_to(core.astype(carrier(array.dtype), copy=False), array.shape)


def carried_constant(array: Array) -> Tensor:
    return constant(carried(array), carrier(array.dtype))


def wrapped(x: Tensor, dtype: np.dtype) -> Tensor:
    """Keeps the low bits of a carrier, as an integer type that is narrower than it would."""
    if (spare := 8 * x.dtype.itemsize - bits_of(dtype)) <= 0:
        return x
    return x << spare >> spare if limits(dtype).min else x & int(limits(dtype).max)


def rounded(x: Tensor, dtype: np.dtype, saturate: bool = True, mode: str = "up") -> Tensor:
    """Rounds float32 to the values of a float of 8 bits or fewer."""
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
    step = least * 2.0**-info.nmant
    y = ops.where(abs(x) < least, ops.round(x * (1 / step)) * step, y)
    if saturate or info.bits < 8:
        return ops.clip(y, float(info.min), most)
    return ops.where(abs(y) > most, y * np.inf if dtype.name == "float8_e5m2" else np.nan, y)
