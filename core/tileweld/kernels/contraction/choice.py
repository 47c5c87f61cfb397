"""Lists the schedules that fit a contraction and a device, in the order of their estimated time.

The numbers in `candidates` bound them, and `estimate.py` ranks them. A step is the stretch of the depth that one
iteration of the main loop sums, and `slices` is sliced-K: that many invocations or subgroups share each sum.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tileweld.blueprint.capabilities import (
    Capabilities,
    fragment_shape,
    has_warpgroups_for,
)
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Contraction
from tileweld.graph.sizes import is_fixed
from tileweld.kernels.contraction import cpu, direct, fragments, streamed, tiled, warpgroups
from tileweld.kernels.contraction.candidates.bounds import (
    OTHER_PASSES,
    PASSES_PER_STEP,
)
from tileweld.kernels.contraction.candidates.direct import in_blocks, in_registers
from tileweld.kernels.contraction.candidates.fragments import on_matrix_units
from tileweld.kernels.contraction.candidates.streamed import streaming
from tileweld.kernels.contraction.candidates.tiled import in_tiles
from tileweld.kernels.contraction.candidates.warpgroups import for_warpgroups
from tileweld.kernels.contraction.estimate import Estimator
from tileweld.kernels.contraction.problem import GemmProblem, problems_of, weights_layout
from tileweld.kernels.family import Family
from tileweld.kernels.schedule import Schedule, ceil_div


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    live = GemmProblem(body, capabilities)
    problem = live.typical()
    if problem.block:  # The user chose it.
        yield in_blocks(problem, capabilities, problem.block, 1)
        return
    if body.statistics:  # No other kernel computes a norm.
        yield from streaming(problem, capabilities)
        return

    problems = [each.typical() for each in problems_of(body, capabilities)]
    gpu, few = capabilities.kind == "gpu", live.has_few_rows
    # Whether each of the kernel's branches can have workgroups to itself.
    alone = len(problems) == 1 or not few
    if gpu and few and (problem.rhs.packing or not alone):
        yield from streaming(problem, capabilities)

    may_stage = problem.method == "gemm" or (problem.method == "auto" and gpu and alone)
    staged = _staged(problem, problems, capabilities) if may_stage else []
    if problem.method == "gemm" and staged:
        yield from _ranked(staged, problem, problems, capabilities)
    elif gpu:
        narrow_only = bool(staged) and capabilities.fast_workgroup_memory
        yield from _ranked(
            [*staged, *in_registers(problem, capabilities, narrow_only)], problem, problems, capabilities
        )
    else:
        yield from (in_blocks(problem, capabilities, block, 1) for block in cpu.blocks(problem, capabilities))


def _staged(problem: GemmProblem, problems: Sequence[GemmProblem], capabilities: Capabilities) -> list[Schedule]:
    """The schedules that stage their operands in workgroup memory."""
    shape = fragment_shape(problem.element, capabilities)
    found = list(on_matrix_units(problem, capabilities, shape)) if shape else []
    if not found and all(each.joined == 1 for each in problems):
        found = list(in_tiles(problem, capabilities))
    has_warpgroups = has_warpgroups_for(problem.element, capabilities) and is_fixed(problem.inner)
    if has_warpgroups and capabilities.async_copy and all(map(warpgroups.can_copy, problems)):
        found += for_warpgroups(problems, capabilities)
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
    return PASSES_PER_STEP * ceil_div(problem.k, step) + OTHER_PASSES


def _pressure(body: Body, schedule: Schedule, capabilities: Capabilities) -> float:
    return _bare_estimator(body, capabilities).spills(schedule)


@lru_cache(maxsize=1)
def _bare_estimator(body: Body, capabilities: Capabilities) -> Estimator:
    """For a device with no registers, where all that a schedule needs is a spill."""
    return Estimator([each.typical() for each in problems_of(body, capabilities)], replace(capabilities, registers=0))


def _order(body: Body, schedule: Schedule, capabilities: Capabilities) -> Hashable:
    """Whatever the tile, each slice adds its terms along the depth. Packed weights are scaled once for each step."""
    problem = GemmProblem(body, capabilities)
    if schedule.kind == "streamed":
        return schedule.kind, schedule.slices, schedule.block[2], schedule.workgroup
    if schedule.kind != "direct":
        interleaves = schedule.kind == "fragments" and schedule.slices > 1
        by_steps = schedule.kind == "tiled" and problem.sums_in_blocks
        return schedule.kind, schedule.slices, schedule.tile[2] * (interleaves or by_steps)
    if schedule.slices > 1 or problem.rhs.packing or body.statistics:
        # How slices are added up depends on where they lie in the workgroup.
        block = schedule.block if problem.sums_in_blocks else schedule.block[2]
        return schedule.slices, block, schedule.workgroup, direct.slice_stride(problem, schedule)
    return schedule.kind


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Contraction),
    schedules,
    {
        "direct": direct.write,
        "streamed": streamed.write,
        "tiled": tiled.write,
        "fragments": fragments.write,
        "squads": warpgroups.write,
    },
    weights_layout,
    _pressure,
    _order,
    tiered=True,
)
