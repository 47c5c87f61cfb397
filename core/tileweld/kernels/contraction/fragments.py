"""The contraction on matrix units: a workgroup stages a tile's operands, and each subgroup sums a block of fragments.

Workgroup memory is one array of 16-byte chunks. It holds the operands, and afterwards the sums on their way from the
opaque fragments to the epilogue, which takes them in rows so that its loads and stores are whole vectors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tileweld.blueprint import ir, warpgroups
from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import HALVES
from tileweld.fusion.body import Body
from tileweld.graph.sizes import is_fixed
from tileweld.kernels.contraction.epilogue import Epilogue
from tileweld.kernels.contraction.exchange import Exchange
from tileweld.kernels.contraction.matrices import Matrix, Results, is_wanted, tile_at, workgroup_counts
from tileweld.kernels.contraction.problem import GemmProblem, Side, branches_of
from tileweld.kernels.contraction.staging import run_asynchronously, run_through_registers, shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

_CHUNK = ir.Type("u32", 4)
#: The most scalar loads of one invocation that are unrolled. With their addresses, so many fit an instruction cache.
_UNROLLED_GATHERS = 320


def is_transposed(side: Side) -> bool:
    return not side.is_lhs and side.contiguous_axis == "line" and side.problem.element.itemsize == 2


def copies_asynchronously(problem: GemmProblem, capabilities: Capabilities) -> bool:
    sides = (problem.lhs, problem.rhs)
    return capabilities.async_copy and all(
        s.is_copyable and (s.contiguous_axis == "depth" or is_transposed(s)) for s in sides
    )


def finishes_in_registers(problem: GemmProblem, schedule: Schedule, capabilities: Capabilities) -> bool:
    layout, like = capabilities.fragment_layout, warpgroups.LAYOUT
    known = layout is not None and (layout.lanes, set(layout.elements)) == (like.lanes, set(like.elements))
    known &= problem.element in HALVES
    return known and schedule.slices == 1 and schedule.block[1] % (32 * problem.joined) == 0 and problem.n % 4 == 0


def _panel_shape(side: Side, lines: int, step: int, stages: int) -> tuple[int, int, int]:
    """Rows of workgroup memory, chunks of one stage in a row, and the pitch, which is odd to spread over the banks."""
    rows, length = (step, lines) if is_transposed(side) else (lines, step)
    chunks = length * side.problem.element.itemsize // 16
    return rows, chunks, chunks * stages | 1


def _band_pitch(schedule: Schedule) -> int:
    """A subgroup stores eight sums from each of several rows at once, so rows start eight banks apart."""
    return schedule.tile[1] // 4 + 2


def _band_chunks(schedule: Schedule, shape: FragmentShape) -> int:
    """The room for one row of fragments from each subgroup."""
    return schedule.slices * schedule.tile[0] // schedule.block[0] * shape.m * _band_pitch(schedule)


def bands_together(schedule: Schedule, shape: FragmentShape, chunks: int) -> int:
    return dividing_power(schedule.block[0] // shape.m, chunks // _band_chunks(schedule, shape))


def shared_chunks(problem: GemmProblem, schedule: Schedule, shape: FragmentShape) -> int:
    rows, columns, step = schedule.tile
    sides = [(problem.lhs, rows), *[(problem.rhs, columns // problem.joined)] * problem.joined]
    panels = (_panel_shape(side, lines, step, schedule.stages) for side, lines in sides)
    return max(sum(count * pitch for count, _, pitch in panels), _band_chunks(schedule, shape))


class _ChunkPanel:
    """One operand's part of workgroup memory."""

    def __init__(
        self,
        matrix: Matrix,
        memory: ir.Shared,
        base: int,
        first: Index,
        lines: int,
        schedule: Schedule,
        spread: bool = False,
    ) -> None:
        self.spread = spread
        self.k, self.matrix, self.memory, self.base, self.first = matrix.tensors.k, matrix, memory, base, first
        self.step, self.transposed = schedule.tile[2], is_transposed(matrix.side)
        self.rows, self.chunks, self.pitch = _panel_shape(matrix.side, lines, self.step, schedule.stages)
        self.per_chunk = 16 // matrix.side.problem.element.itemsize
        self.end = base + self.rows * self.pitch

    def _loaded_chunks(self) -> Iterator[tuple[Index, Index, Expr]]:
        rows, chunks = self.rows, self.chunks
        for piece, exists in shares(self.k, rows * chunks):
            if self.matrix.side.contiguous_axis != "depth" and not self.transposed:
                chunk, row = piece // rows, piece % rows  # Neighbours gather neighbouring elements.
            else:
                row, chunk = piece // chunks, piece % chunks
                if chunks in (2, 4):
                    # Eight invocations store at a time, and rows this far apart share no bank.
                    together = 8 // chunks
                    row = row // 8 * 8 + row % together * chunks + row // together % chunks
            yield row, chunk, exists

    def _decoded_chunks(self) -> Iterator[tuple[Index, Index, Expr]]:
        """An invocation takes neighbouring chunks, which share their loads and their scales."""
        run = dividing_power(self.chunks, max(1, self.rows * self.chunks // self.k.workgroup))
        for piece, exists in shares(self.k, self.rows * self.chunks // run):
            row, part = unravel(piece, (self.rows, self.chunks // run))
            yield from ((row, part * run + at, exists) for at in range(run))

    def _pieces(self, step: Index) -> Iterator[tuple[Index, Index, Index, Expr]]:
        """This invocation's chunks: each one's line, depth, place in the first stage, and whether it exists."""
        for row, chunk, exists in self._decoded_chunks() if self.matrix.side.packing else self._loaded_chunks():
            line, depth = (chunk * self.per_chunk, row) if self.transposed else (row, chunk * self.per_chunk)
            line = warpgroups.spread(line) if self.spread else line
            yield self.first + line, step * self.step + depth, row * self.pitch + chunk + self.base, exists

    def start(self, step: Index) -> Callable[[Index], None]:
        pending = [
            (self.matrix.start_words(line, depth, 4, self.transposed), place, exists)
            for line, depth, place, exists in self._pieces(step)
        ]

        def deposit(stage: Index) -> None:
            for finish, place, exists in pending:
                words = finish()
                with self.k.when(exists):
                    self.k.write(self.memory, place + stage * self.chunks, words)

        return deposit

    def copy(self, step: Index, stage: Index) -> None:
        k = self.k
        for line, depth, place, exists in self._pieces(step):
            at = self.matrix.address(line, depth, self.per_chunk, self.transposed)
            target, source = k.value(place + stage * self.chunks).operand, k.value(at.number).operand
            with k.when(exists):
                k.emit(ir.Copy(self.memory, target, at.sampler.buffer, source, at.valid.operand))

    def fragment(self, type_: ir.Fragment, stage: Index, line: Index, depth: Index) -> Expr:
        k = self.k
        row, along = (depth, line) if self.transposed else (line, depth)
        place = k.value(row * self.pitch + stage * self.chunks + along // self.per_chunk + self.base)
        result = k.new_value(type_)
        k.emit(ir.FragmentLoad(result, self.memory, place.operand, self.pitch, self.transposed))
        return Expr(k, result)


def loops_within_steps(capabilities: Capabilities) -> bool:
    """Whether a step is a loop over its fragments, as suits a GPU with few registers.

    In an unrolled step, Mesa keeps the address of each row of each fragment in a register.
    """
    return capabilities.registers <= 128


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    branches = branches_of(body, capabilities)
    shape, counts = fragment_shape(branches[0][0].element, capabilities), workgroup_counts(branches, schedule)
    assert shape is not None
    k = Writer(name, sum(counts), schedule.workgroup, capabilities.subgroup_size)
    memory = k.workgroup_memory("tile", _CHUNK, max(shared_chunks(each[0], schedule, shape) for each in branches))
    for (tensors, group), branch in zip(Tensors(k, body).sections(body.branches, counts), branches, strict=True):
        _write_tile(tensors, branch, group, memory, schedule, capabilities)
    return k.finish()


def _write_tile(
    tensors: Tensors,
    branch: Sequence[GemmProblem],
    number: Index,
    memory: ir.Shared,
    schedule: Schedule,
    capabilities: Capabilities,
) -> None:
    k, problem = tensors.k, branch[0]
    shape = fragment_shape(problem.element, capabilities)
    assert shape is not None
    (rows, columns, step), (height, width), slices = schedule.tile, schedule.block, schedule.slices
    #: What each of the branch's products has of the tile, and of a block.
    own_columns, own_width = columns // len(branch), width // len(branch)
    batch, first_row, first_column = tile_at(problem, number, rows, own_columns)
    lhs = _ChunkPanel(Matrix(tensors, problem.lhs, batch), memory, 0, first_row, rows, schedule)
    direct = finishes_in_registers(problem, schedule, capabilities)
    spread = direct and not is_transposed(problem.rhs)
    panels = [lhs]
    for matrix in (Matrix.of(tensors, each.rhs, batch) for each in branch):
        panels.append(_ChunkPanel(matrix, memory, panels[-1].end, first_column, own_columns, schedule, spread))

    k_slice, y, x = unravel(k.local_id // k.subgroup_size, (slices, rows // height, columns // width))
    lefts = [x * own_width + line for line in range(0, own_width, shape.n)]
    lhs_type, rhs_type, total_type = (ir.Fragment(shape, role) for role in ("lhs", "rhs", "accumulator"))
    accumulator = Accumulator(k, height // shape.m, width // shape.n, Expr(k, ir.Const(total_type, 0)))

    def mma(a: Expr, b: Expr, total: Expr) -> Expr:
        return Expr(k, k.let("mma", total_type, a.operand, b.operand, total.operand))

    def added(totals: list[list[Expr]], stage: Index, at: Index | int) -> list[list[Expr]]:
        depth = k_slice * (step // slices) + at
        a = [lhs.fragment(lhs_type, stage, y * height + line, depth) for line in range(0, height, shape.m)]
        b = [rhs.fragment(rhs_type, stage, left, depth) for rhs in panels[1:] for left in lefts]
        return add_outer_product(totals, a, b, mma)

    def multiply(stage: Index) -> None:
        if loops_within_steps(capabilities):
            with k.loop(step // slices // shape.k) as iteration:
                accumulator.set(added(accumulator.get(), stage, iteration * shape.k))
            return
        totals = accumulator.get()
        for at in range(0, step // slices, shape.k):
            totals = added(totals, stage, at)
        accumulator.set(totals)

    steps = ceil_div(problem.k, step)
    # Unrolled, a gathered image's taps and borders are constants.
    unroll = problem.lhs.contiguous_axis is None and is_fixed(problem.k)
    unroll = unroll and rows * problem.k <= _UNROLLED_GATHERS * schedule.workgroup
    with k.when(is_wanted(tensors, problem, batch)):
        if schedule.stages > 1 and copies_asynchronously(problem, capabilities):
            run_asynchronously(k, steps, schedule.stages, [each.copy for each in panels], multiply)
        else:
            fetches = [each.start for each in panels]
            run_through_registers(k, steps, schedule.stages, fetches, multiply, unroll=unroll, decodes=problem.decodes)

    if direct and (layout := capabilities.fragment_layout):
        numbers = [ir.Const(ir.I32, layout.elements.index(at)) for at in warpgroups.LAYOUT.elements]
        bands = [
            [Expr(k, k.let("element", ir.F32, x.operand, at)) for x in line for at in numbers]
            for line in accumulator.get()
        ]
        top = first_row + y * height + k.local_id % 32 // 4
        epilogue = Epilogue(
            Results(tensors, problem, batch, schedule.lanes),
            top,
            first_column + x * own_width,
            shape.m,
            len(bands),
            own_width,
            spread,
        )
        epilogue.start()
        return epilogue.finish(bands)

    # A band of rows from each subgroup at a time, as many as there is room for.
    totals, together = accumulator.get(), bands_together(schedule, shape, memory.length)
    band, results = together * shape.m, Results(tensors, problem, batch, schedule.lanes)
    exchange = Exchange(results, memory, (slices, rows // height * band, columns), _band_pitch(schedule), len(branch))

    starts = [first + left for first in range(0, columns, own_columns) for left in lefts]

    def row_of(top: Index, line: Index) -> Index:
        return top + line // band * height + line % band

    for first in range(0, len(totals), together):
        with exchange.filling(partial(row_of, first_row + first * shape.m), first_column):
            for i, line in enumerate(totals[first : first + together]):
                for column, total in zip(starts, line, strict=True):
                    place = exchange.place(k_slice, y * band + i * shape.m, column)
                    k.emit(ir.FragmentStore(memory, k.value(place).operand, exchange.pitch, total.operand))
