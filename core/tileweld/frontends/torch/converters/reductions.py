"""Reductions, scans and softmax."""

import math
from typing import Any

from tileweld.dtypes import BOOL, FLOAT32, INT32
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.ops.call import axes_of, constant
from tileweld.graph.ops.elementwise import wide
from tileweld.graph.ops.reductions import mean_and_squares
from tileweld.graph.ops.scans import running
from tileweld.graph.ops.shapes import positions, with_rank
from tileweld.graph.tensor import Tensor


def _axes(x: Tensor, dim: Any) -> list[int]:
    """No axes mean all. A scalar takes axis 0 or -1 too."""
    return [*range(x.ndim)] if not x.ndim or dim is None or dim == [] else [dim] if isinstance(dim, int) else dim


@converts("sum sum.dim_IntList prod prod.dim_int")
def _total(step: Step, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    function = ops.sum if step.kind == "sum" else ops.prod
    return function(step.wide(x), _axes(x, dim), keepdim)


@converts("mean mean.dim logsumexp")
def _mean(step: Step, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return getattr(ops, step.kind)(step.wide(x), _axes(x, dim), keepdim)


@converts("amax amin max min argmax argmin")
def _extreme(step: Step, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return getattr(ops, step.kind.replace("am", "m"))(x, _axes(x, dim), keepdim)


@converts("max.dim min.dim")
def _extreme_and_place(step: Step, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [getattr(ops, name)(x, _axes(x, dim), keepdim) for name in (step.kind, f"arg{step.kind}")]


@converts("any any.dim any.dims")
def _any(step: Step, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return ops.max(ops.cast(ops.cast(x, BOOL), INT32), [] if dim == [] else _axes(x, dim), keepdim) > 0


@converts("var.correction var_mean.correction")
def _variance(step: Step, x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> Any:
    axes = axes_of(x, _axes(x, dim))
    count = constant(math.prod(x.shape[axis] for axis in axes), FLOAT32) - (1 if correction is None else correction)
    shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdim or at not in axes]
    mean, squares = (ops.reshape(each, shape) for each in mean_and_squares(x, axes))
    variance = squares / ops.relu(count)
    return variance if step.kind == "var" else [variance, mean]


@converts("cumsum cumprod")
def _running(step: Step, x: Tensor, dim: int) -> Tensor:
    return ops.reshape(getattr(ops, step.kind)(with_rank(step.wide(x), 1), dim), x.shape)


@converts("cummax cummin")
def _running_extreme(step: Step, x: Tensor, dim: int) -> list[Tensor]:
    """Of equal elements, the last one counts."""
    line = with_rank(step.wide(x), 1)
    extremes = running(step.kind[3:], line, dim)
    is_record = ops.equal(line, extremes) | ops.not_equal(line, line)
    places = running("max", ops.where(is_record, positions(line.shape[dim], dim % line.ndim, line.ndim), 0), dim)
    return [ops.reshape(each, x.shape) for each in (extremes, places)]


@converts("_softmax _log_softmax")
def _softmax(step: Step, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return getattr(ops, step.kind[1:])(step.wide(x), _axes(x, dim))


def safe_softmax(scores: Tensor, axes: list[int]) -> Tensor:
    """Gives zeros for a row whose scores are all -inf. Fusion knows this spelling."""
    wholly_masked = ops.equal(ops.max(scores, axes, keepdims=True), -math.inf)
    return ops.where(wholly_masked, 0, ops.softmax(scores, axes))


@converts("_safe_softmax")
def _safe_softmax(step: Step, x: Tensor, dim: int) -> Tensor:
    return safe_softmax(step.wide(x), _axes(x, dim))


@converts("linalg_vector_norm")
def _norm(step: Step, x: Tensor, order: float, dim: Any, keepdim: bool) -> Tensor:
    x, axes = step.wide(x), _axes(x, dim)
    if math.isinf(order):
        return (ops.max if order > 0 else ops.min)(abs(x), axes, keepdim)
    if order == 0:
        return ops.sum(ops.cast(ops.not_equal(x, 0), FLOAT32), axes, keepdim)
    return (
        ops.sqrt(ops.sum(x * x, axes, keepdim))
        if order == 2
        else ops.sum(abs(x) ** order, axes, keepdim) ** (1 / order)
    )


@converts("_cdist_forward")
def _distances(step: Step, a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    return _norm(step, wide(a)[..., None, :] - wide(b)[..., None, :, :], order, -1, False)
