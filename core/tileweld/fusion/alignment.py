"""Decides when a contraction is faster on a copy of its left operand, with rows padded to whole vectors.

A row that isn't whole words, such as 127 float16 values, is loaded an element at a time. That leaves matrix units
waiting two thirds of the time.
"""

import math

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Conv2d, Matmul
from tileweld.graph.tensor import Tensor

#: The copy costs a pass over memory, and a launch. So many products must come of each element, and in all.
_MIN_REUSE = 256
_MIN_PRODUCTS = 10**8


def depth_padding(op: Conv2d | Matmul, x: Tensor, weights: Tensor, capabilities: Capabilities, half: bool) -> int:
    """How many zeros to add to each row of `x`."""
    element, depth = FLOAT16 if half and x.dtype == FLOAT32 else x.dtype, x.shape[-1]
    if capabilities.kind != "gpu" or fragment_shape(element, capabilities) is None:
        return 0
    if isinstance(op, Conv2d) and (op.groups > 1 or op.method == "direct"):
        return 0
    extra = -depth % (16 // element.itemsize)
    if depth * element.itemsize % 4 == 0 or extra > depth // 2:
        return 0
    products = math.prod(op.infer(x, weights)[0]) * (math.prod(weights.shape[1:]) if isinstance(op, Conv2d) else depth)
    largest = max(x.size, weights.size) // depth * (depth + extra) * x.dtype.itemsize
    pays = products >= max(_MIN_PRODUCTS, _MIN_REUSE * x.size)
    return extra if pays and largest <= min(capabilities.max_buffer_bytes, 2**30) else 0
