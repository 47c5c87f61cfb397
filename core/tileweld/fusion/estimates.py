"""How each primitive carries the sizes of its channels and their errors forward, for `underflow.py`.

Each array here has an axis of scenarios, and then one for each of its tensor's, of length 1 where nothing is known to
vary. The scenarios are inputs that vanish, inputs near 1, and large ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tileweld.fusion.body import BodyStep
from tileweld.fusion.magnitudes import ORDINARY, kind
from tileweld.graph.primitives import (
    Broadcast,
    Elementwise,
    Pad,
    Permute,
    Reshape,
    Slice,
)
from tileweld.graph.primitives.sources import Extent
from tileweld.graph.sizes import exact_quotient, is_fixed, typical
from tileweld.graph.tensor import Array, Shape

#: The most that rounding to a subnormal is off, and the relative error that counts as harmless.
ERROR, HARMLESS = 2.0**-25, 2.0**-9
VANISHING = 2.0**-60
INPUT_SIZES = np.array([VANISHING, 1.0, ORDINARY])
#: Where the inputs don't vanish, the error is this share of the tensor's largest channel. So it is harmless unless the
#: channels that matter are more than 8 times smaller than that one.
_SHARE = HARMLESS / 8
#: The most elements of an estimate that varies along several axes.
MOST_ELEMENTS = 2**14
_POWERS = frozenset({"divide", "sqrt", "rsqrt"})


class Estimate(NamedTuple):
    #: A root mean square. It is 0 only where the values surely are.
    size: Array
    #: The absolute error that comes of rounding each step.
    errors: dict[BodyStep, Array]

    def mapped(self, change: Callable[[Array], Array]) -> Estimate:
        return Estimate(change(self.size), {source: change(error) for source, error in self.errors.items()})


def viewed(step: BodyStep, x: Estimate, shape: Shape) -> Estimate:
    match step.op:
        case Reshape():
            return _reshaped(x, shape, step.shape)
        case Permute(axes):
            return x.mapped(lambda values: values.transpose(0, *(axis + 1 for axis in axes)))
        case Broadcast():
            return with_rank(x, len(step.shape))
        case Slice() | Pad():
            starts = step.op.starts if isinstance(step.op, Slice) else step.op.before
            for axis, sizes in enumerate(zip(step.shape, starts, strict=True), 1):
                x = x if is_fixed(*sizes) else least_along(x, axis)
            return x.mapped(functools.partial(_cut_or_padded, step))
    return x


def in_scenarios(values: Array | float, rank: int) -> Array:
    return np.broadcast_to(values, INPUT_SIZES.shape).reshape(-1, *(1,) * rank)


def by_scenario(values: Array) -> Array:
    return values.reshape(len(INPUT_SIZES), -1)


def ratio_of(error: Array, size: Array) -> Array:
    return np.where(size > 0, error / size, 0.0)


def clamped(values: Array) -> Array:
    """Keeps the squares of products within float64, and apart from 0."""
    return np.where(values > 0, np.minimum(np.maximum(values, 2.0**-200), 2.0**200), 0.0)


def is_uneven(size: Array) -> bool:
    sizes = by_scenario(size)
    return bool((sizes.max(1) > ORDINARY * sizes.min(1, where=sizes > 0, initial=np.inf)).any())


def rounding_error(size: Array) -> Array:
    errors = by_scenario(size).max(1) * _SHARE
    errors[0] = ERROR
    return in_scenarios(errors, size.ndim - 1) * (size > 0)


def shares_of(peaks: Array) -> Array:
    """Each line's size, over that of them all."""
    return peaks / np.sqrt(np.mean(np.square(peaks, dtype=np.float64))) if peaks.any() else np.ones(1)


def sizes_of(extent: Extent, rank: int) -> Array:
    """A constant as the outer product of its lines' sizes. If that is too large, an axis counts as its least line."""
    size = np.full((1,) * rank, extent.typical)
    for axis, peaks in reversed(list(enumerate(extent.lines))):
        shares = shares_of(peaks)
        if size.size > 1 and size.size * len(shares) > MOST_ELEMENTS:
            shares = shares[shares > 0].min(keepdims=True)
        size = size * shares.reshape(-1, *(1,) * (rank - 1 - axis))
    return size


def with_rank(x: Estimate, rank: int) -> Estimate:
    return x.mapped(lambda values: np.expand_dims(values, tuple(range(1, rank + 2 - values.ndim))))


