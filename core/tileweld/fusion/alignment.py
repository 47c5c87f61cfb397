"""Decides when a contraction is faster on a copy of its left operand, with rows padded to whole vectors.

A row that isn't whole words, such as 127 float16 values, is loaded an element at a time. That leaves matrix units
waiting two thirds of the time.
"""

import math
import os

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Constant, Contraction, Conv2d, Matmul
from tileweld.graph.sizes import needed
from tileweld.graph.tensor import Tensor

#: The copy costs a pass over memory, and a launch. So many products must come of each element, and in all.
_MIN_REUSE = 256
_MIN_PRODUCTS = 10**8
#: The least depth that is worth writing a partial sum for.
_MIN_PART = 512


def depth_padding(
    op: Contraction, x: Tensor, weights: Tensor, results: int, capabilities: Capabilities, half: bool
) -> int:
    """How many zeros to add to each row of `x`."""
    element, depth = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype, x.shape[-1]
    if capabilities.kind != "gpu" or fragment_shape(element, capabilities) is None or not op.is_dense:
        return 0
    extra = -depth % (16 // element.itemsize)
    if depth * element.itemsize % 4 == 0 or extra > depth // 2:
        return 0
    products = results * op.terms(x.shape, weights.shape)
    largest = max(x.size, weights.size) // depth * (depth + extra) * x.dtype.itemsize
    pays = products >= max(_MIN_PRODUCTS, _MIN_REUSE * x.size)
    return extra if pays and largest <= min(capabilities.max_buffer_bytes, 2**30) else 0


def unfolds(op: Contraction, x: Tensor, weights: Tensor, results: int, capabilities: Capabilities, half: bool) -> bool:
    """Whether a convolution of very few channels should read a copy that has each row of a window as one pixel."""
    element = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype
    if os.environ.get("NOUNFOLD"):
        return False
    if capabilities.kind != "gpu" or fragment_shape(element, capabilities) is None or needed(x.shape):
        return False
    if not (isinstance(op, Conv2d) and op.is_dense and isinstance(weights.op, Constant)):
        return False
    channels, taps = x.shape[3], weights.shape[2]
    copied = math.prod(x.shape[:2]) * -(-x.shape[2] // op.stride[1]) * -(-channels * taps // 8) * 8
    fits = 2 * copied * x.dtype.itemsize <= min(capabilities.max_buffer_bytes, 2**30)
    products = results * op.terms(x.shape, weights.shape)
    return channels < 8 <= channels * taps and fits and products >= max(_MIN_PRODUCTS, _MIN_REUSE // 4 * copied)


def depth_parts(op: Contraction, x: Tensor, weights: Tensor, capabilities: Capabilities, half: bool) -> int:
    """Among how many workgroups to split each sum, where tiles that suit matrix units would leave the device idle."""
    element = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype
    if (
        os.environ.get("NOSPLIT")
        or capabilities.kind != "gpu"
        or fragment_shape(element, capabilities) is None
        or op != Matmul()
    ):
        return 1
    depth, columns = weights.shape[-2:]
    rows = x.size // depth
    if not isinstance(weights.op, Constant) or weights.size != depth * columns or rows < 16:
        return 1
    tiles, parts = -(-rows // 128) * -(-columns // int(os.environ.get("SPLITN", 128))), 1
    while 2 * parts * tiles <= capabilities.compute_units and depth % (128 * parts) == 0 and parts < 8:
        if depth < _MIN_PART * 2 * parts or depth < 2 * columns:
            break
        parts *= 2
    return parts
