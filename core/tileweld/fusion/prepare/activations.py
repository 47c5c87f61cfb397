"""Copies the operands of a large product that matrix units couldn't take as they lie, where no constant can be packed.

The backward pass has such: the gradient of weights sums along the rows of both operands, and a vocabulary may be odd.
"""

import numpy as np

from tileweld.blueprint.capabilities import fragment_shape, has_matrix_units, has_warpgroups_for
from tileweld.dtypes import HALVES
from tileweld.fusion.prepare.alignment import depth_padding
from tileweld.fusion.prepare.contractions import Contractions
from tileweld.fusion.prepare.views import Materializer
from tileweld.fusion.reach import VIEWS, behind
from tileweld.graph.primitives import Constant, Matmul, Pad, Permute, Reshape, Slice
from tileweld.graph.sizes import is_fixed, typical
from tileweld.graph.tensor import Origin, Tensor, derive

#: A copy pays only with so many multiplications for each of its elements, and so many in all.
_MIN_REUSE, _MIN_PRODUCTS = 64, 10**8
#: Padding copies the right operand, which takes so many rows on the left. Padding its columns copies the result too,
#: which takes such a depth.
_MIN_ROWS, _MIN_DEPTH = 1024, 256
#: Elements of 16 bits in the widest load.
_RUN = 8
_MOST_PADDED_BYTES = 2**31


def _is_transposed(x: Tensor) -> bool:
    while isinstance(x.op, Reshape) and x.shape[-1] == x.inputs[0].shape[-1]:
        x = x.inputs[0]
    return isinstance(x.op, Permute) and x.op.axes[-1] != x.ndim - 1


def _is_plain(x: Tensor) -> bool:
    """Not constant, packed or gathered."""
    return not isinstance(behind(x).op, (*VIEWS, Constant))


def _padded(views: Materializer, x: Tensor, axis: int, extra: int) -> Tensor:
    """A copy with zeros after its rows (-2) or its columns (-1), which lies as x does."""
    origin, swap = Origin("pad"), Permute((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    is_transposed = _is_transposed(x)
    x, axis = (views.apply(swap, [x], origin), -3 - axis) if is_transposed else (x, axis)
    after, zero = tuple(extra * (at == x.ndim + axis) for at in range(x.ndim)), Constant(np.zeros((), x.dtype))
    x = views.materialized(views.apply(Pad((0,) * x.ndim, after), [x, derive(zero, [], origin)], origin))
    return views.apply(swap, [x], origin) if is_transposed else x


def product(contractions: Contractions, a: Tensor, b: Tensor, result: Tensor) -> Tensor:
    views, capabilities, op = contractions.views, contractions.capabilities, Matmul()
    has_units = a.dtype in HALVES and has_matrix_units(capabilities) and fragment_shape(a.dtype, capabilities)
    products = typical(result.size) * typical(a.shape[-1])
    if not has_units or isinstance(b.op, Constant) or products < max(_MIN_PRODUCTS, _MIN_REUSE * typical(a.size)):
        return contractions.rebuilt(op, a, b, result)
    may_pad = _is_plain(b) and products >= _MIN_ROWS * typical(b.size)
    if may_pad and (extra := depth_padding(op, a, b, result.size, capabilities, False)):
        a, b = _padded(views, a, -1, extra), _padded(views, b, -2, extra)
    a = views.materialized(a) if _is_transposed(a) else a
    if not may_pad or not has_warpgroups_for(a.dtype, capabilities) or not is_fixed(*result.shape, a.shape[-1]):
        return contractions.rebuilt(op, a, b, result)
    # Warpgroups store their results straight from registers, and so an element at a time in rows of an odd length.
    columns, extra = result.shape[-1], -result.shape[-1] % _RUN
    nbytes = result.size // columns * (columns + extra) * a.dtype.itemsize
    if columns % 2 == 0 or a.shape[-1] < _MIN_DEPTH or nbytes > min(capabilities.max_buffer_bytes, _MOST_PADDED_BYTES):
        return contractions.rebuilt(op, a, b, result)
    wider = views.apply(op, [views.operand(a, "matrix"), _padded(views, b, -1, extra)], result.origin)
    return views.apply(Slice((0,) * result.ndim, (1,) * result.ndim, result.shape), [wider], result.origin)
