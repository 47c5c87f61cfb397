"""Type conversions in registers, where a narrow type's value is kept in 32 bits."""

import numpy as np

from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.sampler import pack, register_type, unpack
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import HALVES, INT8, INT32, INTEGERS, UINT8, extremes


def wrap(value: Expr, dtype: np.dtype) -> Expr:
    """Brings the result of integer arithmetic back into its type's range."""
    if dtype == UINT8:
        return value & 255
    return value << 24 >> 24 if dtype == INT8 else value


def cast(k: Writer, value: Expr, dtype: np.dtype) -> Expr:
    if value.type.scalar == "f32" and dtype in INTEGERS:
        least, greatest = extremes(dtype)
        # Converting a float that doesn't fit is undefined in both APIs. The greatest int32 can't be written exactly as
        # a float32.
        limit = 2**31 - 128 if dtype == INT32 else greatest
        fitting = k.select(value.ne(value), 0.0, k.minimum(k.maximum(value, least), limit))
        whole = k.convert(fitting, "i32")
        return k.select(value > limit, greatest, whole) if dtype == INT32 else whole
    value = k.convert(value, register_type(dtype))
    if dtype in HALVES:
        return vector(unpack(k, pack(k, value, dtype).split(), dtype)[: value.lanes])
    return wrap(value, dtype)
