"""Operators that only move elements."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tileweld.dtypes import INT32, INT64, extremes
from tileweld.errors import GraphError
from tileweld.graph.ops.call import (
    Axes,
    Operand,
    apply,
    axes_of,
    axis_of,
    choice,
    integer,
    integers,
    is_sequence,
    operands,
    operator,
    size,
    sizes,
    tensor,
)
from tileweld.graph.ops.elementwise import cast, maximum, minimum
from tileweld.graph.primitives import Broadcast, Concat, Constant, Gather, Iota, Pad, Permute, Reshape, Slice
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.sizes import bounds, is_at_most, is_exactly, is_fixed, larger, same, smaller
from tileweld.graph.tensor import Tensor, check_limits, check_table


@operator
def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    shape = sizes(shape, least=-1)
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or is_exactly(known, 0) or x.size % known:
            raise GraphError(f"no one size for the -1 gives shape {shape} the {x.size} elements of {x}")
        shape = tuple(x.size // known if extent == -1 else extent for extent in shape)
    return x if same(shape, x.shape) else apply(Reshape(shape), x)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of that rank."""
    return reshape(x, (x.size,) + (1,) * (rank - axis - 1))


@operator
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reorders the axes: axis i of the result is axis `axes[i]` of x."""
    return apply(Permute(axes_of(x, integers(axes, "an axis"))), x)


@operator
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats x along its axes of size 1, and along new leading axes."""
    shape = sizes(shape, least=0)
    return x if same(shape, x.shape) else apply(Broadcast(shape), x)


@operator
def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Joins tensors along an axis."""
    if not isinstance(tensors, list | tuple):
        raise GraphError(f"the tensors must come as one list, but the first argument is {tensors}")
    parts = operands(*tensors)
    return apply(Concat(axis_of(parts[0], axis)), *parts)


class _Range(NamedTuple):
    """Python's range, for sizes that may be symbolic."""

    length: int
    start: int = 0
    step: int = 1


def _take_ranges(x: Tensor, ranges: Sequence[_Range]) -> Tensor:
    starts = tuple(0 if is_exactly(r.length, 0) else r.start for r in ranges)
    steps = tuple(1 if bounds(r.length)[1] <= 1 else r.step for r in ranges)
    op = Slice(starts, steps, tuple(r.length for r in ranges))
    return x if same(op.shape, x.shape) and same(starts, [0] * x.ndim) else apply(op, x)


