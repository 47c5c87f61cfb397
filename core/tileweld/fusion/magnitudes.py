"""What can be told of the sizes of a plan's values before it runs."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from tileweld.dtypes import extremes, is_float
from tileweld.fusion.body import BodyStep, Literal, Parameter
from tileweld.fusion.dataflow import Edge, Plan
from tileweld.graph.primitives import (
    Attention,
    Bitcast,
    Concat,
    Contraction,
    Custom,
    Decode,
    Elementwise,
    Gather,
    Permute,
    Recurrence,
    Reshape,
    Root,
    Unpack,
)
from tileweld.graph.primitives.sources import Extent
from tileweld.graph.sizes import MAX_LENGTH, bounds, typical

#: Float16's greatest value, and its least normal one.
GREATEST, LEAST = 65504.0, 2.0**-14
#: Sizes within this factor of 1 are too ordinary to follow through a graph.
ORDINARY = 2.0**8

#: Their results have a size of their own, whatever that of their operand.
SQUASHING = frozenset({"exp", "sigmoid", "hard_sigmoid", "tanh", "erf", "atan", "sin", "cos"})
#: Monotonic in each operand on either side of 0.
_MONOTONIC = frozenset(
    "add subtract multiply minimum maximum negative abs floor ceil round sqrt rsqrt exp expm1 log log1p "  # noqa: SIM905
    "atan tanh erf sigmoid relu clip affine leaky_relu elu softplus hard_sigmoid".split()
)

#: Nothing is known of their results' sizes.
OPAQUE = Custom | Recurrence | Decode

Interval = tuple[float, float]
_ANYTHING = (-math.inf, math.inf)


def kind(step: BodyStep) -> str:
    """An elementwise step's kind, where x · x is "square"; empty for any other step."""
    if not isinstance(step.op, Elementwise):
        return ""
    return "square" if step.op.kind == "multiply" and step.inputs[0] is step.inputs[1] else step.op.kind


def is_sum(step: BodyStep) -> bool:
    return isinstance(step.op, Root) and (isinstance(step.op, Contraction) or getattr(step.op, "kind", "") == "sum")


def fits(extent: Extent) -> bool:
    """Whether float16 holds a constant with all its precision."""
    return extent.peak <= GREATEST and not 0 < extent.typical < LEAST


