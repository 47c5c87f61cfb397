"""Gives a graph with Dims its lengths: exact ones, or `LiveSize`s that kernels work out in each run.

Either way a tensor lies densely at its live shape. The one exception is a KV cache, whose growing axis has a capacity.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tileweld.dtypes import INT32, INT64
from tileweld.errors import LimitError
from tileweld.graph import primitives as p
from tileweld.graph.ops.call import acting_as, apply
from tileweld.graph.ops.elementwise import cast
from tileweld.graph.sizes import (
    MAX_LENGTH,
    Guard,
    Lengths,
    Size,
    at_most,
    bounds,
    exact_quotient,
    is_fixed,
    unknowns,
    value_of,
)
from tileweld.graph.tensor import LENGTHS, RUN_STATE, Computation, Origin, Scope, Shape, Tensor, ancestors


def appends(computation: Computation) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The outputs that are an input with more at the end of a symbolic axis, each with that input and the axis."""
    taken = set()
    for x in dict.fromkeys(computation.outputs.values()):
        # Legalizing takes an int64 apart, so it is copied.
        if not isinstance(x.op, p.Concat) or len(x.inputs) == 1 or x.dtype == INT64:
            continue
        if isinstance((past := x.inputs[0]).op, p.Input) and not is_fixed(past.shape[x.op.axis]) and past not in taken:
            taken.add(past)
            yield x, past, x.op.axis


def overwrites_safely(computation: Computation) -> bool:
    """Whether each `Append` gives an output, and is the only reader of the input that it writes into."""
    tensors, outputs = ancestors(computation.results), [*computation.outputs.values()]
    readers = Counter([*outputs, *(each for x in tensors for each in x.inputs)])
    return all(x in outputs and readers[x.inputs[0]] == 1 for x in tensors if isinstance(x.op, p.Append))


def at_lengths(computation: Computation, lengths: Lengths, capacities: Sequence[tuple[Any, Any]] = ()) -> Computation:
    """`lengths` gives each Dim as an int or a `LiveSize`. `capacities` pairs a cache's length after a run with one.

    The new guards are those that its kernels need, beyond the graph's own.
    """
    binder = _Binder(computation, lengths, dict(capacities))
    new: dict[Tensor, Tensor] = {}
    for x in ancestors((*computation.inputs.values(), *computation.results)):
        with acting_as(binder.origin(x.origin)):
            new[x] = binder.bound(x, [new[each] for each in x.inputs])
    inputs = {name: binder.whole.get(x, new[x]) for name, x in computation.inputs.items()}
    if live := tuple(
        sorted({*unknowns(*lengths.values(), *(each for _, each in capacities))}, key=lambda dim: dim.slot or 0)
    ):
        with acting_as(Origin("input", binder.scope)):
            inputs[LENGTHS] = apply(p.Input(LENGTHS, (len(live),), INT32), name="lengths")
    if RUN_STATE in inputs:  # A Program feeds it last.
        inputs[RUN_STATE] = inputs.pop(RUN_STATE)
    return dataclasses.replace(
        computation,
        inputs=inputs,
        outputs={name: binder.whole.pop(x, new[x]) for name, x in computation.outputs.items()},
        checks=tuple(dataclasses.replace(check, failed=new[check.failed]) for check in computation.checks),
        guards=binder.guards,
        lengths=live,
    )


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _first(x: Tensor, shape: Shape) -> Tensor:
    """The first elements along each axis. That also renames an extent that a guard makes equal to another."""
    return x if shape == x.shape else apply(p.Slice((0,) * x.ndim, (1,) * x.ndim, shape), x)


