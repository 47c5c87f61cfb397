"""The contraction on matrix units that read workgroup memory themselves: see `ir.SquadProduct`.

Copies run some steps ahead of the products, and on into the workgroup's next tile. The epilogue takes the sums from the
registers that they are in.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tileweld.blueprint import ir, warpgroups
from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import register_type
from tileweld.blueprint.warpgroups import LINE, ROWS, WARPGROUP
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import element_type
from tileweld.fusion.body import Body
from tileweld.graph.sizes import at_most, is_fixed
from tileweld.kernels.contraction.epilogue import Epilogue
from tileweld.kernels.contraction.fragments import is_transposed
from tileweld.kernels.contraction.matrices import Matrix, Results, tile_at, tile_count, workgroup_counts
from tileweld.kernels.contraction.problem import GemmProblem, Side, branches_of
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule, ceil_div

#: A tile's batch, first row and first column.
Origin = tuple[Index, Index, Index]


def can_copy(problem: GemmProblem) -> bool:
    """Whether its operands can go to workgroup memory as they lie. No step may straddle two parts of the left one."""
    parts, step = problem.lhs.parts, CHUNK_BYTES * LINE // problem.element.itemsize
    are_whole_steps = all(is_fixed(part.depth) and part.depth % step == 0 for part in parts) or len(parts) == 1
    sides = (*parts, problem.rhs)
    return are_whole_steps and all(s.is_copyable and (s.contiguous_axis == "depth" or is_transposed(s)) for s in sides)


def shared_bytes(schedule: Schedule) -> int:
    return schedule.stages * sum(schedule.tile[:2]) * 16 * LINE


def residents(schedule: Schedule, capabilities: Capabilities) -> int:
    """Workgroups that a compute unit holds at once. Each takes a KiB of memory for itself."""
    registers = (math.prod(schedule.block) // WARPGROUP + 64) * schedule.workgroup
    return max(1, min(capabilities.unit_memory // (shared_bytes(schedule) + 1024), 65536 // registers))


def steps_ahead(schedule: Schedule) -> int:
    """With a stage to spare, one step's products are started before the last one's have ended."""
    return schedule.stages - 1 - (schedule.stages > 3)


class _Product:
    """A product, or a gate's two. `groups` workgroups share its tiles, and this one is number `group`."""

    def __init__(
        self,
        tensors: Tensors,
        branch: Sequence[GemmProblem],
        memory: ir.Shared,
        schedule: Schedule,
        group: Index,
        groups: int,
    ) -> None:
        self.k, self.tensors, self.memory, self.schedule = tensors.k, tensors, memory, schedule
        self.problem = problem = branch[0]
        (self.rows, self.columns, self.step), (self.height, self.width) = schedule.tile, schedule.block
        #: The right operands, and the columns that each has in a tile.
        self.rights, self.own_columns = [each.rhs for each in branch], self.columns // len(branch)
        self.tiles, self.steps = tile_count(problem, self.rows, self.own_columns), ceil_div(problem.k, self.step)
        self.group, self.groups, self.transposed = group, groups, is_transposed(problem.rhs)
        down, across = unravel(self.k.local_id // WARPGROUP, (self.rows // self.height, self.columns // self.width))
        #: Where the warpgroup's block lies in the tile.
        self.top, self.left = down * self.height, across * self.width

    def _stage(self, number: Index) -> Index:
        return number % self.schedule.stages * ((self.rows + self.columns) * LINE)

    def _copy_side(self, side: Side, batch: Index, first: Index, lines: int, step: Index, base: Index) -> None:
        k, matrix, per_chunk = self.k, Matrix.of(self.tensors, side, batch), self.step // LINE
        transposed = is_transposed(side)
        for piece, exists in shares(k, lines * LINE):
            line, chunk = piece // LINE, piece % LINE
            if transposed:
                spot = first + (line // self.step * LINE + chunk) * per_chunk, step * self.step + line % self.step
            else:
                spot = first + line, step * self.step + chunk * per_chunk
            at = matrix.address(*spot, per_chunk, transposed)
            place = base + warpgroups.place(k, line if side.is_lhs or transposed else warpgroups.spread(line), chunk)
            target, source = k.value(place).operand, k.value(at.number).operand
            # Lines past the edge aren't copied. They would all be clamped to the last line, and contend for it.
            valid = at.valid & k.inside(spot[0], side.lines)
            with k.when(exists):
                k.emit(ir.Copy(self.memory, target, at.sampler.buffer, source, valid.operand, once=True))

    def _parts_of(self, step: Index) -> Iterator[tuple[Side, Index]]:
        """Yields each part of the left operand with the step's number in it, in a branch for the steps that it has."""
        k, parts = self.k, self.problem.lhs.parts
        if len(parts) == 1:
            yield parts[0], step
            return
        for part in parts:
            count = part.depth // self.step
            if step.low < count and step.high >= 0:
                with k.when(k.inside(step, count)):
                    yield part, k.assume(step, count)
            step -= count

    def _copy(self, origin: Origin, step: Index, number: Index) -> None:
        (batch, row, column), base = origin, self._stage(number)
        for part, own_step in self._parts_of(step):
            self._copy_side(part, batch, row, self.rows, own_step, base)
        for at, side in enumerate(self.rights):
            first_line = self.rows + at * self.own_columns
            self._copy_side(side, batch, column, self.own_columns, step, base + first_line * LINE)

    def _multiply(self, bands: Sequence[tuple[ir.Variable, ...]], number: Index) -> None:
        k, element, base = self.k, element_type(self.problem.element).matrix, self._stage(number)
        assert element is not None
        depth = min(4, ceil_div(4 * self.problem.k, self.step))
        rhs = k.value(base + (self.left + self.rows) * LINE).operand
        for at, totals in enumerate(bands):
            lhs = k.value(base + (self.top + at * ROWS) * LINE).operand
            k.emit(ir.SquadProduct(totals, element, self.memory, (lhs,), rhs, depth, self.transposed * ROWS * LINE))

    def _origin(self, iteration: Index) -> tuple[Origin, Expr]:
        """The tile that the workgroup takes in an iteration, and whether there is one."""
        k, number = self.k, iteration * self.groups + self.group
        origin = tile_at(self.problem, k.assume(number, self.tiles), self.rows, self.own_columns)
        return origin, k.inside(number, self.tiles)

    def _sum(self, iteration: Index, ahead: int) -> None:
        k, steps, (here, _) = self.k, self.steps, self._origin(iteration)
        zero = k.constant(0, register_type(self.problem.root.dtype))
        sums = [[k.variable(zero, "acc") for _ in range(self.width // 2)] for _ in range(self.height // ROWS)]
        bands = [tuple(each.declared for each in band) for band in sums]

        @contextmanager
        def stepping(first: int, count: int) -> Iterator[tuple[Index, Index]]:
            """The body of the `with` starts the copies into a stage, while the products of another are under way."""
            with k.loop(count) as step:
                number = iteration * steps + step + first
                k.emit(ir.CopyWait(ahead - 1))
                k.barrier()
                self._multiply(bands, number)
                yield step, number + ahead
                k.emit(ir.CopyCommit())
                k.emit(ir.SquadWait(len(bands) * (self.schedule.stages > ahead + 1)))

        if steps > ahead:
            with stepping(0, steps - ahead) as (step, number):
                self._copy(here, step + ahead, number)
        results = Results(self.tensors, self.problem, here[0], self.schedule.lanes)
        row, column = here[1] + self.top + warpgroups.first_row(k), here[2] + self.left
        epilogue = Epilogue(results, row, column, ROWS, len(sums), self.width // len(self.rights), not self.transposed)
        epilogue.start()
        with stepping(steps - ahead, ahead) as (step, number):
            if not at_most(self.tiles, self.groups):
                following, exists = self._origin(iteration + 1)
                with k.when(exists):
                    self._copy(following, step, number)
        k.emit(ir.SquadWait(0, sum(bands, ())))
        epilogue.finish([[each.get() for each in band] for band in sums])

    def write(self) -> None:
        k, ahead = self.k, min(steps_ahead(self.schedule), self.steps)
        first, exists = self._origin(Index())
        k.only_if(exists)
        for number in map(Index, range(ahead)):
            self._copy(first, number, number)
            k.emit(ir.CopyCommit())
        turns = ceil_div(self.tiles, self.groups) if self.schedule.groups else 1
        with k.loop(turns) as iteration, k.when(self._origin(iteration)[1]):
            self._sum(iteration, ahead)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    branches = branches_of(body, capabilities)
    counts = workgroup_counts(branches, schedule)
    k = Writer(name, sum(counts), schedule.workgroup, capabilities.subgroup_size)
    memory = k.workgroup_memory("tile", ir.Type("u32", 4), shared_bytes(schedule) // 16)
    sections = Tensors(k, body).sections(body.branches, counts)
    for (tensors, group), branch, count in zip(sections, branches, counts, strict=True):
        _Product(tensors, branch, memory, schedule, group, count).write()
    return k.finish()
