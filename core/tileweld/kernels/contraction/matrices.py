"""Reads a contraction's operands and writes its results, by row and column, wherever the edges are ragged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import bound, pack
from tileweld.dtypes import FLOAT16, INT8, UINT8
from tileweld.fusion.body import Parameter
from tileweld.graph.primitives import Decode
from tileweld.graph.sizes import at_most, common_factor
from tileweld.kernels.contraction.problem import GemmProblem, Side
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.operand import Address, address, fill_word, masked_address, read, sample
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

#: A load that has been started. Calling it finishes the value; until then nothing waits for memory.
Pending = Callable[[], Expr]


@dataclass(frozen=True)
class Matrix:
    """One batch's operand. Past its depth it reads as zeros, and past its last line as some line or other."""

    tensors: Tensors
    side: Side
    #: For experts, the one that the batch has chosen.
    batch: Index

    @staticmethod
    def of(tensors: Tensors, side: Side, batch: Index) -> Matrix:
        if side.choices is not None:
            place = Place(side.choices.shape, side.in_operand(batch))
            batch = Evaluator(tensors, 1).index(side.choices, place, side.batches)
        return Matrix(tensors, side, batch)

    def _spots(self, line: Index, depth: Index, lanes: int, across: bool) -> Iterator[tuple[Index, Index, int]]:
        """Cuts a vector into shorter ones that each lie wholly inside or outside, and clamps their lines."""
        k, side = self.tensors.k, self.side
        start, width = (line, side.line_run) if across else (depth, side.depth_run)
        width = min(width, lanes)
        while not start.is_multiple(width):
            width //= 2
        for at in range(0, lanes, width):
            if across:
                yield k.clamp((line + at) // width, side.lines // width) * width + Index.lane(width), depth, width
            else:
                yield k.clamp(line, side.lines), depth + at + Index.lane(width), width

    def _values(self, line: Index, depth: Index, lanes: int) -> Expr:
        k, side = self.tensors.k, self.side
        (safe,), valid = bound(k, [depth], [side.depth], "constant", lanes)
        if side.layout and isinstance(side.step.op, Parameter):
            position = side.packed_position(self.batch, line, safe)
            return k.select(valid, self.tensors.reads[side.step.op.index].load(position, lanes), 0)
        # An image's fill may stand in for zero past the depth, since the weights are zero there.
        return sample(self.tensors, side.step, side.coordinates(self.batch, line, depth), lanes, side.fill, valid)

    def _address(self, line: Index, depth: Index, lanes: int) -> Address | None:
        k, side = self.tensors.k, self.side
        _, valid = bound(k, [depth], [side.depth], "constant", lanes)
        if side.layout and isinstance(side.step.op, Parameter):
            position = side.packed_position(self.batch, line, depth)
            return masked_address(k, self.tensors.reads[side.step.op.index], position, lanes, valid)
        coordinates = side.coordinates(self.batch, line, depth)
        if side.is_image:
            valid &= bound(k, coordinates[1:3], side.step.shape[1:3], "constant")[1]
        return address(self.tensors, side.step, coordinates, lanes, valid)

    def values(self, line: Index, depth: Index, lanes: int, across: bool = False) -> Expr:
        """A vector along the depth, or `across` lines."""
        parts = (self._values(*spot).widen(spot[2]) for spot in self._spots(line, depth, lanes, across))
        return vector([lane for part in parts for lane in part.split()])

    def codes(self, line: Index, depth: Index, count: int) -> list[Expr]:
        """The levels of packed weights in one block, their scale, and any offset. Past the depth they aren't zeros."""
        k, side, levels = self.tensors.k, self.side, []
        line, depth, lanes = k.clamp(line, side.lines), k.clamp(depth // count, side.depth // count) * count, 4
        for at in range(0, count, lanes):
            source = side.source(self.batch, line, depth + at + Index.lane(lanes))
            level, *shared = Evaluator(self.tensors, lanes).factors(*source)
            levels += level.split()
        return levels + [each.split()[0] for each in shared if each is not None]

    def address(self, line: Index, depth: Index, lanes: int, across: bool) -> Address:
        """Where a vector of an operand that `is_copyable` lies."""
        (spot,) = self._spots(line, depth, lanes, across)
        found = self._address(*spot)
        assert found is not None
        return found

    def start_values(self, line: Index, depth: Index, lanes: int, across: bool) -> Pending:
        """Starts the loads of `values`. Calling the result finishes them."""
        addresses = self._addresses(line, depth, lanes, across, 1)
        if self.side.packing:  # `staging` starts their loads.
            return lambda: self.values(line, depth, lanes, across)
        if addresses is None:
            value = self.values(line, depth, lanes, across)
            return lambda: value
        k, fill = self.tensors.k, self.side.fill
        for at in addresses:
            at.sampler.raw(at.number, at.lanes)
        return lambda: vector([lane for at in addresses for lane in read(k, at, fill).split()])

    def start_words(self, line: Index, depth: Index, words: int, across: bool = False) -> Pending:
        """Elements of the problem's narrow type, packed into u32 words."""
        k, side, element = self.tensors.k, self.side, self.side.problem.element
        per_word = 4 // element.itemsize
        as_stored = side.stored_type is not None and side.stored_type == element
        addresses = self._addresses(line, depth, words * per_word, across, per_word) if as_stored else None
        if addresses is None:
            values = self.start_values(line, depth, words * per_word, across)
            return lambda: pack(k, self._watched(values(), line, depth), element)
        loaded = [(at.valid, at.sampler.raw(at.number, at.lanes)) for at in addresses]
        fill = fill_word(side.fill, element)
        return lambda: vector([word for valid, raw in loaded for word in k.select(valid, raw, fill).split()])

    def _watched(self, values: Expr, line: Index, depth: Index) -> Expr:
        """For a block format, the range check sees only what bounds a run's weights. That is far less work."""
        k, side = self.tensors.k, self.side
        if not isinstance(side.packing, Decode) or side.scale_run % values.lanes:
            return self.tensors.watched(side.operand, values)
        if (depth % side.scale_run).low:  # The run's first weights stand for these.
            return values
        scale, *offset = self.codes(line, depth, values.lanes)[values.lanes :]
        peak = k.fma(k.abs(scale), side.packing.peak_level, k.abs(offset[0]) if offset else 0)
        self.tensors.watched(
            side.operand, vector([k.abs(scale), peak])
        )  # The check passes over a peak that is infinite.
        return values

    def _addresses(self, line: Index, depth: Index, lanes: int, across: bool, least: int) -> list[Address] | None:
        found = []
        for spot in self._spots(line, depth, lanes, across):
            at = self._address(*spot) if spot[2] >= least else None
            if at is None:
                return None
            found.append(at)
        return found


def is_wanted(tensors: Tensors, problem: GemmProblem, batch: Index) -> Expr:
    """False if the epilogue discards a batch's sums, so that they can stay zeros."""
    if (mask := problem.batch_mask) is None:
        return tensors.k.constant(True, "bool")
    return Evaluator(tensors, 1).at(mask, Place(mask.shape, batch))


def packed_dot(problem: GemmProblem) -> Callable[[Expr, Expr, Expr], Expr]:
    """The multiply-add for words of the problem's narrow elements, lane by lane."""
    op = {FLOAT16: "dot2_half", INT8: "dot4_i8", UINT8: "dot4_u8"}[problem.element]

    def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
        partials = total if problem.element == FLOAT16 else total.bitcast("u32")
        pairs = zip(b.split(), partials.split(), strict=True)
        return vector([apply(op, a, word, partial) for word, partial in pairs]).bitcast(total.type.scalar)

    return multiply_add


class Results:
    """Runs the epilogue on vectors of one batch's results, and stores those that exist."""

    def __init__(self, tensors: Tensors, problem: GemmProblem, batch: Index, widest: int) -> None:
        self.tensors, self.problem, self.batch = tensors, problem, batch
        self.lanes = dividing_power(problem.n, widest)

    def point(self, row: Index, column: Index) -> tuple[Point, Expr]:
        """The vector that starts at a row and column, or some other vector and false if there is none."""
        problem, lanes = self.problem, self.lanes
        (row, number), exists = bound(
            self.tensors.k, (row, column // lanes), (problem.m, problem.n // lanes), "constant"
        )
        return Point(self.tensors, problem.result(self.batch, row, number * lanes + Index.lane(lanes)), lanes), exists

    def _may_exist(self, row: Index, column: Index) -> bool:
        return not (at_most(self.problem.m, row.low) or at_most(self.problem.n, column.low))

    def prefetch(self, row: Index, column: Index, length: int) -> None:
        for at in range(0, length, self.lanes) if self.lanes >= min(4, length) else ():
            if self._may_exist(row, column + at):
                self.point(row, column + at)[0].prefetch()

    def store(self, runs: Sequence[tuple[Index, Index, *tuple[Sequence[Expr], ...]]]) -> None:
        """Takes a row and a first column with a run of scalars for each root. All loads come before the first store."""
        points = []
        for row, column, *roots in runs:
            for at in range(0, len(roots[0]), self.lanes):
                if self._may_exist(row, column + at):
                    point, exists = self.point(row, column + at)
                    points.append((point.finish(*(vector(each[at : at + self.lanes]) for each in roots)), exists))
        for point, exists in points:
            with self.tensors.k.when(exists):
                point.store()


def tile_count(problem: GemmProblem, rows: int, columns: int) -> int:
    return problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)


def tile_at(problem: GemmProblem, number: Index, rows: int, columns: int) -> tuple[Index, Index, Index]:
    """A tile's batch, first row and first column.

    Tiles are numbered down bands of limited width, so that those that run together share their operands in the cache.
    """
    down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
    band = max(width for width in range(1, 17) if common_factor(across) % width == 0)
    band = across if band < 8 else band
    batch, which, row, column = unravel(number, (problem.batch, across // band, down, band))
    return batch, row * rows, (which * band + column) * columns


def workgroup_counts(branches: Sequence[Sequence[GemmProblem]], schedule: Schedule) -> list[int]:
    """The products of a branch divide a tile's columns among them."""
    rows, columns, _ = schedule.tile
    if not schedule.groups:
        return [tile_count(branch[0], rows, columns // len(branch)) for branch in branches]
    tiles = [tile_count(branch[0].typical(), rows, columns // len(branch)) for branch in branches]
    return [max(1, count * schedule.groups // sum(tiles)) for count in tiles]