class _Binder:
    def __init__(self, computation: Computation, lengths: Lengths, capacities: Mapping[Any, Any]) -> None:
        self.lengths, self.scope = lengths, Scope(sealed=True)
        self.size = functools.cache(self._size)
        self.origin = functools.cache(lambda origin: dataclasses.replace(origin, scope=self.scope))
        gaps = (value_of(size, lengths) for size, relation in computation.guards if relation == "==")
        #: The sizes that a guard makes 0, though their polynomials aren't.
        self.zeros = {sign * gap for gap in gaps if not is_fixed(gap) for sign in (1, -1)}
        self.pinned = {zero - zero.offset: -zero.offset for zero in self.zeros}
        self.guards: dict[Guard, str] = {}
        #: For the input and the output of each cache: its axis and capacity, and then the tensor that spans that.
        self.caches: dict[Tensor, tuple[int, int]] = {}
        self.whole: dict[Tensor, Tensor] = {}
        for x, past, axis in appends(computation):
            grows = self.size(x.shape[axis] - past.shape[axis]) != 0 and math.prod(map(self.size, x.shape))
            if grows and (capacity := capacities.get(self.size(x.shape[axis]))) is not None:
                self.caches[x] = self.caches[past] = axis, capacity

    def _size(self, size: Any) -> Any:
        if isinstance(size := value_of(size, self.lengths), Size) and (varying := size - size.offset) in self.pinned:
            return self.pinned[varying] + size.offset
        low, high = bounds(size)
        return low if low == high else size

    def _attribute(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._attribute, value))
        return self.size(value) if isinstance(value, Size) else value

    def bound(self, x: Tensor, inputs: list[Tensor]) -> Tensor:
        shape, op = tuple(map(self.size, x.shape)), x.op
        if not isinstance(op, p.Constant):
            op = dataclasses.replace(op, **{name: self._attribute(value) for name, value in vars(op).items()})  # type: ignore
        if isinstance(op, p.Iota):
            return self._iota(op, x)
        if self.zeros:
            inputs = self._with_equal_extents(inputs, shape)
        if x in self.caches:
            self.whole[x] = self._cache(x, op, inputs, shape)
            return _first(self.whole[x], shape)
        if isinstance(op, p.Reshape) and inputs[0].size != math.prod(shape):
            inputs = [_first(apply(p.Reshape((inputs[0].size,)), inputs[0]), (math.prod(shape),))]
        if not isinstance(op, p.Concat):
            self._needs_elements(inputs, shape, x.origin)
        return _first(apply(op, *inputs, name=x.name), shape)

    def _with_equal_extents(self, inputs: Sequence[Tensor], shape: Shape) -> list[Tensor]:
        """Gives an operator's operands one polynomial for the extents that guards make equal."""
        known = [*shape]

        def named(extent: int) -> int:
            if extent not in known:
                if (equal := next((each for each in known if each - extent in self.zeros), None)) is not None:
                    return equal
                known.append(extent)
            return extent

        return [_first(x, tuple(map(named, x.shape))) for x in inputs]

    def _cache(self, x: Tensor, op: Any, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        axis, capacity = self.caches[x]
        if isinstance(op, p.Input):
            return apply(dataclasses.replace(op, shape=_with(shape, axis, capacity)), name=x.name)
        whole, new = self.whole[x.inputs[0]], inputs[1] if len(inputs) == 2 else apply(op, *inputs[1:])
        return apply(p.Append(axis, inputs[0].shape[axis], whole.shape), whole, new)

    def _iota(self, op: p.Iota, x: Tensor) -> Tensor:
        """Kernels count in int32. Lengths that pass that are compiled exactly, and their numbers are then constants."""
        ends = op.start, op.start + (math.prod(op.shape) - 1) * op.step
        if x.dtype == INT64 and is_fixed(*ends) and max(map(abs, ends)) > MAX_LENGTH:
            return cast(apply(p.Iota(op.shape)), INT64) * op.step + op.start
        for end in ends:
            if is_fixed(end) and abs(end) > MAX_LENGTH:
                raise LimitError(f"arithmetic on sizes gives {end:,}, which doesn't fit the device's 32-bit integers")
            self._needs(MAX_LENGTH - end, x.origin)
            self._needs(MAX_LENGTH + end, x.origin)
        numbers = apply(p.Iota(op.shape, op.start, op.step))
        return cast(numbers, INT64) if x.dtype == INT64 else numbers

    def _needs_elements(self, inputs: Sequence[Tensor], shape: Shape, origin: Origin) -> None:
        """No kernel may read an empty operand, unless its own result is empty too."""
        for extent in {extent for x in inputs for extent in x.shape if not is_fixed(extent)}.difference(shape):
            if not at_most(1, extent) and exact_quotient(math.prod(shape), extent) is None:
                self._needs(extent - 1, origin)

    def _needs(self, size: Any, origin: Origin) -> None:
        """That it isn't negative."""
        if not at_most(0, size):
            self.guards.setdefault(Guard(size, ">="), origin.operator)
