"""What one kernel computes, cut loose from its graph so that equal kernels compare equal."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tileweld.graph.primitives import Contraction, Elementwise, Iota, Reduce, Root
from tileweld.graph.sizes import Lengths, Unknown, is_fixed, sizes_in, substituted, unknowns
from tileweld.graph.tensor import Op, Shape


@dataclass(frozen=True)
class Parameter:
    """The tensor in the kernel's `index`th read buffer."""

    index: int
    #: Known at compile time, so that the kernel may choose its layout.
    constant: bool

    KEY = "Read(index={index}, constant={constant})"


@dataclass(frozen=True)
class Literal:
    """A constant whose elements are all the same. It becomes part of the code."""

    value: float

    KEY = "Literal(value={value})"


@dataclass(frozen=True, eq=False)
class BodyStep:
    number: int
    op: Op | Parameter | Literal
    inputs: tuple[BodyStep, ...]
    shape: Shape
    dtype: np.dtype
    #: A member is computed once for each of the kernel's positions, and is only ever used at that same position (or,
    #: beside a reduction, in that same row). Any other step is computed afresh wherever a member needs it.
    member: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def spelled(self, op: str) -> str:
        inputs = ", ".join(f"%{step.number}" for step in self.inputs)
        return f"%{self.number}{'*' * self.member}: {self.dtype}{list(self.shape)} = {op}({inputs})"

    def __repr__(self) -> str:
        return self.spelled(repr(self.op))


class Overflow(NamedTuple):
    """A range check on a write, or on an operand of matrix units, whose values may be too large for float16."""

    step: int
    #: False if no value can be negative.
    signed: bool


class Underflow(NamedTuple):
    """A range check on a read, or on an operand of matrix units, where a whole row or column may be too small."""

    step: int
    #: Each way to cut it into lines: their length, and the distance between neighbours in one. A row's is 1.
    lines: tuple[tuple[int, int], ...]
    #: A line that isn't all zeros must have a value this large.
    least: float


#: Each has one word in the run's report.
RangeCheck = Overflow | Underflow


@dataclass(frozen=True, eq=False)
class Body:
    #: Inputs come before their users.
    steps: tuple[BodyStep, ...]
    #: The members that go to memory.
    writes: tuple[BodyStep, ...]
    #: The type in which each read and each write lies in device memory.
    read_types: tuple[np.dtype, ...]
    write_types: tuple[np.dtype, ...]
    #: Only for reading generated code: one for each read, then one for each write.
    names: tuple[str, ...]
    #: Whether a contraction may round float32 operands to float16.
    half: bool = False
    #: Pairs of a read and a write that are the same buffer.
    in_place: tuple[tuple[int, int], ...] = ()
    #: If there are any, the kernel binds two more buffers: one that holds its offset in the report, and the report.
    range_checks: tuple[RangeCheck, ...] = ()
    #: Those that its sizes are made of. If there are any, its last read is their buffer.
    lengths: tuple[Unknown, ...] = ()
    #: With lengths: which of its schedules this is for, from that for the least work to that for the most.
    tier: int = 0
    #: The writes, by step, that a later kernel checks for underflow. In these, only what underflowed is -0.
    marked: tuple[int, ...] = ()

    @cached_property
    def key(self) -> str:
        """Names the kernel in stored tuning results, so it never changes for a kernel that a release could write."""
        steps = (step.spelled(step.op.KEY.format(**vars(step.op))) for step in self.steps)
        return "\n".join([*steps, self._ending, *[f"tier {self.tier}"] * bool(self.lengths)])

    @cached_property
    def text(self) -> str:
        """All that there is to it. Together with the capabilities and a schedule, this decides the blueprint."""
        ranges = (f"{dim.name} from {dim.low} to {dim.high}" for dim in self.lengths)
        checks = (*map(repr, self.range_checks), *map(str, self.marked))
        return "\n".join([*map(repr, self.steps), self._ending, *checks, *ranges])

    def at(self, lengths: Lengths) -> Body:
        """With other lengths, or with exact ones. It still reads a length's value, so that no compiler folds that."""
        new: dict[BodyStep, BodyStep] = {}
        for step in self.steps:
            op: Any = step.op
            if sizes_in(op):
                kept = ("start",) if isinstance(op, Iota) and is_fixed(*lengths.values()) else ()
                op = replace(op, **{name: substituted(x, lengths) for name, x in vars(op).items() if name not in kept})
            inputs = tuple(new[each] for each in step.inputs)
            new[step] = replace(step, op=op, inputs=inputs, shape=substituted(step.shape, lengths))
        checks = tuple(
            check._replace(lines=substituted(check.lines, lengths)) if isinstance(check, Underflow) else check
            for check in self.range_checks
        )
        dims = tuple(next(unknowns(lengths[dim.name]), dim) for dim in self.lengths)
        writes = tuple(new[step] for step in self.writes)
        return replace(self, steps=tuple(new.values()), writes=writes, range_checks=checks, lengths=dims)

    @property
    def _ending(self) -> str:
        reads = ", ".join(map(str, self.read_types))
        writes = ", ".join(f"%{step.number} {dtype}" for step, dtype in zip(self.writes, self.write_types, strict=True))
        return f"reads {reads}; writes {writes}; half {self.half}; in place {self.in_place}"

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and (self.text, self.lengths, self.tier) == (
            other.text,
            other.lengths,
            other.tier,
        )

    @cached_property
    def members(self) -> tuple[BodyStep, ...]:
        return tuple(step for step in self.steps if step.member)

    @cached_property
    def root(self) -> BodyStep | None:
        """Where there are several reductions or products, the first."""
        return next((step for step in self.members if isinstance(step.op, Root)), None)

    @cached_property
    def statistics(self) -> tuple[BodyStep, ...]:
        """The reductions of a norm that a product of one row computes for itself."""
        return tuple(step for step in self.steps if isinstance(step.op, Reduce) and not step.member)

    @cached_property
    def sections(self) -> tuple[tuple[BodyStep, ...], ...]:
        """The members, apart by size. Only products of the same rows have more than one section to a kernel."""
        sizes = dict.fromkeys(step.size for step in self.members)
        return tuple(tuple(step for step in self.members if step.size == size) for size in sizes)

    @cached_property
    def branches(self) -> tuple[tuple[BodyStep, ...], ...]:
        """The members, apart where no value joins them. Only products of the same rows have several branches."""
        if sum(isinstance(step.op, Contraction) for step in self.members) < 2:
            return (self.members,)
        joined: dict[BodyStep, frozenset[BodyStep]] = {}
        for step in self.steps:
            own = frozenset([step] * step.member).union(*(joined[each] for each in step.inputs))
            joined |= {other: own for other, theirs in joined.items() if theirs & own} | {step: own}
        branches = dict.fromkeys(joined[step] for step in self.members)
        return tuple(tuple(step for step in self.members if step in branch) for branch in branches)

    @property
    def positions(self) -> int:
        """The size of the tensor that the kernel sweeps."""
        root = self.root
        return root.inputs[0].size if root is not None and isinstance(root.op, Reduce) else self.members[0].size

    @property
    def flops(self) -> int:
        """Counts a multiply-add as two, and any other operator as one for each element."""
        total = sum(step.size for step in self.steps if isinstance(step.op, Elementwise))
        for step in self.members:
            if isinstance(step.op, Root):
                total += step.op.flops(step.size, *(operand.shape for operand in step.inputs))
        return total
