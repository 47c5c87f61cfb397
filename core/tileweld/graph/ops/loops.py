"""Builds a `Recurrence` from Python functions on tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tileweld.dtypes import FLOAT32
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import wide
from tileweld.graph.ops.shapes import broadcast_to, pad, permute, reshape, split, stack, take
from tileweld.graph.primitives import Constant, Elementwise, Input, Recurrence
from tileweld.graph.primitives.recurrence import Formula, Leaf, Phase
from tileweld.graph.sizes import is_exactly, is_fixed
from tileweld.graph.tensor import Tensor, ancestors

#: From so many multiply-adds in a step, a contraction's kernels gain more than their extra launches cost.
_LARGE_STEP = 2**27
_WIDEST_VECTOR = 16

Named = Mapping[str, Tensor]


class Update(NamedTuple):
    """One phase of a step."""

    #: The state that it multiplies by the weights, which are (sides, gates, units, that state's width).
    source: str
    weights: Tensor
    #: Each is float32, of rank 4, and broadcasts to (steps, sides, rows, units).
    operands: Named
    #: From the gates' sums, and the states and the operands by name, to new states. It is elementwise.
    function: Callable[[Sequence[Tensor], Named], Named]


def step_of(x: Tensor, step: int) -> Tensor:
    """x[step], with the step in a buffer. As an offset it would be part of the kernel, and give each step its own."""
    return take(x, [step, step])[0]


def recur(steps: int, initial: Named, updates: Sequence[Update]) -> tuple[Named, Named]:
    """Gives each state after every step, and after the last. States are float32, and (sides, rows, width)."""
    rows = next(iter(initial.values())).shape[1]
    work = rows * sum(update.weights.size for update in updates)
    if is_exactly(steps, 1) or (is_fixed(steps, work) and work >= _LARGE_STEP):
        return _unrolled(steps, initial, updates)
    operands = [_in_vectors(x, 2) for x in initial.values()]
    widths = tuple(x.shape[2] for x in operands)
    phases = tuple(_traced(update, [*initial], operands) for update in updates)
    op = Recurrence(steps, widths, phases, len(operands))
    whole = apply(op, *operands)
    histories = {name: whole[..., op.start_of(at) :][..., : x.shape[2]] for at, (name, x) in enumerate(initial.items())}
    return {name: x[1:] for name, x in histories.items()}, {name: x[-1] for name, x in histories.items()}


def _in_vectors(x: Tensor, axis: int) -> Tensor:
    """Pads the axis of units to whole vectors. No product reads the units that this adds."""
    units = int(x.shape[axis])
    vector = min(_WIDEST_VECTOR, 1 << (units - 1).bit_length())
    return pad(x, [(0, -units % vector if at == axis else 0) for at in range(x.ndim)]) if units % vector else x


def _traced(update: Update, states: Sequence[str], operands: list[Tensor]) -> Phase:
    """Adds what the phase reads to the operands."""
    leaves: dict[Tensor, Leaf] = {}

    def stand_in(leaf: Leaf) -> Tensor:
        leaves[x := apply(Input(leaf.kind, (), FLOAT32))] = leaf
        return x

    def number_of(operand: Tensor, axis: int) -> int:
        operands.append(_in_vectors(operand, axis))
        return len(operands) - 1

    sums = [stand_in(Leaf("sum", gate)) for gate in range(update.weights.shape[1])]
    named = {name: stand_in(Leaf("state", at)) for at, name in enumerate(states)}
    named |= {name: stand_in(Leaf("operand", number_of(x, 3))) for name, x in update.operands.items()}
    results = update.function(sums, named)
    numbers = {x: at for at, x in enumerate(ancestors(results.values()))}

    def term(x: Tensor) -> Leaf | Formula:
        if isinstance(x.op, Elementwise):
            return Formula(x.op, tuple(numbers[each] for each in x.inputs), x.inputs[-1].dtype)
        return Leaf("constant", float(x.op.value)) if isinstance(x.op, Constant) else leaves[x]

    updated = tuple((states.index(name), numbers[x]) for name, x in results.items())
    return Phase(states.index(update.source), number_of(update.weights, 2), tuple(map(term, numbers)), updated)


def _unrolled(steps: int, initial: Named, updates: Sequence[Update]) -> tuple[Named, Named]:
    """The steps share their kernels."""
    shapes = [update.weights.shape for update in updates]
    matrices = [
        permute(reshape(wide(update.weights), (sides, gates * units, depth)), (0, 2, 1))
        for update, (sides, gates, units, depth) in zip(updates, shapes, strict=True)
    ]
    history = [dict(initial)]
    for step in range(steps):
        states = dict(history[-1])
        for update, matrix in zip(updates, matrices, strict=True):
            sums = split(states[update.source] @ matrix, update.weights.shape[1], -1)
            operands = {name: x[0] if x.shape[0] == 1 else step_of(x, step) for name, x in update.operands.items()}
            new = update.function(sums, states | operands)
            states |= {name: broadcast_to(x, initial[name].shape) for name, x in new.items()}
        history.append(states)
    return {name: stack([states[name] for states in history[1:]]) for name in initial}, history[-1]