def mean_of(x: Estimate, axes: tuple[int, ...], positive: bool = False) -> Estimate:
    """The size of a term of a sum. Terms of either sign add up in squares."""
    power = 1 if positive else 2
    return x.mapped(lambda values: np.mean(values**power, axes, keepdims=True) ** (1 / power))


def least_along(x: Estimate, axis: int) -> Estimate:
    """The least size along an axis that isn't 0, with the worst relative errors."""
    if x.size.shape[axis] == 1:
        return x
    size = np.nan_to_num(x.size.min(axis, keepdims=True, where=x.size > 0, initial=np.inf), posinf=0)
    errors = {source: size * ratio_of(error, x.size).max(axis, keepdims=True) for source, error in x.errors.items()}
    return Estimate(size, errors)


def least_of(a: Estimate, b: Estimate) -> Estimate:
    size = np.where((a.size > 0) & (b.size > 0), np.minimum(a.size, b.size), a.size + b.size)
    return _with_worst_ratios(size, (a, b))


def _with_worst_ratios(size: Array, operands: Sequence[Estimate]) -> Estimate:
    return _combined(size, [(x, ratio_of(size, x.size)) for x in operands], np.maximum)


def _combined(size: Array, terms: Sequence[tuple[Estimate, Array | float]], combine: np.ufunc) -> Estimate:
    """Each term is an operand, with the factor that its errors take."""
    errors: dict[BodyStep, Array] = {}
    for x, factor in terms:
        for source, error in x.errors.items():
            errors[source] = combine(errors.get(source, 0.0), error * factor)
    return Estimate(size, {source: np.broadcast_to(error, size.shape) for source, error in errors.items()})


def thinned(x: Estimate) -> Estimate:
    while x.size[0].size > MOST_ELEMENTS and len(axes := np.flatnonzero(np.array(x.size.shape[1:]) > 1)) > 1:
        x = least_along(x, int(axes[0]) + 1)
    return x


def fitted(x: Estimate, shape: Shape) -> Estimate:
    """Gives up the axes along which an operand doesn't line up with the result."""
    for axis, extent in enumerate(shape, 1):
        if x.size.shape[axis] != extent:
            x = least_along(x, axis)
    return x


