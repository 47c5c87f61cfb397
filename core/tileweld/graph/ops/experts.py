"""Products in which each row meets the matrix of one expert. No size depends on the routing.

They come down to `x @ gather(experts)`, whose kernel reads the chosen matrices where they lie.
"""

import functools
from collections.abc import Callable
from typing import Any

from tileweld.dtypes import INT32
from tileweld.errors import GraphError
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import constant, operator
from tileweld.graph.ops.elementwise import cast, minimum, where
from tileweld.graph.ops.scans import cumsum
from tileweld.graph.ops.shapes import broadcast_to, pad, positions, reshape, take
from tileweld.graph.ops.sorting import argsort
from tileweld.graph.sizes import is_empty
from tileweld.graph.tensor import Tensor

#: The rows of a tile: while the mean group has at most so many, and then above that.
_LOW_TILE, _HIGH_TILE = 16, 64


def _are_few(rows: Any, experts: int) -> bool:
    """Whether rows hardly share their experts, so that each had best stream its own."""
    return bool(rows <= max(experts, _LOW_TILE))


def _streamed(x: Tensor, experts: Tensor, choices: Tensor) -> Tensor:
    """x is (rows, depth), and the experts are (count, depth, columns)."""
    return (x[:, None] @ take(experts, choices))[:, 0]


@operator
def grouped_matmul(x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
    """The rows are sorted by expert, and `ends` has where each one's end. Any after the last give zeros."""
    if (x.ndim, experts.ndim, ends.shape) != (2, 3, experts.shape[:1]) or x.shape[1] != experts.shape[1]:
        raise GraphError(f"{x}, {experts} and {ends} aren't rows, a stack of matrices and an end for each")
    if is_empty((*x.shape, *experts.shape)):
        return broadcast_to(constant(0, x.dtype), (x.shape[0], experts.shape[2]))
    count, ends = x.shape[0], cast(ends, INT32)
    rows = positions(count, 0, 1)
    if _are_few(count, experts.shape[0]):
        y = _streamed(x, experts, _group_of(rows, ends))
    else:
        y = _in_tiles(x, experts, ends, _LOW_TILE if count <= _LOW_TILE * experts.shape[0] else _HIGH_TILE)
    return where((rows < ends[-1])[:, None], y, 0)


def routed(x: Tensor, choices: Tensor, experts: int, layer: Callable[..., Tensor]) -> Tensor:
    """Takes each row through each of its choices, and gives (rows, choices, columns).

    `layer` gets rows in any order, the choice of each, and a function that multiplies such rows by their experts.
    """
    count, flat = choices.shape[1], reshape(choices, choices.size)
    if _are_few(flat.size, experts):
        y = layer(take(x, positions(flat.size, 0, 1) // count), flat, functools.partial(_streamed, choices=flat))
    else:
        order = argsort(flat)
        ends = reductions.sum(cast(flat <= positions(experts, 0, 2), INT32), 1)
        y = layer(take(x, order // count), take(flat, order), functools.partial(grouped_matmul, ends=ends))
        y = take(y, argsort(order))
    return reshape(y, (*choices.shape, y.shape[1]))


def _group_of(places: Tensor, ends: Tensor) -> Tensor:
    return minimum(reductions.sum(cast(places[:, None] >= ends, INT32), 1), ends.size - 1)


def _in_tiles(x: Tensor, experts: Tensor, ends: Tensor, height: int) -> Tensor:
    """Each group is padded to whole tiles, with the rows that follow it."""
    tiles = x.shape[0] // height + experts.shape[0]
    starts = pad(ends, [(1, -1)])
    padded = (ends - starts + (height - 1)) // height * height
    padded_ends = cumsum(padded)
    #: How far the padding moves each group's rows.
    shifts = padded_ends - padded - starts

    firsts = positions(tiles, 0, 1) * height
    chosen = _group_of(firsts, padded_ends)
    sources = (firsts - take(shifts, chosen))[:, None] + positions(height, 0, 1)
    # There are tiles enough for any routing. The product's kernel skips the sums that this mask discards.
    # Nothing reads those tiles but float16's range check, which would scan each row of zeros to its end.
    products = where((firsts < padded_ends[-1])[:, None, None], take(x, sources) @ take(experts, chosen), 1)

    rows = positions(x.shape[0], 0, 1)
    return take(reshape(products, (tiles * height, experts.shape[2])), rows + take(shifts, _group_of(rows, ends)))
