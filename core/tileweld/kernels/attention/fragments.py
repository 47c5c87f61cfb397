"""Attention on matrix units. A subgroup keeps `block[0]` queries and their sums in fragments.

The scores stay in registers from the first product to the second, which takes knowing where a fragment's elements lie.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import pack
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, Step
from tileweld.graph.dtypes import FLOAT16
from tileweld.kernels.attention.problem import Problem, Row, Tile
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.operand import guarded
from tileweld.kernels.place import locate
from tileweld.kernels.schedule import Schedule, ceil_div

_CHUNK = ir.Type("u32", 4)
_PER_CHUNK = 8


def _chunks(size: int, shape: FragmentShape) -> int:
    return ceil_div(size, shape.k) * shape.k // _PER_CHUNK


def shared_chunks(problem: Problem, tile: tuple[int, ...], shape: FragmentShape) -> int:
    """It holds the queries first, and then a tile of keys and one of values. Odd pitches spread over the banks."""
    deep, wide = (_chunks(size, shape) | 1 for size in (problem.depth, problem.width))
    return max(tile[0] * deep, tile[1] * (deep + wide))


class _Kernel:
    def __init__(self, body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> None:
        shape, layout = fragment_shape(FLOAT16, capabilities), capabilities.fragment_layout
        assert shape is not None and layout is not None
        self.problem = problem = Problem(body)
        self.shape, self.layout, (rows, self.span), (height,) = shape, layout, schedule.tile, schedule.block
        grid = (ceil_div(problem.rows, rows), problem.matrices)
        self.k = k = Writer(name, math.prod(grid), schedule.workgroup, capabilities.subgroup_size)
        if problem.op.ahead is None:
            matrix, number = unravel(k.group_id, grid[::-1])
        else:  # Late queries see the most keys, so they start first.
            number, matrix = unravel(k.group_id, grid)
            number = number * -1 + grid[0] - 1
        self.tensors = Tensors(k, body)
        self.tile = Tile(problem, self.tensors, matrix, number * rows, rows)
        self.memory = k.workgroup_memory("tile", _CHUNK, shared_chunks(problem, schedule.tile, shape))
        subgroup, lane = k.local_id // k.subgroup_size, k.local_id % k.subgroup_size
        row, self.column = (
            sum((lane // 2**bit % 2 * step[axis] for bit, step in enumerate(layout.lanes)), Index()).recombined()
            for axis in (0, 1)
        )
        #: For each band of a fragment's height, its first row in the tile, and this invocation's rows by offset.
        self.tops = [subgroup * height + top for top in range(0, height, shape.m)]
        offsets = sorted({offset for offset, _ in layout.elements})
        self.rows = [{offset: self.tile.row(top + row + offset) for offset in offsets} for top in self.tops]
        pairs = zip(layout.elements[::2], layout.elements[1::2], strict=False)
        adjacent = all(b == (a[0], a[1] + 1) and a[1] % 2 == 0 for a, b in pairs) and self.column.is_multiple(2)
        #: How many consecutive elements lie side by side.
        self.run = 2 if adjacent and len(layout.elements) > 1 else 1
        self.query = self._queries(rows)

    def _fragment(self, role: str, place: Index, pitch: int, transposed: bool = False) -> Expr:
        result = self.k.new_value(ir.Fragment(self.shape, role))  # type: ignore[arg-type]
        self.k.emit(ir.FragmentLoad(result, self.memory, self.k.value(place).operand, pitch, transposed))
        return Expr(self.k, result)

    def _of(self, role: str, elements: Sequence[Expr]) -> Expr:
        type_ = ir.Fragment(self.shape, role)  # type: ignore[arg-type]
        return Expr(self.k, self.k.let("fragment", type_, *(each.operand for each in elements)))

    def _elements(self, total: Expr) -> list[Expr]:
        numbers = (ir.Const(ir.I32, at) for at in range(len(self.layout.elements)))
        return [Expr(self.k, self.k.let("element", ir.F32, total.operand, at)) for at in numbers]

    def _mma(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return Expr(self.k, self.k.let("mma", total.operand.type, a.operand, b.operand, total.operand))

    def _across_row(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for bit, (down, _) in enumerate(self.layout.lanes):
            if not down:
                other = self.k.let("shuffle_xor", ir.F32, value.operand, ir.Const(ir.I32, 2**bit))
                value = combine(value, Expr(self.k, other))
        return value

    def _queries(self, rows: int) -> list[list[Expr]]:
        k, q, chunks = self.k, self.problem.q, _chunks(self.problem.depth, self.shape)
        for piece, exists in shares(k, rows * chunks):
            row = self.tile.row(piece // chunks)
            values = self.tile.of_query(row, piece % chunks * _PER_CHUNK, _PER_CHUNK)
            place = functools.partial(self.tile.place, q, row.head, row.query, Index())
            words = pack(k, self.tensors.watched(q, place, values), FLOAT16)
            with k.when(exists):
                k.write(self.memory, piece // chunks * (chunks | 1) + piece % chunks, words)
        k.barrier()
        starts = range(0, chunks, self.shape.k // _PER_CHUNK)
        return [[self._fragment("lhs", top * (chunks | 1) + at, chunks | 1) for at in starts] for top in self.tops]

    def _words(self, x: Step, key: Index, chunk: Index) -> Expr:
        k, tile, size = self.k, self.tile, x.shape[-1]
        if size % _PER_CHUNK == 0:
            column = k.clamp(chunk, size // _PER_CHUNK) * _PER_CHUNK + Index.lane(_PER_CHUNK)
            found = locate(x, tile.key_place(x, key, column))
            if found and (sampler := self.tensors.reads[found[0].index]).dtype == FLOAT16:
                valid = tile.is_live(key) & k.inside(chunk, size // _PER_CHUNK)
                if at := guarded(k, sampler, found[1], _PER_CHUNK, k.constant(True, "bool")):
                    return k.select(valid, sampler.raw(at.number, _PER_CHUNK), 0)
        values = tile.of_key(x, key, chunk * _PER_CHUNK, _PER_CHUNK)
        return pack(k, self.tensors.watched(x, lambda: tile.key_place(x, key, Index()), values), FLOAT16)

    def _scores(self, products: list[list[Expr]], rows: dict[int, Row], first: Index) -> list[list[Expr]]:
        """For one band, from each fragment's elements."""
        k, tile, elements, run = self.k, self.tile, self.layout.elements, self.run
        spots = [
            (rows[down], first + self.column + number * self.shape.n + across)
            for number in range(len(products))
            for down, across in elements
        ]
        scores = [each for fragment in products for each in fragment]
        if self.problem.scale is None:
            runs = (
                tile.changed(vector(scores[at : at + run]), [spots[at][0]], spots[at][1], run)
                for at in range(0, len(spots), run)
            )
            scores = [lane for each in runs for lane in each.split()]
        if not (whole := tile.sees_all(first, self.span)).is_true:
            held = [k.variable(score, "score") for score in scores]
            with k.when(~whole):
                for variable, score, spot in zip(held, scores, spots, strict=True):
                    variable.set(k.select(tile.sees(*spot), score, -math.inf))
            scores = [variable.get() for variable in held]
        return [scores[at : at + len(elements)] for at in range(0, len(scores), len(elements))]

    def write(self) -> ir.Blueprint:
        k, problem, tile, shape, span = self.k, self.problem, self.tile, self.shape, self.span
        deep, wide = (_chunks(size, shape) for size in (problem.depth, problem.width))
        base, per_fragment = span * (deep | 1), shape.k // _PER_CHUNK
        zero = Expr(k, ir.Const(ir.Fragment(shape, "accumulator"), 0))
        sums = Accumulator(k, len(self.tops), wide // per_fragment, zero)
        peaks, totals = (
            [{at: k.variable(k.constant(start, "f32"), "row") for at in rows} for rows in self.rows]
            for start in (-math.inf, 0)
        )
        downs = [down for down, _ in self.layout.elements]
        factor = math.log2(math.e) * (problem.scale or 1)
        pieces = [
            (x, piece // chunks, piece % chunks, piece // chunks * (chunks | 1) + piece % chunks + start, exists)
            for x, chunks, start in ((problem.k, deep, 0), (problem.v, wide, base))
            for piece, exists in shares(k, span * chunks)
        ]
        # Each tile is loaded while the one before it is multiplied.
        fetched = [
            k.variable(self._words(x, tile.first_seen(span) + key, chunk), "next") for x, key, chunk, _, _ in pieces
        ]

        with k.loop(ceil_div(problem.keys, span)) as turn, k.when(tile.sees_any(first := turn * span, span)):
            k.barrier()
            for variable, (*_, place, exists) in zip(fetched, pieces, strict=True):
                with k.when(exists):
                    k.write(self.memory, place, variable.get())
            k.barrier()
            for variable, (x, key, chunk, _, _) in zip(fetched, pieces, strict=True):
                variable.set(self._words(x, first + span + key, chunk))

            products = [[zero] * (span // shape.n) for _ in self.tops]
            for number in range(span // shape.n):
                for at in range(deep // per_fragment):
                    keys = self._fragment("rhs", Index(number * shape.n * (deep | 1) + at * per_fragment), deep | 1)
                    for line, query in zip(products, self.query, strict=True):
                        line[number] = self._mma(query[at], keys, line[number])

            weights, results = [], sums.get()
            for band, rows in enumerate(self.rows):
                scores = self._scores([*map(self._elements, products[band])], rows, first)
                shifts, fades = {}, {}
                for down in rows:
                    own = [each[at] for each in scores for at in range(len(downs)) if downs[at] == down]
                    old = peaks[band][down].get()
                    new = self._across_row(functools.reduce(_greater, own, old), _greater)
                    peaks[band][down].set(new)
                    # Until a row has seen a key, its peak is -inf, and so are its scores.
                    shifts[down] = k.select(new.eq(-math.inf), 0, new)
                    fades[down] = apply("exp2", (old - shifts[down]) * factor)
                powers = [
                    [apply("exp2", (x - shifts[at]) * factor) for x, at in zip(each, downs, strict=True)]
                    for each in scores
                ]
                for down, total in totals[band].items():
                    own = [each[at] for each in powers for at in range(len(downs)) if downs[at] == down]
                    total.set(k.fma(total.get(), fades[down], sum(own[1:], own[0])))
                weights.append([self._of("lhs", each) for each in powers])
                results[band] = [
                    self._of("accumulator", [x * fades[at] for x, at in zip(self._elements(each), downs, strict=True)])
                    for each in results[band]
                ]

            for number in range(span // shape.k):
                for at in range(wide // per_fragment):
                    place = Index(base + number * shape.k * (wide | 1) + at * per_fragment)
                    values = self._fragment("rhs", place, wide | 1, transposed=True)
                    for line, weight in zip(results, weights, strict=True):
                        line[at] = self._mma(weight[number], values, line[at])
            sums.set(results)

        for rows, line, own_totals in zip(self.rows, sums.get(), totals, strict=True):
            whole = {down: self._across_row(total.get(), Expr.__add__) for down, total in own_totals.items()}
            for number, elements in enumerate(map(self._elements, line)):
                for at in range(0, len(elements), self.run):
                    down, across = self.layout.elements[at]
                    values = tile.normalized(vector(elements[at : at + self.run]), whole[down])
                    column = self.column + number * shape.n + across
                    tile.store(rows[down], column, values, problem.width, k.constant(True, "bool"))
        return k.finish()


def _greater(a: Expr, b: Expr) -> Expr:
    return apply("greater", a, b)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    return _Kernel(body, schedule, capabilities, name).write()
