"""The contraction without workgroup memory: each invocation sums a block of results straight from the buffers.

It suits CPUs, whose caches do the tiling, and products with very few rows or columns, where nothing is shared anyway.
For those, `slices` neighbouring invocations split the depth, which makes their loads contiguous.
"""

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.sampler import register_type
from tileweld.blueprint.tile import Accumulator, Tile, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.kernels.contraction.matrices import Matrix, Results, dot4, skip_unless_needed
from tileweld.kernels.contraction.problem import Problem
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    problem = Problem(body, capabilities)
    (rows, columns, step), lanes, slices = schedule.block, schedule.lanes, schedule.slices
    down, across = ceil_div(problem.m, rows), ceil_div(problem.n, columns)
    blocks, per_group = problem.batch * down * across, schedule.workgroup // slices
    k = Writer(name, ceil_div(blocks, per_group), schedule.workgroup)
    tensors = Tensors(k, body)

    # Neighbouring invocations take what is contiguous in the larger operand.
    stride = per_group if problem.rhs.grain == "line" and across >= 8 else 1
    part = k.local_id // stride % slices
    number = k.group_id * per_group + (k.local_id // slices if stride == 1 else k.local_id % stride)
    exists, number = k.inside(number, blocks), k.clamp(number, blocks)
    if capabilities.kind == "cpu" and problem.n > problem.m:
        batch, column, row = unravel(number, (problem.batch, across, down))  # The larger operand stays in the cache.
    else:
        batch, row, column = unravel(number, (problem.batch, down, across))
    row, column = row * rows, column * columns
    if slices == 1:
        skip_unless_needed(tensors, problem, batch, row, rows)
    lhs, rhs = Matrix(tensors, problem.lhs, batch), Matrix(tensors, problem.rhs, batch)

    packed = capabilities.dot4 and problem.element.itemsize == 1 and step % 4 == 0 and problem.rhs.grain != "line"
    width = dividing_power(step, 16)

    def along_depth(matrix: Matrix, line: Index, depth: Index) -> list[Expr]:
        starts = [depth + at for at in range(0, step, width)]
        if packed:
            return [word for start in starts for word in matrix.start_words(line, start, width // 4)().split()]
        return [lane for start in starts for lane in matrix.values(line, start, width).split()]

    def add_step(totals: Tile, depth: Index) -> Tile:
        left = [along_depth(lhs, row + at, depth) for at in range(rows)]
        if problem.rhs.grain == "line":
            firsts = [column + at for at in range(0, columns, lanes)]
            right = [[rhs.values(first, depth + at, lanes, across=True) for first in firsts] for at in range(step)]
        else:
            lines = [along_depth(rhs, column + at, depth) for at in range(columns)]
            right = [
                [vector(cells[at : at + lanes]) for at in range(0, columns, lanes)]
                for cells in zip(*lines, strict=True)
            ]
        for a, b in zip(zip(*left, strict=True), right, strict=True):
            totals = add_outer_product(totals, a, b, dot4(problem) if packed else k.fma)
        return totals

    accumulator = Accumulator(k, rows, columns // lanes, k.constant(0, register_type(problem.root.dtype), lanes))
    # With a loop for the taps and one for the channels, an image's addresses and borders are found once for each tap.
    inner = problem.inner if problem.inner % (step * slices) == 0 else problem.k
    turns = ceil_div(inner, step * slices)
    unroll = 1 if capabilities.kind == "cpu" else dividing_power(turns, 256 // (rows * columns * step) or 1)
    unroll = min(unroll, 4)
    with k.loop(problem.k // inner) as tap, k.loop(turns // unroll) as turn:
        totals = accumulator.get()
        for at in range(unroll):
            totals = add_step(totals, tap * inner + ((turn * unroll + at) * slices + part) * step)
        accumulator.set(totals)

    scalars = [lane for line in accumulator.get() for total in line for lane in total.split()]
    if slices == 1:
        runs = [(row + at, column, scalars[at * columns : (at + 1) * columns]) for at in range(rows)]
        with k.when(exists):
            Results(tensors, problem, batch, lanes).store(runs)
        return k.finish()

    # Every slice gets all the sums, and finishes its own share of them. The epilogue's loads overlap the exchange.
    results, shares = Results(tensors, problem, batch, 1), []
    for first in range(0, len(scalars), slices):
        which = k.clamp(part + first, len(scalars))
        point, inside = results.point(row + which // columns, column + which % columns)
        point.prefetch()
        shares.append((first, point, exists & inside & k.inside(part + first, len(scalars))))
    scalars = k.all_reduce("add", scalars, slices, stride)
    for first, point, _ in shares:
        own = scalars[first]
        for at, other in enumerate(scalars[first + 1 : first + slices], 1):
            own = k.select(k.value(part).eq(at), other, own)
        point.finish(own)
    for _, point, wanted in shares:
        with k.when(wanted):
            point.store()
    return k.finish()
