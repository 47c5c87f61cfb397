"""The product of a few rows, whose time goes on reading the weights (GEMV).

A workgroup computes the rows once, norm and all, into workgroup memory: all of their depth, or a tile's at a time.
Teams of `slices` invocations then stream blocks of the weights' lines past them. Each invocation has the loads of
`stages` steps in flight, and starts the first before the rows are ready.
"""

from collections.abc import Sequence

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.hoisting import loads_first
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint, Shared
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.kernels.contraction import few_rows
from tileweld.kernels.contraction.matrices import Matrix, Results
from tileweld.kernels.contraction.problem import GemmProblem, section_members, sections_of
from tileweld.kernels.contraction.staged_rows import PIECE, VECTOR, StagedRows, staged_rows
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div


def shared_vectors(sections: Sequence[Sequence[GemmProblem]], schedule: Schedule, capabilities: Capabilities) -> int:
    return max(staged_rows(problems, schedule, capabilities).records.vectors for problems in sections)


def lines_of_each(lines: int, problems: Sequence[GemmProblem]) -> int:
    """Products of one size share a block's lines."""
    return max(1, lines // len(problems))


def _tile_lines(problems: Sequence[GemmProblem], schedule: Schedule) -> int:
    return schedule.tile[1] // schedule.block[1] * lines_of_each(schedule.block[1], problems)


def workgroups(problems: Sequence[GemmProblem], schedule: Schedule) -> int:
    return problems[0].batch * ceil_div(problems[0].n, _tile_lines(problems, schedule))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    """Products of one size share each invocation, and the others get separate workgroups."""
    sections = sections_of(body, capabilities)
    counts = [workgroups(problems, schedule) for problems in sections]
    k = Writer(name, sum(counts), schedule.workgroup)
    memory = k.workgroup_memory("rows", VECTOR, shared_vectors(sections, schedule, capabilities))
    parts = Tensors(k, body).sections(section_members(body), counts)
    for (tensors, group), problems in zip(parts, sections, strict=True):
        _write_tile(tensors, problems, group, staged_rows(problems, schedule, capabilities), memory, schedule)
    return k.finish()


def _write_tile(
    tensors: Tensors,
    problems: Sequence[GemmProblem],
    group: Index,
    rows: StagedRows,
    memory: Shared,
    schedule: Schedule,
) -> None:
    k, problem, slices = tensors.k, problems[0], schedule.slices
    (height, _, step), tile_depth = schedule.block, schedule.tile[2]
    width, tile_lines = lines_of_each(schedule.block[1], problems), _tile_lines(problems, schedule)
    batch, tile = unravel(group, (problem.batch, ceil_div(problem.n, tile_lines)))
    team, k_slice = k.local_id // slices, k.local_id % slices
    lhs, rights = Matrix(tensors, problem.lhs, batch), [Matrix.of(tensors, each.rhs, batch) for each in problems]
    #: The lines that the workgroup takes at a time, and their depth.
    across, stretch = schedule.workgroup // slices * width, step * slices * schedule.stages
    stretches, is_whole = tile_depth // stretch, tile_depth >= problem.k

    def stage(first: Index) -> None:
        with loads_first(k):
            few_rows.find_statistics(tensors, PIECE, k.local_id, k.workgroup, 1)
            if not is_whole:
                k.barrier()
            rows.stage(lhs, memory, first)
        k.barrier()

    with k.loop(tile_lines // across) as iteration:
        column = tile * tile_lines + iteration * across + team * width
        lines = [(rhs, column + at) for rhs in rights for at in range(width)]
        accumulator = Accumulator(k, height, len(lines), k.constant(0, "f32"))
        with k.loop(ceil_div(problem.k, stretch)) as number, loads_first(k):
            with k.when(k.inside(number % stretches + iteration * is_whole, 1)):
                stage(number // stretches * tile_depth)
            totals = accumulator.get()
            for ahead in range(schedule.stages):
                own = (k_slice + ahead * slices) * step
                depth = number * stretch + own
                if all(
                    each.rhs.packing for each in problems
                ):  # Past the depth the rows are zeros, so any step will do.
                    depth = k.clamp(depth // step, problem.k // step) * step
                for at in range(0, step, rows.run):
                    totals = rows.added(totals, memory, number % stretches * stretch + own + at, lines, depth + at)
            accumulator.set(totals)
        sums = [[row[at : at + width] for row in accumulator.get()] for at in range(0, len(lines), width)]
        results = Results(tensors, problem, batch, 1)
        few_rows.finish_slices(results, (Index(), column), k.constant(True, "bool"), sums, k_slice, slices)
