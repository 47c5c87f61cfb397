"""Reductions, softmax and global pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, INT64, is_float, limits
from tileweld.frontends.onnx.node import Node, Result, converts
from tileweld.graph import ops
from tileweld.graph.ops.call import axes_of, axis_of, integer
from tileweld.graph.ops.elementwise import accumulator, narrow, wide
from tileweld.graph.tensor import Tensor

_KINDS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


# ONNX defines some as functions, but only for late opsets, and its LogSumExp overflows.
@converts(*(f"Reduce{kind}" for kind in _KINDS), by_value=(1,))
def _reduce(node: Node, *, axes: Sequence[int] = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Result:
    x, keep = node[0], bool(keepdims)
    chosen = axes_of(x, node.integers(1, axes) or (() if noop_with_empty_axes else None))
    count = math.prod(x.shape[axis] for axis in chosen)
    match node.info.op_type:
        case "ReduceSum":
            return ops.sum(x, chosen, keep)
        case "ReduceL1":
            return ops.sum(abs(x), chosen, keep)
        case "ReduceSumSquare":
            return ops.sum(x * x, chosen, keep)
        case "ReduceProd":
            return ops.prod(x, chosen, keep)
        case "ReduceLogSum":
            return narrow(ops.log(ops.sum(ops.cast(x, FLOAT32), chosen, keep)), x.dtype)
        case "ReduceLogSumExp":
            return narrow(ops.logsumexp(ops.cast(x, FLOAT32), chosen, keep), x.dtype)
        case "ReduceMean":
            return ops.mean(x, chosen, keep)
        case "ReduceL2" if not is_float(x.dtype):
            if node.on_host:
                return np.asarray(
                    np.sqrt(np.sum(node.array(0).astype(np.float64) ** 2, chosen, keepdims=keep)), node.value(0).dtype
                )
            return ops.cast(_whole_length(ops.cast(x, accumulator(x.dtype)), chosen, keep), x.dtype)
        case "ReduceL2":
            return narrow(ops.sqrt(ops.sum(wide(x) * wide(x), chosen, keep)), x.dtype)
    if not count and (dtype := node.value(0).dtype).kind in "iu":
        shape = ops.sum(x, chosen, keep).shape
        return np.full(shape, limits(dtype).min if node.info.op_type == "ReduceMax" else limits(dtype).max, dtype)
    return (ops.max if node.info.op_type == "ReduceMax" else ops.min)(x, chosen, keep)


def _whole_length(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """The root of the sum of squares, rounded down: exact below 2²⁴, and as good as a float32 from there."""
    floats = ops.cast(x, FLOAT32)
    estimate = ops.sqrt(ops.sum(floats * floats, axes, keep))
    # The sum may wrap, but its distance from the square of a good estimate doesn't.
    total, root = ops.sum(x * x, axes, keep), ops.cast(estimate, x.dtype)
    step = ops.round(ops.cast(total - root * root, FLOAT32) / ops.maximum(estimate * 2, 1))
    better = root + ops.cast(step, x.dtype)
    return ops.where(estimate < 2.0**24, better - ops.cast(total - better * better < 0, x.dtype), root)


@converts("ArgMax", "ArgMin")
def _arg(node: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    find = ops.argmax if node.info.op_type == "ArgMax" else ops.argmin
    node.wide_type = INT64
    return find(node[0], axis, bool(keepdims), bool(select_last_index))


def _log_softmax_near_zero(x: Tensor, axis: Any = -1) -> Tensor:
    """Keeps the tiny logarithm of a probability near 1. For a device, the simplifier finds this form."""
    shifted = wide(x) - ops.max(wide(x), axis, keepdims=True)
    is_peak = ops.equal(shifted, 0)
    others = ops.sum(ops.where(is_peak, 0, ops.exp(shifted)), axis, keepdims=True)
    ties = ops.sum(ops.cast(is_peak, FLOAT32), axis, keepdims=True) - 1
    return narrow(shifted - ops.log1p(others + ties), x.dtype)


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node, *, axis: int | None = None) -> Tensor:
    x = node[0]
    normalize: Any = ops.softmax if node.info.op_type == "Softmax" else ops.log_softmax
    if node.on_host and node.info.op_type == "LogSoftmax":
        normalize = _log_softmax_near_zero
    if node.opset >= 13:
        return normalize(x, -1 if axis is None else axis)
    # Earlier opsets view the input as a matrix, whose rows start at the axis.
    return normalize(x, range(axis_of(x, 1 if axis is None else axis), x.ndim))


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    x, pool = node[0], ops.max if node.info.op_type == "GlobalMaxPool" else ops.mean
    return pool(x, range(2, x.ndim), keepdims=True)


def _norm(x: Tensor, axes: Sequence[int], p: int) -> Tensor:
    total = ops.sum(abs(wide(x)) ** integer(p, "p", least=1), axes, keepdims=True)
    return total if p == 1 else ops.sqrt(total) if p == 2 else total ** (1 / p)


@converts("GlobalLpPool")
def _global_lp_pool(node: Node, *, p: int = 2) -> Tensor:
    x = node[0]
    return narrow(_norm(x, range(2, x.ndim), p), x.dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node, *, axis: int = -1, p: int = 2) -> Tensor:
    x = node[0]
    norm = _norm(x, [axis], p)
    return narrow(ops.where(ops.equal(norm, 0), 0, wide(x) / norm), x.dtype)
