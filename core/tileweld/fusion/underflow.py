"""Finds where float16's underflow can spoil a result, by a forward error analysis of each channel.

Below 2⁻¹⁴, rounding is off by up to 2⁻²⁵ however small the value is. That error is followed from each tensor that may
be rounded until a bias, a residual or the other terms of a sum swamp it, or until it reaches a result. So a dead
channel is harmless, and a tiny one that later weights amplify is not.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from tileweld.dtypes import FLOAT32, is_float
from tileweld.fusion import estimates
from tileweld.fusion.body import BodyStep, Literal, Parameter
from tileweld.fusion.dataflow import Edge, Plan
from tileweld.fusion.estimates import ERROR, HARMLESS, INPUT_SIZES, MOST_ELEMENTS, VANISHING, Estimate
from tileweld.fusion.magnitudes import OPAQUE, Flow, is_sum, kind
from tileweld.fusion.reach import behind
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
from tileweld.graph.primitives.sources import chunks
from tileweld.graph.sizes import at_most, is_fixed
from tileweld.graph.tensor import Array
from tileweld.memo import page_out

#: The most errors that an estimate follows.
_MOST_SOURCES = 8
#: Their result vanishes for a very negative operand, which no estimate of sizes can rule out.
_GATES = frozenset({"exp", "sigmoid", "softplus", "swish", "gelu", "gelu_tanh"})
#: How far an ordinary operand may lie above its bias, and how many steps before a gate that bias is looked for.
_SPREAD, _MOST_BIAS_STEPS = 2.0, 8
#: A bias so far below 0 is a mask. It gives 0 in float32 too, so float16 loses nothing.
_MASKED = 1000
_AFFINE = frozenset({"add", "subtract", "multiply", "negative", "affine"})
_PLAIN_VIEWS = Parameter | Reshape | Permute | Broadcast | Slice | Pad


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
        self.estimates: dict[BodyStep, Estimate] = {}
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
                rounded.update(x for x in step.inputs[:3] if behind(x) not in flow.weights)
        for step in flow.operands:
            estimate = estimates.thinned(self._estimate(step))
            if step in rounded and step.dtype == FLOAT32:
                estimate = Estimate(estimate.size, estimate.errors | {step: estimates.rounding_error(estimate.size)})
            self.estimates[step] = self._pruned(estimate)

        ends = [flow.writers[edge] for edge in results if edge in flow.writers]
        # No error can be followed through a comparison, an integer, a loop or a user's kernel.
        ends += [
            x for step in flow.steps if not is_float(step.dtype) or isinstance(step.op, OPAQUE) for x in step.inputs
        ]
        for size, errors in (self.estimates[step] for step in ends if step in self.estimates):
            for source, error in errors.items():
                self._record(source, estimates.by_scenario(estimates.ratio_of(error, size)).max(1))
        weights = {step: math.inf for step in self.found if step in flow.weights}
        return {step: self.found[step] for step in self.unprotected} | weights

    def _record(self, source: BodyStep, ratios: Array) -> None:
        """Takes the relative error that a source causes in each scenario."""
        if ratios.max() > HARMLESS:
            self.found[source] = max(self.found.get(source, 1.0), float(ratios[1:].max()) / HARMLESS)
        if ratios[0] > HARMLESS:
            self.unprotected.add(source)

    def _pruned(self, estimate: Estimate) -> Estimate:
        """Drops the errors that are swamped. Later steps only average relative errors, so these stay harmless."""
        size, errors = estimates.clamped(estimate.size), {}
        for age, (source, error) in enumerate(reversed(estimate.errors.items())):
            error = np.broadcast_to(estimates.clamped(error), size.shape)
            ratios = estimates.by_scenario(estimates.ratio_of(error, size))
            worst = ratios.max(1)
            if age >= _MOST_SOURCES:
                # Only `_MOST_SOURCES` errors are followed at a time. An older one that matters in every channel is
                # assumed to reach a result.
                best = ratios.min(1, where=estimates.by_scenario(size) > 0, initial=np.inf)
                settled = (best > HARMLESS) & ((worst <= 4 * best) | (INPUT_SIZES == VANISHING))
                self._record(source, worst * settled)
                error, worst = error * estimates.in_scenarios(~settled, size.ndim - 1), worst * ~settled
            may_vanish = source in self.flow.weights or source in self.unprotected or worst[0] > HARMLESS
            if may_vanish and worst.max() > HARMLESS:
                errors[source] = error
        return Estimate(size, dict(reversed(errors.items())))

    def _estimate(self, step: BodyStep) -> Estimate:
        flow, rank = self.flow, len(step.shape)
        operands = [self.estimates[each] for each in flow.operands[step]]
        if step in flow.constants:
            return self._constant(step)
        if step in flow.inputs or isinstance(step.op, OPAQUE):
            return Estimate(estimates.in_scenarios(INPUT_SIZES, rank), {})
        if not operands:  # Whole numbers.
            return Estimate(estimates.in_scenarios(1.0, rank), {})
        x = operands[0]
        if isinstance(step.op, _PLAIN_VIEWS):
            return estimates.viewed(step, x, flow.operands[step][0].shape)
        match step.op:
            case Concat(axis) if is_fixed(step.shape[axis]) and (
                axis == rank - 1 or any(each.size.shape[axis + 1] > 1 for each in operands)
            ):
                return estimates.concatenated(operands, [each.shape[axis] for each in step.inputs], axis + 1)
            case Gather(axis):
                spread = (1,) * len(step.inputs[1].shape)
                x = estimates.least_along(x, axis + 1)
                return x.mapped(lambda each: each.reshape(each.shape[: axis + 1] + spread + each.shape[axis + 2 :]))
            case Unpack(bits):
                return estimates.mean_of(x, (2,)).mapped(lambda values: values * 2 ** (bits - 2))
            case Contraction():
                return self._product(step, *operands)
            case Attention():
                return estimates.attended(step, *operands[:3])
            case Reduce(_, axes):
                return self._summed(
                    step, estimates.mean_of(x, tuple(axis + 1 for axis in axes), flow.bounds[step][0] >= 0)
                )
        operands = [estimates.with_rank(each, rank) for each in operands]
        if isinstance(step.op, Elementwise) and kind(step) not in ("where", "minimum", "maximum"):
            return estimates.elementwise(step, operands, self._gate(step))
        # The rest choose among elements, or combine those of one channel. A fill or a limit gives them no size.
        varying = [each for each, x in zip(operands, flow.operands[step], strict=True) if not isinstance(x.op, Literal)]
        fitted = (estimates.fitted(each, step.shape) for each in varying or operands)
        return self._summed(step, functools.reduce(estimates.least_of, fitted))

    def _gate(self, step: BodyStep) -> Array:
        """By how much a gate shrinks each channel. A very negative bias shuts one even for ordinary inputs."""
        if kind(step) not in _GATES:
            return estimates.in_scenarios(1.0, len(step.shape))
        depth = -np.minimum(self._bias(step.inputs[0], _MOST_BIAS_STEPS) + _SPREAD, 0)
        depth = np.where(depth < _MASKED, depth, 0)
        shrunk = np.exp(-np.maximum(depth, depth**2 / 2) if kind(step).startswith("gelu") else -depth)
        ordinary = np.maximum(shrunk[:1], VANISHING)
        return np.concatenate([np.full_like(ordinary, VANISHING), ordinary, np.ones_like(ordinary)])

    def _bias(self, step: BodyStep, budget: int) -> Array:
        """The signed part of each channel that comes from constants alone, within the last `budget` steps."""
        operands, rank = self.flow.operands[step], len(step.shape)
        if isinstance(step.op, Literal):
            return estimates.in_scenarios(step.op.value, rank)
        if step in self.flow.constants and at_most(step.size, MOST_ELEMENTS):
            return estimates.in_scenarios(1.0, rank) * np.nan_to_num(
                self.plan.constants[self.edges[step]].astype(np.float64)
            )
        if not budget or not operands or not (isinstance(step.op, _PLAIN_VIEWS) or kind(step) in _AFFINE):
            return estimates.in_scenarios(0.0, rank)
        parts = [Estimate(self._bias(each, budget - 1), {}) for each in operands]
        if isinstance(step.op, Elementwise):
            return step.op.reference(*(estimates.with_rank(each, rank).size for each in parts))
        return estimates.viewed(step, parts[0], operands[0].shape).size

    def _summed(self, step: BodyStep, mean: Estimate) -> Estimate:
        factor = self.flow.growth(step) if is_sum(step) else 1.0
        return mean.mapped(lambda values: values * factor)

    def _constant(self, step: BodyStep) -> Estimate:
        extent = self.flow.constants[step]
        size = estimates.in_scenarios(1.0, len(step.shape)) * estimates.sizes_of(extent, len(step.shape))
        is_faint = step in self.flow.weights and any(map(extent.is_faint, range(len(step.shape))))
        return Estimate(size, {step: np.minimum(size, ERROR)} if is_faint and self._is_rounded(step) else {})

    def _is_rounded(self, weights: BodyStep) -> bool:
        return self.plan.constants[self.edges[weights]].dtype == FLOAT32

    def _product(self, step: BodyStep, x: Estimate, w: Estimate) -> Estimate:
        op, (first, second) = step.op, step.inputs
        assert isinstance(op, Contraction)
        self._meets_input(first, x, -1, second)
        self._meets_input(second, w, op.depth_axis, first)
        is_convolution, is_grouped = isinstance(op, Conv2d), isinstance(op, Conv2d) and op.groups > 1
        is_one_matrix = second in self.flow.weights and (is_convolution or math.prod(second.shape[:-2]) == 1)
        if is_one_matrix and (w.errors or is_grouped or estimates.is_uneven(x.size)):
            result = self._exact_product(step, x, bool(w.errors))
        elif is_one_matrix:
            extent = self.flow.constants[second]
            columns = (
                estimates.in_scenarios(1.0, len(step.shape))
                * extent.typical
                * estimates.shares_of(extent.lines[op.output_axis])
            )
            x = estimates.mean_of(x, (2, 3)) if is_convolution else x
            result = estimates.matmul(x, Estimate(columns, {}), op.terms(first.shape, second.shape))
        elif is_convolution:
            x = estimates.mean_of(x, (2, 3, 4) if is_grouped else (2, 3))
            w = estimates.mean_of(w, (2, 3, 4) if is_grouped else (2, 3)).mapped(
                lambda values: np.moveaxis(values, 1, -1)
            )
            result = estimates.matmul(x, w, op.terms(first.shape, second.shape))
        else:
            result = estimates.matmul(x, w, first.shape[-1])
        if isinstance(op, SplitKMatmul) and result.size.shape[-1] > 1:
            result = result.mapped(lambda values: np.tile(values, op.splits))
        return result

    def _meets_input(self, operand: BodyStep, estimate: Estimate, depth_axis: int, other: BodyStep) -> None:
        """An input's channels may have any sizes, so each line of weights that multiplies one of them counts."""
        weights = behind(operand)
        may_underflow = weights in self.flow.weights and weights in estimate.errors
        if not may_underflow or other not in self.flow.unmixed:
            return
        if weights is not operand or self.flow.constants[weights].is_faint(depth_axis):
            self.found[weights] = math.inf

    def _exact_product(self, step: BodyStep, x: Estimate, is_faint: bool) -> Estimate:
        """Goes through the weights themselves, since it matters which channels each result takes."""
        first, weights = step.inputs
        values = self.plan.constants[self.edges[weights]]
        if isinstance(step.op, Conv2d):
            lines, groups = values.reshape(len(values), -1, values.shape[-1]), step.op.groups
        else:
            lines, groups = values.reshape(values.shape[-2:]).T[:, None], 1
        for axis in range(1, x.size.ndim - 1):
            x = estimates.least_along(x, axis)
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
                rounding = part - np.rint(part / (2 * ERROR)) * (2 * ERROR)
                own.append(through(rounding, start, squares[..., : len(INPUT_SIZES)]))
        page_out(values)
        shape = (-1, len(INPUT_SIZES), *(1,) * (len(step.shape) - 1), len(lines))
        size, *errors = np.sqrt(np.concatenate(sums).T).reshape(shape)
        result = Estimate(size, dict(zip(x.errors, errors, strict=True)))
        if is_faint:
            result.errors[weights] = np.sqrt(np.concatenate(own).T).reshape(shape)[0]
        return result
