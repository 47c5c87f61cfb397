"""The operators that make tensors from numbers, and those that only move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tileweld.dtypes import INT32, carrier
from tileweld.errors import GraphError
from tileweld.frontends.common.types import carried_constant
from tileweld.frontends.torch import overwriting
from tileweld.frontends.torch.converters.scalars import plain
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.ops.call import apply, constant, iota
from tileweld.graph.ops.ratios import Ratio
from tileweld.graph.ops.shapes import positions, take, tiled, with_rank
from tileweld.graph.primitives import Iota, Reshape
from tileweld.graph.sizes import is_fixed, same
from tileweld.graph.tensor import Tensor, counting

Sizes = list[Any]


@converts("alias clone detach lift_fresh_copy")
def _same(step: Step, x: Tensor) -> Tensor:
    return x


@converts("copy fill.Tensor fill.Scalar full_like")
def _overwritten(step: Step, x: Tensor, source: Any) -> Tensor:
    return ops.broadcast_to(step.cast(source) if isinstance(source, Tensor) else step.typed(source), x.shape)


@converts("full")
def _full(step: Step, shape: Sizes, value: Any) -> Tensor:
    return ops.broadcast_to(step.typed(value), shape)


@converts("empty.memory_format empty_strided empty_permuted")
def _empty(step: Step, shape: Sizes, layout: Any = None) -> Tensor:
    return _full(step, shape, 0)


@converts("scalar_tensor")
def _scalar(step: Step, value: Any) -> Tensor:
    return step.typed(value)


@converts("arange.start_step")
def _range(step: Step, start: Any, end: Any, stride: Any) -> Tensor:
    if not is_fixed(start, end) and not any(isinstance(n, float | Ratio) for n in (start, end, stride)):
        return iota((max(-((start - end) // int(stride)), 0),), start, int(stride), carrier(step.dtype))
    start, end, stride = (int(plain(n)) if step.dtype.kind in "iu" else plain(n) for n in (start, end, stride))
    count = max(math.ceil((end - start) / stride), 0)
    return carried_constant((start + counting(count) * stride).astype(step.dtype))


def unshaped(x: Tensor) -> Tensor:
    """Before any reshapes. PyTorch flattens around each product, which for two symbolic axes would cost a gather."""
    return unshaped(x.inputs[0]) if isinstance(x.op, Reshape) else x


@converts("view view_copy _unsafe_view")
def _view(step: Step, x: Tensor, shape: Sizes) -> Tensor:
    return ops.reshape(unshaped(x), shape)


@converts("permute permute_copy")
def _permute(step: Step, x: Tensor, dims: list[int]) -> Tensor:
    return ops.permute(x, dims) if x.ndim > 1 else x


@converts("expand")
def _expand(step: Step, x: Tensor, shape: Sizes, implicit: bool) -> Tensor:
    x = with_rank(x, len(shape))
    return ops.broadcast_to(x, [have if want == -1 else want for have, want in zip(x.shape, shape, strict=True)])


@converts("squeeze.dim squeeze.dims")
def _squeeze(step: Step, x: Tensor, dims: Any) -> Tensor:
    chosen = {dim % max(x.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in chosen or n != 1])


@converts("unsqueeze")
def _unsqueeze(step: Step, x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return ops.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@converts("slice.Tensor")
def _slice(step: Step, x: Tensor, dim: int, start: Any, end: Any, stride: int) -> Tensor:
    return ops.slice(x, [start], [end], [dim], [stride])


def _position(x: Tensor, dim: int, index: Any) -> Any:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise GraphError(f"index {index} is out of range for axis {dim} of {x}")
    return index + x.shape[dim] if index < 0 else index


@converts("select.int")
def _select(step: Step, x: Tensor, dim: int, index: Any) -> Tensor:
    dim, index = dim % x.ndim, _position(x, dim, index)
    return ops.reshape(ops.slice(x, [index], [index + 1], [dim]), x.shape[:dim] + x.shape[dim + 1 :])


@converts("slice_scatter")
def _slice_scatter(step: Step, x: Tensor, part: Tensor, dim: int, start: Any, end: Any, stride: int) -> Tensor:
    part, dim = step.typed(part), dim % x.ndim
    if same(part.shape, x.shape) or not part.size:
        return part if part.size else x
    start = 0 if start is None else max(start + x.shape[dim], 0) if start < 0 else start
    if stride == 1 and (written := overwriting.at_offset(x, start, part, dim)) is not None:
        return written
    if stride == 1 and is_fixed(start, x.shape[dim], part.shape[dim]):
        before, _, after = ops.split(x, [start, start + part.shape[dim]], dim)
        return ops.concat([before, part, after], dim)
    offset = positions(x.shape[dim], dim, x.ndim) - start
    inside = (offset >= 0) & (offset < part.shape[dim] * stride) & ops.equal(offset % stride, 0)
    return ops.where(inside, take(part, ops.reshape(offset / stride, -1), dim), x)


@converts("select_scatter")
def _select_scatter(step: Step, x: Tensor, part: Tensor, dim: int, index: Any) -> Tensor:
    part, dim, index = _unsqueeze(step, step.typed(part), dim), dim % x.ndim, _position(x, dim, index)
    if (written := overwriting.at_offset(x, index, part, dim)) is not None:
        return written
    return ops.where(ops.equal(positions(x.shape[dim], dim, x.ndim), index), part, x)


@converts("split_with_sizes")
def _split(step: Step, x: Tensor, sizes: Sizes, dim: int) -> list[Tensor]:
    return ops.split(x, list(itertools.accumulate(sizes))[:-1], dim)


@converts("cat")
def _concat(step: Step, tensors: list[Tensor], dim: int) -> Tensor:
    # PyTorch skips an empty vector, whatever the rank of the others.
    parts = [step.typed(x) for x in tensors if not same(x.shape, (0,))]
    return ops.concat(parts, dim) if parts else step.typed(tensors[0])


@converts("flip")
def _flip(step: Step, x: Tensor, dims: list[int]) -> Tensor:
    return ops.slice(x, [None] * len(dims), [None] * len(dims), dims, [-1] * len(dims)) if x.ndim and dims else x


@converts("repeat")
def _repeat(step: Step, x: Tensor, counts: Sizes) -> Tensor:
    return tiled(with_rank(x, len(counts)), counts)


def _widths(x: Tensor, flat: Sizes) -> list[Any]:
    return [(0, 0)] * (x.ndim - len(flat) // 2) + list(zip(flat[::2], flat[1::2], strict=True))[::-1]


@converts("constant_pad_nd")
def _pad(step: Step, x: Tensor, widths: Sizes, value: Any) -> Tensor:
    return ops.pad(x, _widths(x, widths), value=step.typed(value)) if widths else x


@converts(" ".join(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def _mirror(step: Step, x: Tensor, widths: Sizes) -> Tensor:
    for axis, (before, after) in enumerate(_widths(x, widths)):
        if not same((before, after), (0, 0)):
            last, places = x.shape[axis] - 1, apply(Iota((x.shape[axis] + before + after,), -before))
            x = take(x, last - abs(last - abs(places)) if "reflection" in step.kind else ops.relu(places), axis)
    return x


@converts("as_strided")
def _strided(step: Step, x: Tensor, shape: Sizes, strides: Sizes, offset: Any) -> Tensor:
    """The reader has made sure that x is the whole of its storage, in order."""
    return strided(x, shape, strides, offset)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """An input that stays as it is can be written in place."""
    return x if [*order] == [*range(x.ndim)] else ops.permute(x, order)


def strided(x: Tensor, shape: Sizes, strides: Sizes, offset: Any) -> Tensor:
    moving = [axis for axis, n in enumerate(shape) if n != 1]
    order = sorted(moving, key=lambda axis: -strides[axis])
    dense = [math.prod(shape[later] for later in order[at + 1 :]) for at in range(len(order))]
    if not offset and same([x.size, *dense], [math.prod(shape), *(strides[axis] for axis in order)]):
        y = ops.reshape(x, [shape[axis] for axis in order])
        return ops.reshape(ops.permute(y, np.argsort(order).tolist()), shape)
    places = constant(offset or 0, INT32)
    for axis in moving:
        places = places + positions(shape[axis], axis, len(shape)) * strides[axis]
    return take(ops.reshape(x, x.size), ops.broadcast_to(places, shape))


@converts("unfold")
def _unfold(step: Step, x: Tensor, dim: int, size: int, stride: int) -> Tensor:
    if not x.ndim:
        return ops.broadcast_to(x, (size,))
    dim %= x.ndim
    y = take(x, positions((x.shape[dim] - size) // stride + 1, 0, 2) * stride + positions(size, 1, 2), dim)
    return ops.permute(y, (*range(dim + 1), *range(dim + 2, y.ndim), dim + 1))


@converts("diagonal")
def _diagonal(step: Step, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    pair = (first % x.ndim, second % x.ndim)
    x = ops.permute(x, (*(axis for axis in range(x.ndim) if axis not in pair), *pair))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    *others, rows, columns = x.shape
    return take(
        ops.reshape(x, (*others, rows * columns)), positions(min(rows, columns), 0, 1) * (columns + 1), x.ndim - 2
    )


@converts("diagonal_scatter")
def _diagonal_scatter(step: Step, x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    if not part.size:
        return x
    first, second = first % x.ndim, second % x.ndim
    rows, columns = (positions(x.shape[axis], axis, x.ndim) for axis in (first, second))
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    spread = take(step.typed(part), positions(x.shape[first], 0, 2) + min(offset, 0), part.ndim - 1)
    spread = ops.permute(spread, np.argsort([*others, first, second]).tolist())
    return ops.where(ops.equal(columns - rows, offset), spread, x)
