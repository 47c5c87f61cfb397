"""The contraction without shared tiles: each invocation sums a block of results straight from the buffers.

It suits CPUs, whose caches do the tiling, and products with very few rows or columns, where nothing is shared anyway.
For those, `slices` neighbouring invocations split the depth (sliced-K), which makes their loads contiguous.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.sampler import register_type
from tileweld.blueprint.tile import Accumulator, Tile, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.graph.sizes import at_most, is_fixed
from tileweld.kernels.contraction import borders, few_rows
from tileweld.kernels.contraction.matrices import Matrix, Results, is_wanted, packed_dot
from tileweld.kernels.contraction.problem import GemmProblem, section_members, sections_of
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

#: What a symbolic number of rows counts as, in deciding which operand is the larger.
_USUAL_ROWS = 256


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    """Products of one size share each invocation, so that an epilogue can combine them.

    Products of different sizes get separate workgroups.
    """
    sections = sections_of(body, capabilities)
    counts = [ceil_div(math.prod(_grid(each[0], schedule)) * schedule.slices, schedule.workgroup) for each in sections]
    k = Writer(name, sum(counts), schedule.workgroup)
    parts = Tensors(k, body).sections(section_members(body), counts)
    for (tensors, group), problems in zip(parts, sections, strict=True):
        _write_section(tensors, problems, group, schedule, capabilities)
    return k.finish()


def _grid(problem: GemmProblem, schedule: Schedule) -> tuple[int, int, int]:
    return problem.batch, ceil_div(problem.m, schedule.block[0]), ceil_div(problem.n, schedule.block[1])


def slice_stride(problem: GemmProblem, schedule: Schedule) -> int:
    """Neighbouring invocations take what is contiguous in the larger operand."""
    is_wide = not at_most(ceil_div(problem.n, schedule.block[1]), 7)
    return schedule.workgroup // schedule.slices if problem.rhs.contiguous_axis == "line" and is_wide else 1


def _taps(lhs: Matrix, stride: int) -> Iterator[borders.DepthRun]:
    """With a loop for the taps and one for the channels, an image's addresses and borders are found once a tap."""
    problem = lhs.side.problem
    inner = problem.inner if problem.inner % stride == 0 else problem.k
    with lhs.tensors.k.loop(problem.k // inner) as tap:
        yield borders.DepthRun(lhs, tap * inner, inner)


def _add_block(k: Writer, totals: Tile, left: Tile, factors: Tile) -> Tile:
    """`factors` has packed weights' levels by depth, then their scales and any offsets. Those multiply whole sums."""
    count = len(left[0])
    levels, (scales, *offsets) = factors[:count], factors[count:]
    sums: Tile = [[k.constant(0, "f32", scale.lanes) for scale in scales] for _ in left]
    for a, b in zip(zip(*left, strict=True), levels, strict=True):
        sums = add_outer_product(sums, a, b, k.fma)
    totals = [[*map(k.fma, new, scales, old)] for new, old in zip(sums, totals, strict=True)]
    if offsets:
        totals = add_outer_product(totals, [sum(line[1:], line[0]) for line in left], offsets[0], k.fma)
    return totals


def _write_section(
    tensors: Tensors,
    problems: Sequence[GemmProblem],
    group: Index,
    schedule: Schedule,
    capabilities: Capabilities,
) -> None:
    k, problem = tensors.k, problems[0]
    (rows, columns, step), lanes, slices = schedule.block, schedule.lanes, schedule.slices
    (_, down, across), per_group = _grid(problem, schedule), schedule.workgroup // slices
    blocks = problem.batch * down * across

    stride = slice_stride(problem, schedule)
    k_slice = k.local_id // stride % slices
    number = group * per_group + (k.local_id // slices if stride == 1 else k.local_id % stride)
    exists, number = k.inside(number, blocks), k.clamp(number, blocks)
    if capabilities.kind == "cpu" and not at_most(problem.n, problem.m if is_fixed(problem.m) else _USUAL_ROWS):
        batch, column, row = unravel(number, (problem.batch, across, down))  # The larger operand stays in the cache.
    else:
        batch, row, column = unravel(number, (problem.batch, down, across))
    row, column = row * rows, column * columns
    lhs, own_rows = Matrix(tensors, problem.lhs, batch), [row + at for at in range(rows)]
    rights = [Matrix.of(tensors, each.rhs, batch) for each in problems]
    runs = borders.runs(lhs, own_rows, step, capabilities) or _taps(lhs, step * slices)
    few_rows.find_statistics(tensors, step, k_slice, slices, stride)

    packed = (
        capabilities.dot4 and problem.element.itemsize == 1 and step % 4 == 0 and problem.rhs.contiguous_axis != "line"
    )
    width = dividing_power(step, 16)

    def along_depth(matrix: borders.TapSource, line: Index, depth: Index) -> list[Expr]:
        starts = [depth + at for at in range(0, step, width)]
        if packed and isinstance(matrix, Matrix):
            return [word for start in starts for word in matrix.start_words(line, start, width // 4)().split()]
        return [lane for start in starts for lane in matrix.values(line, start, width).split()]

    def transposed(lines: Sequence[Sequence[Expr]]) -> Tile:
        starts = range(0, len(lines), lanes)
        return [[vector(cells[at : at + lanes]) for at in starts] for cells in zip(*lines, strict=True)]

    def by_depth(rhs: Matrix, depth: Index) -> Tile:
        if rhs.side.contiguous_axis == "line":
            firsts = [column + at for at in range(0, columns, lanes)]
            return [[rhs.values(first, depth + at, lanes, across=True) for first in firsts] for at in range(step)]
        return transposed([along_depth(rhs, column + at, depth) for at in range(columns)])

    def add_step(totals: Tile, left: Tile, depth: Index) -> Tile:
        for a, *b in zip(zip(*left, strict=True), *(by_depth(rhs, depth) for rhs in rights), strict=True):
            totals = add_outer_product(totals, a, [*chain(*b)], packed_dot(problem) if packed else k.fma)
        return totals

    def add_codes(totals: Tile, left: Tile, depth: Index) -> Tile:
        for at in range(0, step, shared):
            parts, count = [], columns // lanes
            for number, rhs in enumerate(rights):
                own = [line[number * count : (number + 1) * count] for line in totals]
                factors = transposed([rhs.codes(column + each, depth + at, shared) for each in range(columns)])
                parts.append(_add_block(k, own, [line[at : at + shared] for line in left], factors))
            totals = [[*chain(*lines)] for lines in zip(*parts, strict=True)]
        return totals

    shared = math.gcd(step, *(each.rhs.scale_run for each in problems))
    add = add_codes if shared % 8 == 0 else add_step
    zero = k.constant(0, register_type(problem.root.dtype), lanes)
    accumulator = Accumulator(k, rows, len(problems) * columns // lanes, zero)
    wanted = is_wanted(tensors, problem, batch) if len(problems) == 1 else k.constant(True, "bool")
    for run in runs:
        iterations = ceil_div(run.length, step * slices)
        unroll = (
            1 if capabilities.kind == "cpu" else min(4, dividing_power(iterations, 256 // (rows * columns * step) or 1))
        )
        with (
            k.when(wanted),
            k.loop(iterations // unroll, run.unrolled) as iteration,
            accumulator.block(problem.sums_in_blocks) as block,
        ):
            totals = block.get()
            for at in range(unroll):
                depth = run.first + ((iteration * unroll + at) * slices + k_slice) * step
                totals = add(totals, [along_depth(run.source, each, depth) for each in own_rows], depth)
            block.set(totals)

    lines = [[lane for total in line for lane in total.split()] for line in accumulator.get()]
    #: By product, and then by row.
    sums = [[line[at * columns : (at + 1) * columns] for line in lines] for at in range(len(problems))]
    if slices == 1:
        with k.when(exists):
            Results(tensors, problem, batch, lanes).store(
                [(row + at, column, *(each[at] for each in sums)) for at in range(rows)]
            )
        return

    results = Results(tensors, problem, batch, 1)
    few_rows.finish_slices(results, (row, column), exists, sums, k_slice, slices, stride)
