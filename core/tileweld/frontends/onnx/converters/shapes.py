"""Constants, shape arithmetic, and the operators that only move elements."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tileweld.dtypes import INT64, carrier
from tileweld.errors import GraphError
from tileweld.frontends.common.types import carried_constant
from tileweld.frontends.onnx.node import Node, OnnxValue, Result, Typed, converts, one_of
from tileweld.frontends.onnx.sizes import of_sizes
from tileweld.graph import ops
from tileweld.graph.ops.call import axes_of, axis_of, constant, integer, iota, sizes
from tileweld.graph.ops.shapes import positions, tiled, with_rank
from tileweld.graph.primitives.rules import broadcasts, require_rank
from tileweld.graph.sizes import is_exactly, is_fixed
from tileweld.graph.tensor import Array, Shape, Tensor, check_limits, counting

Integers = Sequence[int] | None


@converts("Identity")
def _identity(node: Node) -> OnnxValue:
    return node.value(0)


@converts("Dropout", by_value=(1, 2))
def _dropout(node: Node, *, ratio: float = 0.5, seed: int = 0) -> tuple[OnnxValue, Result]:
    if node.has(2) and node.array(2).any() and (not node.has(1) or node.array(1).any()):
        raise GraphError("it is in training mode, which Tileweld lacks. Export the model for inference")
    value = node.value(0)
    return value, _filled(np.ones((), bool if node.opset >= 10 else value.dtype), value.shape)


def _filled(value: Array, shape: Shape) -> Result:
    if is_fixed(*shape):
        return np.broadcast_to(value, shape)
    return Typed(ops.broadcast_to(carried_constant(value), shape), value.dtype)


@converts("Constant", shared=("value", "value_float", "value_floats", "value_int", "value_ints"))
def _constant(node: Node, **attributes: Array) -> Array:
    if len(attributes) != 1:
        raise GraphError(f"it must have one value, but has {len(attributes)}")
    ((name, value),) = attributes.items()
    return value if name == "value" else np.array(value, np.float32 if "float" in name else INT64)


@converts("ConstantOfShape", by_value=(0,))
def _constant_of_shape(node: Node, *, value: Array | None = None) -> Result:
    check_limits(shape := sizes(node.integers(0), least=0))
    if value is not None and value.size != 1:
        raise GraphError(f"its value must have one element, but has shape {value.shape}")
    return _filled(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@converts("Shape", unread=(0,))
def _shape(node: Node, *, start: int = 0, end: int | None = None) -> OnnxValue:
    return of_sizes(node.value(0).shape[start:end])


@converts("Size", unread=(0,))
def _size(node: Node) -> OnnxValue:
    return of_sizes(math.prod(node.value(0).shape))


@converts("Range", by_value=(0, 1, 2), lacks=one_of(stash_type=(1,)))
def _range(node: Node, *, stash_type: int = 1) -> Result:
    if any(node.value(at).sizes is not None for at in range(2)) and (step := node.scalar(2)):
        ends = node.size(0), node.size(1)
        if not any(isinstance(n, float) and not n.is_integer() for n in (*ends, step)):
            first, last, step = (int(n) if isinstance(n, float) else n for n in (*ends, step))
            return iota((max(-((first - last) // step), 0),), first, step, carrier(node.value(0).dtype))
    if any(node.array(at).size != 1 or not np.isfinite(node.array(at)) for at in range(3)) or not node.array(2):
        raise GraphError("its start, limit and delta must be finite scalars, and the delta not 0")
    start, limit, delta = (node.scalar(position) for position in range(3))
    count = -((start - limit) // delta) if isinstance(delta, int) else math.ceil((limit - start) / delta)
    return (start + counting(max(count, 0)) * delta).astype(node.value(0).dtype)


@converts("Reshape", by_value=(1,))
def _reshape(node: Node, *, allowzero: int = 0) -> Tensor:
    x, shape = node[0], node.integers(1)
    return ops.reshape(x, [n if n or allowzero else x.shape[axis_of(x, at)] for at, n in enumerate(shape)])


@converts("Flatten")
def _flatten(node: Node, *, axis: int = 1) -> Tensor:
    x = node[0]
    axis = axis if axis in (0, x.ndim) else axis_of(x, axis)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze", by_value=(1,))
def _squeeze(node: Node, *, axes: Integers = None) -> Tensor:
    x, axes = node[0], node.integers(1, axes)
    dropped = [axis for axis, n in enumerate(x.shape) if n == 1] if axes is None else axes_of(x, axes)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise GraphError(f"the axes {axes} of {x} don't all have size 1")
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze", by_value=(1,))
def _unsqueeze(node: Node, *, axes: Integers = None) -> Tensor:
    x, added = node[0], node.integers(1, axes)
    rank = x.ndim + len(added)
    places = {axis % rank for axis in added if -rank <= axis < rank}
    if len(places) != len(added):
        raise GraphError(f"the axes {added} must be distinct axes of a result of rank {rank}")
    sizes = iter(x.shape)
    return ops.reshape(x, [1 if axis in places else next(sizes) for axis in range(rank)])


@converts("Transpose")
def _transpose(node: Node, *, perm: Integers = None) -> Tensor:
    x = node[0]
    return ops.permute(x, range(x.ndim)[::-1] if perm is None else perm)


@converts("Expand", by_value=(1,))
def _expand(node: Node) -> Tensor:
    shape = node.integers(1)
    x = with_rank(node[0], len(shape))
    shape = [1] * (x.ndim - len(shape)) + shape

    def grown(have: int, want: int) -> int:
        """In this order, only sizes that really differ need a guard."""
        return have if is_exactly(want, 1) or (not broadcasts(have, want) and want == 1) else want

    return ops.broadcast_to(x, [*map(grown, x.shape, shape)])


@converts("Tile", by_value=(1,))
def _tile(node: Node) -> Tensor:
    x = node[0]
    if len(counts := sizes(node.integers(1), least=0)) != x.ndim:
        raise GraphError(f"there are {len(counts)} repeats, but {x} has {x.ndim} axes")
    return tiled(x, counts)


@converts("Concat")
def _concat(node: Node, *, axis: int) -> Tensor:
    return ops.concat(node.tensors(), axis)


@converts("Split", by_value=(1,))
def _split(node: Node, *, axis: int = 0, split: Integers = None, num_outputs: int | None = None) -> list[Tensor]:
    x, count = node[0], len(node.info.outputs)
    extent = x.shape[axis_of(x, axis)]
    if not (sizes := node.integers(1, split)):
        if num_outputs is None:
            return ops.split(x, count, axis)
        part = -(-extent // integer(num_outputs, "num_outputs", least=1))
        sizes = [min(part, max(extent - at * part, 0)) for at in range(min(num_outputs, count + 1))]
    if len(sizes) != count or min(sizes) < 0 or sum(sizes) != extent:
        raise GraphError(f"the sizes {sizes} don't cut axis {axis} of {x} into its {count} outputs")
    return ops.split(x, list(itertools.accumulate(sizes))[:-1], axis)


@converts("Slice", by_value=(1, 2, 3, 4))
def _slice(node: Node, *, starts: Integers = None, ends: Integers = None, axes: Integers = None) -> Tensor:
    x, firsts = node[0], node.integers(1, starts)
    chosen = axes_of(x, node.integers(3, range(len(firsts)) if axes is None else axes))
    if len(chosen) == len(firsts):
        # Going backwards, ONNX clamps a start that is before the axis to its first element, where Python gives nothing.
        firsts = [max(first, -x.shape[axis]) for first, axis in zip(firsts, chosen, strict=True)]
    return ops.slice(x, firsts, node.integers(2, ends), chosen, node.integers(4))


@converts("Gather")
def _gather(node: Node, *, axis: int = 0) -> Tensor:
    return ops.gather(node[0], constant(node.array(1), INT64) if node.on_host else node[1], axis)


@converts("Pad", by_value=(1, 3), lacks=one_of(mode=("constant", "edge", "reflect", "wrap")))
def _pad(node: Node, *, mode: str = "constant", pads: Integers = None, value: float = 0.0) -> Tensor:
    x, widths = node[0], node.integers(1, pads)
    axes = axes_of(x, node.integers(3))
    if len(widths) != 2 * len(axes):
        raise GraphError(f"there are {len(widths)} pads for {len(axes)} axes of {x}, which need {2 * len(axes)}")
    pairs = {axis: widths[at :: len(axes)] for at, axis in enumerate(axes)}
    fill = node[2] if node.has(2) and 0 not in node.value(2).shape else value
    return ops.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], mode, fill)


@converts("Trilu", by_value=(1,))
def _trilu(node: Node, *, upper: int = 1) -> Tensor:
    x, (diagonal, *others) = node[0], sizes(node.integers(1, [0]))
    if others:
        raise GraphError(f"k must be one integer, but is {[diagonal, *others]}")
    diagonal = max(-(2**30), min(diagonal, 2**30)) if is_fixed(diagonal) else diagonal
    rows, columns = x.shape[axis_of(x, -2) :]
    above = positions(columns, 1, 2) - (positions(rows, 0, 2) + diagonal)
    return ops.where(above >= 0 if upper else above <= 0, x, 0)


@converts("DepthToSpace", lacks=one_of(mode=("DCR", "CRD")))
def _depth_to_space(node: Node, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_rank(x := node[0], 4, "NCHW")
    return ops.permute(ops.depth_to_space(ops.permute(x, (0, 2, 3, 1)), blocksize, mode.lower()), (0, 3, 1, 2))
