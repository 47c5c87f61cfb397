"""The schedules that suit attention on a device, best guess first."""

import itertools
from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape, largest_team
from tileweld.blueprint.warpgroups import ROWS, WARPGROUP
from tileweld.dtypes import FLOAT16
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Attention
from tileweld.kernels.attention import buffered, flash, fragments, warpgroups
from tileweld.kernels.attention.problem import AttentionProblem
from tileweld.kernels.family import Family
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power, floor_power

#: Rows below which invocations share out the keys.
_FEW_ROWS = 16


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    problem, shape = AttentionProblem(body), fragment_shape(FLOAT16, capabilities)
    gpu, most = capabilities.kind == "gpu", largest_team(capabilities)
    if gpu and (problem.rows < _FEW_ROWS or problem.op.splits > 1) and most > 1:
        yield from _sharing_keys(problem, most)
    elif gpu and problem.half and shape is not None and capabilities.fragment_layout is not None:
        yield from _for_warpgroups(problem, capabilities) if capabilities.squad_memory else ()
        yield from _on_matrix_units(problem, capabilities, shape)
    if gpu and problem.op.splits == 1:
        yield from _staged(problem, capabilities)
    if not gpu:
        yield from buffered.schedules(problem, capabilities)
    # A driver for the CPU fills its vectors with invocations, or else the kernel does with queries.
    together = 4 if problem.depth + problem.width <= 128 else 2
    workgroup = min(4 * capabilities.lockstep, ceil_power(problem.rows), most) if capabilities.lockstep > 1 else 1
    lanes = min(8, capabilities.vector_width, ceil_power(problem.rows)) if capabilities.lockstep == 1 else 1
    yield Schedule(kind="streamed", workgroup=workgroup, lanes=lanes, block=(1, together))


def _registers(capabilities: Capabilities) -> int:
    """Those that an invocation can give to its queries and their sums."""
    return ceil_div(capabilities.registers, 2)


def _sharing_keys(problem: AttentionProblem, most: int) -> Iterator[Schedule]:
    team = min(ceil_power(ceil_div(max(problem.depth, problem.width), 8)), most)
    for workgroup, together, lanes in itertools.product((256, 128, 512), (4, 2, 8), (1, 2, 4)):
        slices = min(
            min(workgroup, most) // team, max(2, ceil_power(ceil_div(problem.keys, problem.op.splits * together)))
        )
        lanes = min(lanes, ceil_power(problem.rows))
        yield Schedule(kind="streamed", workgroup=team * slices, lanes=lanes, block=(team, together), slices=slices)


def _staged(problem: AttentionProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    most = largest_team(capabilities)
    # Without shuffles, each sum across a team costs two barriers.
    widths = (2, 1, 4) if capabilities.subgroup_size else (1,)
    keys = (4,) if capabilities.registers > 128 else (4, 2, 1) if capabilities.registers > 64 else (1,)
    for together, lanes, workgroup in itertools.product(keys, widths, (128, 64)):
        team = ceil_power(ceil_div(lanes * (problem.depth + problem.width), _registers(capabilities)))
        while workgroup > 2 * capabilities.lockstep and (
            problem.matrices * ceil_div(problem.rows * team, workgroup * lanes) < capabilities.compute_units
            or problem.rows * team <= workgroup * lanes // 2
        ):
            workgroup //= 2
        room = (capabilities.workgroup_memory - 32 * workgroup) // (16 * flash.staged_vectors(problem, team))
        if team <= workgroup <= most and room >= 4:
            span = min(floor_power(room), 32, max(4, ceil_power(problem.keys)))
            yield Schedule(kind="streamed", workgroup=workgroup, lanes=lanes, block=(team, together), tile=(span,))


def _for_warpgroups(problem: AttentionProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    if problem.rows <= ROWS // 2 or problem.width > 256:
        return
    # Several warpgroups on a compute unit cover each other's softmax, so a busy device wants few registers for each.
    busy = problem.matrices * ceil_div(problem.rows, ROWS) > 2 * capabilities.compute_units
    wide = problem.depth + problem.width > 2 * ROWS
    spans = (32, 64, 128) if busy and (wide or problem.keys <= 4 * ROWS) else (64, 32, 128) if wide else (128, 64, 32)
    for count, span, stages in itertools.product((1, 2), sorted(spans, key=lambda n: n >= 2 * problem.keys), (2, 3)):
        schedule = Schedule(kind="squads", workgroup=count * WARPGROUP, tile=(count * ROWS, span), stages=stages)
        fits = warpgroups.shared_bytes(problem, schedule) <= capabilities.squad_memory
        if fits and span + problem.width <= 320 and schedule.workgroup <= capabilities.max_workgroup:
            yield schedule


def _on_matrix_units(problem: AttentionProblem, capabilities: Capabilities, shape: FragmentShape) -> Iterator[Schedule]:
    found = []
    for bands, subgroups, span in itertools.product((2, 1), (8, 4, 2, 1), (4, 2, 8)):
        height, workgroup = bands * shape.m, subgroups * capabilities.subgroup_size
        tile = (subgroups * height, span * shape.n)
        held = height * (problem.depth // 2 + problem.width + tile[1]) // capabilities.subgroup_size
        fetched = tile[1] * (problem.depth + problem.width) // (2 * workgroup)
        fits = 16 * fragments.shared_chunks(problem, tile, shape) <= capabilities.workgroup_memory
        if fits and held + fetched <= 1.5 * _registers(capabilities) and workgroup <= capabilities.max_workgroup:
            # Tall tiles load each key less often, but must leave none of the device idle, nor themselves half empty.
            waves = problem.matrices * ceil_div(problem.rows, tile[0]) / capabilities.compute_units
            empty = (tile[0] >= 2 * problem.rows and subgroups > 1) + (tile[1] >= 2 * problem.keys)
            plenty = waves >= 4 and problem.keys > 16 * shape.n
            wide = problem.depth + problem.width > _registers(capabilities)
            # Short spans leave registers for more workgroups, where there are more.
            best_span = 4 if bands > 1 or wide or waves < 2 else 2
            rank = empty, subgroups != (8 if wide and plenty else 4), (bands > 1) != plenty, span != best_span
            found.append((rank, Schedule(kind="fragments", workgroup=workgroup, block=(height,), tile=tile)))
    yield from (schedule for _, schedule in sorted(found, key=lambda pair: pair[0]))


def _pressure(body: Body, schedule: Schedule, capabilities: Capabilities) -> float:
    problem = AttentionProblem(body)
    columns = problem.depth + problem.width
    if schedule.kind == "streamed":
        team, together = schedule.block
        return ceil_div(columns, team) * (schedule.lanes + together / 2)
    rows, span = schedule.tile if len(schedule.tile) == 2 else (1, 1)
    return (rows * (columns + span) + span * columns / 2) / schedule.workgroup


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Attention),
    schedules,
    {"streamed": flash.write, "fragments": fragments.write, "squads": warpgroups.write, "buffered": buffered.write},
    pressure=_pressure,
)