class Flow:
    """The float steps of all a plan's kernels, as one graph. A parameter's operand is the step that wrote it."""

    def __init__(self, plan: Plan) -> None:
        #: Operands come before their users.
        self.operands: dict[BodyStep, tuple[BodyStep, ...]] = {}
        self.inputs: dict[BodyStep, Edge] = {}
        self.constants: dict[BodyStep, Extent] = {}
        #: What contractions multiply by, and the tables that gathers read.
        self.weights: set[BodyStep] = set()
        self.writers: dict[Edge, BodyStep] = {}
        #: Those of other types too.
        self.steps = [step for group in plan.groups for step in group.body.steps]
        for group in plan.groups:
            for step in (step for step in group.body.steps if is_float(step.dtype)):
                operands = step.inputs
                match step.op:
                    case Literal(value):
                        size = abs(value) if math.isfinite(value) else 0.0
                        self.constants[step] = Extent(value, value, size, size)
                    case Parameter(index) if (edge := group.reads[index]) in self.writers:
                        operands = (self.writers[edge],)
                    case Parameter(index, constant=False):
                        self.inputs[step] = edge
                    case Parameter() if edge.extent is not None:
                        self.constants[step] = edge.extent
                    case Contraction() | Gather():
                        self.weights.update(_stored_constants(operands))
                    case Recurrence(phases=phases):
                        self.weights.update(_stored_constants([operands[phase.weights] for phase in phases]))
                self.operands[step] = tuple(each for each in operands if is_float(each.dtype))
            self.writers.update(zip(group.writes, group.body.writes, strict=True))

    @cached_property
    def bounds(self) -> dict[BodyStep, Interval]:
        """An interval that surely holds each value, NaN apart."""
        found: dict[BodyStep, Interval] = {}
        for step, operands in self.operands.items():
            if step in self.constants:
                low, high = self.constants[step][:2]
            elif operands:
                low, high = _bound(step, [found[each] for each in operands])
            else:  # An input, or a cast from another type.
                is_cast = step.inputs and not isinstance(step.op, Bitcast | Custom | Decode)
                low, high = extremes(step.inputs[0].dtype) if is_cast else _ANYTHING
            found[step] = (low, high) if low <= high else _ANYTHING
        return found

    @cached_property
    def floors(self) -> dict[BodyStep, float]:
        """An estimate of the size that each tensor keeps however small the inputs are, as a bias or a norm gives it."""
        found: dict[BodyStep, float] = {}
        for step, operands in self.operands.items():
            if step in self.constants:
                found[step] = self.constants[step].typical
            elif step in self.inputs or kind(step) in ("exp", "sigmoid") or isinstance(step.op, OPAQUE):
                found[step] = 0.0
            else:
                size = self._estimate(step, [found[each] for each in operands])
                found[step] = size if math.isfinite(size) else 0.0
        return found

    @cached_property
    def unmixed(self) -> set[BodyStep]:
        """The values in which an input's channels are still apart, so that their sizes may differ by any factor."""
        found = set(self.inputs)
        for step, operands in self.operands.items():
            if not self.mixes(step) and not found.isdisjoint(operands):
                found.add(step)
        return found

    def mixes(self, step: BodyStep) -> bool:
        """Whether it is a product in which each result takes most of the channels."""
        if not isinstance(step.op, Contraction) or getattr(step.op, "groups", 1) > 1:
            return False
        return not any(self.constants[x].sparse for x in step.inputs if x in self.constants)

    def growth(self, step: BodyStep) -> float:
        """A sum's size over that of its terms. Where their signs are mixed, n terms grow it by the square root of n."""
        return float(typical(_terms(step)) ** (1 if self.bounds[step][0] >= 0 else 0.5))

    def outliers(self, observed: Mapping[str, float]) -> dict[BodyStep, float]:
        """Estimates for the values that an unusual constant, or an `observed` size by fingerprint, makes unusual."""
        found: dict[BodyStep, float] = {}
        for step, operands in self.operands.items():
            if observed and self.fingerprints[step] in observed:
                found[step] = observed[self.fingerprints[step]]
            elif extent := self.constants.get(step):
                if not fits(extent) or (extent.peak > ORDINARY and step not in self.weights):
                    found[step] = extent.peak if extent.peak > ORDINARY else extent.typical
            elif kind(step) not in SQUASHING and any(each in found for each in operands):
                usual = (self.constants[each].typical if each in self.constants else 1.0 for each in operands)
                size = self._estimate(step, list(map(found.get, operands, usual)))
                if size > ORDINARY or 0 < size < 1 / ORDINARY:
                    found[step] = size
        return found

    @cached_property
    def fingerprints(self) -> dict[BodyStep, str]:
        """Names each value by how it is computed. It leaves out batch sizes, lengths and layouts where it can."""
        found: dict[BodyStep, str] = {}
        for step, operands in self.operands.items():
            parts: list[object] = [found[each] for each in operands]
            if step in self.inputs:
                parts = [self.inputs[step].name, step.shape[-1:]]
            elif step in self.weights or isinstance(step.op, Literal):
                parts = [self.constants[step].peak]
            elif isinstance(step.op, Elementwise | Root):
                parts.append(getattr(step.op, "kind", "product"))
            elif len(operands) == 1:
                found[step] = found[operands[0]]
                continue
            found[step] = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        return found

    def _estimate(self, step: BodyStep, sizes: Sequence[float]) -> float:
        """A tensor's typical size, from those of its operands. A whole number's is 1."""
        if is_sum(step):
            return math.prod(sizes) * self.growth(step)
        if isinstance(step.op, Attention):
            return sizes[2]
        if isinstance(step.op, Unpack):
            return sizes[0] * 2 ** (step.op.bits - 2)
        if kind(step) in ("minimum", "maximum"):
            return min(sizes)
        if kind(step) in ("", "add", "subtract", "where"):
            return max(sizes, default=1.0)
        assert isinstance(step.op, Elementwise)
        return abs(float(step.op.reference(*map(np.array, sizes))))


def _stored_constants(steps: Sequence[BodyStep]) -> Iterator[BodyStep]:
    """A table that is split, or shared with a product, is read through views."""
    for step in steps:
        if _is_constant(step) and is_float(step.dtype):
            yield step
        elif isinstance(step.op, Permute | Reshape) or (
            isinstance(step.op, Concat) and all(map(_is_constant, step.inputs))
        ):
            yield from _stored_constants(step.inputs)


def _is_constant(step: BodyStep) -> bool:
    return isinstance(step.op, Parameter) and step.op.constant


def _terms(step: BodyStep) -> int:
    assert isinstance(step.op, Root)
    return step.op.terms(*(operand.shape for operand in step.inputs))


def _bound(step: BodyStep, operands: Sequence[Interval]) -> Interval:
    positive = all(low >= 0 for low, _ in operands)
    if is_sum(step):
        most = math.prod(max(-low, high) for low, high in operands) * min(bounds(_terms(step))[1], MAX_LENGTH)
        return 0.0 if positive else -most, most
    if isinstance(step.op, Attention) and step.op.splits == 1:
        return min(operands[2][0], 0.0), max(operands[2][1], 0.0)
    if isinstance(step.op, Unpack):
        # A float zero point is an operand too, and a whole one is at most the greatest code.
        scale, *zero = (max(-low, high) for low, high in operands)
        return -(most := scale * (2**step.op.bits + sum(zero))), most
    if isinstance(step.op, Root) and getattr(step.op, "kind", "") not in ("max", "min"):
        return _ANYTHING
    match kind(step):
        case "" | "where":
            return min(low for low, _ in operands), max(high for _, high in operands)
        case "sin" | "cos":
            return -1.0, 1.0
        case "pow" if operands[0][0] >= 0:
            return 0.0, math.inf
        case name if name in _MONOTONIC or name == "square" or (name == "divide" and operands[1][0] >= 0):
            assert isinstance(step.op, Elementwise)
            points = [(low, min(max(low, 0.0), high), high) for low, high in operands]
            corners = np.array(points if name == "square" else list(zip(*itertools.product(*points), strict=True)))
            values = step.op.reference(*corners.astype(np.float64))
            return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    return _ANYTHING
