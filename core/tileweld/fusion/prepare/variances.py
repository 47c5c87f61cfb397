"""Takes the mean and the variance of long rows in one sweep, which all of the device shares.

Short pieces are summed relative to their first elements, so little cancels in their variances, however far their means
are from 0. Chan's formula merges those. A row that one workgroup can keep at hand is left as it is, since the whole
norm is then one kernel.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, largest_team
from tileweld.dtypes import FLOAT32, HALVES
from tileweld.fusion.prepare.reductions import reduced
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Cast, Constant, Elementwise, Reduce, Reshape, Slice
from tileweld.graph.sizes import is_fixed, typical
from tileweld.graph.tensor import MAX_RANK, Op, Tensor, derive

_LONG_ROW = 2**14
#: The lengths of a piece. Whole vectors come first, and then long ones.
_PIECES = sorted(range(128, 15, -1), key=lambda length: length % 8 > 0)
#: A row's elements for each invocation of a workgroup that its registers keep, and that its cache does.
_IN_REGISTERS, _IN_CACHE = 32, 64
#: Fewer elements than this, side by side, waste most of each load.
_LEAST_RUN = 8


class Variance(NamedTuple):
    """`squares` is the sum of squared differences of `x` from its mean."""

    x: Tensor
    squares: Tensor
    #: The shape of `x` with an axis for the pieces and one for their elements, and which of its axes are reduced.
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    piece_axis: int


def long_variances(order: Sequence[Tensor], capabilities: Capabilities) -> dict[Tensor, Variance]:
    """Those to take in pieces, by their means."""
    found = {}
    for squares in order:
        if (mean := _mean_behind(squares)) is None:
            continue
        if variance := _in_pieces(mean.inputs[0].inputs[0], squares, capabilities):
            found[mean] = variance
    return found


def _mean_behind(squares: Tensor) -> Tensor | None:
    """Its mean, if it is sum((x - mean(x))²) in float32."""
    if not isinstance(squares.op, Reduce) or squares.op.kind != "sum" or squares.dtype != FLOAT32:
        return None
    (product,) = squares.inputs
    if product.op != Elementwise("multiply") or product.inputs[0] is not product.inputs[1]:
        return None
    if (centred := product.inputs[0]).op != Elementwise("subtract"):
        return None
    x, mean = centred.inputs
    if mean.op != Elementwise("divide") or x.shape != centred.shape:
        return None
    total, count = mean.inputs
    is_total = total.op == squares.op and total.inputs[0] is x and total.shape == mean.shape
    if not (is_total and isinstance(count.op, Constant) and count.size == 1):
        return None
    length = squares.op.terms(x.shape)
    return mean if is_fixed(length) and count.op.value.item() == np.float32(length) else None


def _in_pieces(x: Tensor, squares: Tensor, capabilities: Capabilities) -> Variance | None:
    assert isinstance(squares.op, Reduce)
    if (length := squares.op.terms(x.shape)) < _LONG_ROW:
        return None
    marked = ((axis in squares.op.axes, extent) for axis, extent in enumerate(x.shape) if extent != 1)
    runs = [(is_reduced, math.prod(n for _, n in run)) for is_reduced, run in groupby(marked, lambda pair: pair[0])]
    is_along, innermost = runs[-1]
    if is_along and _suits_a_workgroup(typical(squares.size), length, innermost, capabilities):
        return None
    at = max((at for at, (is_reduced, _) in enumerate(runs) if is_reduced), key=lambda at: runs[at][1])
    piece = next((n for n in _PIECES if runs[at][1] % n == 0), None)
    if piece is None or len(runs) >= MAX_RANK:
        return None
    runs[at : at + 1] = (True, runs[at][1] // piece), (True, piece)
    axes = tuple(axis for axis, (is_reduced, _) in enumerate(runs) if is_reduced)
    return Variance(x, squares, tuple(extent for _, extent in runs), axes, at + 1)


def _suits_a_workgroup(rows: int, length: int, run: int, capabilities: Capabilities) -> bool:
    """A row lies in runs. Each costs a cache line, so there may be only one for each invocation."""
    team = largest_team(capabilities)
    share = _IN_CACHE if rows <= capabilities.compute_units else _IN_REGISTERS
    return capabilities.kind == "gpu" and run >= _LEAST_RUN and length <= min(share, run) * team


def mean_and_squares(views: Materializer, variance: Variance, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` takes the place of the variance's own."""
    origin, shape, axis = variance.squares.origin, variance.shape, variance.piece_axis

    def then(op: Op | str, *inputs: Tensor) -> Tensor:
        return views.apply(Elementwise(op) if isinstance(op, str) else op, inputs, origin)

    def wide(values: Tensor) -> Tensor:
        return values if values.dtype == FLOAT32 else then(Cast(FLOAT32), values)

    def number(value: int) -> Tensor:
        return derive(Constant(np.array(value, FLOAT32)), [], origin)

    def merged(values: Tensor) -> Tensor:
        return reduced(views, Reduce("sum", variance.axes), values, origin)

    # A cast that the pieces shared with their first elements would have to be stored.
    pieces = then(Reshape(shape), x.inputs[0] if x.op == Cast(FLOAT32) and x.inputs[0].dtype in HALVES else x)
    origins = wide(then(Slice((0,) * len(shape), (1,) * len(shape), (*shape[:axis], 1, *shape[axis + 1 :])), pieces))
    shifted, length = then("subtract", wide(pieces), origins), number(shape[axis])
    totals = then(Reduce("sum", (axis,)), shifted)
    offsets = then("divide", totals, length)
    means = then("add", origins, offsets)
    squares = then(Reduce("sum", (axis,)), then("multiply", shifted, shifted))
    within = then("subtract", squares, then("multiply", totals, offsets))

    count = math.prod(shape[each] for each in variance.axes) // shape[axis]
    mean = then("divide", merged(means), number(count))
    apart = then("subtract", means, mean)
    between = then("multiply", then("multiply", apart, apart), length)
    as_before = Reshape(variance.squares.shape)
    return then(as_before, mean), then(as_before, merged(then("add", within, between)))
