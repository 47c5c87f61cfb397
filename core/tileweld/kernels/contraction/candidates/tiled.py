"""Tiles in workgroup memory, on ordinary arithmetic."""

import itertools
from collections.abc import Iterator

from tileweld.blueprint.capabilities import (
    Capabilities,
)
from tileweld.kernels.contraction import tiled
from tileweld.kernels.contraction.candidates.bounds import (
    covering,
)
from tileweld.kernels.contraction.matrices import tile_count
from tileweld.kernels.contraction.problem import GemmProblem
from tileweld.kernels.schedule import CHUNK_BYTES, Schedule

_TILE_SIDES = (16, 32, 64, 128)
_LARGEST_BLOCK = (8, 8)
_TILED_BLOCKS = ((4, 4), (8, 4), _LARGEST_BLOCK)
#: For packed weights, in the largest tile. That leaves it few invocations, so each compute unit needs many tiles.
_TALL_BLOCK, _MANY_TILES = (16, 8), 4
_TILED_SLICES = (1, 2, 4, 8, 16)
_MAX_SLICES_OF_LARGEST_BLOCK = 2
_MIN_TILED_WORKGROUP, _MAX_TILED_WORKGROUP = 64, 256
#: The depth of a step in cells (see `tiled.py`): for each slice, and the least in all.
_CELLS_PER_SLICE, _MIN_CELLS = (4, 8, 16), 8
#: Cells that an invocation may load for one step. They wait in its registers.
_MAX_LOADED_CELLS = 32


def in_tiles(problem: GemmProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    cell = tiled.cell_depth(problem, capabilities)
    heights, widths = covering(_TILE_SIDES, problem.m), covering(_TILE_SIDES, problem.n)
    is_large = tile_count(problem, _TILE_SIDES[-1], _TILE_SIDES[-1]) >= _MANY_TILES * capabilities.compute_units
    blocks = (*_TILED_BLOCKS, _TALL_BLOCK) if problem.decodes and is_large else _TILED_BLOCKS
    for rows, columns, block, slices in itertools.product(heights, widths, blocks, _TILED_SLICES):
        workgroup = (rows // block[0]) * (columns // block[1]) * slices
        if not _MIN_TILED_WORKGROUP <= workgroup <= min(_MAX_TILED_WORKGROUP, capabilities.max_workgroup):
            continue
        if block == _LARGEST_BLOCK and slices > _MAX_SLICES_OF_LARGEST_BLOCK:
            continue
        if block == _TALL_BLOCK and (slices > 1 or min(rows, columns) < _TILE_SIDES[-1]):
            continue
        depths = [share * slices for share in _CELLS_PER_SLICE if share * slices >= _MIN_CELLS]
        for cells in covering(depths, problem.k // cell):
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
