"""Computes at compile time what depends on constants alone."""

import math
from collections.abc import Sequence

import numpy as np

from tileweld.dtypes import FLOAT32, HALVES, is_float
from tileweld.graph.primitives import (
    Attention,
    Broadcast,
    Cast,
    Concat,
    Custom,
    Elementwise,
    Gather,
    Materialize,
    Packed,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Slice,
)
from tileweld.graph.tensor import Array, Op, Shape

#: Arrays of up to this many elements cost nothing to speak of, in float64 or in device memory.
SMALL = 1 << 16


def compact(value: Array) -> Array:
    """Cuts each axis along which a broadcast view only repeats down to one element."""
    return value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]


def fold(op: Op, values: Sequence[Array], shape: Shape) -> Array | None:
    """The result, or None if a kernel had better compute it. Floats that were computed come as float32."""
    if isinstance(op, Reshape | Permute | Slice | Materialize):
        return op.reference(*values)
    if op == Cast(FLOAT32) and values[0].dtype in HALVES:
        return values[0]
    # An outer product of two vectors is cheaper to compute where it is used than to store.
    if isinstance(op, Attention | Broadcast | Custom | Packed) or math.prod(shape) > SMALL + 4 * sum(
        value.size for value in values
    ):
        return None
    with np.errstate(all="ignore"):
        if isinstance(op, Cast | Concat | Gather | Pad):
            return np.asarray(op.reference(*values))
        if isinstance(op, Reduce) and op.kind == "sum" and is_float(values[0].dtype):
            # Along all but the last axis NumPy adds one element after another, which drifts in float32.
            result = np.sum(values[0], op.axes, np.float64, keepdims=True)
        else:
            # One float32 operation rounds as it would on the device.
            plain = isinstance(op, Elementwise) and op.kind in ("add", "subtract", "multiply", "divide")
            width = FLOAT32 if plain or max(value.size for value in values) > SMALL else np.dtype(np.float64)
            result = op.reference(*(v.astype(width, copy=False) if is_float(v.dtype) else v for v in values))
        return np.asarray(result, FLOAT32 if is_float(result.dtype) else None)
