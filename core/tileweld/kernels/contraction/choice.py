"""Lists the schedules that fit a contraction and a device, in the order of their estimated time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tileweld.blueprint.capabilities import ELEMENTS, Capabilities, FragmentShape, fragment_shape, largest_team
from tileweld.blueprint.warpgroups import LINE, ROWS, WARPGROUP
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Contraction
from tileweld.kernels.contraction import cpu, direct, few_rows, fragments, tiled, warpgroups
from tileweld.kernels.contraction.estimate import Estimator
from tileweld.kernels.contraction.matrices import tile_count
from tileweld.kernels.contraction.problem import GemmProblem, problems_of, weights_layout
from tileweld.kernels.family import Family
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power, dividing_power, powers
from tileweld.kernels.vectors import preferred_workgroup


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    problem = GemmProblem(body, capabilities)
    if problem.block:
        yield _in_blocks(problem, capabilities, problem.block, 1)
        return
    method = problem.method
    staged = []
    problems = problems_of(body, capabilities)
    alone = len(problems) == 1 or (len(problems) == len(body.branches) and problem.m > 4)
    if body.statistics:
        yield from _streaming(problem, capabilities)
        return
    if capabilities.kind == "gpu" and problem.m <= 4 and (problem.rhs.packing or not alone):
        yield from _streaming(problem, capabilities)
    if method == "gemm" or (method == "auto" and capabilities.kind == "gpu" and alone):
        shape = fragment_shape(problem.element, capabilities)
        staged = list(_on_matrix_units(problem, capabilities, shape)) if shape else []
        staged = staged or list(_tiled(problem, capabilities))
        narrow = problem.element.name in ELEMENTS
        if (
            narrow
            and capabilities.squad_memory
            and all(fragments.copies_asynchronously(x, capabilities) for x in problems)
        ):
            staged += _for_warpgroups(problems, capabilities)
    if method == "gemm" and staged:
        candidates = staged
    elif capabilities.kind == "cpu":
        yield from (_in_blocks(problem, capabilities, block, 1) for block in cpu.blocks(problem, capabilities))
        return
    else:
        candidates = staged + list(_direct(problem, capabilities, bool(staged) and capabilities.fast_workgroup_memory))
    if limit := capabilities.max_iterations:
        candidates = [each for each in candidates if _iterations(problem, each) <= limit] or candidates
    estimator, slow = Estimator(problems, capabilities), None if capabilities.fast_workgroup_memory else "tiled"
    yield from sorted(candidates, key=lambda x: (x.kind == slow, estimator.spills(x), estimator.cycles(x)))


def _iterations(problem: GemmProblem, schedule: Schedule) -> int:
    """A bound on the loop iterations of one invocation."""
    if schedule.kind == "direct":
        return 2 * ceil_div(problem.k, schedule.block[2] * schedule.slices) + 2
    return 2 * ceil_div(problem.k, schedule.slices if schedule.kind == "tiled" else schedule.tile[2]) + 2


def _most_slices(capabilities: Capabilities) -> int:
    return min(largest_team(capabilities), 256)


def _in_blocks(problem: GemmProblem, capabilities: Capabilities, block: tuple[int, int, int], slices: int) -> Schedule:
    rows, columns, step = block
    if limit := capabilities.max_iterations:
        slices = max(
            slices, min(_most_slices(capabilities), ceil_power(ceil_div(2 * problem.k, step * max(1, limit - 4))))
        )
    blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    workgroup = max(slices, min(128, preferred_workgroup(blocks * slices, capabilities)))
    if slices > 1 and problem.rhs.contiguous_axis == "line":
        workgroup = max(workgroup, min(8 * slices, _most_slices(capabilities)))
    lanes = dividing_power(columns, max(4, capabilities.vector_width))
    return Schedule(kind="direct", workgroup=workgroup, lanes=lanes, block=block, slices=slices)


def _streaming(problem: GemmProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    """For weights that are packed, or that share their few rows with others, which the estimate knows nothing of."""
    together = max(sum(isinstance(step.op, Contraction) for step in members) for members in problem.body.sections)
    most = min(32, 128 // packing.bits) if (packing := problem.rhs.packing) else 16 // problem.element.itemsize
    longest = dividing_power(problem.k, most if capabilities.registers >= 64 else min(most, 8))
    yield from _with_staged_rows(problem, capabilities, longest)
    # Shorter steps put more invocations on a short sum.
    steps = [longest, longest // 2][:: -1 if problem.k <= 64 * longest else 1] if packing and longest > 8 else [longest]
    # A norm is computed again for every few lines.
    widths = (4, 8, 2) if problem.body.statistics else (2, 4)
    for iterations, lines, step in itertools.product((2, 1, 4), widths, steps):
        slices = min(_most_slices(capabilities), ceil_power(ceil_div(problem.k, step * iterations)))
        yield _in_blocks(problem, capabilities, (problem.m, min(lines // together or 1, problem.n), step), slices)


def _with_staged_rows(problem: GemmProblem, capabilities: Capabilities, step: int) -> Iterator[Schedule]:
    """Each subgroup streams one line of the weights. It pays where the rows have a norm, or more bytes than a line."""
    slices, packing = capabilities.lockstep, problem.rhs.packing
    tile = (problem.m, ceil_div(problem.k, step * slices) * step * slices)
    pays = (problem.body.statistics or packing) and problem.rhs.contiguous_axis != "line" and problem.k >= step * slices
    fits = 16 * few_rows.vectors(*tile) <= min(few_rows.MOST_BYTES, capabilities.workgroup_memory // 2)
    suits = capabilities.kind == "gpu" and capabilities.fast_workgroup_memory and not capabilities.max_iterations
    if pays and fits and suits and step >= 4 and slices > 1 and problem.batch == 1 and problem.element.kind == "f":
        for workgroup in (256, 128) if packing else (128, 256):
            if slices <= workgroup <= largest_team(capabilities):
                yield Schedule(kind="direct", workgroup=workgroup, block=(problem.m, 1, step), tile=tile, slices=slices)


def _direct(problem: GemmProblem, capabilities: Capabilities, narrow_only: bool) -> Iterator[Schedule]:
    if narrow_only and min(problem.m, problem.n) > 8 and problem.k > 8:
        return
    longest = min(16 // problem.element.itemsize, ceil_power(problem.k), max(4, problem.lhs.depth_run))
    # A small register file may be better spent on sums than on a long step's operands.
    steps = {longest, min(longest, 4), min(longest, 2)} if capabilities.registers <= 128 else {longest}
    widths = {problem.n} if problem.n <= 4 else {4, 8} if problem.m > 8 else {1, 2, 4}
    for rows, columns, step in itertools.product({min(rows, problem.m) for rows in (1, 2, 4, 8)}, widths, steps):
        if rows * columns <= 32:
            for slices in powers(1, min(_most_slices(capabilities), ceil_power(ceil_div(problem.k, step)))):
                # A product that only streams its left operand ends sooner in short invocations, when the cache is cold.
                if problem.n > 4 or rows <= 2 or rows * problem.k <= 4 * step * slices:
                    yield _in_blocks(problem, capabilities, (rows, columns, step), slices)


def _covering(sizes: tuple[int, ...], extent: int) -> list[int]:
    """The sizes up to the first that covers the extent."""
    return [size for at, size in enumerate(sizes) if at == 0 or sizes[at - 1] < extent]


def _tiled(problem: GemmProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    cell = tiled.cell_depth(problem, capabilities)
    tiles = itertools.product(_covering((16, 32, 64, 128), problem.m), _covering((16, 32, 64, 128), problem.n))
    for (rows, columns), block, slices in itertools.product(tiles, ((4, 4), (8, 4), (8, 8)), (1, 2, 4, 8, 16)):
        workgroup = rows // block[0] * (columns // block[1]) * slices
        if not 64 <= workgroup <= min(256, capabilities.max_workgroup) or (slices > 2 and block == (8, 8)):
            continue
        for cells in _covering(tuple(share * slices for share in (4, 8, 16) if share * slices >= 8), problem.k // cell):
            if (rows + columns) * cells > 32 * workgroup or (slices > 1 and cells * cell > 2 * problem.k):
                continue
            tile = (rows, columns, cells * cell)
            schedule = Schedule(kind="tiled", workgroup=workgroup, block=block, tile=tile, slices=slices)
            if 16 * tiled.shared_vectors(schedule, cell) <= capabilities.workgroup_memory:
                yield schedule


#: Tiles of rows by columns, each with the blocks that its subgroups may take. Heights come in small steps, so that a
#: few more rows need not cost a whole second wave of workgroups.
_FRAGMENT_TILES = {
    (16, 16): ((16, 16),),
    (16, 32): ((16, 32),),
    (16, 64): ((16, 32),),
    (16, 128): ((16, 32),),
    (32, 16): ((32, 16),),
    (32, 32): ((32, 32), (16, 16)),
    (32, 64): ((32, 32), (16, 32)),
    (48, 64): ((48, 32),),
    (48, 128): ((48, 32),),
    (64, 16): ((16, 16),),
    (64, 32): ((32, 32), (16, 32)),
    (64, 64): ((32, 32), (32, 64)),
    (64, 128): ((32, 64), (32, 32), (64, 64)),
    (80, 64): ((80, 32),),
    (80, 128): ((80, 32),),
    (96, 64): ((48, 32),),
    (96, 128): ((48, 64), (48, 32)),
    (112, 64): ((112, 32),),
    (112, 128): ((112, 32),),
    (128, 16): ((32, 16),),
    (128, 32): ((32, 32),),
    (128, 64): ((64, 32), (32, 32), (64, 64)),
    (128, 128): ((64, 64), (64, 32)),
    (128, 256): ((64, 64),),
    (160, 64): ((80, 32),),
    (160, 128): ((80, 32),),
    (192, 64): ((48, 64),),
    (192, 128): ((48, 64),),
    (224, 64): ((112, 32),),
    (224, 128): ((112, 32),),
    (256, 64): ((64, 64),),
    (256, 128): ((64, 64),),
}


def _on_matrix_units(problem: GemmProblem, capabilities: Capabilities, shape: FragmentShape) -> Iterator[Schedule]:
    itemsize, subgroup = problem.element.itemsize, capabilities.subgroup_size
    deepest = 4 if fragments.copies_asynchronously(problem, capabilities) else 2
    lanes = min(8, 16 // max(dtype.itemsize for dtype in problem.body.write_types))
    for (rows, columns), blocks in _FRAGMENT_TILES.items():
        if rows >= 2 * max(problem.m, 16) or columns >= 2 * max(problem.n, 16):
            continue
        # The fewer a subgroup's lanes, the more registers each needs for a block, and the more subgroups fit.
        small = ((16, 16), (8, 16)) if subgroup < 32 and max(rows, columns) <= 64 else ()
        for (height, width), slices in itertools.product(dict.fromkeys(blocks + small), (1, 2, 4, 8)):
            subgroups = rows // height * (columns // width) * slices
            fits = height % shape.m == width % shape.n == 0 and height // shape.m * (width // shape.n) <= 16
            if not fits or subgroups > max(8, 256 // subgroup) or subgroups * subgroup > capabilities.max_workgroup:
                continue
            if slices > 1 and (height * width > 32 * 64 or problem.k < 2 * slices * shape.k):
                continue
            for step in _covering(tuple(shape.k * slices * count for count in (1, 2, 4)), problem.k):
                if (rows + columns) * step * itemsize > 16 * 16 * subgroups * subgroup:
                    continue
                # Each element that is gathered alone holds a register while it is in flight.
                if problem.lhs.contiguous_axis is None and (
                    rows * step > 32 * subgroups * subgroup or height * width > 2048
                ):
                    continue
                if step * itemsize < 64 and problem.k > step and problem.k % (2 * step) == 0:
                    continue
                for stages in range(1, min(deepest, ceil_div(problem.k, step) + (deepest > 2)) + 1):
                    schedule = Schedule(
                        kind="fragments",
                        workgroup=subgroups * subgroup,
                        lanes=lanes,
                        block=(height, width),
                        tile=(rows, columns, step),
                        slices=slices,
                        stages=stages,
                    )
                    if 16 * fragments.shared_chunks(problem, schedule, shape) <= capabilities.workgroup_memory:
                        yield schedule


def _for_warpgroups(problems: Sequence[GemmProblem], capabilities: Capabilities) -> Iterator[Schedule]:
    problem = max(problems, key=lambda each: each.n)
    step, transposed = 16 * LINE // problem.element.itemsize, fragments.is_transposed(problem.rhs)
    lanes = (4 if capabilities.subgroup_size else 2) if transposed else 8
    lanes = min(lanes, 16 // max(dtype.itemsize for dtype in problem.body.write_types))
    widths = _covering(tuple(range(64 if transposed else 32, 257, 64 if transposed else 32)), problem.n)
    for (height, down, across), width in itertools.product(((64, 1, 1), (64, 2, 1), (128, 2, 1), (64, 1, 2)), widths):
        rows, columns, workgroup = height * down, width * across, down * across * WARPGROUP
        if (
            rows >= 2 * max(problem.m, ROWS)
            or height * width > 192 * WARPGROUP
            or workgroup > capabilities.max_workgroup
        ):
            continue
        if across > 1 and (width not in (64, 128) or width >= problem.n):
            continue
        tiles = sum(tile_count(each, rows, columns) for each in problems)
        for stages in (2, 3, 4, 6, 8):
            tile = (rows, columns, step)
            schedule = Schedule(
                kind="squads", workgroup=workgroup, lanes=lanes, block=(height, width), tile=tile, stages=stages
            )
            ahead = warpgroups.steps_ahead(schedule)
            if warpgroups.shared_bytes(schedule) > capabilities.squad_memory or (ahead - 1) * step >= problem.k:
                break
            yield schedule
            groups = capabilities.compute_units * warpgroups.residents(schedule, capabilities)
            if tiles > groups and not problem.body.varies:
                yield replace(schedule, groups=groups)


def _pressure(body: Body, schedule: Schedule, capabilities: Capabilities) -> float:
    return _bare_estimator(body, capabilities).spills(schedule)


@lru_cache(maxsize=1)
def _bare_estimator(body: Body, capabilities: Capabilities) -> Estimator:
    """For a device with no registers, where all that a schedule needs is a spill."""
    return Estimator(problems_of(body, capabilities), replace(capabilities, registers=0))


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Contraction),
    schedules,
    {"direct": direct.write, "tiled": tiled.write, "fragments": fragments.write, "squads": warpgroups.write},
    weights_layout,
    _pressure,
)
