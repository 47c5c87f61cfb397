"""Finds where float16's underflow can spoil a result, by a forward error analysis of each channel.

Below 2⁻¹⁴, rounding is off by up to 2⁻²⁵ however small the value is. That error is followed from each tensor that may
be rounded until a bias, a residual or the other terms of a sum swamp it, or until it reaches a result. So a dead
channel is harmless, and a tiny one that later weights amplify is not.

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

from tileweld.dtypes import FLOAT32, is_float
from tileweld.fusion.body import BodyStep, Literal, Parameter
from tileweld.fusion.dataflow import Edge, Plan
from tileweld.fusion.magnitudes import OPAQUE, ORDINARY, Flow, is_sum, kind
from tileweld.fusion.reach import AFFINE_VIEWS
from tileweld.graph.primitives import (
    Attention,
    Broadcast,
    Concat,
    Contraction,
    Conv2d,
    Elementwise,
    Gather,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Slice,
    SplitKMatmul,
    Unpack,
)
from tileweld.graph.primitives.sources import Extent, chunks
from tileweld.graph.sizes import at_most, exact_quotient, is_fixed, typical
from tileweld.graph.tensor import Array, Shape
from tileweld.memo import page_out

#: The most that rounding to a subnormal is off, and the relative error that counts as harmless.
_ERROR, _HARMLESS = 2.0**-25, 2.0**-9
_VANISHING = 2.0**-60
_INPUT_SIZES = np.array([_VANISHING, 1.0, ORDINARY])
#: Where the inputs don't vanish, the error is this share of the tensor's largest channel. So it is harmless unless the
#: channels that matter are more than 8 times smaller than that one.
_SHARE = _HARMLESS / 8
#: Bounds on the work: the elements of an estimate that varies along several axes, and the errors that it follows.
_MOST_ELEMENTS, _MOST_SOURCES = 2**14, 8

#: Their result vanishes for a very negative operand, which no estimate of sizes can rule out.
_GATES = frozenset({"exp", "sigmoid", "softplus", "swish", "gelu", "gelu_tanh"})
#: How far an ordinary operand may lie above its bias, and how many steps before a gate that bias is looked for.
_SPREAD, _MOST_BIAS_STEPS = 2.0, 8
#: A bias so far below 0 is a mask. It gives 0 in float32 too, so float16 loses nothing.
_MASKED = 1000
_AFFINE = frozenset({"add", "subtract", "multiply", "negative", "affine"})
_PLAIN_VIEWS = Parameter | Reshape | Permute | Broadcast | Slice | Pad
_POWERS = frozenset({"divide", "sqrt", "rsqrt"})


class _Estimate(NamedTuple):
    #: A root mean square. It is 0 only where the values surely are.
    size: Array
    #: The absolute error that comes of rounding each step.
    errors: dict[BodyStep, Array]

    def mapped(self, change: Callable[[Array], Array]) -> _Estimate:
        return _Estimate(change(self.size), {source: change(error) for source, error in self.errors.items()})


def underflows(plan: Plan) -> dict[BodyStep, float]:
    """The tensors and weights whose underflow may reach a result.

    Each has the factor by which a row of it must exceed float16's least normal number for its smaller channels to be
    safe. That is infinite for weights, since a run can't widen those.
    """
    with np.errstate(all="ignore"):
        return _Analysis(plan).run()


class _Analysis:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.flow = plan, Flow(plan)
        self.estimates: dict[BodyStep, _Estimate] = {}
        self.found: dict[BodyStep, float] = {}
        #: The steps whose error is known to matter where the inputs vanish.
        self.unprotected: set[BodyStep] = set()
        self.edges: dict[BodyStep, Edge] = {
            step: group.reads[step.op.index]
            for group in plan.groups
            for step in group.body.steps
            if isinstance(step.op, Parameter)
        }

    def run(self) -> dict[BodyStep, float]:
        flow, results = self.flow, set(self.plan.results)
        rounded = {step for edge, step in flow.writers.items() if edge not in results}
        for step in flow.operands:
            if isinstance(step.op, Attention | Contraction):
                rounded.update(x for x in step.inputs[:3] if behind_views(x) not in flow.weights)
        for step in flow.operands:
            estimate = _thinned(self._estimate(step))
            if step in rounded and step.dtype == FLOAT32:
                estimate = _Estimate(estimate.size, estimate.errors | {step: _rounding_error(estimate.size)})
            self.estimates[step] = self._pruned(estimate)

        ends = [flow.writers[edge] for edge in results if edge in flow.writers]
        # No error can be followed through a comparison, an integer, a loop or a user's kernel.
        ends += [
            x for step in flow.steps if not is_float(step.dtype) or isinstance(step.op, OPAQUE) for x in step.inputs
        ]
        for size, errors in (self.estimates[step] for step in ends if step in self.estimates):
            for source, error in errors.items():
                self._record(source, _by_scenario(_ratio(error, size)).max(1))
        weights = {step: math.inf for step in self.found if step in flow.weights}
        return {step: self.found[step] for step in self.unprotected} | weights

    def _record(self, source: BodyStep, ratios: Array) -> None:
        """Takes the relative error that a source causes in each scenario."""
        if ratios.max() > _HARMLESS:
            self.found[source] = max(self.found.get(source, 1.0), float(ratios[1:].max()) / _HARMLESS)
        if ratios[0] > _HARMLESS:
            self.unprotected.add(source)

    def _pruned(self, estimate: _Estimate) -> _Estimate:
        """Drops the errors that are swamped. Later steps only average relative errors, so these stay harmless."""
        size, errors = _clamped(estimate.size), {}
        for age, (source, error) in enumerate(reversed(estimate.errors.items())):
            error = np.broadcast_to(_clamped(error), size.shape)
            ratios = _by_scenario(_ratio(error, size))
            worst = ratios.max(1)
            if age >= _MOST_SOURCES:
                # Only `_MOST_SOURCES` errors are followed at a time. An older one that matters in every channel is
                # assumed to reach a result.
                best = ratios.min(1, where=_by_scenario(size) > 0, initial=np.inf)
                settled = (best > _HARMLESS) & ((worst <= 4 * best) | (_INPUT_SIZES == _VANISHING))
                self._record(source, worst * settled)
                error, worst = error * _scenarios(~settled, size.ndim - 1), worst * ~settled
            may_vanish = source in self.flow.weights or source in self.unprotected or worst[0] > _HARMLESS
            if may_vanish and worst.max() > _HARMLESS:
                errors[source] = error
        return _Estimate(size, dict(reversed(errors.items())))

    def _estimate(self, step: BodyStep) -> _Estimate:
        flow, rank = self.flow, len(step.shape)
        operands = [self.estimates[each] for each in flow.operands[step]]
        if step in flow.constants:
            return self._constant(step)
        if step in flow.inputs or isinstance(step.op, OPAQUE):
            return _Estimate(_scenarios(_INPUT_SIZES, rank), {})
        if not operands:  # Whole numbers.
            return _Estimate(_scenarios(1.0, rank), {})
        x = operands[0]
        if isinstance(step.op, _PLAIN_VIEWS):
            return _viewed(step, x, flow.operands[step][0].shape)
        match step.op:
            case Concat(axis) if is_fixed(step.shape[axis]) and (
                axis == rank - 1 or any(each.size.shape[axis + 1] > 1 for each in operands)
            ):
                return _concatenated(operands, [each.shape[axis] for each in step.inputs], axis + 1)
            case Gather(axis):
                spread = (1,) * len(step.inputs[1].shape)
                x = _least_along(x, axis + 1)
                return x.mapped(lambda each: each.reshape(each.shape[: axis + 1] + spread + each.shape[axis + 2 :]))
            case Unpack(bits):
                return _mean(x, (2,)).mapped(lambda values: values * 2 ** (bits - 2))
            case Contraction():
                return self._product(step, *operands)
            case Attention():
                return _attended(step, *operands[:3])
            case Reduce(_, axes):
                return self._summed(step, _mean(x, tuple(axis + 1 for axis in axes), flow.bounds[step][0] >= 0))
        operands = [_with_rank(each, rank) for each in operands]
        if isinstance(step.op, Elementwise) and kind(step) not in ("where", "minimum", "maximum"):
            return _elementwise(step, operands, self._gate(step))
        # The rest choose among elements, or combine those of one channel. A fill or a limit gives them no size.
        varying = [each for each, x in zip(operands, flow.operands[step], strict=True) if not isinstance(x.op, Literal)]
        fitted = (_fitted(each, step.shape) for each in varying or operands)
        return self._summed(step, functools.reduce(_least, fitted))

    def _gate(self, step: BodyStep) -> Array:
        """By how much a gate shrinks each channel. A very negative bias shuts one even for ordinary inputs."""
        if kind(step) not in _GATES:
            return _scenarios(1.0, len(step.shape))
        depth = -np.minimum(self._bias(step.inputs[0], _MOST_BIAS_STEPS) + _SPREAD, 0)
        depth = np.where(depth < _MASKED, depth, 0)
        shrunk = np.exp(-np.maximum(depth, depth**2 / 2) if kind(step).startswith("gelu") else -depth)
        ordinary = np.maximum(shrunk[:1], _VANISHING)
        return np.concatenate([np.full_like(ordinary, _VANISHING), ordinary, np.ones_like(ordinary)])

    def _bias(self, step: BodyStep, budget: int) -> Array:
        """The signed part of each channel that comes from constants alone, within the last `budget` steps."""
        operands, rank = self.flow.operands[step], len(step.shape)
        if isinstance(step.op, Literal):
            return _scenarios(step.op.value, rank)
        if step in self.flow.constants and at_most(step.size, _MOST_ELEMENTS):
            return _scenarios(1.0, rank) * np.nan_to_num(self.plan.constants[self.edges[step]].astype(np.float64))
        if not budget or not operands or not (isinstance(step.op, _PLAIN_VIEWS) or kind(step) in _AFFINE):
            return _scenarios(0.0, rank)
        parts = [_Estimate(self._bias(each, budget - 1), {}) for each in operands]
        if isinstance(step.op, Elementwise):
            return step.op.reference(*(_with_rank(each, rank).size for each in parts))
        return _viewed(step, parts[0], operands[0].shape).size

    def _summed(self, step: BodyStep, mean: _Estimate) -> _Estimate:
        factor = self.flow.growth(step) if is_sum(step) else 1.0
        return mean.mapped(lambda values: values * factor)

    def _constant(self, step: BodyStep) -> _Estimate:
        extent = self.flow.constants[step]
        size = _scenarios(1.0, len(step.shape)) * _sizes(extent, len(step.shape))
        is_faint = step in self.flow.weights and any(map(extent.is_faint, range(len(step.shape))))
        return _Estimate(size, {step: np.minimum(size, _ERROR)} if is_faint and self._is_rounded(step) else {})

    def _is_rounded(self, weights: BodyStep) -> bool:
        return self.plan.constants[self.edges[weights]].dtype == FLOAT32

    def _product(self, step: BodyStep, x: _Estimate, w: _Estimate) -> _Estimate:
        op, (first, second) = step.op, step.inputs
        assert isinstance(op, Contraction)
        self._meets_input(first, x, -1, second)
        self._meets_input(second, w, op.depth_axis, first)
        is_convolution, is_grouped = isinstance(op, Conv2d), isinstance(op, Conv2d) and op.groups > 1
        is_one_matrix = second in self.flow.weights and (is_convolution or math.prod(second.shape[:-2]) == 1)
        if is_one_matrix and (w.errors or is_grouped or _is_uneven(x.size)):
            result = self._exact_product(step, x, bool(w.errors))
        elif is_one_matrix:
            extent = self.flow.constants[second]
            columns = _scenarios(1.0, len(step.shape)) * extent.typical * _shares(extent.lines[op.output_axis])
            x = _mean(x, (2, 3)) if is_convolution else x
            result = _matmul(x, _Estimate(columns, {}), op.terms(first.shape, second.shape))
        elif is_convolution:
            x = _mean(x, (2, 3, 4) if is_grouped else (2, 3))
            w = _mean(w, (2, 3, 4) if is_grouped else (2, 3)).mapped(lambda values: np.moveaxis(values, 1, -1))
            result = _matmul(x, w, op.terms(first.shape, second.shape))
        else:
            result = _matmul(x, w, first.shape[-1])
        if isinstance(op, SplitKMatmul) and result.size.shape[-1] > 1:
            result = result.mapped(lambda values: np.tile(values, op.splits))
        return result

    def _meets_input(self, operand: BodyStep, estimate: _Estimate, depth_axis: int, other: BodyStep) -> None:
        """An input's channels may have any sizes, so each line of weights that multiplies one of them counts."""
        weights = behind_views(operand)
        may_underflow = weights in self.flow.weights and weights in estimate.errors
        if not may_underflow or other not in self.flow.unmixed:
            return
        if weights is not operand or self.flow.constants[weights].is_faint(depth_axis):
            self.found[weights] = math.inf

    def _exact_product(self, step: BodyStep, x: _Estimate, is_faint: bool) -> _Estimate:
        """Goes through the weights themselves, since it matters which channels each result takes."""
        first, weights = step.inputs
        values = self.plan.constants[self.edges[weights]]
        if isinstance(step.op, Conv2d):
            lines, groups = values.reshape(len(values), -1, values.shape[-1]), step.op.groups
        else:
            lines, groups = values.reshape(values.shape[-2:]).T[:, None], 1
        for axis in range(1, x.size.ndim - 1):
            x = _least_along(x, axis)
        stacked = np.concatenate([x.size, *x.errors.values()]).reshape(-1, x.size.shape[-1])
        squares = np.broadcast_to(stacked**2, (len(stacked), first.shape[-1])).T.reshape(groups, -1, len(stacked))

        def through(part: Array, start: int, squares: Array) -> Array:
            taps = np.einsum("otc,otc->oc", part, part)
            if groups == 1:
                return taps @ squares[0]
            return np.einsum("oc,ocs->os", taps, squares[(start + np.arange(len(part))) // (len(lines) // groups)])

        sums, own = [], []
        for start, part in chunks(lines, 0):
            part = part.astype(np.float64)
            sums.append(through(part, start, squares))
            if is_faint:
                rounding = part - np.rint(part / (2 * _ERROR)) * (2 * _ERROR)
                own.append(through(rounding, start, squares[..., : len(_INPUT_SIZES)]))
        page_out(values)
        shape = (-1, len(_INPUT_SIZES), *(1,) * (len(step.shape) - 1), len(lines))
        size, *errors = np.sqrt(np.concatenate(sums).T).reshape(shape)
        result = _Estimate(size, dict(zip(x.errors, errors, strict=True)))
        if is_faint:
            result.errors[weights] = np.sqrt(np.concatenate(own).T).reshape(shape)[0]
        return result


def behind_views(step: BodyStep) -> BodyStep:
    while isinstance(step.op, AFFINE_VIEWS):
        step = step.inputs[0]
    return step


def _viewed(step: BodyStep, x: _Estimate, shape: Shape) -> _Estimate:
    match step.op:
        case Reshape():
            return _reshaped(x, shape, step.shape)
        case Permute(axes):
            return x.mapped(lambda values: values.transpose(0, *(axis + 1 for axis in axes)))
        case Broadcast():
            return _with_rank(x, len(step.shape))
        case Slice() | Pad():
            starts = step.op.starts if isinstance(step.op, Slice) else step.op.before
            for axis, sizes in enumerate(zip(step.shape, starts, strict=True), 1):
                x = x if is_fixed(*sizes) else _least_along(x, axis)
            return x.mapped(functools.partial(_cut_or_padded, step))
    return x


def _scenarios(values: Array | float, rank: int) -> Array:
    return np.broadcast_to(values, _INPUT_SIZES.shape).reshape(-1, *(1,) * rank)


def _by_scenario(values: Array) -> Array:
    return values.reshape(len(_INPUT_SIZES), -1)


def _ratio(error: Array, size: Array) -> Array:
    return np.where(size > 0, error / size, 0.0)


def _clamped(values: Array) -> Array:
    """Keeps the squares of products within float64, and apart from 0."""
    return np.where(values > 0, np.minimum(np.maximum(values, 2.0**-200), 2.0**200), 0.0)


def _is_uneven(size: Array) -> bool:
    sizes = _by_scenario(size)
    return bool((sizes.max(1) > ORDINARY * sizes.min(1, where=sizes > 0, initial=np.inf)).any())


def _rounding_error(size: Array) -> Array:
    errors = _by_scenario(size).max(1) * _SHARE
    errors[0] = _ERROR
    return _scenarios(errors, size.ndim - 1) * (size > 0)


def _shares(peaks: Array) -> Array:
    """Each line's size, over that of them all."""
    return peaks / np.sqrt(np.mean(np.square(peaks, dtype=np.float64))) if peaks.any() else np.ones(1)


def _sizes(extent: Extent, rank: int) -> Array:
    """A constant as the outer product of its lines' sizes. If that is too large, an axis counts as its least line."""
    size = np.full((1,) * rank, extent.typical)
    for axis, peaks in reversed(list(enumerate(extent.lines))):
        shares = _shares(peaks)
        if size.size > 1 and size.size * len(shares) > _MOST_ELEMENTS:
            shares = shares[shares > 0].min(keepdims=True)
        size = size * shares.reshape(-1, *(1,) * (rank - 1 - axis))
    return size


def _with_rank(x: _Estimate, rank: int) -> _Estimate:
    return x.mapped(lambda values: np.expand_dims(values, tuple(range(1, rank + 2 - values.ndim))))


def _mean(x: _Estimate, axes: tuple[int, ...], positive: bool = False) -> _Estimate:
    """The size of a term of a sum. Terms of either sign add up in squares."""
    power = 1 if positive else 2
    return x.mapped(lambda values: np.mean(values**power, axes, keepdims=True) ** (1 / power))


def _least_along(x: _Estimate, axis: int) -> _Estimate:
    """The least size along an axis that isn't 0, with the worst relative errors."""
    if x.size.shape[axis] == 1:
        return x
    size = np.nan_to_num(x.size.min(axis, keepdims=True, where=x.size > 0, initial=np.inf), posinf=0)
    errors = {source: size * _ratio(error, x.size).max(axis, keepdims=True) for source, error in x.errors.items()}
    return _Estimate(size, errors)


def _least(a: _Estimate, b: _Estimate) -> _Estimate:
    size = np.where((a.size > 0) & (b.size > 0), np.minimum(a.size, b.size), a.size + b.size)
    return _with_worst_ratios(size, (a, b))


def _with_worst_ratios(size: Array, operands: Sequence[_Estimate]) -> _Estimate:
    return _combined(size, [(x, _ratio(size, x.size)) for x in operands], np.maximum)


def _combined(size: Array, terms: Sequence[tuple[_Estimate, Array | float]], combine: np.ufunc) -> _Estimate:
    """Each term is an operand, with the factor that its errors take."""
    errors: dict[BodyStep, Array] = {}
    for x, factor in terms:
        for source, error in x.errors.items():
            errors[source] = combine(errors.get(source, 0.0), error * factor)
    return _Estimate(size, {source: np.broadcast_to(error, size.shape) for source, error in errors.items()})


def _thinned(x: _Estimate) -> _Estimate:
    while x.size[0].size > _MOST_ELEMENTS and len(axes := np.flatnonzero(np.array(x.size.shape[1:]) > 1)) > 1:
        x = _least_along(x, int(axes[0]) + 1)
    return x


def _fitted(x: _Estimate, shape: Shape) -> _Estimate:
    """Gives up the axes along which an operand doesn't line up with the result."""
    for axis, extent in enumerate(shape, 1):
        if x.size.shape[axis] != extent:
            x = _least_along(x, axis)
    return x


def _reshaped(x: _Estimate, old: Shape, new: Shape) -> _Estimate:
    """Spells out the run of axes that vary, as far as it takes to meet the borders of the new axes."""
    if varying := [axis for axis, extent in enumerate(x.size.shape[1:]) if extent > 1]:
        first, end = varying[0], varying[-1] + 1
        outer, inner = math.prod(old[:first]), math.prod(old[end:])
        start = max(at for at in range(len(new) + 1) if exact_quotient(outer, math.prod(new[:at])))
        stop = min(at for at in range(start, len(new) + 1) if exact_quotient(inner, math.prod(new[at:])))
        if is_fixed(*new[start:stop]) and math.prod(new[start:stop]) <= max(4 * _MOST_ELEMENTS, x.size[0].size):
            run = (outer // math.prod(new[:start]), *old[first:end], inner // math.prod(new[stop:]))
            shape = (-1, *(1,) * start, *new[start:stop], *(1,) * (len(new) - stop))

            def moved(values: Array) -> Array:
                values = values.reshape(-1, 1, *values.shape[first + 1 : end + 1], 1)
                return np.broadcast_to(values, (len(values), *run)).reshape(shape)

            return x.mapped(moved)
        x = _mean(x, tuple(axis + 1 for axis in varying))
    return x.mapped(lambda values: values.reshape(-1, *(1,) * len(new)))


def _cut_or_padded(step: BodyStep, values: Array) -> Array:
    for axis in (axis for axis, extent in enumerate(values.shape[1:]) if extent > 1):
        if isinstance(op := step.op, Slice):
            values = values.take(op.starts[axis] + op.steps[axis] * np.arange(step.shape[axis]), axis + 1, mode="clip")
        elif isinstance(op, Pad):
            margins = (int(op.before[axis]), step.shape[axis] - values.shape[axis + 1] - int(op.before[axis]))
            values = np.pad(values, [margins if at == axis + 1 else (0, 0) for at in range(values.ndim)])
    return values


def _concatenated(parts: Sequence[_Estimate], extents: Sequence[int], axis: int) -> _Estimate:
    others = np.broadcast_shapes(*((*x.size.shape[:axis], 1, *x.size.shape[axis + 1 :]) for x in parts))

    def joined(pieces: Iterator[Array | float]) -> Array:
        shapes = ((*others[:axis], extent, *others[axis + 1 :]) for extent in extents)
        return np.concatenate(list(map(np.broadcast_to, pieces, shapes)), axis)

    sources = dict.fromkeys(itertools.chain(*(x.errors for x in parts)))
    errors = {source: joined(x.errors.get(source, 0.0) for x in parts) for source in sources}
    return _Estimate(joined(x.size for x in parts), errors)


def _cofactor(x: _Estimate) -> Array:
    """What an error in the other factor is multiplied by. One input may be large while another vanishes."""
    vanishes = x.size[:1] < _ERROR
    return np.concatenate([np.where(vanishes, np.minimum(x.size[2:], ORDINARY), x.size[:1]), x.size[1:]])


def _elementwise(step: BodyStep, operands: Sequence[_Estimate], gate: Array) -> _Estimate:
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
        return functools.reduce(_least, operands)
    if name in ("exp", "sigmoid", "hard_sigmoid", "cos"):
        # These are near 1. If their operand is large, its ordinary rounding costs more than any underflow.
        usual = _scenarios(_by_scenario(x.size).mean(1), len(step.shape))
        return _combined(gate * np.ones_like(x.size), [(x, gate / np.maximum(usual, 1))], np.maximum)
    if name == "log":
        return _with_worst_ratios(np.ones_like(x.size), operands)
    # The secant through 0, on the steeper side. A sine is followed up to its first peak.
    reach = np.minimum(x.size, 1) if name == "sin" else x.size
    origin = op.reference(np.zeros(()))
    rise = np.fmax(abs(op.reference(reach) - origin), abs(op.reference(-reach) - origin))
    # Beside a constant term, float64 loses the rise of a vanishing operand.
    slope = np.where((rise == 0) & (origin != 0), abs(op.reference(np.ones(())) - origin), _ratio(rise, x.size))
    # A gate that its bias has shut is as flat as it is small.
    return _combined(np.hypot(origin, rise) * gate, [(x, slope * np.concatenate([gate[2:], gate[1:]]))], np.maximum)


def _matmul(a: _Estimate, b: _Estimate, depth: int) -> _Estimate:
    def product(left: Array, right: Array) -> Array:
        left, right = left**2, right**2
        if left.shape[-1] != right.shape[-2]:
            left, right = left.mean(-1, keepdims=True), right.mean(-2, keepdims=True)
        return np.sqrt(left @ right * (typical(depth) / left.shape[-1]))

    if a.size[0].size * b.size.shape[-1] > _MOST_ELEMENTS * a.size.shape[-1]:
        a = _least_along(a, a.size.ndim - 2)
    errors = {source: product(error, _cofactor(b)) for source, error in a.errors.items()}
    for source, error in b.errors.items():
        errors[source] = np.maximum(errors.get(source, 0.0), product(_cofactor(a), error))
    return _Estimate(product(a.size, b.size), errors)


def _attended(step: BodyStep, q: _Estimate, k: _Estimate, v: _Estimate) -> _Estimate:
    """An error in a score is a relative error in its weight."""
    rank = len(step.shape)
    q, k, v = (_least_along(each, rank - 1) for each in (q, k, v))
    scores = _matmul(q, k.mapped(lambda values: values.swapaxes(-1, -2)), step.inputs[0].shape[-1])
    size = v.size * np.ones_like(scores.size)
    result = _combined(size, [(v, 1.0), (scores, size / np.maximum(scores.size, 1))], np.maximum)
    return result if step.shape[-1] == step.inputs[2].shape[-1] else _mean(result, (rank,))