def _reshaped(x: Estimate, old: Shape, new: Shape) -> Estimate:
    """Spells out the run of axes that vary, as far as it takes to meet the borders of the new axes."""
    if varying := [axis for axis, extent in enumerate(x.size.shape[1:]) if extent > 1]:
        first, end = varying[0], varying[-1] + 1
        outer, inner = math.prod(old[:first]), math.prod(old[end:])
        start = max(at for at in range(len(new) + 1) if exact_quotient(outer, math.prod(new[:at])))
        stop = min(at for at in range(start, len(new) + 1) if exact_quotient(inner, math.prod(new[at:])))
        if is_fixed(*new[start:stop]) and math.prod(new[start:stop]) <= max(4 * MOST_ELEMENTS, x.size[0].size):
            run = (outer // math.prod(new[:start]), *old[first:end], inner // math.prod(new[stop:]))
            shape = (-1, *(1,) * start, *new[start:stop], *(1,) * (len(new) - stop))

            def moved(values: Array) -> Array:
                values = values.reshape(-1, 1, *values.shape[first + 1 : end + 1], 1)
                return np.broadcast_to(values, (len(values), *run)).reshape(shape)

            return x.mapped(moved)
        x = mean_of(x, tuple(axis + 1 for axis in varying))
    return x.mapped(lambda values: values.reshape(-1, *(1,) * len(new)))


def _cut_or_padded(step: BodyStep, values: Array) -> Array:
    for axis in (axis for axis, extent in enumerate(values.shape[1:]) if extent > 1):
        if isinstance(op := step.op, Slice):
            values = values.take(op.starts[axis] + op.steps[axis] * np.arange(step.shape[axis]), axis + 1, mode="clip")
        elif isinstance(op, Pad):
            margins = (int(op.before[axis]), step.shape[axis] - values.shape[axis + 1] - int(op.before[axis]))
            values = np.pad(values, [margins if at == axis + 1 else (0, 0) for at in range(values.ndim)])
    return values


def concatenated(parts: Sequence[Estimate], extents: Sequence[int], axis: int) -> Estimate:
    others = np.broadcast_shapes(*((*x.size.shape[:axis], 1, *x.size.shape[axis + 1 :]) for x in parts))

    def joined(pieces: Iterator[Array | float]) -> Array:
        shapes = ((*others[:axis], extent, *others[axis + 1 :]) for extent in extents)
        return np.concatenate(list(map(np.broadcast_to, pieces, shapes)), axis)

    sources = dict.fromkeys(itertools.chain(*(x.errors for x in parts)))
    errors = {source: joined(x.errors.get(source, 0.0) for x in parts) for source in sources}
    return Estimate(joined(x.size for x in parts), errors)


def _cofactor(x: Estimate) -> Array:
    """What an error in the other factor is multiplied by. One input may be large while another vanishes."""
    vanishes = x.size[:1] < ERROR
    return np.concatenate([np.where(vanishes, np.minimum(x.size[2:], ORDINARY), x.size[:1]), x.size[1:]])


def elementwise(step: BodyStep, operands: Sequence[Estimate], gate: Array) -> Estimate:
    op, name, x = step.op, kind(step), operands[0]
    assert isinstance(op, Elementwise)
    if name in ("add", "subtract"):
        return _combined(np.hypot(x.size, operands[1].size), [(each, 1.0) for each in operands], np.hypot)
    if name == "multiply":
        y = operands[1]
        return _combined(x.size * y.size, [(x, _cofactor(y)), (y, _cofactor(x))], np.maximum)
    if name in _POWERS or name in ("square", "pow"):
        size = np.nan_to_num(op.reference(*(each.size for each in operands)), nan=0)
        return _with_worst_ratios(size, operands)
    if len(operands) > 1:
        return functools.reduce(least_of, operands)
    if name in ("exp", "sigmoid", "hard_sigmoid", "cos"):
        # These are near 1. If their operand is large, its ordinary rounding costs more than any underflow.
        usual = in_scenarios(by_scenario(x.size).mean(1), len(step.shape))
        return _combined(gate * np.ones_like(x.size), [(x, gate / np.maximum(usual, 1))], np.maximum)
    if name == "log":
        return _with_worst_ratios(np.ones_like(x.size), operands)
    # The secant through 0, on the steeper side. A sine is followed up to its first peak.
    reach = np.minimum(x.size, 1) if name == "sin" else x.size
    origin = op.reference(np.zeros(()))
    rise = np.fmax(abs(op.reference(reach) - origin), abs(op.reference(-reach) - origin))
    # Beside a constant term, float64 loses the rise of a vanishing operand.
    slope = np.where((rise == 0) & (origin != 0), abs(op.reference(np.ones(())) - origin), ratio_of(rise, x.size))
    # A gate that its bias has shut is as flat as it is small.
    return _combined(np.hypot(origin, rise) * gate, [(x, slope * np.concatenate([gate[2:], gate[1:]]))], np.maximum)


def matmul(a: Estimate, b: Estimate, depth: int) -> Estimate:
    def product(left: Array, right: Array) -> Array:
        left, right = left**2, right**2
        if left.shape[-1] != right.shape[-2]:
            left, right = left.mean(-1, keepdims=True), right.mean(-2, keepdims=True)
        return np.sqrt(left @ right * (typical(depth) / left.shape[-1]))

    if a.size[0].size * b.size.shape[-1] > MOST_ELEMENTS * a.size.shape[-1]:
        a = least_along(a, a.size.ndim - 2)
    errors = {source: product(error, _cofactor(b)) for source, error in a.errors.items()}
    for source, error in b.errors.items():
        errors[source] = np.maximum(errors.get(source, 0.0), product(_cofactor(a), error))
    return Estimate(product(a.size, b.size), errors)


def attended(step: BodyStep, q: Estimate, k: Estimate, v: Estimate) -> Estimate:
    """An error in a score is a relative error in its weight."""
    rank = len(step.shape)
    q, k, v = (least_along(each, rank - 1) for each in (q, k, v))
    scores = matmul(q, k.mapped(lambda values: values.swapaxes(-1, -2)), step.inputs[0].shape[-1])
    size = v.size * np.ones_like(scores.size)
    result = _combined(size, [(v, 1.0), (scores, size / np.maximum(scores.size, 1))], np.maximum)
    return result if step.shape[-1] == step.inputs[2].shape[-1] else mean_of(result, (rank,))
