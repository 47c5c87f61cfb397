"""Elementwise work whose largest operand runs along another axis than the result.

Each invocation transposes a block in registers, so that its loads and its stores are both whole vectors. Neighbouring
invocations cover whole memory sectors on both sides, which makes workgroup memory needless.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Atom, Index, unravel
from tileweld.blueprint.ir import I32, Blueprint, Value
from tileweld.blueprint.sampler import bound
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, Parameter
from tileweld.graph.sizes import typical
from tileweld.kernels.evaluate import Point, Tensors
from tileweld.kernels.place import Place, loads
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power, dividing_power, powers
from tileweld.kernels.vectors import preferred_workgroup


class _Permutation(NamedTuple):
    """The positions as `outer` matrices, whose columns are contiguous in an operand of `itemsize`."""

    outer: int
    rows: int
    columns: int
    itemsize: int


def _find_permutation(body: Body) -> _Permutation | None:
    for member in body.members:
        shape = member.shape
        axes = [Atom("value", 0, extent - 1, value=Value(axis, I32)) for axis, extent in enumerate(shape)]
        for step, position in loads(member, Place(shape, [Index.of(atom) for atom in axes])):
            factors = dict(position.terms)
            strides = [factors.get(atom, 0) for atom in axes]
            if not isinstance(step.op, Parameter) or 4 * typical(step.size) <= typical(member.size) or 1 not in strides:
                continue
            first = last = strides.index(1)
            while first and strides[first - 1] == strides[first] * shape[first]:
                first -= 1
            if (columns := math.prod(shape[last + 1 :])) != 1:
                rows = math.prod(shape[first : last + 1])
                return _Permutation(math.prod(shape[:first]), rows, columns, body.read_types[step.op.index].itemsize)
    return None


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    permutation = _find_permutation(body)
    if permutation is None:
        return
    # The members' code is repeated for each element of the block.
    room = max(16, 512 // len(body.steps)) if capabilities.kind == "gpu" else 16
    lanes = dividing_power(permutation.columns, min(16 // max(dtype.itemsize for dtype in body.write_types), room // 4))
    tallest = dividing_power(permutation.rows, min(16 // permutation.itemsize, room // lanes))
    for height in dict.fromkeys((tallest, max(1, tallest // 2))):
        workgroup = preferred_workgroup(body.members[0].size // (height * lanes), capabilities)
        widest = min(workgroup, ceil_power(permutation.columns // lanes))
        narrowest = min(widest, max(1, workgroup // ceil_power(permutation.rows // height)))
        for across in sorted(powers(narrowest, widest), key=lambda count: abs(math.log2(count * lanes / 48))):
            tile = (workgroup // across * height, across * lanes)
            yield Schedule(kind="transpose", workgroup=workgroup, lanes=lanes, block=(height,), tile=tile)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    permutation, lanes, (height,) = _find_permutation(body), schedule.lanes, schedule.block
    assert permutation is not None
    down, across = schedule.tile[0] // height, schedule.tile[1] // lanes
    grid = (
        permutation.outer,
        ceil_div(permutation.rows, schedule.tile[0]),
        ceil_div(permutation.columns, schedule.tile[1]),
    )
    k = Writer(name, math.prod(grid), schedule.workgroup)
    tensors = Tensors(k, body)

    matrix, tile_row, tile_column = unravel(k.group_id, grid)
    block = (tile_row * down + k.local_id // across, tile_column * across + k.local_id % across)
    (row, column), inside = bound(k, block, (permutation.rows // height, permutation.columns // lanes), "skip")
    first = (matrix * permutation.rows + row * height) * permutation.columns + column * lanes
    with k.when(inside):
        corner = first + Index.lane(lanes)
        places = [Place(body.members[0].shape, corner + line * permutation.columns) for line in range(height)]
        for point in [Point(tensors, place, lanes, block=height).finish() for place in places]:
            point.store()
    return k.finish()
