"""Running sums and products. A long line is scanned in blocks, and so are their totals, which keeps the work linear."""

import math

import numpy as np

from tileweld.dtypes import INT32, NUMBERS, extremes, is_float
from tileweld.graph.ops.call import Axes, apply, axes_of, axis_of, constant, operator
from tileweld.graph.ops.elementwise import cast, elementwise, narrow, where, wide
from tileweld.graph.ops.shapes import broadcast_to, pad, permute, reshape
from tileweld.graph.primitives import Pad, Reshape, Scan, Slice
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.sizes import is_empty, is_fixed, unknowns, value_of
from tileweld.graph.tensor import Tensor

#: The longest line that one invocation walks.
_BLOCK = 128
#: For each kind of scan, its elementwise kind.
COMBINATIONS = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


def scanned(kind: str, x: Tensor, starts: Tensor | None = None) -> Tensor:
    """As the primitive `Scan`, for lines of any length."""
    (outer, length, inner), op = x.shape, Scan(kind, starts is not None)
    if not is_fixed(length) and starts is None and _may_be_long(x):
        return _in_two_levels(kind, x)
    if not is_fixed(length) or length <= _BLOCK or is_empty(x.shape):
        return apply(op, x, *([] if starts is None else [starts]))
    count = -(-length // _BLOCK)

    def blocks(y: Tensor) -> Tensor:
        return reshape(pad(y, [(0, 0), (0, count * _BLOCK - length), (0, 0)]), (outer * count, _BLOCK, y.shape[2]))

    def ends(y: Tensor) -> Tensor:
        return reshape(y[:, -1], (outer, count, y.shape[2]))

    local = scanned(kind, blocks(x), None if starts is None else blocks(starts))
    fresh = None if starts is None else scanned("max", blocks(cast(starts, INT32))) > 0
    totals = scanned(kind, ends(local), None if fresh is None else ends(fresh))
    carried = reshape(pad(totals, [(0, 0), (1, -1), (0, 0)]), (outer * count, 1, inner))
    alone = constant(np.arange(count).reshape(count, 1, 1) == 0)
    shape = (outer, count, _BLOCK, inner)
    alone = alone if fresh is None else alone | reshape(fresh, (*shape[:3], 1))
    result = where(alone, reshape(local, shape), reshape(elementwise(COMBINATIONS[kind], carried, local), shape))
    return reshape(result, (outer, count * _BLOCK, inner))[:, :length]


def _may_be_long(x: Tensor) -> bool:
    """A short line of integers, such as a mask that is counted, loses nothing to one walk if a long one does come."""
    length = x.shape[1]
    examples = {
        dim.name: dim.high if dim.example is None or is_float(x.dtype) else dim.example for dim in unknowns(length)
    }
    return value_of(length, examples) > 4 * _BLOCK and not is_empty(x.shape)


def _in_two_levels(kind: str, x: Tensor) -> Tensor:
    """For a symbolic length. One walk covers the totals of all blocks. Primitives ask nothing of the length."""
    (outer, length, inner), op = x.shape, Scan(kind, False)
    count, (least, greatest) = (length + _BLOCK - 1) // _BLOCK, extremes(x.dtype)
    identity = constant({"sum": 0, "product": 1, "max": least, "min": greatest}[kind], x.dtype)
    padded = apply(Pad((0, 0, 0), (0, count * _BLOCK - length, 0)), x, identity)
    local = apply(op, apply(Reshape((outer * count, _BLOCK, inner)), padded))
    ends = apply(Slice((0, _BLOCK - 1, 0), (1, 1, 1), (outer * count, 1, inner)), local)
    totals = apply(Pad((0, 1, 0), (0, 0, 0)), apply(op, apply(Reshape((outer, count, inner)), ends)), identity)
    carried = apply(Reshape(ends.shape), apply(Slice((0, 0, 0), (1, 1, 1), (outer, count, inner)), totals))
    result = apply(Reshape(padded.shape), elementwise(COMBINATIONS[kind], carried, local))
    return apply(Slice((0, 0, 0), (1, 1, 1), x.shape), result)


def running(kind: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    require_type(x, NUMBERS)
    axis = axis_of(x, axis)
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    lines = reshape(wide(x) if is_float(x.dtype) else x, shape)[:, :: -1 if reverse else 1]
    if exclusive and not is_empty(x.shape):
        lines = pad(lines, [(0, 0), (1, -1), (0, 0)], value=int(kind == "product"))
    return narrow(reshape(scanned(kind, lines)[:, :: -1 if reverse else 1], x.shape), x.dtype)


@operator
def cumsum(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum along an axis. `exclusive` leaves out each element itself, and `reverse` starts at the end."""
    return running("sum", x, axis, exclusive, reverse)


@operator
def cumprod(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running product along an axis."""
    return running("product", x, axis, exclusive, reverse)


@operator
def prod(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The product over any axes, in the type of x."""
    require_type(x, NUMBERS)
    axes = axes_of(x, axis)
    kept = [at for at in range(x.ndim) if at not in axes]
    shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at in kept]
    if is_empty(x.shape):
        return broadcast_to(constant(1, x.dtype), shape)
    return reshape(cumprod(reshape(permute(x, [*kept, *axes]), (math.prod(shape), -1)))[:, -1], shape)
