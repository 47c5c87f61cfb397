"""Recurrences. One kernel has a phase's products and its gates, and keeps the states' history in its result.

It is launched once to copy the first states, and then once for each phase of each step. Its last buffer holds the
launch's number. Only `serial` loops over the steps itself.

| kind | for | how |
|---|---|---|
| `teams` | a GPU | a team of invocations shares the depth of a block of rows and units, in vectors |
| `direct` | a CPU | an invocation has a block of rows, and a vector of units |
| `serial` | a CPU, where a step is too short to share | the same, but an invocation takes its rows through all steps |
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, largest_team
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, ravel, unravel
from tileweld.blueprint.sampler import Sampler
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT32
from tileweld.fusion.body import Body, BodyStep
from tileweld.graph.primitives import Recurrence
from tileweld.graph.primitives.recurrence import Leaf, Phase
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels.evaluate import Evaluator, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power
from tileweld.kernels.vectors import preferred_workgroup

#: Multiply-adds that take a CPU about as long as a launch does.
_LAUNCH_WORK = 2**20
#: Passes through a team's loop that are unrolled, so that all their loads are under way at once.
_UNROLLED = 4


def _root(body: Body) -> tuple[BodyStep, Recurrence]:
    assert body.root is not None and isinstance(body.root.op, Recurrence)
    return body.root, body.root.op


def launches(body: Body, schedule: Schedule) -> int:
    _, op = _root(body)
    return 1 if schedule.kind == "serial" else 1 + op.steps * len(op.phases)


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    if capabilities.kind == "gpu" and largest_team(capabilities) > 1:
        yield from _team_schedules(body, capabilities)
    root, op = _root(body)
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


def _team_schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    """The block is a team's rows and units, and the tile a workgroup's."""
    root, op = _root(body)
    _, sides, rows, _ = root.shape
    rows, units = ceil_power(rows) if is_fixed(rows) else min(16, ceil_power(rows)), ceil_power(max(op.widths))
    depths = [root.inputs[phase.weights].shape[3] for phase in op.phases]
    lanes, most = math.gcd(4, *op.widths, *depths), largest_team(capabilities)
    widest = min(capabilities.subgroup_size or 32, most, ceil_power(max(depths) // lanes))
    ranked = []
    for slices, height, width, down, across in itertools.product(
        dict.fromkeys((widest, max(1, widest // 2))), (4, 2, 8, 1), (2, 1, 4), (1, 2, 4), (1, 2, 4, 8)
    ):
        tile, workgroup = (height * down, width * across), slices * down * across
        if tile[0] > rows or tile[1] > units or workgroup > min(most, 512) or height * width > min(16, slices):
            continue
        groups = sides * (rows // tile[0]) * ceil_div(max(op.widths), tile[1])
        waves = ceil_div(groups, capabilities.compute_units)
        # For each element of the depth, the cycles of a compute unit: its instructions, and its reads from the cache.
        issued = down * across * (height * width + (height + width) / 2) * 4 / min(128, waves * workgroup)
        fetched = (4 * tile[0] + 8 * tile[1]) / 64
        schedule = Schedule(
            kind="teams", workgroup=workgroup, lanes=lanes, block=(height, width), tile=tile, slices=slices
        )
        ranked.append(((slices != widest, height * width > 8, waves * (issued + fetched)), schedule))
    return (schedule for _, schedule in sorted(ranked, key=lambda pair: pair[0]))


class _Kernel:
    """What all kinds read and write. A unit is an index, which may span `lanes` of them."""

    def __init__(self, k: Writer, body: Body, lanes: int) -> None:
        self.k, self.lanes, (self.root, self.op) = k, lanes, _root(body)
        self.tensors = Tensors(k, body)
        written = self.tensors.writes[self.root].buffer
        k.buffers[written.slot] = replace(written, access="update")
        self.history = Sampler(k, k.buffers[written.slot], FLOAT32)
        self.launch = k.buffer("launch", "read")
        self.rows = self.root.shape[2]

    def shape_of(self, phase: Phase) -> tuple[int, ...]:
        """Its gates, its units and its depth."""
        return self.root.inputs[phase.weights].shape[1:]

    def launched(self, start: Callable[[Phase], None], advance: Callable[[Phase, Index], None]) -> None:
        """Does the part that this launch's number asks for. A recording may have more launches than a run needs."""
        k, phases = self.k, self.op.phases
        number = k.read(self.launch, ir.I32, Index()) - 1
        with k.when(number < 0):
            for phase in phases:
                start(phase)
        count = self.op.steps * len(phases)
        with k.when((number >= 0) & (number < k.size(count))):
            step, current = unravel(k.index(number, 0, count - 1), (self.op.steps, len(phases)))
            for at, phase in enumerate(phases):
                with k.when(k.inside(current - at, 1)):
                    advance(phase, step)

    def _position(self, time: Index, side: Index, row: Index, state: int, unit: Index) -> Index:
        return ravel((time, side, row, unit + self.op.start_of(state)), self.root.shape)

    def state(self, phase: Phase, state: int, step: Index, side: Index, row: Index, unit: Index, lanes: int) -> Expr:
        """As the phase finds it."""
        earlier = self.op.phases[: self.op.phases.index(phase)]
        is_new = any(state in dict(each.updates) for each in earlier)
        return self.history.load(self._position(step + int(is_new), side, row, state, unit), lanes)

    def operand(self, number: int, coordinates: Sequence[Index], lanes: int) -> Expr:
        step = self.root.inputs[number]
        coordinates = [Index() if extent == 1 else at for at, extent in zip(coordinates, step.shape, strict=True)]
        return Evaluator(self.tensors, lanes).at(step, Place(step.shape, coordinates))

    def start(self, phase: Phase, side: Index, row: Index, unit: Index) -> None:
        for state, _ in phase.updates:
            value = self.operand(state, (side, row, unit), self.lanes).widen(self.lanes)
            self.history.store(self._position(Index(), side, row, state, unit), self.lanes, value)

    def leaves(self, phase: Phase, step: Index, side: Index, row: Index, unit: Index) -> dict[Leaf, Expr]:
        """All but the sums."""
        found = {}
        for term in (term for term in phase.terms if isinstance(term, Leaf)):
            if term.kind == "state":
                found[term] = self.state(phase, term.number, step, side, row, unit, self.lanes)
            elif term.kind == "operand":
                found[term] = self.operand(term.number, (step, side, row, unit), self.lanes)
            elif term.kind == "constant":
                found[term] = self.k.constant(term.number, "f32")
        return found

    def finish(self, phase: Phase, at: Sequence[Index], leaves: dict[Leaf, Expr], sums: Sequence[Expr]) -> None:
        step, side, row, unit = at
        known = leaves | {Leaf("sum", gate): total for gate, total in enumerate(sums)}
        new = phase.evaluate(known.__getitem__, lambda f, *args: f.op.arithmetic(self.k, *args, dtype=f.dtype))
        for state, value in new.items():
            self.history.store(self._position(step + 1, side, row, state, unit), self.lanes, value.widen(self.lanes))


