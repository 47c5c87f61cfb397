"""Elementwise work and views: each invocation takes one vector of positions, or on a CPU a run of them."""

from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Concat, Gather, Pad, Slice
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels import transpose
from tileweld.kernels.evaluate import Point, Tensors
from tileweld.kernels.family import Family, no_sums
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power, floor_power
from tileweld.kernels.vectors import preferred_lanes, preferred_workgroup, workgroup_choices


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    yield from transpose.schedules(body, capabilities)
    size = body.members[0].size
    widest = min(preferred_lanes(body, capabilities), floor_power(size))
    # A vector that straddles rows costs a division and a load for each lane of whatever is broadcast or viewed.
    awkward = any(
        step.size not in (1, size) or isinstance(step.op, Concat | Gather | Pad | Slice) for step in body.steps
    )
    row = next((extent for extent in reversed(body.members[-1].shape) if extent != 1), 1)
    lanes = min(widest, max(4, dividing_power(row, widest))) if awkward else widest
    vectors = typical(size) // lanes
    workgroup = preferred_workgroup(vectors, capabilities)
    run = min(256, floor_power(vectors // (8 * capabilities.compute_units))) if workgroup == 1 else 1
    yield Schedule(kind="map", workgroup=workgroup, lanes=lanes, block=(run,))
    for width in dict.fromkeys((lanes, min(16, 2 * lanes), max(4, lanes // 2))):
        for workgroup in workgroup_choices(capabilities):
            yield Schedule(kind="map", workgroup=workgroup, lanes=width, block=(run,))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    shape, lanes, (run,) = body.members[0].shape, schedule.lanes, schedule.block
    size, per_group = body.members[0].size, schedule.workgroup * run
    vectors, tail = divmod(size, lanes)
    groups = max(1, ceil_div(vectors, per_group)) if is_fixed(size) else ceil_div(size, per_group * lanes)
    k = Writer(name, groups, schedule.workgroup)
    tensors = Tensors(k, body)
    invocation = k.group_id * k.workgroup + k.local_id

    if vectors:
        with k.loop(run) as step:
            number = invocation * run + step
            with k.when(k.inside(number, vectors)):
                position = k.assume(number, vectors) * lanes + Index.lane(lanes)
                Point(tensors, Place(shape, position), lanes).finish().store()
    if tail:
        with k.when(k.inside(invocation, 1)), k.loop(tail) as step:
            position = (
                step + vectors * lanes if is_fixed(size) else k.index(k.value(step + vectors * lanes), 0, size - 1)
            )
            Point(tensors, Place(shape, position), 1).finish().store()
    return k.finish()


FAMILY = Family(lambda root: root is None, schedules, {"map": write, "transpose": transpose.write}, order=no_sums)
