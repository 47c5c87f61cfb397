"""A CPU's step: an invocation has a block of rows, and a vector of units.

Where a step is too short to share among cores, `serial` takes each block of rows through all steps in one launch.
"""

import functools
import math
from collections.abc import Iterator

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.graph.primitives.recurrence import Phase
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels.recurrence.problem import Kernel, root_of
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power
from tileweld.kernels.vectors import preferred_workgroup

#: Multiply-adds that take a CPU about as long as a launch does.
_LAUNCH_WORK = 2**20


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    root, op = root_of(body)
    _, sides, rows, _ = root.shape
    lanes = math.gcd(max(4, capabilities.vector_width), *op.widths)
    height = min(4, ceil_power(rows)) if is_fixed(rows) else 2
    blocks = sides * ceil_div(typical(rows), height)
    workgroup = preferred_workgroup(blocks * ceil_div(max(op.widths), lanes), capabilities)
    direct = Schedule(kind="direct", workgroup=workgroup, lanes=lanes, block=(height,))
    if capabilities.kind == "gpu" or capabilities.lockstep > 1 or capabilities.max_iterations:
        yield direct
        return
    serial = Schedule(kind="serial", workgroup=1, lanes=lanes, block=(height,))
    weights = sum(root.inputs[phase.weights].size for phase in op.phases) // sides
    yield serial if height * weights <= _LAUNCH_WORK else direct


class _Block:
    """Some rows, and the vector of units with this number."""

    def __init__(self, kernel: Kernel, side: Index, top: Index, height: int, number: Index) -> None:
        self.kernel, self.side, self.number = kernel, side, number
        self.rows = [top + at for at in range(height)]

    def _units(self, phase: Phase) -> Iterator[Index]:
        k, lanes, units = self.kernel.k, self.kernel.lanes, self.kernel.shape_of(phase)[1]
        with k.when(k.inside(self.number, units // lanes)):
            yield k.assume(self.number, units // lanes) * lanes + Index.lane(lanes)

    def _live_rows(self) -> Iterator[tuple[int, Index]]:
        k, rows = self.kernel.k, self.kernel.rows
        for at, row in enumerate(self.rows):
            with k.when(k.inside(row, rows)):
                yield at, k.assume(row, rows)

    def start(self, phase: Phase) -> None:
        for unit in self._units(phase):
            for _, row in self._live_rows():
                self.kernel.start(phase, self.side, row, unit)

    def advance(self, phase: Phase, step: Index) -> None:
        kernel, k, side, lanes = self.kernel, self.kernel.k, self.side, self.kernel.lanes
        gates, _, depth = kernel.shape_of(phase)
        rows = [k.clamp(row, kernel.rows) for row in self.rows]
        for unit in self._units(phase):
            totals = Accumulator(k, len(rows), gates, k.constant(0, "f32", lanes))
            with k.loop(depth) as at:
                states = [kernel.state(phase, phase.source, step, side, row, at, 1) for row in rows]
                weights = [kernel.operand(phase.weights, (side, Index(g), unit, at), lanes) for g in range(gates)]
                totals.set(add_outer_product(totals.get(), states, weights, k.fma))
            sums = totals.get()
            for number, row in self._live_rows():
                place = (step, side, row, unit)
                kernel.finish(phase, place, kernel.leaves(phase, *place), sums[number])


def _blocks(body: Body, schedule: Schedule) -> tuple[int, int, int]:
    """Sides, vectors of units, and blocks of rows."""
    root, op = root_of(body)
    return root.shape[1], ceil_div(max(op.widths), schedule.lanes), ceil_div(root.shape[2], schedule.block[0])


def write_direct(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    (sides, vectors, blocks), (height,) = _blocks(body, schedule), schedule.block
    count = sides * vectors * blocks
    k = Writer(name, ceil_div(count, schedule.workgroup), schedule.workgroup)
    kernel, number = Kernel(k, body, schedule.lanes), k.group_id * k.workgroup + k.local_id
    k.only_if(k.inside(number, count))
    if capabilities.lockstep > 1:  # Invocations that run in step then load the same states.
        side, down, across = unravel(k.assume(number, count), (sides, blocks, vectors))
    else:  # A core then finds its weights in the cache.
        side, across, down = unravel(k.assume(number, count), (sides, vectors, blocks))
    block = _Block(kernel, side, down * height, height, across)
    kernel.launched(block.start, block.advance)
    return k.finish()


def write_serial(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    (sides, vectors, blocks), (height,) = _blocks(body, schedule), schedule.block
    k = Writer(name, sides * blocks)
    kernel = Kernel(k, body, schedule.lanes)
    down, side = unravel(k.group_id, (blocks, sides))
    block = functools.partial(_Block, kernel, side, down * height, height)
    for phase in kernel.op.phases:
        with k.loop(vectors) as across:
            block(across).start(phase)
    with k.loop(kernel.op.steps) as step:
        for phase in kernel.op.phases:
            with k.loop(vectors) as across:
                block(across).advance(phase, step)
    return k.finish()
