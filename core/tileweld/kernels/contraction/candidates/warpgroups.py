"""Tiles that warpgroups multiply straight from workgroup memory."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tileweld.blueprint.capabilities import (
    Capabilities,
)
from tileweld.blueprint.warpgroups import LINE, ROWS, WARPGROUP
from tileweld.kernels.contraction import fragments, warpgroups
from tileweld.kernels.contraction.candidates.bounds import (
    MAX_STORE_LANES,
    covering,
    is_half_empty,
    store_lanes,
)
from tileweld.kernels.contraction.matrices import tile_count
from tileweld.kernels.contraction.problem import GemmProblem
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule

#: The rows of a warpgroup's block, and how many warpgroups lie down and across a tile.
_ARRANGEMENTS = ((ROWS, 1, 1), (ROWS, 2, 1), (ROWS, 3, 1), (2 * ROWS, 2, 1), (ROWS, 1, 2))
#: A block's width is a multiple of the first, or of a whole panel if the right operand is transposed.
_WIDTH_UNIT, _PANEL_WIDTH = 32, 64
#: The most columns of a `SquadProduct`, and the widths that are tried for warpgroups side by side.
_MAX_WIDTH, _SIDE_BY_SIDE_WIDTHS = 256, (64, 128)
#: Sums that an invocation may keep in registers.
_MAX_SUMS = 192
#: Three warpgroups take a square tile, whose count often fills the last wave where the others' don't.
_TALL_TILE_WIDTH = 3 * ROWS
_WARPGROUP_STAGES = (2, 3, 4, 6, 8)
#: The adjacent columns that an invocation has, unless the right operand's lines are spread: see `warpgroups.runs`.
_PAIR, _SHUFFLED_PAIRS = 2, 4


def for_warpgroups(problems: Sequence[GemmProblem], capabilities: Capabilities) -> Iterator[Schedule]:
    problem = max(problems, key=lambda each: each.n)
    step = CHUNK_BYTES * LINE // problem.element.itemsize
    if fragments.is_transposed(problem.rhs):
        unit, run = _PANEL_WIDTH, _SHUFFLED_PAIRS if capabilities.subgroup_size else _PAIR
    else:
        unit, run = _WIDTH_UNIT, MAX_STORE_LANES
    lanes = store_lanes(problem, run)
    unit *= problem.joined
    widths = covering(range(unit, _MAX_WIDTH + 1, unit), problem.n * problem.joined)
    for (height, down, across), width in itertools.product(_ARRANGEMENTS, widths):
        rows, columns = height * down, width * across
        workgroup = down * across * WARPGROUP
        if is_half_empty(rows, problem.m, ROWS):
            continue
        if height * width > _MAX_SUMS * WARPGROUP or workgroup > capabilities.max_workgroup:
            continue
        if down > 2 and width != _TALL_TILE_WIDTH:
            continue
        if across > 1 and (width not in _SIDE_BY_SIDE_WIDTHS or width >= problem.n or problem.joined > 1):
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
