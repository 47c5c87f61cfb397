"""Gathers and scatters by several indices. Each becomes one index into the flattened axes.

A scatter sorts its indices, and each result then looks up its own updates. That needs no atomics, and fixes the order.
"""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from tileweld.dtypes import INDICES, INT32, as_dtype
from tileweld.errors import GraphError
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import Operand, apply, axis_of, choice, constant, integer, operator, size, tensor
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import accumulator, cast, elementwise, equal, narrow, not_equal, where
from tileweld.graph.ops.scans import COMBINATIONS, scanned
from tileweld.graph.ops.shapes import along, as_int32, broadcast_to, pad, positions, reshape, stack, take
from tileweld.graph.ops.sorting import first_in_order
from tileweld.graph.primitives import Locate
from tileweld.graph.primitives.rules import broadcasts, common_type, require_type
from tileweld.graph.sizes import is_empty, is_exactly, is_fixed, is_within, likely
from tileweld.graph.tensor import Tensor

#: Sorting a symbolic number of indices takes many kernels. Where they start out few, each result compares them all.
_FEW_PAIRS, _MOST_PAIRS = 2**20, 2**28


def _within(indices: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Counts negative indices from the end, and checks them all. For several axes, their last axis runs over those."""
    require_type(indices, INDICES)
    extents = [x.shape[axis] for axis in axes]
    limit = constant(extents[0], INT32) if len(axes) == 1 else stack([constant(n, INT32) for n in extents])
    words, bound = cast(indices, INT32), cast(limit, indices.dtype)
    return required(
        where(words < 0, words + limit, words),
        (indices >= -bound) & (indices < bound),
        f"{limit.origin.operator}: an index in {indices} is out of range for the axes {list(axes)} of {x}",
    )


def _flat_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if indices.ndim != x.ndim or any(n > x.shape[at] for at, n in enumerate(indices.shape) if at != axis):
        raise GraphError(f"{indices} must have the rank of {x}, and be no larger on any axis but {axis}")
    flat = _within(indices, x, [axis]) * math.prod(x.shape[axis + 1 :])
    for at, extent in enumerate(indices.shape):
        if at != axis and not is_exactly(extent, 1):
            flat += positions(extent, at, x.ndim) * math.prod(x.shape[at + 1 :])
    return flat


def _flat_tuples(x: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """x as a matrix with a row for each tuple, and the row that each of the indices names."""
    if indices.ndim <= batch or (end := batch + indices.shape[-1]) > x.ndim:
        raise GraphError(f"the last axis of {indices} must hold an index for each of the first few axes of {x}")
    if not all(map(broadcasts, x.shape[:batch], indices.shape)):
        raise GraphError(f"the first {batch} axes of {x} and {indices} must be the same")
    flat = broadcast_to(constant(0, INT32), indices.shape[:-1])
    checked = _within(indices, x, range(batch, end)) if end > batch else indices
    for at in range(end):
        flat = flat * x.shape[at] + (positions(x.shape[at], at, flat.ndim) if at < batch else checked[..., at - batch])
    return reshape(x, (math.prod(x.shape[:end]), math.prod(x.shape[end:]))), flat


def _located(flat: Tensor, extent: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts the indices, those in that order, and where each position is last among them, or -1."""
    order = first_in_order(flat[None], flat.size)[0]
    targets = take(flat, order)
    return order, targets, apply(Locate(extent), targets)


def replaced(x: Tensor, flat: Tensor, updates: Tensor, axis: int) -> Tensor:
    """x with the slices of `updates` at a vector of indices along one axis. The last wins. Nothing checks them."""
    extent, pairs = x.shape[axis], x.shape[axis] * flat.size
    if is_exactly(flat.size, 1):
        return where(along(equal(flat, positions(extent, 0, 1)), axis, x.ndim), updates, x)
    if not is_fixed(pairs) and likely(pairs) <= _FEW_PAIRS and is_within(pairs, 0, _MOST_PAIRS):
        hits = equal(flat, positions(extent, 0, 2))
        last = latest = reductions.max(where(hits, positions(flat.size, 1, 2), -1), 1)
    else:
        order, _, last = _located(flat, extent)
        latest = take(order, last)
    return where(along(last >= 0, axis, x.ndim), take(updates, latest, axis), x)


def _scattered(rows: Tensor, flat: Tensor, updates: Tensor, reduction: str | None) -> Tensor:
    common_type((rows, updates))
    kind = None if reduction is None else choice(reduction, "the reduction", list(COMBINATIONS))
    if is_empty(updates.shape):
        return rows
    flat, updates = reshape(flat, flat.size), reshape(updates, (flat.size, rows.shape[1]))
    if kind is None:
        return replaced(rows, flat, updates, 0)
    order, targets, last = _located(flat, rows.shape[0])
    old, new = (cast(y, accumulator(y.dtype)) for y in (rows, updates))
    starts = not_equal(targets, pad(targets, [(1, -1)], value=-1))
    totals = scanned(kind, take(new, order)[None], starts[None, :, None])[0]
    return where(last[:, None] >= 0, narrow(elementwise(COMBINATIONS[kind], old, take(totals, last)), rows.dtype), rows)


@operator
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """Picks each element by its own index along an axis, as `torch.gather` does. One out of range fails the run."""
    x, indices = tensor(x), tensor(indices, INT32)
    return take(reshape(x, x.size), _flat_along(x, indices, axis_of(x, axis)))


@operator
def gather_nd(x: Operand, indices: Operand, batch_axes: int = 0) -> Tensor:
    """Picks the slices of x that the tuples along the last axis of `indices` name, after any batch axes."""
    x, indices, batch = tensor(x), tensor(indices, INT32), integer(batch_axes, "batch_axes", least=0)
    rows, flat = _flat_tuples(x, indices, batch)
    return reshape(take(rows, flat), flat.shape + x.shape[batch + indices.shape[-1] :])


@operator
def scatter(x: Operand, indices: Operand, updates: Operand, axis: int = -1, reduction: str | None = None) -> Tensor:
    """x with `updates` where `take_along_axis` would read. The last wins, or a "sum", "product", "max" or "min"."""
    x, indices = tensor(x), tensor(indices, INT32)
    flat, updates = _flat_along(x, indices, axis_of(x, axis)), broadcast_to(tensor(updates, x.dtype), indices.shape)
    return reshape(_scattered(reshape(x, (x.size, 1)), flat, updates, reduction), x.shape)


@operator
def scatter_nd(x: Operand, indices: Operand, updates: Operand, reduction: str | None = None) -> Tensor:
    """x with `updates` where `gather_nd` would read, and a `reduction` as in `scatter`."""
    x, indices = tensor(x), tensor(indices, INT32)
    rows, flat = _flat_tuples(x, indices, 0)
    updates = broadcast_to(tensor(updates, x.dtype), flat.shape + x.shape[indices.shape[-1] :])
    return reshape(_scattered(rows, flat, updates, reduction), x.shape)


@operator
def one_hot(indices: Tensor, depth: int, axis: int = -1, dtype: DTypeLike = "float32") -> Tensor:
    """1 at each index along a new axis, and 0 elsewhere. A negative index counts from the end."""
    require_type(indices, INDICES)
    indices = as_int32(indices)
    depth, axis = size(depth, "the depth", least=0), axis_of(indices[..., None], axis)
    spread = reshape(where(indices < 0, indices + depth, indices), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    return cast(equal(spread, positions(depth, axis, spread.ndim)), as_dtype(dtype))
