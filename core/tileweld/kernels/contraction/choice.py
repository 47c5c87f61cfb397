"""Lists the schedules that fit a contraction and a device, in the order of their estimated time.

The numbers here bound the candidates, and `estimate.py` ranks those. A step is the stretch of the depth that one
iteration of the main loop sums, and `slices` is sliced-K: that many invocations or subgroups share each sum.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tileweld.blueprint.capabilities import (
    Capabilities,
    FragmentShape,
    fragment_shape,
    has_warpgroups_for,
    largest_team,
)
from tileweld.blueprint.warpgroups import LINE, ROWS, WARPGROUP
from tileweld.dtypes import is_float
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Contraction
from tileweld.graph.sizes import is_fixed
from tileweld.kernels.contraction import cpu, direct, few_rows, fragments, tiled, warpgroups
from tileweld.kernels.contraction.estimate import Estimator
from tileweld.kernels.contraction.matrices import tile_count
from tileweld.kernels.contraction.problem import GemmProblem, problems_of, weights_layout
from tileweld.kernels.family import Family
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule, ceil_div, ceil_power, dividing_power, powers
from tileweld.kernels.vectors import preferred_workgroup

#: With up to so many rows, as when a decoder makes one token, a product's time goes on reading its weights.
_FEW_ROWS = 4
#: The elements of an ordinary vector.
_LANES = 4
#: Towards `Capabilities.max_iterations`: the passes that are counted for each step, and for the rest of a kernel.
_PASSES_PER_STEP, _OTHER_PASSES = 2, 2


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    live = GemmProblem(body, capabilities)
    problem = live.typical()
    if problem.block:  # The user chose it.
        yield _in_blocks(problem, capabilities, problem.block, 1)
        return
    if body.statistics:  # No other kernel computes a norm.
        yield from _streaming(problem, capabilities)
        return

    problems = [each.typical() for each in problems_of(body, capabilities)]
    gpu, few = capabilities.kind == "gpu", is_fixed(live.m, live.k) and live.m <= _FEW_ROWS
    # Whether each of the kernel's products can have workgroups to itself.
    alone = len(problems) == 1 or (len(problems) == len(body.branches) and not few)
    if gpu and few and (problem.rhs.packing or not alone):
        yield from _streaming(problem, capabilities)

    may_stage = problem.method == "gemm" or (problem.method == "auto" and gpu and alone)
    staged = _staged(problem, problems, capabilities) if may_stage else []
    if problem.method == "gemm" and staged:
        yield from _ranked(staged, problem, problems, capabilities)
    elif gpu:
        narrow_only = bool(staged) and capabilities.fast_workgroup_memory
        yield from _ranked([*staged, *_direct(problem, capabilities, narrow_only)], problem, problems, capabilities)
    else:
        yield from (_in_blocks(problem, capabilities, block, 1) for block in cpu.blocks(problem, capabilities))


def _staged(problem: GemmProblem, problems: Sequence[GemmProblem], capabilities: Capabilities) -> list[Schedule]:
    """The schedules that stage their operands in workgroup memory."""
    shape = fragment_shape(problem.element, capabilities)
    found = list(_on_matrix_units(problem, capabilities, shape)) if shape else []
    if not found:
        found = list(_tiled(problem, capabilities))
    has_warpgroups = has_warpgroups_for(problem.element, capabilities) and is_fixed(problem.inner)
    if has_warpgroups and all(fragments.copies_asynchronously(each, capabilities) for each in problems):
        found += _for_warpgroups(problems, capabilities)
    return found


def _ranked(
    candidates: list[Schedule], problem: GemmProblem, problems: Sequence[GemmProblem], capabilities: Capabilities
) -> list[Schedule]:
    if limit := capabilities.max_iterations:
        candidates = [each for each in candidates if _iterations(problem, each) <= limit] or candidates
    estimator = Estimator(problems, capabilities)

    def rank(schedule: Schedule) -> tuple[float, ...]:
        stages_in_vain = schedule.kind == "tiled" and not capabilities.fast_workgroup_memory
        return stages_in_vain, estimator.spills(schedule), estimator.cycles(schedule)

    return sorted(candidates, key=rank)


def _iterations(problem: GemmProblem, schedule: Schedule) -> int:
    """A bound on the loop iterations of one invocation."""
    match schedule.kind:
        case "direct":
            _, _, step = schedule.block
            step *= schedule.slices
        case "tiled":
            step = schedule.slices
        case _:
            _, _, step = schedule.tile
    return _PASSES_PER_STEP * ceil_div(problem.k, step) + _OTHER_PASSES


def _covering(sizes: Iterable[int], extent: int) -> list[int]:
    """The sizes up to the first that covers the extent."""
    found = []
    for size in sizes:
        found.append(size)
        if size >= extent:
            break
    return found


def _is_half_empty(tile: int, extent: int, smallest_tile: int) -> bool:
    return tile >= 2 * max(extent, smallest_tile)


def _store_lanes(problem: GemmProblem, most: int) -> int:
    """The results that an epilogue stores at once: at most a chunk of its widest type."""
    return min(most, CHUNK_BYTES // max(dtype.itemsize for dtype in problem.body.write_types))


# Register blocks, straight from the buffers.

_MAX_SLICES = 256
#: A workgroup is larger than this only to hold its slices.
_DIRECT_WORKGROUP = 128
#: Where the weights are contiguous across lines, so many neighbouring invocations take neighbouring blocks.
_NEIGHBOURS = 8
_BLOCK_HEIGHTS = (1, 2, 4, 8)
#: A block's widths for a product with more than `_NARROW_SIDE` rows, and for the others.
_WIDE_BLOCKS, _NARROW_BLOCKS = {4, 8}, {1, 2, 4}
_MAX_BLOCK_SUMS = 32
#: A product with a side of at most this has too little reuse to be sure that staging pays.
_NARROW_SIDE = 8
#: With up to so many columns, a block takes them all.
_FEW_COLUMNS = 4
#: With so few columns, a block that is taller than this may make only so many loads of the left operand.
_SHORT_BLOCK, _MAX_TALL_LOADS = 2, 4
#: In bytes.
_CACHE_LINE = 128
#: With at most so many registers, these shorter steps are tried too: registers may be better spent on sums.
_FEW_REGISTERS, _SHORT_STEPS = 128, (4, 2)


def _most_slices(capabilities: Capabilities) -> int:
    return min(largest_team(capabilities), _MAX_SLICES)


def _slices_for(steps: int, capabilities: Capabilities) -> int:
    """Enough for each to take one of the steps, if the device allows so many."""
    return min(_most_slices(capabilities), ceil_power(steps))


def _in_blocks(problem: GemmProblem, capabilities: Capabilities, block: tuple[int, int, int], slices: int) -> Schedule:
    rows, columns, step = block
    if limit := capabilities.max_iterations:
        # Each slice's loop must end within the limit, though its last step may be ragged.
        allowed = max(1, limit - _OTHER_PASSES - _PASSES_PER_STEP)
        slices = max(slices, _slices_for(ceil_div(_PASSES_PER_STEP * problem.k, step * allowed), capabilities))
    blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    workgroup = min(_DIRECT_WORKGROUP, preferred_workgroup(blocks * slices, capabilities))
    workgroup = max(workgroup, slices)
    if slices > 1 and problem.rhs.contiguous_axis == "line":
        workgroup = max(workgroup, min(_NEIGHBOURS * slices, _most_slices(capabilities)))
    lanes = dividing_power(columns, max(_LANES, capabilities.vector_width))
    return Schedule(kind="direct", workgroup=workgroup, lanes=lanes, block=block, slices=slices)


def _whole_lines(problem: GemmProblem, capabilities: Capabilities) -> int:
    """The depth that a row's slices must read at once for a tall left operand to arrive in whole cache lines."""
    is_read_once = is_fixed(problem.inner) and problem.inner == problem.k
    if problem.m <= _NARROW_SIDE or not is_read_once or problem.lhs.contiguous_axis != "depth":
        return 0
    return min(_CACHE_LINE // problem.element.itemsize, problem.k, _most_slices(capabilities))


def _direct(problem: GemmProblem, capabilities: Capabilities, narrow_only: bool) -> Iterator[Schedule]:
    if narrow_only and min(problem.m, problem.n, problem.k) > _NARROW_SIDE:
        return
    longest = min(CHUNK_BYTES // problem.element.itemsize, ceil_power(problem.k), max(_LANES, problem.lhs.depth_run))
    steps = {longest}
    if capabilities.registers <= _FEW_REGISTERS:
        steps.update(min(longest, step) for step in _SHORT_STEPS)
    heights = {min(rows, problem.m) for rows in _BLOCK_HEIGHTS}
    if problem.n <= _FEW_COLUMNS:
        widths = {problem.n}
    elif problem.m > _NARROW_SIDE:
        widths = _WIDE_BLOCKS
    else:
        widths = _NARROW_BLOCKS
    for rows, columns, step in itertools.product(heights, widths, steps):
        if rows * columns > _MAX_BLOCK_SUMS:
            continue
        for slices in powers(1, _slices_for(ceil_div(problem.k, step), capabilities)):
            # A product that only streams its left operand ends sooner in short invocations, when the cache is cold.
            is_short = rows <= _SHORT_BLOCK or rows * problem.k <= _MAX_TALL_LOADS * step * slices
            if problem.n > _FEW_COLUMNS or (is_short and step * slices >= _whole_lines(problem, capabilities)):
                yield _in_blocks(problem, capabilities, (rows, columns, step), slices)


# Few rows, where the kernel streams the weights. These aren't ranked, so each tuple is in order of preference.

_CHUNK_BITS = 8 * CHUNK_BYTES
#: The most packed weights in a step.
_MAX_PACKED_STEP = 32
#: A step is no longer than `_SHORT_STREAMING_STEP` on a device with fewer registers than this.
_STREAMING_REGISTERS, _SHORT_STREAMING_STEP = 64, 8
#: A sum of up to so many steps counts as short.
_SHORT_SUM_STEPS = 64
_STEPS_PER_SLICE = (2, 1, 4)
#: Lines of the weights for each invocation. More come first with a norm, since it is computed again for each block.
_LINES, _LINES_WITH_NORM = (2, 4), (4, 8, 2)
#: For rows that are staged in workgroup memory.
_WORKGROUPS, _WORKGROUPS_IF_PACKED = (128, 256), (256, 128)


def _streaming(problem: GemmProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    """For packed weights, a norm, or products that share their few rows. The estimate knows nothing of those."""
    packing = problem.rhs.packing
    most = min(_MAX_PACKED_STEP, _CHUNK_BITS // packing.bits) if packing else CHUNK_BYTES // problem.element.itemsize
    if capabilities.registers < _STREAMING_REGISTERS:
        most = min(most, _SHORT_STREAMING_STEP)
    longest = dividing_power(problem.k, most)
    yield from _with_staged_rows(problem, capabilities, longest)

    steps = [longest]
    if packing and longest > _SHORT_STREAMING_STEP:
        # Shorter steps put more invocations on a short sum.
        is_short = problem.k <= _SHORT_SUM_STEPS * longest
        steps = [longest // 2, longest] if is_short else [longest, longest // 2]
    widths = _LINES_WITH_NORM if problem.body.statistics else _LINES
    # Products of one size share an invocation, and so its lines.
    products = max(sum(isinstance(step.op, Contraction) for step in members) for members in problem.body.sections)
    for iterations, lines, step in itertools.product(_STEPS_PER_SLICE, widths, steps):
        columns = min(max(1, lines // products), problem.n)
        slices = _slices_for(ceil_div(problem.k, step * iterations), capabilities)
        yield _in_blocks(problem, capabilities, (problem.m, columns, step), slices)


def _with_staged_rows(problem: GemmProblem, capabilities: Capabilities, step: int) -> Iterator[Schedule]:
    """Each subgroup streams one line of the weights. It pays where the rows have a norm, or more bytes than a line."""
    slices, packing = capabilities.lockstep, problem.rhs.packing
    stride = step * slices
    tile = (problem.m, ceil_div(problem.k, stride) * stride)
    most_bytes = min(few_rows.MOST_BYTES, capabilities.workgroup_memory // 2)

    pays = (problem.body.statistics or packing) and problem.rhs.contiguous_axis != "line" and problem.k >= stride
    fits = CHUNK_BYTES * few_rows.vectors(*tile) <= most_bytes
    suits_device = capabilities.kind == "gpu" and capabilities.fast_workgroup_memory and not capabilities.max_iterations
    suits_kernel = step >= _LANES and slices > 1 and problem.batch == 1 and is_float(problem.element)
    if pays and fits and suits_device and suits_kernel:
        for workgroup in _WORKGROUPS_IF_PACKED if packing else _WORKGROUPS:
            if slices <= workgroup <= largest_team(capabilities):
                yield Schedule(kind="direct", workgroup=workgroup, block=(problem.m, 1, step), tile=tile, slices=slices)


# Tiles in workgroup memory, on ordinary arithmetic.

_TILE_SIDES = (16, 32, 64, 128)
_LARGEST_BLOCK = (8, 8)
_TILED_BLOCKS = ((4, 4), (8, 4), _LARGEST_BLOCK)
_TILED_SLICES = (1, 2, 4, 8, 16)
_MAX_SLICES_OF_LARGEST_BLOCK = 2
_MIN_TILED_WORKGROUP, _MAX_TILED_WORKGROUP = 64, 256
#: The depth of a step in cells (see `tiled.py`): for each slice, and the least in all.
_CELLS_PER_SLICE, _MIN_CELLS = (4, 8, 16), 8
#: Cells that an invocation may load for one step. They wait in its registers.
_MAX_LOADED_CELLS = 32


def _tiled(problem: GemmProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    cell = tiled.cell_depth(problem, capabilities)
    heights, widths = _covering(_TILE_SIDES, problem.m), _covering(_TILE_SIDES, problem.n)
    for rows, columns, block, slices in itertools.product(heights, widths, _TILED_BLOCKS, _TILED_SLICES):
        workgroup = (rows // block[0]) * (columns // block[1]) * slices
        if not _MIN_TILED_WORKGROUP <= workgroup <= min(_MAX_TILED_WORKGROUP, capabilities.max_workgroup):
            continue
        if block == _LARGEST_BLOCK and slices > _MAX_SLICES_OF_LARGEST_BLOCK:
            continue
        depths = [share * slices for share in _CELLS_PER_SLICE if share * slices >= _MIN_CELLS]
        for cells in _covering(depths, problem.k // cell):
            step = cells * cell
            loads_too_much = (rows + columns) * cells > _MAX_LOADED_CELLS * workgroup
            idles_slices = slices > 1 and step > 2 * problem.k
            if loads_too_much or idles_slices:
                continue
            schedule = Schedule(
                kind="tiled", workgroup=workgroup, block=block, tile=(rows, columns, step), slices=slices
            )
            if CHUNK_BYTES * tiled.shared_vectors(schedule, cell) <= capabilities.workgroup_memory:
                yield schedule


# Fragments.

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
_SMALLEST_TILE = 16
#: Subgroups of fewer lanes than a warp's also try these blocks, in tiles up to this side. The fewer its lanes, the more
#: registers each needs for a block, and the more subgroups fit in a workgroup.
_WARP, _SMALL_BLOCKS, _SMALL_TILE = 32, ((16, 16), (8, 16)), 64
_FRAGMENT_SLICES = (1, 2, 4, 8)
_MAX_BLOCK_FRAGMENTS = 16
#: A workgroup may have so many subgroups, or more if they come to at most so many invocations.
_MAX_SUBGROUPS, _MAX_FRAGMENT_WORKGROUP = 8, 256
#: The most sums of a block that is sliced, or whose left operand is gathered an element at a time.
_MEDIUM_BLOCK = 32 * 64
#: A sum is sliced only if each slice gets so many fragments of its depth.
_MIN_SLICE_FRAGMENTS = 2
#: The depth of a step, in fragments for each slice.
_STEP_FRAGMENTS = (1, 2, 4)
#: What an invocation may load for one step: whole chunks, or elements that are gathered alone. Each of the latter
#: holds a register while it is in flight.
_MAX_LOADED_CHUNKS, _MAX_GATHERED = 16, 32
#: A step reads at least so many bytes of each line, unless the depth is no multiple of a longer step.
_MIN_STEP_BYTES = 64
#: The most stages with asynchronous copies, and with loads that pass through registers.
_ASYNC_STAGES, _REGISTER_STAGES = 4, 2
_MAX_STORE_LANES = 8


def _on_matrix_units(problem: GemmProblem, capabilities: Capabilities, shape: FragmentShape) -> Iterator[Schedule]:
    is_async = fragments.copies_asynchronously(problem, capabilities)
    lanes = _store_lanes(problem, _MAX_STORE_LANES)
    for rows, columns, block in _fragment_blocks(problem, capabilities, shape):
        for slices in _FRAGMENT_SLICES:
            subgroups = (rows // block[0]) * (columns // block[1]) * slices
            workgroup = subgroups * capabilities.subgroup_size
            too_many = subgroups > _MAX_SUBGROUPS and workgroup > _MAX_FRAGMENT_WORKGROUP
            if too_many or workgroup > capabilities.max_workgroup:
                continue
            too_shallow = problem.k < _MIN_SLICE_FRAGMENTS * slices * shape.k
            if slices > 1 and (too_shallow or block[0] * block[1] > _MEDIUM_BLOCK):
                continue
            for step in _covering((shape.k * slices * count for count in _STEP_FRAGMENTS), problem.k):
                tile = (rows, columns, step)
                single = Schedule(
                    kind="fragments", workgroup=workgroup, lanes=lanes, block=block, tile=tile, slices=slices
                )
                if not _loads_well(problem, single):
                    continue
                steps = ceil_div(problem.k, step)
                most = min(_ASYNC_STAGES, steps + 1) if is_async else min(_REGISTER_STAGES, steps)
                for stages in range(1, most + 1):
                    schedule = replace(single, stages=stages)
                    if CHUNK_BYTES * fragments.shared_chunks(problem, schedule, shape) <= capabilities.workgroup_memory:
                        yield schedule


def _fragment_blocks(
    problem: GemmProblem, capabilities: Capabilities, shape: FragmentShape
) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """A tile's rows and columns, with a block of whole fragments for each of its subgroups."""
    for (rows, columns), blocks in _FRAGMENT_TILES.items():
        if _is_half_empty(rows, problem.m, _SMALLEST_TILE) or _is_half_empty(columns, problem.n, _SMALLEST_TILE):
            continue
        small = _SMALL_BLOCKS if capabilities.subgroup_size < _WARP and max(rows, columns) <= _SMALL_TILE else ()
        for height, width in dict.fromkeys(blocks + small):
            is_whole = height % shape.m == 0 and width % shape.n == 0
            if is_whole and (height // shape.m) * (width // shape.n) <= _MAX_BLOCK_FRAGMENTS:
                yield rows, columns, (height, width)


def _loads_well(problem: GemmProblem, schedule: Schedule) -> bool:
    """Whether a step's loads are neither too many for an invocation, nor needlessly short."""
    (rows, columns, step), (height, width) = schedule.tile, schedule.block
    step_bytes = step * problem.element.itemsize
    if (rows + columns) * step_bytes > _MAX_LOADED_CHUNKS * CHUNK_BYTES * schedule.workgroup:
        return False
    is_gathered = problem.lhs.contiguous_axis is None
    if is_gathered and (rows * step > _MAX_GATHERED * schedule.workgroup or height * width > _MEDIUM_BLOCK):
        return False
    could_double = problem.k > step and problem.k % (2 * step) == 0
    return step_bytes >= _MIN_STEP_BYTES or not could_double


# Warpgroups.

#: The rows of a warpgroup's block, and how many warpgroups lie down and across a tile.
_ARRANGEMENTS = ((ROWS, 1, 1), (ROWS, 2, 1), (2 * ROWS, 2, 1), (ROWS, 1, 2))
#: A block's width is a multiple of the first, or of a whole panel if the right operand is transposed.
_WIDTH_UNIT, _PANEL_WIDTH = 32, 64
#: The most columns of a `SquadProduct`, and the widths that are tried for warpgroups side by side.
_MAX_WIDTH, _SIDE_BY_SIDE_WIDTHS = 256, (64, 128)
#: Sums that an invocation may keep in registers.
_MAX_SUMS = 192
_WARPGROUP_STAGES = (2, 3, 4, 6, 8)
#: The adjacent columns that an invocation has, unless the right operand's lines are spread: see `warpgroups.runs`.
_PAIR, _SHUFFLED_PAIRS = 2, 4


def _for_warpgroups(problems: Sequence[GemmProblem], capabilities: Capabilities) -> Iterator[Schedule]:
    problem = max(problems, key=lambda each: each.n)
    step = CHUNK_BYTES * LINE // problem.element.itemsize
    if fragments.is_transposed(problem.rhs):
        unit, run = _PANEL_WIDTH, _SHUFFLED_PAIRS if capabilities.subgroup_size else _PAIR
    else:
        unit, run = _WIDTH_UNIT, _MAX_STORE_LANES
    lanes = _store_lanes(problem, run)
    widths = _covering(range(unit, _MAX_WIDTH + 1, unit), problem.n)
    for (height, down, across), width in itertools.product(_ARRANGEMENTS, widths):
        rows, columns = height * down, width * across
        workgroup = down * across * WARPGROUP
        if _is_half_empty(rows, problem.m, ROWS):
            continue
        if height * width > _MAX_SUMS * WARPGROUP or workgroup > capabilities.max_workgroup:
            continue
        if across > 1 and (width not in _SIDE_BY_SIDE_WIDTHS or width >= problem.n):
            continue
        tile = (rows, columns, step)
        tiles = sum(tile_count(each, rows, columns) for each in problems)
        for stages in _WARPGROUP_STAGES:
            schedule = Schedule(
                kind="squads", workgroup=workgroup, lanes=lanes, block=(height, width), tile=tile, stages=stages
            )
            copies_past_the_end = (warpgroups.steps_ahead(schedule) - 1) * step >= problem.k
            if copies_past_the_end or warpgroups.shared_bytes(schedule) > capabilities.squad_memory:
                break
            yield schedule
            # A persistent kernel: only as many workgroups as the device holds at once, each looping over tiles.
            resident = capabilities.compute_units * warpgroups.residents(schedule, capabilities)
            if tiles > resident:
                yield replace(schedule, groups=resident)


def _pressure(body: Body, schedule: Schedule, capabilities: Capabilities) -> float:
    return _bare_estimator(body, capabilities).spills(schedule)


@lru_cache(maxsize=1)
def _bare_estimator(body: Body, capabilities: Capabilities) -> Estimator:
    """For a device with no registers, where all that a schedule needs is a spill."""
    return Estimator([each.typical() for each in problems_of(body, capabilities)], replace(capabilities, registers=0))


def _order(body: Body, schedule: Schedule, capabilities: Capabilities) -> Hashable:
    """Whatever the tile, each slice adds its terms along the depth. Packed weights are scaled once for each step."""
    problem = GemmProblem(body, capabilities)
    if schedule.kind != "direct":
        interleaves = schedule.kind == "fragments" and schedule.slices > 1
        return schedule.kind, schedule.slices, schedule.tile[2] * interleaves
    if schedule.slices > 1 or problem.rhs.packing or body.statistics:
        # How slices are added up depends on where they lie in the workgroup.
        return schedule.slices, schedule.block[2], schedule.workgroup, direct.slice_stride(problem, schedule)
    return schedule.kind


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Contraction),
    schedules,
    {"direct": direct.write, "tiled": tiled.write, "fragments": fragments.write, "squads": warpgroups.write},
    weights_layout,
    _pressure,
    _order,
    tiered=True,
)
