"""Register blocks, straight from the buffers."""

import itertools
from collections.abc import Iterator

from tileweld.blueprint.capabilities import (
    Capabilities,
    largest_team,
)
from tileweld.graph.sizes import is_fixed
from tileweld.kernels.contraction.candidates.bounds import (
    LANES,
    OTHER_PASSES,
    PASSES_PER_STEP,
)
from tileweld.kernels.contraction.problem import GemmProblem
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule, ceil_div, ceil_power, dividing_power, powers
from tileweld.kernels.vectors import preferred_workgroup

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
#: With so few columns, a block that is taller than this has no slices, and at most so many loads of the left operand.
_SHORT_BLOCK, _MAX_TALL_LOADS = 2, 4
#: In bytes.
_CACHE_LINE = 128
#: With at most so many registers, these shorter steps are tried too: registers may be better spent on sums.
_FEW_REGISTERS, _SHORT_STEPS = 128, (4, 2)


def _most_slices(capabilities: Capabilities) -> int:
    return min(largest_team(capabilities), _MAX_SLICES)


def slices_for(steps: int, capabilities: Capabilities) -> int:
    """Enough for each to take one of the steps, if the device allows so many."""
    return min(_most_slices(capabilities), ceil_power(steps))


def in_blocks(problem: GemmProblem, capabilities: Capabilities, block: tuple[int, int, int], slices: int) -> Schedule:
    rows, columns, step = block
    if limit := capabilities.max_iterations:
        # Each slice's loop must end within the limit, though its last step may be ragged.
        allowed = max(1, limit - OTHER_PASSES - PASSES_PER_STEP)
        slices = max(slices, slices_for(ceil_div(PASSES_PER_STEP * problem.k, step * allowed), capabilities))
    blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
    workgroup = min(_DIRECT_WORKGROUP, preferred_workgroup(blocks * slices, capabilities))
    workgroup = max(workgroup, slices)
    if slices > 1 and problem.rhs.contiguous_axis == "line":
        workgroup = max(workgroup, min(_NEIGHBOURS * slices, _most_slices(capabilities)))
    lanes = dividing_power(columns, max(LANES, capabilities.vector_width))
    return Schedule(kind="direct", workgroup=workgroup, lanes=lanes, block=block, slices=slices)


def _whole_lines(problem: GemmProblem, capabilities: Capabilities) -> int:
    """The depth that a row's slices must read at once for a tall left operand to arrive in whole cache lines."""
    is_read_once = is_fixed(problem.inner) and problem.inner == problem.k
    if problem.m <= _NARROW_SIDE or not is_read_once or problem.lhs.contiguous_axis != "depth":
        return 0
    return min(_CACHE_LINE // problem.element.itemsize, problem.k, _most_slices(capabilities))


def in_registers(problem: GemmProblem, capabilities: Capabilities, narrow_only: bool) -> Iterator[Schedule]:
    if narrow_only and min(problem.m, problem.n, problem.k) > _NARROW_SIDE:
        return
    longest = min(CHUNK_BYTES // problem.element.itemsize, ceil_power(problem.k), max(LANES, problem.lhs.depth_run))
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
        for slices in powers(1, slices_for(ceil_div(problem.k, step), capabilities)):
            # A product that only streams its left operand ends sooner in short invocations, when the cache is cold.
            is_short = rows <= _SHORT_BLOCK or (slices == 1 and rows * problem.k <= _MAX_TALL_LOADS * step)
            if problem.n > _FEW_COLUMNS or (is_short and step * slices >= _whole_lines(problem, capabilities)):
                yield in_blocks(problem, capabilities, (rows, columns, step), slices)
