"""A GPU's step on ordinary arithmetic: a team shares the depth of a block of rows and units, in vectors."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, largest_team
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.graph.primitives.recurrence import Phase
from tileweld.graph.sizes import is_fixed
from tileweld.kernels.recurrence.problem import Kernel, root_of
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power

#: Passes through a team's loop that are unrolled, so that all their loads are under way at once.
_UNROLLED = 4


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    """The block is a team's rows and units, and the tile a workgroup's."""
    root, op = root_of(body)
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


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    root, op = root_of(body)
    (height, width), tile, slices, lanes = schedule.block, schedule.tile, schedule.slices, schedule.lanes
    grid = (root.shape[1], ceil_div(root.shape[2], tile[0]), ceil_div(max(op.widths), tile[1]))
    shuffles = slices <= capabilities.subgroup_size and schedule.workgroup % capabilities.subgroup_size == 0
    k = Writer(name, math.prod(grid), schedule.workgroup, capabilities.subgroup_size * shuffles)
    kernel = Kernel(k, body, 1)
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