def write_teams(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    root, op = _root(body)
    (height, width), tile, slices, lanes = schedule.block, schedule.tile, schedule.slices, schedule.lanes
    grid = (root.shape[1], ceil_div(root.shape[2], tile[0]), ceil_div(max(op.widths), tile[1]))
    shuffles = slices <= capabilities.subgroup_size and schedule.workgroup % capabilities.subgroup_size == 0
    k = Writer(name, math.prod(grid), schedule.workgroup, capabilities.subgroup_size * shuffles)
    kernel = _Kernel(k, body, 1)
    side, down, across = unravel(k.group_id, grid)
    y, x, member = unravel(k.local_id, (tile[0] // height, tile[1] // width, slices))
    top, left = down * tile[0] + y * height, across * tile[1] + x * width
    # The team's first members each finish one unit of one row.
    own = member % (height * width)
    own_row, own_unit = top + own // width, left + own % width

    def place(phase: Phase) -> tuple[Expr, Index, Index]:
        units = kernel.shape_of(phase)[1]
        is_owner = k.inside(member, height * width) & k.inside(own_row, kernel.rows) & k.inside(own_unit, units)
        return is_owner, k.clamp(own_row, kernel.rows), k.clamp(own_unit, units)

    def start(phase: Phase) -> None:
        is_owner, row, unit = place(phase)
        with k.when(is_owner):
            kernel.start(phase, side, row, unit)

    def advance(phase: Phase, step: Index) -> None:
        (gates, units, depth), (is_owner, row, unit) = kernel.shape_of(phase), place(phase)
        leaves = kernel.leaves(phase, step, side, row, unit)
        rows = [k.clamp(top + at, kernel.rows) for at in range(height)]
        lines = [(Index(gate), k.clamp(left + at, units)) for at in range(width) for gate in range(gates)]
        totals = Accumulator(k, height, len(lines), k.constant(0, "f32"))

        def add(numbers: Sequence[Index]) -> None:
            """The products of these vectors of the depth."""
            depths = [number * lanes + Index.lane(lanes) for number in numbers]
            weights = [[kernel.operand(phase.weights, (side, *line, at), lanes) for line in lines] for at in depths]
            states = [[kernel.state(phase, phase.source, step, side, r, at, lanes) for r in rows] for at in depths]
            sums = totals.get()
            for (a, b), lane in itertools.product(zip(states, weights, strict=True), range(lanes)):
                sums = add_outer_product(sums, [each[lane] for each in a], [each[lane] for each in b], k.fma)
            totals.set(sums)

        passes, rest = divmod(depth // lanes, slices)
        if looped := passes // _UNROLLED * _UNROLLED:
            with k.loop(looped // _UNROLLED) as turn:
                add([(turn * _UNROLLED + at) * slices + member for at in range(_UNROLLED)])
        add([member + at * slices for at in range(looped, passes)])
        if rest:
            with k.when(k.inside(member, rest)):
                add([k.assume(member, rest) + passes * slices])
        parts = [line[at * gates : (at + 1) * gates] for line in totals.get() for at in range(width)]
        sums = _reduce_scatter(k, parts, member, slices)
        with k.when(is_owner):
            kernel.finish(phase, (step, side, row, unit), leaves, sums)

    kernel.launched(start, advance)
    return k.finish()


def _reduce_scatter(k: Writer, parts: list[list[Expr]], member: Index, slices: int) -> list[Expr]:
    """Sums each part over a team. A member gets the one whose number is its own, modulo their count.

    In each round, two members divide their parts between them, so the work halves.
    """
    stride = 1
    while len(parts) > 1:
        is_odd, pairs, parts = (k.value(member) & stride) > 0, zip(parts[::2], parts[1::2], strict=True), []
        for even, odd in pairs:
            if k.subgroup_size:
                sent = [k.select(is_odd, a, b).operand for a, b in zip(even, odd, strict=True)]
                got = [Expr(k, k.let("shuffle_xor", ir.F32, each, ir.Const(ir.I32, stride))) for each in sent]
                parts.append([k.select(is_odd, b, a) + other for a, b, other in zip(even, odd, got, strict=True)])
            else:
                both = k.all_reduce("add", even + odd, 2, stride)
                parts.append([k.select(is_odd, b, a) for a, b in zip(both, both[len(even) :], strict=False)])
        stride *= 2
    return k.all_reduce("add", parts[0], slices // stride, stride)


class _Block:
    """Some rows, and the vector of units with this number."""

    def __init__(self, kernel: _Kernel, side: Index, top: Index, height: int, number: Index) -> None:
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
    root, op = _root(body)
    return root.shape[1], ceil_div(max(op.widths), schedule.lanes), ceil_div(root.shape[2], schedule.block[0])


def write_direct(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    (sides, vectors, blocks), (height,) = _blocks(body, schedule), schedule.block
    count = sides * vectors * blocks
    k = Writer(name, ceil_div(count, schedule.workgroup), schedule.workgroup)
    kernel, number = _Kernel(k, body, schedule.lanes), k.group_id * k.workgroup + k.local_id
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
    kernel = _Kernel(k, body, schedule.lanes)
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


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Recurrence),
    schedules,
    {"teams": write_teams, "direct": write_direct, "serial": write_serial},
    order=lambda body, schedule, capabilities: (schedule.kind, schedule.slices, schedule.lanes),
    tiered=True,
    launches=launches,
)
