"""A step on matrix units, for float16 weights. A workgroup has 16 rows of a few units, and a subgroup part of the sum.

Matrix units take the states as float16. So each row of a slice is first scaled by the power of two that brings its
largest value just below 2^15 (block floating point). No state can then leave float16's range, and none needs a check.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import pack
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT16
from tileweld.fusion.body import Body, Parameter
from tileweld.fusion.reach import behind
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels.recurrence.problem import Kernel, root_of
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power

_CHUNK, _PER_CHUNK = ir.Type("u32", 4), 8
#: A subgroup's panel of workgroup memory has so many lines of states, and then as many of weights.
_LINES = 16
#: A line's chunks and elements. Its pitch is odd, to spread over the banks.
_CHUNKS, _DEPTH, _PITCH = 8, 64, 9
_PANEL = 2 * _LINES * _PITCH
#: A unit has four lines of weights, so that its gates' sums are one chunk.
_GATES = 4
_UNITS = _LINES // _GATES
#: The most panels of states that a subgroup holds in registers.
_MOST_PANELS = 4
_LEAST_ROWS, _LEAST_DEPTH = 8, 128


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    """The tile is a workgroup's rows and units."""
    root, op = root_of(body)
    weights, shape = root.inputs[op.phases[0].weights], fragment_shape(FLOAT16, capabilities)
    (sides, gates, units, depth), source, rows = weights.shape, behind(weights).op, typical(root.shape[2])
    if shape is None or _LINES % shape.m or _LINES % shape.n or _DEPTH % shape.k:
        return
    if capabilities.subgroup_size % _CHUNKS or not isinstance(source, Parameter):
        return
    if body.read_types[source.index] != FLOAT16 or len(op.phases) > 1 or gates not in (3, 4):
        return
    if rows < _LEAST_ROWS or depth < _LEAST_DEPTH or depth % _PER_CHUNK:
        return
    room = capabilities.workgroup_memory // (16 * _PANEL + 4 * _LINES)
    most = min(8, room, capabilities.max_workgroup // capabilities.subgroup_size, ceil_power(ceil_div(depth, _DEPTH)))
    # The widest tile that still gives most compute units a workgroup, since each workgroup reads all of its rows.
    columns = sides * ceil_div(rows, _LINES) * units
    widths = sorted((16, 8, 4), key=lambda width: max(0, 3 * capabilities.compute_units // 4 - columns // width))
    for slices in (count for count in (8, 4, 2) if depth <= count * _MOST_PANELS * _DEPTH and count <= most):
        for width in widths:
            workgroup = slices * capabilities.subgroup_size
            yield Schedule(kind="fragments", workgroup=workgroup, tile=(_LINES, width), slices=slices)


class _Slice:
    """One subgroup's share of a step. Eight neighbouring invocations load a line of a panel."""

    def __init__(self, kernel: Kernel, schedule: Schedule, shape: FragmentShape, corner: Sequence[Index]) -> None:
        self.kernel, self.shape, (self.side, self.top, self.left) = kernel, shape, corner
        self.k, (self.phase,), self.blocks = kernel.k, kernel.op.phases, schedule.tile[1] // _UNITS
        k, self.slices, together = self.k, schedule.slices, kernel.k.subgroup_size // _CHUNKS
        self.memory = k.workgroup_memory("panels", _CHUNK, self.slices * _PANEL)
        self.scales = k.workgroup_memory("scales", ir.F32, self.slices * _LINES)
        self.number, line, self.chunk = unravel(k.local_id, (self.slices, together, _CHUNKS))
        self.lines = [line + at for at in range(0, _LINES, together)]
        self.gates, self.units, depth = kernel.shape_of(self.phase)
        panels, count = ceil_div(depth, self.slices * _DEPTH), depth // _PER_CHUNK
        chunks = [(self.number + at * self.slices) * _CHUNKS + self.chunk for at in range(panels)]
        #: For each panel: where this invocation's chunk starts, and whether that is within the depth.
        self.depths = [(k.clamp(at, count) * _PER_CHUNK, k.inside(at, count)) for at in chunks]

    def weights(self, panel: int) -> list[list[Expr]]:
        """The chunks of each block of units."""
        return [self._block(panel, block) for block in range(self.blocks)]

    def _block(self, panel: int, block: int) -> list[Expr]:
        k, (depth, is_inside), chunks = self.k, self.depths[panel], []
        for line in self.lines:
            gate, unit = k.clamp(line % _GATES, self.gates), self.left + block * _UNITS + line // _GATES
            place = (self.side, gate, k.clamp(unit, self.units), depth + Index.lane(_PER_CHUNK))
            values = self.kernel.operand(self.phase.weights, place, _PER_CHUNK).widen(_PER_CHUNK)
            chunks.append(k.select(is_inside, pack(k, values, FLOAT16), 0))
        return chunks

    def states(self, step: Index) -> list[tuple[Expr, ...]]:
        """Each panel's chunks, scaled. It stores what undoes each row's scale."""
        k, kernel = self.k, self.kernel

        def load(line: Index, depth: Index, is_inside: Expr) -> Expr:
            row, units = k.clamp(self.top + line, kernel.rows), depth + Index.lane(_PER_CHUNK)
            values = kernel.state(self.phase, self.phase.source, step, self.side, row, units, _PER_CHUNK)
            return k.select(is_inside, values, 0.0)

        def peak(vectors: Sequence[Expr]) -> Expr:
            sizes = functools.reduce(k.maximum, (each.bitcast("i32") & 0x7FFFFFFF for each in vectors))
            return functools.reduce(k.maximum, sizes.split())

        rows = [[load(line, *depth) for depth in self.depths] for line in self.lines]
        exponents = [k.maximum(each >> 23, 15) for each in k.all_reduce("max", [*map(peak, rows)], _CHUNKS)]
        with k.when(k.inside(self.chunk, 1)):
            for line, exponent in zip(self.lines, exponents, strict=True):
                k.write(self.scales, self.number * _LINES + line, (exponent - 14 << 23).bitcast("f32"))
        scales = [(2 * 127 + 14 - exponent << 23).bitcast("f32") for exponent in exponents]
        scaled = ([pack(k, each * scale, FLOAT16) for each in row] for row, scale in zip(rows, scales, strict=True))
        return [*zip(*scaled, strict=True)]

    def _deposit(self, first: int, chunks: Sequence[Expr]) -> None:
        for line, chunk in zip(self.lines, chunks, strict=True):
            self.k.write(self.memory, self.number * _PANEL + (line + first) * _PITCH + self.chunk, chunk)

    def _fragment(self, type_: ir.Fragment, line: int, depth: Index) -> Expr:
        k = self.k
        place, result = k.value(self.number * _PANEL + line * _PITCH + depth // _PER_CHUNK), k.new_value(type_)
        k.emit(ir.FragmentLoad(result, self.memory, place.operand, _PITCH))
        return Expr(k, result)

    def multiply(self, panels: Sequence[Sequence[Expr]], weights: list[list[Expr]]) -> None:
        """Takes all panels of states, and the first one's weights. Leaves its sums in its workgroup memory."""
        k, shape = self.k, self.shape
        lhs, rhs, total = (ir.Fragment(shape, role) for role in ("lhs", "rhs", "accumulator"))
        down, across = range(0, _LINES, shape.m), range(0, _LINES, shape.n)

        def mma(a: Expr, b: Expr, before: Expr) -> Expr:
            return Expr(k, k.let("mma", total, a.operand, b.operand, before.operand))

        totals = [Accumulator(k, len(down), len(across), Expr(k, ir.Const(total, 0))) for _ in weights]
        for panel, states in enumerate(panels):
            current = weights
            if panel + 1 < len(panels):
                weights = self.weights(panel + 1)
            self._deposit(0, states)
            for block, chunks in enumerate(current):
                self._deposit(_LINES, chunks)
                k.barrier()
                with k.loop(_DEPTH // shape.k, unroll=shape.m == _LINES) as at:
                    a = [self._fragment(lhs, line, at * shape.k) for line in down]
                    b = [self._fragment(rhs, _LINES + line, at * shape.k) for line in across]
                    totals[block].set(add_outer_product(totals[block].get(), a, b, mma))
                k.barrier()
        for block, tile in enumerate(totals):
            for row, fragments in zip(down, tile.get(), strict=True):
                for column, fragment in zip(across, fragments, strict=True):
                    place = k.value(self._sums(self.number, Index(row), Index(block * _UNITS + column // _GATES)))
                    k.emit(ir.FragmentStore(self.memory, place.operand, self._pitch, fragment.operand))
        k.barrier()

    @property
    def _pitch(self) -> int:
        return self.blocks * _UNITS + 1

    def _sums(self, number: Index, row: Index, unit: Index) -> Index:
        return number * _PANEL + row * self._pitch + unit

    def sums(self, row: Index, unit: Index) -> list[Expr]:
        """Each gate's, over all slices."""
        k, total = self.k, self.k.constant(0, "f32", _GATES)
        for number in range(self.slices):
            part = k.read(self.memory, _CHUNK, self._sums(Index(number), row, unit)).bitcast("f32")
            total = k.fma(part, k.read(self.scales, ir.F32, row + number * _LINES), total)
        return total.split()[: self.gates]


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    (root, op), (height, width), shape = root_of(body), schedule.tile, fragment_shape(FLOAT16, capabilities)
    assert shape is not None
    (phase,), grid = op.phases, (root.shape[1], ceil_div(root.shape[2], height), ceil_div(max(op.widths), width))
    k = Writer(name, math.prod(grid), schedule.workgroup, capabilities.subgroup_size)
    kernel, (side, down, across) = Kernel(k, body, 1), unravel(k.group_id, grid)
    own = _Slice(kernel, schedule, shape, (side, down * height, across * width))
    # The first launch multiplies too, and drops the sums. A branch round that would hold up every launch's loads.
    number = k.read(kernel.launch, ir.I32, Index())
    if not is_fixed(op.steps):
        k.only_if(number <= k.size(op.steps))
    step = k.index(k.maximum(number - 1, 0), 0, op.steps - 1)

    results = []
    for first in range(0, height * width, schedule.workgroup):
        at = k.local_id + first
        line, column = unravel(k.clamp(at, height * width), (height, width))
        row, unit = own.top + line, own.left + column
        is_owner = k.inside(at, height * width) & k.inside(row, kernel.rows) & k.inside(unit, own.units)
        place = (step, side, k.clamp(row, kernel.rows), k.clamp(unit, own.units))
        results.append((is_owner, line, column, place))
    # The weights don't wait for the launch's number, so their loads start first.
    weights = own.weights(0)
    leaves = [kernel.leaves(phase, *place) for *_, place in results]
    own.multiply(own.states(step), weights)
    for (is_owner, line, column, place), known in zip(results, leaves, strict=True):
        with k.when(is_owner):
            with k.when(number > 0):
                kernel.finish(phase, place, known, own.sums(line, column))
            with k.otherwise():
                kernel.start(phase, *place[1:])
    return k.finish()
