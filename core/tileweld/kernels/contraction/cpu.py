"""The register blocks that suit a contraction on a CPU, best guess first."""

import itertools
from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities
from tileweld.dtypes import HALVES
from tileweld.graph.primitives import Decode
from tileweld.kernels.contraction.problem import GemmProblem
from tileweld.kernels.schedule import ceil_div, ceil_power, dividing_power

#: The share of its work that an unusual height must save, by leaving fewer rows over, to pay for its ragged stores.
_WORTH_SAVING = 0.03


def blocks(problem: GemmProblem, capabilities: Capabilities) -> Iterator[tuple[int, int, int]]:
    """Rows, columns and the depth of a step: two vectors of columns by as many rows as the registers hold."""
    width = max(4, capabilities.vector_width)
    columns, heights = min(2 * width, ceil_power(problem.n)), (8, 4, 6, 2) if width == 16 else (4, 6, 2, 8)
    if isinstance(packing := problem.rhs.packing, Decode) and problem.k % packing.block == 0:
        yield min(4, problem.m), min(8, columns), packing.block  # A step then decodes its scale once.
    halves = any(dtype in HALVES for dtype in (problem.element, *problem.body.write_types))
    if halves:
        # Float16 that is converted element by element is a lot of code, and would take seconds to compile.
        columns, heights = min(columns, 8 * dividing_power(problem.n, 16)), (4, 6, 2, 8)
    # A driver that vectorizes across invocations gains from a vector load; otherwise a scalar is broadcast from memory.
    broadcasts = capabilities.lockstep == 1 and problem.element.itemsize == 4
    step = 1 if broadcasts else dividing_power(problem.inner, 4)
    if broadcasts and not halves and not problem.rhs.packing:
        # Addresses found at every element would hold the arithmetic up. LLVM turns a load of four, but not of two,
        # into broadcasts from memory.
        fours = problem.inner % 4 == 0 and problem.rhs.contiguous_axis == "line"
        yield _even_height(problem.m, heights[0]), columns, 4 if fours else 1
    for rows, across in itertools.product(heights, (columns, columns // 2 or 1)):
        yield min(rows, problem.m), across, step


def _even_height(rows: int, usual: int) -> int:
    """From one row less than usual to half as many more. Four rows keep the arithmetic busy, and those still fit."""
    if rows <= usual:
        return rows

    def work(height: int) -> float:
        return ceil_div(rows, height) * height * (1 if height == usual else 1 + _WORTH_SAVING)

    return min(range(max(4, usual - 1), usual * 3 // 2 + 1), key=work)
