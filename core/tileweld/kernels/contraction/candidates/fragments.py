"""Tiles in workgroup memory, on matrix units."""

from collections.abc import Iterator
from dataclasses import replace

from tileweld.blueprint.capabilities import (
    Capabilities,
    FragmentShape,
)
from tileweld.kernels.contraction import fragments
from tileweld.kernels.contraction.candidates.bounds import (
    MAX_STORE_LANES,
    covering,
    is_half_empty,
    store_lanes,
)
from tileweld.kernels.contraction.problem import GemmProblem
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule, ceil_div, ceil_power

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
    (64, 160): ((32, 80),),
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
    (128, 160): ((32, 80),),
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


def on_matrix_units(problem: GemmProblem, capabilities: Capabilities, shape: FragmentShape) -> Iterator[Schedule]:
    is_async = fragments.copies_asynchronously(problem, capabilities)
    lanes = store_lanes(problem, MAX_STORE_LANES)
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
            for step in covering((shape.k * slices * count for count in _STEP_FRAGMENTS), problem.k):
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
        if is_half_empty(rows, problem.m, _SMALLEST_TILE) or is_half_empty(columns, problem.n, _SMALLEST_TILE):
            continue
        if problem.rhs.packing and columns != ceil_power(columns):  # Invocations would share the decoding unevenly.
            continue
        small = _SMALL_BLOCKS if capabilities.subgroup_size < _WARP and max(rows, columns) <= _SMALL_TILE else ()
        for height, width in dict.fromkeys(blocks + small):
            is_whole = height % shape.m == 0 and width % (shape.n * problem.joined) == 0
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
