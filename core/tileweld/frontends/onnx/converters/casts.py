"""Conversions between types."""

import numpy as np

from tileweld.dtypes import (
    BOOL,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    carrier,
    extremes,
    is_float,
)
from tileweld.errors import GraphError
from tileweld.frontends.common.types import SIGN, bits_of, rounded, wrapped
from tileweld.frontends.onnx.node import Node, Result, Typed, converts, one_of, tensor_of_sizes
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import wide
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.primitives import Bitcast
from tileweld.graph.tensor import Tensor


def _cast_to(node: Node, dtype: np.dtype, saturate: int, mode: str) -> Result:
    value = node.value(0)
    if value.dtype == dtype:
        return value
    if node.on_host and dtype.kind in "biuf" and dtype.name != "float8_e5m2":
        with np.errstate(all="ignore"):
            return node.array(0).astype(dtype)
    node.wide_type = dtype
    x = tensor_of_sizes(value.sizes, INT64) if value.sizes is not None and value.dtype.kind in "iu" else node[0]
    if value.dtype == UINT32 and not node.on_host:
        x = ops.cast(x, INT64) & 2**32 - 1
    if value.dtype == UINT64 and not node.on_host and is_float(dtype):
        # The lowest bit stays, so that the half rounds as the whole would.
        x = ops.where(x < 0, ops.cast(unsigned_shift(x, 1) | x & 1, FLOAT32) * 2, ops.cast(x, FLOAT32))
    if dtype in DTYPES or dtype == FLOAT64:
        return ops.cast(x, carrier(dtype))
    if is_float(dtype):
        x = ops.cast(x, FLOAT32)
        if dtype.name.endswith("uz") and node.opset < 24:
            x = ops.where(abs(x) < np.inf, x, np.nan)
        return rounded(x, dtype, bool(saturate), mode)
    if dtype in (UINT32, UINT64):
        signed, top = carrier(dtype), 2 ** (bits_of(dtype) - 1)
        if not is_float(x.dtype):
            return ops.cast(x, signed)
        return ops.where(wide(x) < float(top), ops.cast(x, signed), ops.cast(wide(x) - float(top), signed) ^ -top)
    whole = ops.cast(x, INT32)
    least, greatest = extremes(dtype)
    # ONNX leaves a float outside the range undefined. Its reference is this cast, which wraps or gives 0 by version.
    if is_float(x.dtype) and not np.float32(greatest + 2).astype(dtype):
        whole = ops.where((whole < least) | (whole > greatest), 0, whole)
    return ops.cast(wrapped(whole, dtype), carrier(dtype))


_known_rounding = one_of(round_mode=("up", "down", "nearest"))


@converts("Cast", lacks=_known_rounding)
def _cast(node: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Result:
    return _cast_to(node, numpy_type(to), saturate, round_mode)


@converts("CastLike", unread=(1,), lacks=_known_rounding)
def _cast_like(node: Node, *, saturate: int = 1, round_mode: str = "up") -> Result:
    return _cast_to(node, node.value(1).dtype, saturate, round_mode)


def _bits(x: Tensor, dtype: np.dtype) -> Tensor:
    if dtype == FLOAT16:
        bits, size = apply(Bitcast(INT32), wide(ops.cast(x, FLOAT16))), abs(wide(ops.cast(x, FLOAT16)))
        normal = ops.where(size < np.inf, ((bits & ~SIGN) >> 13) - (112 << 10), bits >> 13 & 0x7FFF)
        return bits >> 16 & 0x8000 | ops.where(size < 2.0**-14, ops.cast(size * 2.0**24, INT32), normal)
    if is_float(dtype):
        return apply(Bitcast(INT32), wide(ops.cast(x, dtype))) >> 32 - bits_of(dtype)
    return ops.cast(x, INT32)


@converts("BitCast")
def _bit_cast(node: Node, *, to: int) -> Result:
    source, dtype = node.value(0).dtype, numpy_type(to)
    if bits_of(source) != bits_of(dtype):
        raise GraphError(f"{source} and {dtype} differ in width")
    if node.on_host:
        return node.array(0).view(dtype)
    if {source, dtype} <= {INT64, UINT64}:
        return Typed(node[0], dtype)
    if dtype.itemsize == 8 or (dtype.itemsize == 1 and (is_float(source) or is_float(dtype))):
        raise GraphError(f"a device doesn't hold the bits of both {source} and {dtype}. Export the model without it")
    bits = _bits(node[0], source)
    if dtype == FLOAT16:
        size = bits & 0x7FFF
        normal = (size << 13) + ops.where(size < 0x7C00, 112 << 23, 224 << 23)
        small = apply(Bitcast(INT32), ops.cast(size, FLOAT32) * 2.0**-24)
        return ops.cast(apply(Bitcast(FLOAT32), ops.where(size < 0x400, small, normal) | bits >> 15 << 31), FLOAT16)
    if is_float(dtype):
        return ops.cast(apply(Bitcast(FLOAT32), bits << 32 - bits_of(dtype)), dtype)
    return Typed(ops.cast(bits if dtype == BOOL else wrapped(bits, dtype), carrier(dtype)), dtype)
