"""Gathers, scatters and sorting."""

import math
from typing import Any

from tileweld.dtypes import BOOL, INDICES, INT32, extremes, is_float
from tileweld.errors import GraphError
from tileweld.frontends.torch import overwriting
from tileweld.frontends.torch.converters.shapes import permuted
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.intervals import lies_within
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.indexing import replaced
from tileweld.graph.ops.shapes import as_int32, positions, take, with_rank
from tileweld.graph.sizes import MAX_LENGTH, bounds, is_empty, same
from tileweld.graph.tensor import Tensor

Indices = list[Tensor | None]


def _checked(step: Step, indices: Tensor, extent: Any, wraps: bool = False) -> Tensor:
    """Only indexing with brackets counts a negative index from the end."""
    if lies_within(indices, 0, extent - 1):
        return ops.cast(indices, INT32)
    least = -extent if wraps else 0
    if not step.kind.startswith("_unsafe"):
        message = f"{step.label}: an index is out of range. Indices must be from {least} to {extent - 1}"
        indices = required(indices, (indices >= least) & (indices < extent), message)
    indices = ops.cast(indices, INT32)
    return ops.where(indices < 0, indices + extent, indices) if wraps else indices


@converts("embedding")
def _embedding(step: Step, table: Tensor, indices: Tensor, *for_gradients: Any) -> Tensor:
    return take(table, _checked(step, indices, table.shape[0]))


