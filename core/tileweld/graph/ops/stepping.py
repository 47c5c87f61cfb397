"""Turns one step of a scan, traced on stand-ins, into a loop over all steps.

What leads from the states to the new ones becomes a `Recurrence`. All else is computed for all steps at once, before
it or after it (as `vmap` does), so it may be any products, reductions and affine views.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tileweld.dtypes import BOOL, FLOAT32
from tileweld.graph import ops
from tileweld.graph import primitives as p
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.ops.loops import Named, Update, recur
from tileweld.graph.sizes import is_exactly, is_fixed, same
from tileweld.graph.tensor import MAX_RANK, Shape, Tensor, ancestors


class NoLoop(Exception):
    """The step has something that a loop can't do, or does no better."""


class State(NamedTuple):
    stand_in: Tensor
    initial: Tensor
    new: Tensor


def scanned(
    steps: int, states: Sequence[State], sequences: Mapping[Tensor, Tensor], outputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`sequences` has the steps on their first axis, by an item's stand-in. Gives the last states and the outputs."""
    known, last = dict(sequences), []
    if states:
        shape = states[0].initial.shape
        if not all(x.dtype == FLOAT32 and same(x.shape, shape) for state in states for x in state):
            raise NoLoop
        cell = _Cell(steps, states, sequences)
        initial = {str(at): ops.reshape(state.initial, (1, cell.rows, cell.width)) for at, state in enumerate(states)}
        every, ends = recur(steps, initial, [cell.update()])
        for name, state in zip(initial, states, strict=True):
            after = ops.reshape(every[name], (steps, *shape))
            known[state.stand_in] = ops.concat([state.initial[None], after], 0)[:steps]
            known.setdefault(state.new, after)
            last.append(ops.reshape(ends[name], shape))
    return last, [ops.broadcast_to(_for_all_steps(x, known), (steps, *x.shape)) for x in outputs]


def _for_all_steps(result: Tensor, known: dict[Tensor, Tensor]) -> Tensor:
    """With a first axis of steps, which is 1 if they don't differ. It adds to what is `known`."""
    for x in ancestors([result]):
        if x not in known and any(each in known for each in x.inputs):
            known[x] = _batched(x, [known.get(each, each[None]) for each in x.inputs])
    return known.get(result, result[None])


def _batched(x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if max(x.ndim + 1, *(each.ndim for each in inputs)) >= MAX_RANK:
        raise NoLoop
    steps, first = next((each.shape[0] for each in inputs if not is_exactly(each.shape[0], 1)), 1), inputs[0]

    def aligned(y: Tensor) -> Tensor:
        return ops.reshape(y, (y.shape[0], *[1] * (x.ndim + 1 - y.ndim), *y.shape[1:]))

    match x.op:
        case p.Elementwise() | p.Cast() | p.Matmul():
            return apply(x.op, *map(aligned, inputs))
        case p.Reshape():
            return ops.reshape(first, (steps, *x.shape))
        case p.Broadcast():
            return ops.broadcast_to(aligned(first), (steps, *x.shape))
        case p.Permute(axes):
            return ops.permute(first, (0, *(axis + 1 for axis in axes)))
        case p.Slice(starts, strides):
            return apply(p.Slice((0, *starts), (1, *strides), (steps, *x.shape)), first)
        case p.Concat(axis):
            return ops.concat([ops.broadcast_to(y, (steps, *y.shape[1:])) for y in inputs], axis + 1)
        case p.Reduce(_, axes):
            return apply(replace(x.op, axes=tuple(axis + 1 for axis in axes)), first)
    raise NoLoop


def _squeezed(shape: Shape) -> Shape:
    return shape[next((axis for axis, extent in enumerate(shape) if not is_exactly(extent, 1)), len(shape)) :]


def _behind_reshapes(x: Tensor) -> Tensor:
    """Passes those that only add or drop leading axes of 1."""
    while isinstance(x.op, p.Reshape | p.Broadcast) and same(_squeezed(x.shape), _squeezed(x.inputs[0].shape)):
        x = x.inputs[0]
    return x


#: As many columns of a tensor as a state has, from this one on.
_Columns = tuple[Tensor, int]


class _Cell:
    """Follows the new states back through elementwise work and splits, to products of one state with weights."""

    def __init__(self, steps: int, states: Sequence[State], sequences: Mapping[Tensor, Tensor]) -> None:
        self.steps, self.known = steps, dict(sequences)
        *self.lead, width = states[0].initial.shape or (1,)
        if not is_fixed(width) or not width:
            raise NoLoop
        self.rows, self.width = math.prod(self.lead), width
        self.names = {state.stand_in: str(at) for at, state in enumerate(states)}
        #: What depends on a state, and what on a state or an item.
        self.recurrent, self.varying = {*self.names}, {*self.names, *sequences}
        for x in ancestors(state.new for state in states):
            for found in (self.recurrent, self.varying):
                found.update([x] * any(each in found for each in x.inputs))
        self.source: Tensor | None = None
        self.gates: dict[_Columns, Tensor] = {}
        self.operands: dict[_Columns, Tensor] = {}
        #: Each elementwise result, after its operands.
        self.formulas: dict[_Columns, list[_Columns]] = {}
        self.results = [self._followed(state.new, 0) for state in states]

    def _followed(self, x: Tensor, start: int) -> _Columns:
        x = _behind_reshapes(x)
        key = x, start
        if key in self.formulas or key in self.gates or key in self.operands:
            return key
        if x not in self.recurrent:
            self.operands[key] = self._operand(x, start)
        elif x.dtype not in (FLOAT32, BOOL) or (x.shape or (1,))[-1] < start + self.width:
            raise NoLoop
        elif isinstance(x.op, p.Slice) and same(x.shape[:-1], x.inputs[0].shape[:-1]) and set(x.op.steps) == {1}:
            return self._followed(x.inputs[0], start + int(x.op.starts[-1]))
        elif isinstance(x.op, p.Elementwise):
            self.formulas[key] = [self._followed(each, start) for each in x.inputs]
        elif type(x.op) is p.Matmul:
            self.gates[key] = self._weights(x, start)
        elif x not in self.names:
            raise NoLoop
        return key

    def _operand(self, x: Tensor, start: int) -> Tensor:
        if x.dtype not in (FLOAT32, BOOL):
            raise NoLoop
        y = ops.cast(_for_all_steps(x, self.known), FLOAT32)
        steps, own = y.shape[0], _squeezed(x.shape) or (1,)
        y = ops.reshape(y, (steps, *[1] * (len(self.lead) + 1 - len(own)), *own))
        y = y if is_exactly(own[-1], 1) else y[..., start : start + self.width]
        return ops.reshape(ops.broadcast_to(y, (steps, *self.lead, y.shape[-1])), (steps, 1, self.rows, y.shape[-1]))

    def _weights(self, product: Tensor, start: int) -> Tensor:
        state, weights = _behind_reshapes(product.inputs[0]), product.inputs[1]
        is_one_matrix = weights not in self.varying and all(is_exactly(extent, 1) for extent in weights.shape[:-2])
        if state not in self.names or not is_one_matrix or (self.source is not None and self.source is not state):
            raise NoLoop
        self.source = state
        return ops.permute(ops.reshape(weights, weights.shape[-2:])[:, start : start + self.width], (1, 0))

    def update(self) -> Update:
        if self.source is None and is_fixed(self.steps):
            raise NoLoop  # Unrolled, many elementwise steps fuse into one kernel.
        names = {key: f"operand {at}" for at, key in enumerate(self.operands)}

        def function(sums: Sequence[Tensor], given: Named) -> Named:
            values = {(x, 0): given[name] for x, name in self.names.items()} | dict(zip(self.gates, sums, strict=False))
            values |= {key: given[name] > 0 if key[0].dtype == BOOL else given[name] for key, name in names.items()}
            for key, operands in self.formulas.items():
                values[key] = apply(key[0].op, *(values[each] for each in operands))
            return {name: values[key] for name, key in zip(self.names.values(), self.results, strict=True)}

        # A phase has a product. Where the step has none, nothing reads this one's sums.
        gates = [*self.gates.values()] or [ops.broadcast_to(constant(0.0), (self.width, 1))]
        source = "0" if self.source is None else self.names[self.source]
        return Update(source, ops.stack(gates)[None], {names[key]: x for key, x in self.operands.items()}, function)
