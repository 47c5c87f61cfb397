"""Writes the prologues and epilogues of all kernels: any DAG of elementwise operators and views, at any place."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence

from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.sampler import Sampler, bound, is_uniform, register_type
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import BYTES
from tileweld.fusion.body import Body, BodyStep, Literal, Parameter
from tileweld.graph.primitives import (
    Bitcast,
    Cast,
    Concat,
    Decode,
    Elementwise,
    Gather,
    Iota,
    Materialize,
    Pad,
    Reduce,
    Root,
    Unpack,
)
from tileweld.graph.sizes import at_most
from tileweld.kernels.casts import cast, wrap
from tileweld.kernels.packed import Factors, decoded, level_of
from tileweld.kernels.place import Place, loads
from tileweld.kernels.range_checks import RangeChecker, with_underflow_marked


def by_lane(k: Writer, index: Index, lanes: int) -> Expr:
    return vector([k.value(index.at_lane(lane)) for lane in range(lanes if index.varies else 1)])


class Tensors:
    """A kernel's buffers."""

    def __init__(self, k: Writer, body: Body) -> None:
        self.k, self.body = k, body
        updated = dict(body.in_place)
        self.reads = [
            Sampler(k, k.buffer(body.names[at], "update" if at in updated else "read"), dtype)
            for at, dtype in enumerate(body.read_types)
        ]
        shared = {write: self.reads[read] for read, write in body.in_place}
        self.writes = {
            step: shared.get(at) or Sampler(k, k.buffer(body.names[len(self.reads) + at], "write"), dtype)
            for at, (step, dtype) in enumerate(zip(body.writes, body.write_types, strict=True))
        }
        if body.lengths:
            k.read_lengths(self.reads[-1].buffer, body.lengths)
        self.range_checker = RangeChecker(k, body, self._values)
        #: What a `Point` computes.
        self.members = body.members
        #: The values of the body's `statistics`, once a kernel has found them.
        self.statistics: dict[BodyStep, Expr] = {}

    def sections(self, parts: Sequence[Sequence[BodyStep]], counts: Sequence[int]) -> Iterator[tuple[Tensors, Index]]:
        """Divides the grid: each part of the members gets its own count of workgroups.

        For each part, this opens a branch that only those workgroups take. There it yields the part's buffers, and the
        workgroup's number within the part.
        """
        k, group = self.k, self.k.group_id
        for members, count in zip(parts, counts, strict=True):
            section = copy.copy(self)
            section.members, section.writes = tuple(members), {s: at for s, at in self.writes.items() if s in members}
            with k.when(k.inside(group, count)), k.conditions():
                yield section, k.assume(group, count)
            group -= count

    def watched(self, step: BodyStep, value: Expr) -> Expr:
        """Passes a value through its range check, if it has one."""
        self.range_checker.rounds(step)
        if step.number in self.range_checker.peaks:
            self.range_checker.watch(step, value)
        return value

    def _values(self, step: BodyStep, position: Index, lanes: int) -> Expr:
        return Evaluator(self, lanes).at(step, Place(step.shape, position))


