"""Decides when a contraction is faster on a copy of its left operand, with rows padded to whole vectors.

A row that isn't whole words, such as 127 float16 values, is loaded an element at a time. That leaves matrix units
waiting two thirds of the time.
"""

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Contraction
from tileweld.graph.tensor import Tensor

#: The copy costs a pass over memory, and a launch. So many products must come of each element, and in all.
_MIN_REUSE = 256
_MIN_PRODUCTS = 10**8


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
