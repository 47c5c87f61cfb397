"""Running sums and the like: each invocation walks one short line, or a vector of neighbouring ones."""

from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.sampler import register_type
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Scan
from tileweld.kernels.casts import wrap
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power
from tileweld.kernels.vectors import preferred_lanes, preferred_workgroup


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    assert body.root is not None
    outer, _, inner = body.root.shape
    lanes = dividing_power(inner, preferred_lanes(body, capabilities))
    yield Schedule(kind="scan", workgroup=preferred_workgroup(outer * inner // lanes, capabilities), lanes=lanes)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    root, lanes = body.root, schedule.lanes
    assert root is not None and isinstance(root.op, Scan)
    (outer, length, inner), kind = root.shape, root.op.kind
    count = outer * inner // lanes
    k = Writer(name, ceil_div(count, schedule.workgroup), schedule.workgroup)
    tensors = Tensors(k, body)
    operands, number = Evaluator(tensors, lanes), k.group_id * k.workgroup + k.local_id
    with k.when(k.inside(number, count)):
        line, column = unravel(k.assume(number, count), (outer, inner // lanes))
        total = k.variable(k.constant(0, register_type(root.dtype), lanes), "total")
        with k.loop(length) as step:
            place = Place(root.shape, (line, step, column * lanes + Index.lane(lanes)))
            value, before, starts = operands.at(root.inputs[0], place), total.get(), k.inside(step, 1)
            if root.op.segmented:
                starts |= operands.at(root.inputs[1], place.within(root.inputs[1]))
            running = before * value if kind == "product" else k.combine(kind.replace("sum", "add"), before, value)
            total.set(k.select(starts, value, wrap(running, root.dtype)))
            Point(tensors, place, lanes).finish(total.get()).store()
    return k.finish()


FAMILY = Family(lambda root: root is not None and isinstance(root.op, Scan), schedules, {"scan": write})
