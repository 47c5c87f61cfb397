"""Pooling and depthwise convolution. An invocation computes a patch of pixels for one vector of channels, and loads
each input pixel that their windows share once."""

import itertools
import math
from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.sampler import bound, register_type
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import extremes
from tileweld.fusion.body import Body, BodyStep, Parameter
from tileweld.graph.primitives import Conv2d, Pool
from tileweld.graph.sizes import typical
from tileweld.kernels.casts import wrap
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.family import Family, no_sums
from tileweld.kernels.layout import Blocked
from tileweld.kernels.operand import sample
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power
from tileweld.kernels.vectors import preferred_lanes, preferred_workgroup, workgroup_choices

#: Larger windows are loops, not straight-line code.
_UNROLLED_TAPS = 25


def _is_window(root: BodyStep | None) -> bool:
    if root is None:
        return False
    op = root.op
    depthwise = isinstance(op, Conv2d) and op.groups > 1 and root.inputs[1].shape[3] == 1 and op.method != "gemm"
    return depthwise or isinstance(op, Pool)


def weights_layout(body: Body, root: BodyStep, capabilities: Capabilities) -> Blocked | None:
    """Constant depthwise weights lie tap by tap, with the channels side by side."""
    if not isinstance(root.op, Conv2d) or not isinstance(read := root.inputs[1].op, Parameter) or not read.constant:
        return None
    channels, height, width, _ = root.inputs[1].shape
    return Blocked(body.read_types[read.index], channels, height * width, (channels, 1))


def _window(root: BodyStep) -> tuple[int, ...]:
    return root.op.window if isinstance(root.op, Pool) else root.inputs[1].shape[1:3]


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    root = body.root
    assert root is not None and isinstance(root.op, Conv2d | Pool)
    images, height, width, channels = map(typical, root.shape)
    widest = dividing_power(
        root.shape[3], min(preferred_lanes(body, capabilities), 16 if capabilities.kind == "cpu" else 8)
    )
    window, gpu = _window(root), capabilities.kind == "gpu"
    overlaps = [
        size > step and gap == 1 for size, step, gap in zip(window, root.op.stride, root.op.dilation, strict=True)
    ]

    # A large window is written as a loop over its rows. Narrower patches are then worth trying too.
    looped = gpu and math.prod(window) > _UNROLLED_TAPS
    widths = {max(1, widest >> halvings) for halvings in range(3 if looped else 2)}
    most = 64 if capabilities.registers >= 64 else capabilities.registers // 4
    lengths, candidates = (1, 2, 3, 4, *((7, 8, 14) if looped else ())), []
    for lanes, rows, columns in itertools.product(widths, (1, 2, 4), lengths):
        outputs = rows * columns * lanes
        if (rows > 1 and not overlaps[0]) or (columns > 1 and not overlaps[1]) or rows > height or columns > width:
            continue
        taps = window[1] if looped and rows == 1 else math.prod(window)
        if rows * columns > 1 and (outputs > most or rows * columns * (taps + len(body.members)) > 160):
            continue
        count = images * ceil_div(height, rows) * ceil_div(width, columns) * channels // lanes
        pixels = math.prod(
            (n - 1) * step + size for n, step, size in zip((rows, columns), root.op.stride, window, strict=True)
        )
        work = pixels * (8 + lanes * 1.5) + math.prod(window) * (outputs + lanes + 2) + outputs * 4 + 40
        # Below this many invocations the device waits on memory, whatever each has to do.
        floor = capabilities.compute_units * 512 if gpu else 0
        cost = max(count, floor) * work * (1 + outputs / 128) * (1 if gpu else widest / lanes)
        candidates.append((cost, lanes, (rows, columns), count))
    candidates.sort()
    for _, lanes, block, count in candidates:
        yield Schedule(
            kind="window", workgroup=min(128, preferred_workgroup(count, capabilities)), lanes=lanes, block=block
        )
    for (_, lanes, block, _), workgroup in itertools.product(candidates[:4], workgroup_choices(capabilities)[:3]):
        yield Schedule(kind="window", workgroup=workgroup, lanes=lanes, block=block)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    root, lanes, (rows, columns) = body.root, schedule.lanes, schedule.block
    assert root is not None and isinstance(root.op, Conv2d | Pool)
    op, image, window, layout = root.op, root.inputs[0], _window(root), weights_layout(body, root, capabilities)
    images, height, width, channels = root.shape
    grid = (images, ceil_div(height, rows), ceil_div(width, columns), channels // lanes)
    k = Writer(name, ceil_div(math.prod(grid), schedule.workgroup), schedule.workgroup)
    tensors = Tensors(k, body)
    takes_max = isinstance(op, Pool) and op.kind == "max"
    identity = extremes(image.dtype)[0] if takes_max else 0
    fill = op.fill if isinstance(op, Conv2d) else identity

    number = k.group_id * k.workgroup + k.local_id
    with k.when(k.inside(number, math.prod(grid))):
        batch, patch_y, patch_x, vector_number = unravel(k.assume(number, math.prod(grid)), grid)
        channel = vector_number * lanes + Index.lane(lanes)
        source = channel // (channels // image.shape[3])
        patch = list(itertools.product(range(rows), range(columns)))

        def pixel(y: Index, x: Index) -> Expr:
            key = ("pixel", y, x)
            if key not in k.known:
                value = sample(tensors, image, (batch, y, x, source), lanes, fill, k.constant(True, "bool"))
                k.known[key] = value
            return k.known[key]

        def weight(i: Index, j: Index) -> Expr:
            weights = root.inputs[1]
            if layout and isinstance(weights.op, Parameter):
                return tensors.reads[weights.op.index].load((i * window[1] + j) * channels + channel, lanes)
            return Evaluator(tensors, lanes).at(weights, Place(weights.shape, (channel, i, j, Index())))

        def add_tap(totals: list[Expr], i: Index, j: Index) -> list[Expr]:
            top = patch_y * rows * op.stride[0] + i * op.dilation[0] - op.padding[0]
            left = patch_x * columns * op.stride[1] + j * op.dilation[1] - op.padding[1]
            pixels = [pixel(top + y * op.stride[0], left + x * op.stride[1]) for y, x in patch]
            if isinstance(op, Conv2d):
                factor = weight(i, j)
                return [k.fma(value, factor, total) for value, total in zip(pixels, totals, strict=True)]
            return [k.combine("max" if takes_max else "add", *pair) for pair in zip(totals, pixels, strict=True)]

        accumulator = Accumulator(k, 1, len(patch), k.constant(identity, register_type(root.dtype), lanes))
        unrolled = window if math.prod(window) <= _UNROLLED_TAPS else (1, window[1] if window[1] <= 16 else 1)
        with k.loop(window[0] // unrolled[0]) as outer_i, k.loop(window[1] // unrolled[1]) as outer_j:
            (totals,) = accumulator.get()
            for i, j in itertools.product(*map(range, unrolled)):
                totals = add_tap(totals, outer_i + i, outer_j + j)
            accumulator.set([totals])

        points = []
        for (y, x), total in zip(patch, accumulator.get()[0], strict=True):
            at, inside = bound(k, (patch_y * rows + y, patch_x * columns + x), (height, width), "constant")
            point = Point(tensors, Place(root.shape, (batch, *at, channel)), lanes)
            points.append((point.finish(wrap(total, root.dtype)), inside))
        for point, inside in points:
            with k.when(inside):
                point.store()
    return k.finish()


FAMILY = Family(_is_window, schedules, {"window": write}, weights_layout, order=no_sums)
