"""The contraction on ordinary arithmetic: a workgroup stages a tile's operands, and each invocation sums a block.

Workgroup memory holds cells, depth by depth. A cell is one 32-bit element, or a word of narrow ones for a packed
dot product.
"""

from collections.abc import Callable
from itertools import product

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint, Shared, Type
from tileweld.blueprint.sampler import register_type
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT16
from tileweld.fusion.body import Body
from tileweld.kernels.contraction.exchange import Exchange
from tileweld.kernels.contraction.matrices import Matrix, Results, is_wanted, packed_dot, tile_at, workgroup_counts
from tileweld.kernels.contraction.problem import GemmProblem, problems_of
from tileweld.kernels.contraction.staging import run_through_registers, shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

#: Each row of cells has one vector of padding, so that a transposing store spreads over the banks.
_PADDING = 4


def cell_depth(problem: GemmProblem, capabilities: Capabilities) -> int:
    if problem.element.itemsize == 1:
        return 4 if capabilities.dot4 else 1
    return 2 if capabilities.dot2 and all(map(_has_halves, problems_of(problem.body, capabilities))) else 1


def _has_halves(problem: GemmProblem) -> bool:
    """Whether its operands come in pairs, and are float16 already: no range check watches this kernel's."""
    sides = problem.lhs, problem.rhs
    are_halves = all(side.operand.dtype == FLOAT16 or FLOAT16 in {side.stored_type} for side in sides)
    return problem.element == FLOAT16 and are_halves and all(side.contiguous_axis == "depth" for side in sides)


def shared_vectors(schedule: Schedule, cell: int) -> int:
    """The room for the operands, which then serves to add up the slices."""
    rows, columns, step = schedule.tile
    operands = (rows + columns + 2 * _PADDING) // 4 * (step // cell)
    return max(operands, (schedule.slices > 1) * schedule.slices * rows * (columns // 4 + 1))


class _CellPanel:
    """One operand's cells in workgroup memory."""

    def __init__(
        self, matrix: Matrix, memory: Shared, base: int, first: Index, lines: int, cell: int, schedule: Schedule
    ) -> None:
        self.k, self.matrix, self.memory, self.base, self.first = matrix.tensors.k, matrix, memory, base, first
        self.lines, self.cells, self.cell = lines, schedule.tile[2] // cell, cell
        self.pitch = (lines + _PADDING) // 4
        self.end = base + self.cells * self.pitch

    def start(self, step: Index) -> Callable[[Index], None]:
        k, lines, cells, side = self.k, self.lines, self.cells, self.matrix.side
        across = side.contiguous_axis == "line" and self.cell == 1
        pending = []
        # Neighbouring packed weights share their loads and their scales.
        run = dividing_power(cells // 4, max(1, lines * cells // 4 // k.workgroup)) if side.packing else 1
        for (piece, exists), part in product(shares(k, lines * cells // 4 // run), range(run)):
            if side.packing:
                line, cell = piece % lines, (piece // lines * run + part) * 4
            elif across:
                cell, line = piece // (lines // 4), piece % (lines // 4) * 4
            elif side.contiguous_axis == "depth":
                # More than four neighbours along the depth would store to the same banks.
                near = min(4, cells // 4)
                far, line, within = unravel(piece, (cells // 4 // near, lines, near))
                cell = (far * near + within) * 4
            else:
                cell, line = piece // lines * 4, piece % lines
            at = self.first + line, (step * cells + cell) * self.cell
            finish = self.matrix.start_words(*at, 4) if self.cell > 1 else self.matrix.start_values(*at, 4, across)
            pending.append((cell, line, exists, finish))

        def deposit(_: Index) -> None:
            for cell, line, exists, finish in pending:
                value, row = finish(), cell * self.pitch + self.base
                with k.when(exists):
                    if across:
                        k.write(self.memory, row + line // 4, value)
                    else:
                        for at, scalar in enumerate(value.split()):
                            k.write(self.memory, (row + at * self.pitch) * 4 + line, scalar)

        return deposit

    def read(self, cell: Index, line: Index) -> Expr:
        return self.k.read(self.memory, self.memory.type, cell * self.pitch + self.base + line // 4)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    problems = problems_of(body, capabilities)
    cell, counts = cell_depth(problems[0], capabilities), workgroup_counts([[each] for each in problems], schedule)
    k = Writer(name, sum(counts), schedule.workgroup)
    cell_type = Type("u32" if cell > 1 else register_type(problems[0].root.dtype), 4)
    memory = k.workgroup_memory("tile", cell_type, shared_vectors(schedule, cell))
    for (tensors, group), problem in zip(Tensors(k, body).sections(body.branches, counts), problems, strict=True):
        _write_tile(tensors, problem, group, memory, schedule, cell)
    return k.finish()


def _write_tile(
    tensors: Tensors, problem: GemmProblem, number: Index, memory: Shared, schedule: Schedule, cell: int
) -> None:
    k, (rows, columns, step), (height, width), slices = tensors.k, schedule.tile, schedule.block, schedule.slices
    batch, first_row, first_column = tile_at(problem, number, rows, columns)
    lhs = _CellPanel(Matrix(tensors, problem.lhs, batch), memory, 0, first_row, rows, cell, schedule)
    rhs = _CellPanel(Matrix.of(tensors, problem.rhs, batch), memory, lhs.end, first_column, columns, cell, schedule)

    # A block is quads of rows and of columns, spread over the tile so that neighbours read neighbouring vectors.
    # Thirty-two invocations cover 4 × 8 quads, for which they read the fewest distinct cells.
    down, across = rows // height, columns // width
    near = (min(down, 4), min(across, 8))
    k_slice, far_y, far_x, y, x = unravel(k.local_id, (slices, down // near[0], across // near[1], *near))
    row_quads = [(far_y * near[0] + y + at * down) * 4 for at in range(height // 4)]
    column_quads = [(far_x * near[1] + x + at * across) * 4 for at in range(width // 4)]
    accumulator = Accumulator(k, height, width // 4, k.constant(0, register_type(problem.root.dtype), 4))

    multiply_add = packed_dot(problem) if cell > 1 else k.fma

    def multiply(_: Index) -> None:
        with accumulator.block(problem.sums_in_blocks) as sums, k.loop(step // cell // slices, unroll=True) as at:
            a = [lane for quad in row_quads for lane in lhs.read(at * slices + k_slice, quad).split()]
            b = [rhs.read(at * slices + k_slice, quad) for quad in column_quads]
            sums.set(add_outer_product(sums.get(), a, b, multiply_add))

    fetches = lhs.start, rhs.start
    with k.when(is_wanted(tensors, problem, batch)):
        steps = ceil_div(problem.k, step)
        run_through_registers(k, steps, 1, fetches, multiply, pinned=True, decodes=problem.decodes)

    results, totals = Results(tensors, problem, batch, 4), accumulator.get()
    lines = [quad + at for quad in row_quads for at in range(4)]
    sums = [
        (row, *pair) for row, line in zip(lines, totals, strict=True) for pair in zip(column_quads, line, strict=True)
    ]
    if slices == 1:
        runs = [(first_row + row, first_column + column, total.split()) for row, column, total in sums]
        for at in range(0, len(runs), width):
            results.store(runs[at : at + width])
        return

    exchange = Exchange(results, memory, (slices, rows, columns), columns // 4 + 1)
    with exchange.filling(lambda line: first_row + line, first_column):
        for row, column, total in sums:
            k.write(memory, exchange.place(k_slice, row, column), total.bitcast(memory.type.scalar))