def _range(extent: int, part: builtins.slice) -> _Range:
    if (step := 1 if part.step is None else integer(part.step, "a bound or step")) == 0:
        raise GraphError("a slice's step can't be 0")
    ends = (0, extent) if step > 0 else (extent - 1, -1)
    low, high = ends[:: 1 if step > 0 else -1]

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = bound + extent if (bound := size(bound, "a bound or step")) < 0 else bound
        return low if not is_at_most(low, bound) else bound if is_at_most(bound, high) else high

    start, stop = clamped(part.start, ends[0]), clamped(part.stop, ends[1])
    length = -((start - stop) // step)
    return _Range(length if is_at_most(0, length) else 0, start, step)


@operator
def slice(
    x: Tensor,
    starts: Sequence[int | None],
    stops: Sequence[int | None],
    axes: Axes | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    """`x[start:stop:step]` on each of `axes`, by default the first ones. `x[...]` works too, as in NumPy."""
    columns: list[Any] = [v if is_sequence(v) else (v,) for v in (starts, stops)]
    count = len(columns[0])
    chosen = axes_of(x, range(count) if axes is None else axes)
    columns.append(integers(1 if steps is None else steps, "a step", count))
    if not count == len(columns[1]) == len(chosen):
        raise GraphError(f"there are {count} starts, {len(columns[1])} stops and {len(chosen)} axes for {x}")
    ranges = [_Range(extent) for extent in x.shape]
    for axis, *part in zip(chosen, *columns, strict=True):
        ranges[axis] = _range(x.shape[axis], builtins.slice(*part))
    return _take_ranges(x, ranges)


@operator
def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing: integers, slices, None and an ellipsis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    missing = x.ndim - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or len(ellipses) > 1:
        raise GraphError(f"{key} has too many indices for the {x.ndim} axes of {x}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [builtins.slice(None)] * missing
    ranges: list[_Range] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        extent = x.shape[len(ranges)]
        if isinstance(part, builtins.slice):
            ranges.append(_range(extent, part))
            shape.append(ranges[-1].length)
        elif not isinstance(part, int | np.integer) or isinstance(part, bool):
            raise GraphError(f"an index must be an integer or a slice, but is {part!r}. Use tw.gather for others")
        elif -extent <= part < extent:
            ranges.append(_Range(1, int(part) + extent * (int(part) < 0)))
        else:
            raise GraphError(f"index {part} is out of range for axis {len(ranges)} of {x}, which has size {extent}")
    return reshape(_take_ranges(x, ranges), shape)


@operator
def split(x: Tensor, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cuts x into that many equal parts, or at a list of positions, as `numpy.split` does."""
    axis = axis_of(x, axis)
    extent = x.shape[axis]
    if is_sequence(sections):
        cuts = [0, *(size(each, "a position") for each in sections), extent]  # type: ignore[union-attr]
    else:
        count = integer(sections, "the number of parts", least=1)
        if extent % count:
            raise GraphError(f"axis {axis} of {x} has size {extent}, which doesn't divide into {count} equal parts")
        cuts = [i * extent // count for i in range(count + 1)]
    return [slice(x, [start], [stop], [axis]) for start, stop in itertools.pairwise(cuts)]


def _widths(pair: Any) -> tuple[int, ...]:
    if is_sequence(pair) and len(pair) == 2:
        return size(pair[0], "a width"), size(pair[1], "a width")
    return integers(pair, "a width", 2)


@operator
def pad(x: Tensor, widths: Any, mode: str = "constant", value: Operand = 0) -> Tensor:
    """Adds a (before, after) border on each axis: "constant", "edge", "reflect" or "wrap". Negative widths crop."""
    choice(mode, "the mode", ("constant", "edge", "reflect", "wrap"))
    nested = is_sequence(widths) and all(map(is_sequence, widths))
    pairs = [_widths(pair) for pair in (widths if nested else [widths] * x.ndim)]
    if len(pairs) != x.ndim:
        raise GraphError(f"there are {len(pairs)} pairs of widths, but {x} has {x.ndim} axes")
    shape = tuple(extent + sum(pair) for extent, pair in zip(x.shape, pairs, strict=True))
    if any(extent < 0 for extent in shape):
        raise GraphError(f"the widths {pairs} crop more than there is of {x}")
    check_limits(shape)
    kept = [
        _range(n, builtins.slice(larger(-first, 0), larger(n + smaller(last, 0), 0)))
        for n, (first, last) in zip(x.shape, pairs, strict=True)
    ]
    x = _take_ranges(x, kept)
    before = tuple(smaller(larger(pair[0], 0), extent) for pair, extent in zip(pairs, shape, strict=True))
    after = tuple(extent - first - have for extent, first, have in zip(shape, before, x.shape, strict=True))
    if mode == "constant":
        fill = tensor(value, x.dtype)
        return apply(Pad(before, after), x, reshape(fill, ()) if fill.size == 1 else fill)
    for axis, pair in enumerate(zip(before, after, strict=True)):
        if not same(pair, (0, 0)):
            if not x.shape[axis]:
                raise GraphError(f"axis {axis} of {x} is empty, so there is nothing to repeat in mode {mode!r}")
            x = _extended(x, axis, pair[0], pair[1], mode)
    return x


def _extended(x: Tensor, axis: int, before: int, after: int, mode: Any) -> Tensor:
    extent = x.shape[axis]
    if is_fixed(extent, before, after):
        check_table(before + extent + after)
        return gather(x, np.pad(np.arange(extent), (before, after), mode), axis)
    places, last = apply(Iota((before + extent + after,), -before)), tensor(extent - 1, INT32)
    if mode == "wrap":
        return take(x, places % (last + 1), axis)
    if mode == "reflect":
        return take(x, last - abs(last - abs(places) % maximum(2 * last, 1)), axis)
    return take(x, maximum(places, 0), axis)


@operator
def gather(x: Operand, indices: Operand, axis: int = 0) -> Tensor:
    """Picks along an axis by int32 or int64 indices, as `numpy.take` does. An index out of range fails the run."""
    x, indices = tensor(x), tensor(indices, INT32)
    axis = axis_of(x, axis)
    result = apply(Gather(axis), x, indices)
    if isinstance(indices.op, Constant) and is_fixed(x.shape[axis]):
        value, extent = indices.op.value, x.shape[axis]
        if (outside := (value < -extent) | (value >= extent)).any():
            raise GraphError(f"index {value[outside][0]} is out of range for axis {axis} of {x}, of size {extent}")
    return result


def take(x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
    """A gather that checks nothing: an index out of range is clamped."""
    return apply(Gather(axis, checked=False), x, tensor(indices, INT32))


def as_int32(indices: Tensor) -> Tensor:
    """Indices or lengths in one word. One that is out of range for any axis stays so."""
    if indices.dtype != INT64:
        return indices
    least, greatest = extremes(INT32)
    return cast(minimum(maximum(indices, least), greatest), INT32)


def positions(extent: int, axis: int, rank: int) -> Tensor:
    """0 to extent - 1, shaped to broadcast along one axis of a tensor of that rank."""
    return along(apply(Iota((extent,))), axis, rank)


@operator
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    if not isinstance(tensors, list | tuple):
        raise GraphError(f"the tensors must come as one list, but the first argument is {tensors}")
    parts = operands(*tensors)
    axis = axis_of(reshape(parts[0], (*parts[0].shape, 1)), axis)
    return concat([reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


@operator
def depth_to_space(x: Tensor, block: int, mode: str = "dcr") -> Tensor:
    """Spreads an NHWC image's channels over squares of pixels. Mode "crd" is PyTorch's pixel shuffle."""
    require_rank(x, 4, "NHWC")
    block = integer(block, "the block size", least=1)
    batch, height, width, channels = x.shape
    depth, rest = divmod(channels, block * block)
    if rest:
        raise GraphError(f"{x} has {channels} channels, which is no multiple of {block}×{block}")
    if choice(mode, "the mode", ("dcr", "crd")) == "dcr":
        x = permute(reshape(x, (batch, height, width, block, block, depth)), (0, 1, 3, 2, 4, 5))
    else:
        x = permute(reshape(x, (batch, height, width, depth, block, block)), (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, height * block, width * block, depth))


def tiled(x: Tensor, counts: Sequence[int]) -> Tensor:
    for axis, count in enumerate(counts):
        if not is_exactly(count, 1):
            head, tail = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
            repeated = broadcast_to(reshape(x, (head, 1, tail)), (head, count, tail))
            x = reshape(repeated, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))
    return x
