"""Gathers, scatters, scans and sorting."""

import numpy as np

from tileweld.dtypes import BOOL, INT32, INT64, UINT8, carrier
from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, Typed, converts, one_of
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops.call import axis_of, constant
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.shapes import along, as_int32, positions
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.sizes import is_empty, is_fixed
from tileweld.graph.tensor import Array, Tensor, check_table

_REDUCTIONS = {"none": None, "add": "sum", "sub": "sum", "mul": "product", "max": "max", "min": "min"}


@converts("GatherElements")
def _gather_elements(node: Node, *, axis: int = 0) -> Tensor:
    return ops.take_along_axis(node[0], node[1], axis)


@converts("GatherND")
def _gather_nd(node: Node, *, batch_dims: int = 0) -> Tensor:
    return ops.gather_nd(node[0], node[1], batch_dims)


@converts("Scatter", "ScatterElements", "ScatterND", lacks=one_of(reduction=tuple(_REDUCTIONS)))
def _scatter(node: Node, *, axis: int = 0, reduction: str = "none") -> Tensor:
    (x, indices, updates), kind = node.tensors(), _REDUCTIONS[reduction]
    updates = -updates if reduction == "sub" else updates
    if node.info.op_type == "ScatterND":
        return ops.scatter_nd(x, indices, updates, kind)
    return ops.scatter(x, indices, updates, axis, kind)


@converts("CumSum", "CumProd", by_value=(1,))
def _running(node: Node, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    scan = ops.cumsum if node.info.op_type == "CumSum" else ops.cumprod
    return scan(node[0], node.scalar(1), bool(exclusive), bool(reverse))


@converts("TopK", by_value=(1,))
def _top_k(node: Node, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1) -> list[Tensor | Typed]:
    if node.on_host:  # Sorting takes no float64 or uint64. Its ranks are in the same order.
        ranks = np.unique(node.array(0), return_inverse=True)[1].reshape(node[0].shape)
        indices = ops.topk(constant(ranks, INT32), node.scalar(1, k), axis, bool(largest))[1]
        return [ops.take_along_axis(node[0], indices, axis), Typed(indices, INT64)]
    values, indices = ops.topk(node[0], node.size(1, k), axis, bool(largest))
    return [values, Typed(indices, INT64)]


@converts("OneHot", by_value=(1,))
def _one_hot(node: Node, *, axis: int = -1) -> Typed:
    indices, values = ops.cast(node[0], INT64 if node[0].dtype == INT64 else INT32), ops.reshape(node[2], 2)
    depth = node.size(1)
    hot = ops.one_hot(indices, int(depth) if isinstance(depth, float) else depth, axis, BOOL)
    return Typed(ops.where(hot, values[1], values[0]), node.value(2).dtype)


@converts("Hardmax")
def _hardmax(node: Node, *, axis: int | None = None) -> Tensor:
    given = x = node[0]
    axis = axis_of(x, (1 if node.opset < 13 else -1) if axis is None else axis)
    if node.opset < 13:
        x = ops.reshape(x, (*x.shape[:axis], -1))
    return ops.reshape(ops.one_hot(ops.argmax(x, axis), x.shape[axis], axis, x.dtype), given.shape)


@converts("EyeLike", unread=(0,))
def _eye_like(node: Node, *, dtype: int = 0, k: int = 0) -> Array | Typed:
    if len(shape := node.value(0).shape) != 2:
        raise GraphError(f"its input must be a matrix, but has shape {shape}")
    kind = numpy_type(dtype) if dtype else node.value(0).dtype
    if not is_fixed(*shape):
        diagonal = ops.equal(positions(shape[1], 1, 2) - positions(shape[0], 0, 2), k)
        return Typed(ops.cast(diagonal, carrier(kind)), kind)
    check_table(*shape)
    return np.eye(shape[0], shape[1], k, UINT8).astype(kind)


def reversed_within(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    """Reverses the first `lengths` of each sequence."""
    steps, lengths = positions(x.shape[time], time, x.ndim), along(as_int32(lengths), batch, x.ndim)
    return ops.take_along_axis(
        x, ops.broadcast_to(ops.where(steps < lengths, lengths - 1 - steps, steps), x.shape), time
    )


@converts("ReverseSequence")
def _reverse_sequence(node: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = node[0]
    return reversed_within(x, node[1], axis_of(x, time_axis), axis_of(x, batch_axis))


def overwritten(cache: Tensor, update: Tensor, starts: Tensor, axis: int, circular: bool = False) -> Tensor:
    """The cache with the update along an axis, from each batch's own start."""
    offsets = positions(cache.shape[axis], axis, cache.ndim) - along(starts, 0, cache.ndim)
    offsets = offsets % cache.shape[axis] if circular else offsets
    inside = (offsets >= 0) & (offsets < update.shape[axis])
    indices = ops.broadcast_to(ops.where(inside, offsets, 0), cache.shape)
    return ops.where(inside, ops.take_along_axis(update, indices, axis), cache) if not is_empty(update.shape) else cache


@converts("TensorScatter", lacks=one_of(mode=("linear", "circular")))
def _tensor_scatter(node: Node, *, axis: int = -2, mode: str = "linear") -> Tensor:
    cache, update, starts = node[0], node[1], node.get(2, constant([0], INT32))
    axis = axis_of(cache, axis)
    require_rank(update, cache.ndim, "that of the cache")
    if mode == "linear":
        fits = (starts >= 0) & (starts <= cache.shape[axis] - update.shape[axis])
        starts = required(starts, fits, f"{node.info.label}: the update would lie outside the cache")
    else:
        starts = starts % cache.shape[axis_of(cache, axis)]
    return overwritten(cache, update, ops.cast(starts, INT32), axis, mode == "circular")
