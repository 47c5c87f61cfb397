"""A loop over time whose body is products of its states with weights, and elementwise work on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.graph.primitives.elementwise import Elementwise
from tileweld.graph.primitives.roots import Access, Matmul, Root
from tileweld.graph.tensor import Array, Shape, Tensor

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class InputProduct(Matmul):
    """A recurrent layer's product with its float16 input. Without matrix units, fusion widens both operands."""


class Leaf(NamedTuple):
    """A gate's sum, a state or an operand, by its number. Or a constant, which is the number."""

    kind: Literal["sum", "state", "operand", "constant"]
    number: Any


class Formula(NamedTuple):
    op: Elementwise
    #: Earlier terms of its phase.
    args: tuple[int, ...]
    #: That of its last argument.
    dtype: np.dtype


class Phase(NamedTuple):
    """Multiplies one state by each gate's weights. Then each unit of each row computes its new states by itself."""

    source: int
    #: The number of an operand of shape (sides, gates, units, depth). It reads the source's first `depth` units.
    weights: int
    terms: tuple[Leaf | Formula, ...]
    #: Pairs of a state, which is as wide as there are units, and the term that is its new value.
    updates: tuple[tuple[int, int], ...]

    def evaluate(self, leaf: Callable[[Leaf], _Value], apply: Callable[..., _Value]) -> dict[int, _Value]:
        """The new states. `apply` takes a formula and its arguments."""
        values: list[_Value] = []
        for term in self.terms:
            values.append(leaf(term) if isinstance(term, Leaf) else apply(term, *(values[at] for at in term.args)))
        return {state: values[at] for state, at in self.updates}


@dataclass(frozen=True)
class Recurrence(Root):
    """Takes its states through the phases in each step. One phase updates each state, and later ones see that.

    Its first operands are the states at the start, each (sides, rows, width). Sides, such as the two directions of a
    layer, are independent. What a phase reads elementwise broadcasts to (steps, sides, rows, units). The result is the
    states' history, side by side: (1 + steps, sides, rows, all widths).
    """

    steps: int
    widths: tuple[int, ...]
    phases: tuple[Phase, ...]
    arity: int

    KEY = "Recurrence({widths}, {phases})"

    @property
    def accesses(self) -> tuple[Access, ...]:
        weights = {phase.weights for phase in self.phases}
        return tuple("matrix" if at in weights else "any" for at in range(self.arity))

    def terms(self, *operands: Shape) -> int:
        """Each step would repeat any work on its operands."""
        return 2**31

    def flops(self, results: int, *operands: Shape) -> int:
        shapes = (operands[phase.weights] for phase in self.phases)
        return 2 * self.steps * operands[0][1] * sum(int(np.prod(shape)) for shape in shapes)

    def start_of(self, state: int) -> int:
        return sum(self.widths[:state])

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return (self.steps + 1, *inputs[0].shape[:2], sum(self.widths)), FLOAT32

    def reference(self, *inputs: Array) -> Array:
        states = list(inputs[: len(self.widths)])
        history = [np.concatenate(states, -1)]
        for step in range(self.steps):
            for phase in self.phases:
                for state, value in _updated(phase, step, states, inputs).items():
                    states[state] = np.broadcast_to(value, states[state].shape)
            history.append(np.concatenate(states, -1))
        return np.stack(history)


def _updated(phase: Phase, step: int, states: Sequence[Array], operands: Sequence[Array]) -> dict[int, Array]:
    weights = operands[phase.weights]
    sums = states[phase.source][:, None, :, : weights.shape[-1]] @ weights.swapaxes(-1, -2)

    def leaf(term: Leaf) -> Array:
        match term.kind:
            case "sum":
                return sums[:, term.number]
            case "state":
                return states[term.number]
            case "operand":
                return operands[term.number][step % len(operands[term.number])]
        return np.array(term.number, sums.dtype)

    return phase.evaluate(leaf, lambda formula, *args: formula.op.reference(*args))