class Evaluator:
    """Computes steps that aren't members, `lanes` elements at a time. See `Sampler.load` for `block`."""

    def __init__(self, tensors: Tensors, lanes: int, block: int = 1) -> None:
        self.tensors, self.k, self.lanes, self.block = tensors, tensors.k, lanes, block
        #: The members computed so far.
        self.values: dict[BodyStep, Expr] = {}

    def at(self, step: BodyStep, place: Place) -> Expr:
        if step.member:
            return self.values[step]
        if inner := place.through(step):
            return self.at(step.inputs[0], inner)
        key = (step, place.position, self.lanes)
        if key not in self.k.known:
            value = self.compute(step, place)
            self.k.known[key] = value
        return self.k.known[key]

    def compute(self, step: BodyStep, place: Place) -> Expr:
        k = self.k
        match step.op:
            case Literal(value):
                return k.constant(value, register_type(step.dtype))
            case Parameter(index):
                return self.tensors.reads[index].load(place.position, self.lanes, self.block)
            case Iota(_, start, stride):
                return k.size(start) + by_lane(k, place.position, self.lanes) * stride
            case Pad(before):
                return self._pad(step, place, before)
            case Concat(axis):
                return self._concat(step, place, axis)
            case Gather(axis):
                return self._gather(step, place, axis)
            case Reduce():
                return self.tensors.statistics[step]
            case Unpack() | Decode():
                return self.factors(step, place).weights
        operands = [self.at(operand, place.within(operand)) for operand in step.inputs]
        match step.op:
            case Elementwise() as op:
                return wrap(op.arithmetic(k, *operands, dtype=step.inputs[-1].dtype), step.dtype)
            case Bitcast(dtype):
                return operands[0].bitcast(register_type(dtype))
            case Cast(dtype, rounds):
                return cast(k, operands[0], dtype) if rounds else operands[0]
        assert isinstance(step.op, Materialize), step
        return operands[0]

    def _lane_by_lane(self, step: BodyStep, place: Place) -> Expr:
        return vector([self.at(step, place.at_lane(lane)) for lane in range(self.lanes)])

    def _pad(self, step: BodyStep, place: Place, before: tuple[int, ...]) -> Expr:
        source, fill = step.inputs
        coordinates = [at - margin for at, margin in zip(place.coordinates, before, strict=True)]
        if not is_uniform(coordinates, source.shape, self.lanes):
            return self._lane_by_lane(step, place)
        safe, inside = bound(self.k, coordinates, source.shape, "constant", self.lanes)
        return self.k.select(inside, self.at(source, Place(source.shape, safe)), self.at(fill, Place((), ())))

    def _concat(self, step: BodyStep, place: Place, axis: int) -> Expr:
        k, along = self.k, place.coordinates[axis]
        parts, start = [], 0
        for source in step.inputs:
            extent = source.shape[axis]
            if not (at_most(along.high, start - 1) or at_most(start + extent, along.low)):
                parts.append((source, along - start))
            start += extent
        if not all(is_uniform([at], [source.shape[axis]], self.lanes) for source, at in parts):
            return self._lane_by_lane(step, place)
        lanes = self.lanes if place.position.varies else 1
        result = k.variable(k.constant(0, register_type(step.dtype), lanes), "part")
        for source, at in parts:
            (safe,), inside = bound(k, [at], [source.shape[axis]], "skip", self.lanes)
            with k.when(inside):
                coordinates = [*place.coordinates[:axis], safe, *place.coordinates[axis + 1 :]]
                result.set(self.at(source, Place(source.shape, coordinates)))
        return result.get()

    def factors(self, step: BodyStep, place: Place) -> Factors:
        """Of packed weights."""
        k, op, words = self.k, step.op, step.inputs[0]
        reader = Evaluator(self.tensors, self.lanes, 4)
        if isinstance(op, Decode):
            positions = [place.position.at_lane(lane) for lane in range(self.lanes if place.position.varies else 1)]
            return decoded(k, op, lambda number: reader.at(words, Place(words.shape, number)), positions)
        assert isinstance(op, Unpack)
        (row, column), per_word = place.coordinates, 32 // op.bits
        word = reader.at(words, Place(words.shape, (row, column // per_word)))
        shift = column % per_word * op.bits
        scale, zero = (self.at(each, Place(each.shape, (row, column // op.block))) for each in step.inputs[1:])
        if step.inputs[2].dtype in BYTES:
            lanes = range(self.lanes if place.position.varies else 1)
            return Factors(vector([level_of(k, word[at], shift.at_lane(at), op.bits, zero[at]) for at in lanes]), scale)
        codes = word >> by_lane(k, shift, self.lanes) & (1 << op.bits) - 1
        return Factors(k.convert(codes, "f32") - k.convert(zero, "f32"), scale)

    def _gather(self, step: BodyStep, place: Place, axis: int) -> Expr:
        source, indices = step.inputs
        end, extent = axis + len(indices.shape), source.shape[axis]
        which = Place(indices.shape, place.coordinates[axis:end])
        if any(at.varies for at in which.coordinates):
            return self._lane_by_lane(step, place)
        coordinates = [*place.coordinates[:axis], self.index(indices, which, extent), *place.coordinates[end:]]
        return self.at(source, Place(source.shape, coordinates))

    def index(self, indices: BodyStep, place: Place, extent: int) -> Index:
        """One of a gather's indices. A negative one counts from the end, and one out of range is clamped."""
        k, index = self.k, self.at(indices, place)
        index = k.minimum(k.maximum(k.select(index < 0, index + k.size(extent), index), 0), k.size(extent - 1))
        return k.index(index, 0, extent - 1)


class Point(Evaluator):
    """The members at one vector of a kernel's positions."""

    def __init__(self, tensors: Tensors, place: Place, lanes: int, block: int = 1) -> None:
        super().__init__(tensors, lanes, block)
        self._places = {place.shape: place}
        self.position = place.position

    def place(self, step: BodyStep) -> Place:
        return self._places.setdefault(step.shape, Place(step.shape, self.position))

    def evaluate(self, members: Iterable[BodyStep]) -> Point:
        for step in members:
            if step not in self.values:
                self.values[step] = self.compute(step, self.place(step))
        return self

    def finish(self, *roots: Expr) -> Point:
        """Computes all members, from the values of the roots among them."""
        self.values.update(
            zip((step for step in self.tensors.members if isinstance(step.op, Root)), roots, strict=True)
        )
        return self.evaluate(self.tensors.members)

    def prefetch(self, spares_registers: bool = True) -> None:
        """Starts the epilogue's vector loads, so that they are under way while something else happens."""
        members, types = self.tensors.members, self.tensors.body.read_types
        all_loads = [load for member in members for load in loads(member, self.place(member))]
        found = [(x.op.index, x.size, position) for x, position in all_loads if isinstance(x.op, Parameter)]
        # Biases and scales come from the cache. Several would wait in registers for so long that the sums spill.
        broadcast = {read for read, size, _ in found if size != members[-1].size}
        skipped = broadcast if spares_registers and sum(types[read].itemsize for read in broadcast) > 4 else ()
        for read, _, position in found:
            if read not in skipped and (number := position.vector_number(self.lanes)) is not None:
                self.tensors.reads[read].raw(number, self.lanes)

    def store(self, steps: Iterable[BodyStep] | None = None) -> None:
        for step in self.tensors.writes if steps is None else steps:
            value = self.tensors.watched(step, self.values[step])
            if step.number in self.tensors.body.marked:
                value = with_underflow_marked(self.k, value)
            self.tensors.writes[step].store(self.position, self.lanes, value)
