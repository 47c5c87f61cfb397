"""The lengths that a kernel with symbolic sizes has its schedules chosen for.

No one tile suits both a sentence and a batch of pages. So on a GPU such a kernel has up to three schedules, each for a
tier of work, and a run's lengths decide which one it launches. Elsewhere it has one, for much work.
"""

import bisect
import functools
import itertools
import math
from dataclasses import replace
from typing import Any

from tileweld import kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.fusion import Body, Group
from tileweld.graph.sizes import Guard, common_factor, is_fixed, unknown, unknowns, value_of

#: For each tier: the results for each compute unit, and the rows that they lie in.
_TIERS = ((2**9, 8), (2**12, 64), (2**15, 512))
#: A length that the number of results doesn't depend on, such as a cache's, counts as this.
_OTHER_LENGTH = 512
_LONGEST = 2**20


def tiers(group: Group, capabilities: Capabilities) -> list[Group]:
    """Each has the guards under which it is launched. Exactly one holds."""
    if not group.body.lengths:
        return [group]
    return [replace(group, body=body, when=when) for body, when in _bodies(group.body, capabilities)]


@functools.lru_cache(maxsize=256)
def _bodies(body: Body, capabilities: Capabilities) -> list[tuple[Body, tuple[Guard, ...]]]:
    is_tiered = capabilities.kind == "gpu" and kernels.is_tiered(body)
    found: dict[int, Body] = {}
    for tier, (results, rows) in list(enumerate(_TIERS))[0 if is_tiered else -1 :]:
        lengths = _lengths_for(body, max(results * capabilities.compute_units, rows * common_factor(body.positions)))
        dims = {dim.name: unknown(*dim._replace(example=lengths[dim.name])) for dim in body.lengths}
        found.setdefault(value_of(body.positions, lengths), replace(body.at(dims), tier=tier))
    works = sorted(found)
    positions: Any = body.positions
    borders = [math.isqrt(a * b) for a, b in itertools.pairwise(works)]
    above = [(), *((Guard(positions - border - 1, ">="),) for border in borders)]
    up_to = [*((Guard(border - positions, ">="),) for border in borders), ()]
    return [(found[work], (*low, *high)) for work, low, high in zip(works, above, up_to, strict=True)]


def _lengths_for(body: Body, work: int) -> dict[str, int]:
    """The least equal lengths that give so much work. If those leave a tensor empty, the example serves."""
    moving = set(unknowns(body.positions))
    extents = {extent for step in body.steps for extent in step.shape if not is_fixed(extent)}

    def at(length: int) -> dict[str, int]:
        return {
            dim.name: min(max(length if dim in moving else _OTHER_LENGTH, dim.low), dim.high) for dim in body.lengths
        }

    def is_valid(lengths: dict[str, int]) -> bool:
        return all(value_of(extent, lengths) > 0 for extent in extents)

    def is_enough(length: int) -> bool:
        return is_valid(lengths := at(length)) and value_of(body.positions, lengths) >= work

    lengths = at(bisect.bisect_left(range(_LONGEST), True, key=is_enough))
    return lengths if is_valid(lengths) else {dim.name: dim.example or 0 for dim in body.lengths}