@converts("index_select")
def _index_select(step: Step, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    line = with_rank(x, 1)
    y = take(line, _checked(step, with_rank(indices, 1), line.shape[dim]), dim % line.ndim)
    return y if x.ndim else ops.reshape(y, ())


@converts("gather")
def _gather(step: Step, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    if not indices.size:
        return ops.broadcast_to(constant(0, x.dtype), indices.shape)
    x = with_rank(x, 1)
    return ops.reshape(ops.take_along_axis(x, _checked(step, with_rank(indices, 1), x.shape[dim]), dim), indices.shape)


def _merged(step: Step, x: Tensor, indices: Indices) -> tuple[Tensor, Tensor, list[int]]:
    """x with its indexed axes as one, the index into that, and the order that the axes have there.

    They stay in place if they are neighbours, and otherwise come first.
    """
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype not in INDICES for index in used.values()):
        raise GraphError("a mask picks a number of elements that shows only in a run")
    flat, *rest = (_checked(step, index, x.shape[axis], True) for axis, index in used.items())
    for axis, index in zip(list(used)[1:], rest, strict=True):
        flat = flat * x.shape[axis] + index
    before = [*range(min(used))] if max(used) - min(used) < len(used) else []
    after = [axis for axis in range(x.ndim) if axis not in (*before, *used)]
    shape = (*x.shape[: len(before)], math.prod(x.shape[axis] for axis in used), *(x.shape[axis] for axis in after))
    order = [*before, *used, *after]
    return ops.reshape(permuted(x, order), shape), flat, order


@converts("index.Tensor _unsafe_index.Tensor")
def _index(step: Step, x: Tensor, indices: Indices) -> Tensor:
    used = {axis: index for axis, index in enumerate(indices) if index is not None and index.dtype in INDICES}
    count, first = sum(index is not None for index in indices), min(used, default=0)
    if [*used] == [*range(first, first + count)] and max(index.ndim for index in used.values()) == count:
        # An index for each axis of a grid, as resizing and masks have them, needs no table of the grid's size.
        lines = [with_rank(index, count) for index in used.values()]
        if all(same([line.size], [line.shape[at]]) for at, line in enumerate(lines)):
            for axis, line in zip(used, lines, strict=True):
                x = take(x, _checked(step, ops.reshape(line, line.size), x.shape[axis], True), axis)
            return x
    rows, flat, order = _merged(step, x, indices)
    return take(rows, flat, order.index(first))


def _combined(step: Step, function: Any, x: Tensor, updates: Tensor, reduction: str | None) -> Tensor:
    if reduction is None:
        return function(x, step.typed(updates))
    return function(step.wide(x), step.wide(updates))


def _replaced(x: Tensor, indices: Tensor, new: Tensor, axis: int) -> Tensor:
    written = overwriting.at_indices(x, indices, new, axis)
    return replaced(x, indices, new, axis) if written is None else written


@converts("index_put _unsafe_index_put")
def _index_put(step: Step, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    (first, mask), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    if mask.dtype == BOOL and not others and values.size == 1:
        mask, value = ops.reshape(mask, mask.shape + (1,) * (x.ndim - first - mask.ndim)), ops.reshape(values, ())
        return ops.where(mask, step.wide(x) + step.wide(value) if accumulate else step.wide(value), step.wide(x))
    rows, flat, order = _merged(step, x, indices)
    at = order.index(first)
    shape = (*rows.shape[:at], *flat.shape, *rows.shape[at + 1 :])
    values = ops.broadcast_to(ops.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)
    values, front = ops.reshape(values, (*shape[:at], flat.size, *rows.shape[at + 1 :])), _to_front(at, rows.ndim)
    if accumulate or is_empty(values.shape):
        old, new = (ops.permute(step.wide(each), front) for each in (rows, values))
        y = ops.permute(ops.scatter_nd(old, ops.reshape(flat, (flat.size, 1)), new, "sum"), _inverse(front))
    else:
        y = _replaced(rows, ops.reshape(flat, flat.size), step.typed(values), at)
    return permuted(ops.reshape(y, [x.shape[axis] for axis in order]), _inverse(order))


@converts("index_copy")
def _index_copy(step: Step, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    line, source = with_rank(x, 1), with_rank(source, 1)
    dim %= line.ndim
    if (
        index.ndim > 1
        or source.dtype != x.dtype
        or source.shape != (*line.shape[:dim], index.size, *line.shape[dim + 1 :])
    ):
        raise GraphError(f"{source} isn't one slice of {x} for each of {index}")
    if is_empty(source.shape):
        return x
    flat = _checked(step, with_rank(index, 1), line.shape[dim])
    return ops.reshape(_replaced(line, flat, source, dim), x.shape)


def _to_front(axis: int, rank: int) -> list[int]:
    return [axis, *range(axis), *range(axis + 1, rank)]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


_REDUCTIONS = {"add": "sum", "mean": "sum", "multiply": "product", "prod": "product", "amax": "max", "amin": "min"}


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two")
def _scatter(
    step: Step, x: Tensor, dim: int, indices: Tensor, source: Any, reduce: Any = None, include_self: bool = True
) -> Tensor:
    if not indices.size:
        return x
    reduction = "sum" if step.kind == "scatter_add" else _REDUCTIONS.get(reduce, reduce)
    y, source = with_rank(x, 1), step.typed(source)
    indices = _checked(step, with_rank(indices, 1), y.shape[dim])
    source = source[tuple(map(slice, indices.shape))] if source.ndim else source
    if not include_self:
        low, high = extremes(y.dtype)
        y = ops.scatter(y, indices, {"sum": 0, "product": 1, "max": low, "min": high}[reduction], dim)
    y = _combined(step, lambda old, new: ops.scatter(old, indices, new, dim, reduction), y, source, reduction)
    if reduce == "mean":
        counts = ops.scatter(ops.broadcast_to(constant(int(include_self), y.dtype), y.shape), indices, 1, dim, "sum")
        y = y / ops.maximum(counts, 1) if is_float(y.dtype) else y // ops.maximum(counts, 1)
    return ops.reshape(y, x.shape)


@converts("masked_scatter")
def _masked_scatter(step: Step, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = ops.where(mask, ops.broadcast_to(constant(True), x.shape), False)
    counts = ops.reshape(ops.cumsum(ops.reshape(ops.cast(mask, INT32), mask.size)), mask.shape)
    counts = required(counts, counts <= source.size, f"{step.label}: the mask picks more elements than the source has")
    return ops.where(mask, take(ops.reshape(source, source.size), counts - 1), x) if source.size else x


def _first(x: Tensor, count: Any, dim: int, largest: bool) -> list[Tensor]:
    line = with_rank(ops.cast(x, INT32) if x.dtype == BOOL else x, 1)
    return [y if x.ndim else ops.reshape(y, ()) for y in ops.topk(line, count, dim, largest)]


@converts("topk")
def _topk(step: Step, x: Tensor, count: Any, dim: int, largest: bool, in_order: bool) -> list[Tensor]:
    return _first(x, count, dim, largest)


@converts("sort sort.stable")
def _sort(step: Step, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> list[Tensor]:
    return _first(x, with_rank(x, 1).shape[dim], dim, descending)


@converts("searchsorted.Tensor")
def _search(
    step: Step, edges: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    if edges.dtype != x.dtype:
        raise GraphError("its operands differ in type")
    edges = edges if sorter is None else ops.take_along_axis(edges, sorter)
    count, found = edges.shape[-1], ops.broadcast_to(constant(0, INT32), x.shape)
    for bit in reversed(range(min(bounds(count)[1], MAX_LENGTH).bit_length() if x.size else 0)):
        tried = ops.minimum(found + 2**bit, count)
        edge = take(edges, tried - 1) if edges.ndim == 1 else ops.take_along_axis(edges, tried - 1)
        found = ops.where(edge > x if right or side == "right" else edge >= x, found, tried)
    return found


@converts("_embedding_bag_forward_only _embedding_bag")
def _bags(step: Step, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    """For its gradient, it also gives each index's bag, each bag's size, and the rows of the maxima, as CUDA does."""
    _, mode, _, weights, has_end, padding = options
    rows, count = step.wide(_embedding(step, table, indices)), offsets.shape[0] - has_end
    rows = rows if weights is None else rows * step.wide(weights)[:, None]
    # What belongs to no bag goes to one more.
    bags = _search(step, as_int32(offsets), positions(indices.size, 0, 1), True, True, None, None) - 1
    bags = ops.where(ops.equal(indices, padding), count, bags)[:, None]

    def gathered(start: float, parts: Tensor, reduction: str) -> Tensor:
        blank = ops.broadcast_to(constant(start, parts.dtype), (count + 1, parts.shape[1]))
        return ops.scatter_nd(blank, bags, parts, reduction)

    sizes = gathered(0, ops.broadcast_to(step.wide(1), bags.shape), "sum")
    if mode == 2:
        peaks = gathered(-math.inf, rows, "max")
        y = ops.where(sizes > 0, peaks, 0)
    else:
        y = gathered(0, rows, "sum") / (ops.maximum(sizes, 1) if mode else 1)
    results = [y[:count], bags[:, 0], sizes[: offsets.shape[0], 0]]
    if mode == 2 and step.dtypes[3] is not None and indices.size:
        is_peak = ops.equal(rows, take(peaks, bags[:, 0])) | ops.not_equal(rows, rows)
        firsts = gathered(2**31 - 1, ops.where(is_peak, positions(indices.size, 0, 2), 2**31 - 1), "min")
        results.append(take(indices, ops.minimum(firsts[:count], indices.size - 1)))
    else:
        results.append(ops.broadcast_to(constant(0, INT32), results[0].shape if mode == 2 else [0]))
    return results
