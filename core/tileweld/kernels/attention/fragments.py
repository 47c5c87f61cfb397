"""Attention on matrix units. A subgroup keeps `block[0]` queries and their sums in fragments.

The scores stay in registers from the first product to the second, which takes knowing where a fragment's elements lie.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import pack
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Variable, Writer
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
#: In powers of two: how far a weight may pass 1, and the peak from which its rounding would show in a weight.
_LAG, _LARGE = 8, 1024

#: A variable for each of an invocation's rows in a band, by offset.
Rows = dict[int, Variable]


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
        """Anything, where they don't exist: to zero them here would wait for the load."""
        k, tile, size = self.k, self.tile, x.shape[-1]
        if size % _PER_CHUNK == 0:
            column = k.clamp(chunk, size // _PER_CHUNK) * _PER_CHUNK + Index.lane(_PER_CHUNK)
            found = locate(x, tile.key_place(x, key, column))
            at = found and guarded(
                k, self.tensors.reads[found[0].index], found[1], _PER_CHUNK, k.constant(True, "bool")
            )
            if at and at.sampler.dtype == FLOAT16:
                return at.sampler.raw(at.number, _PER_CHUNK)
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

    def _weights(
        self, scores: list[list[Expr]], peaks: Rows, totals: Rows, sums: list[Expr]
    ) -> tuple[list[Expr], list[Expr]]:
        """One step of a band's softmax. Gives fragments of the weights, and of the earlier sums in their scale.

        The peaks lag, since it is slow to rescale the sums, and a float16 weight has room to spare.
        """
        k, downs = self.k, [down for down, _ in self.layout.elements]
        factor = math.log2(math.e) * (self.problem.scale or 1)

        def in_row(values: list[list[Any]], down: int) -> list[Any]:
            return [x for each in values for x, at in zip(each, downs, strict=True) if at == down]

        held = [[k.variable(x, "score") for x in each] for each in scores]
        earlier = [[k.variable(x, "sum") for x in self._elements(each)] for each in sums]
        olds = {down: peak.get() for down, peak in peaks.items()}
        news = {
            down: self._across_row(functools.reduce(_greater, in_row(scores, down), old), _greater)
            for down, old in olds.items()
        }
        offsets = {down: k.variable(old * -factor, "offset") for down, old in olds.items()}
        # A large peak would lose too much in its product with the factor, so there it is subtracted first.
        stale = ((k.abs(old) > _LARGE / factor) | (news[at] > old + _LAG / factor) for at, old in olds.items())
        with k.when(functools.reduce(Expr.__or__, stale)):
            for down, new in news.items():
                # Until a row has seen a key, its peak is -inf, and so are its scores.
                shift = k.select(new.eq(-math.inf), 0, new)
                fade = apply("exp2", (olds[down] - shift) * factor)
                peaks[down].set(new)
                offsets[down].set(k.constant(0, "f32"))
                for x in (totals[down], *in_row(earlier, down)):
                    x.set(x.get() * fade)
                for x in in_row(held, down):
                    x.set(x.get() - shift)
        terms = {down: offset.get() for down, offset in offsets.items()}
        powers = [
            [apply("exp2", k.fma(x.get(), factor, terms[at])) for x, at in zip(each, downs, strict=True)]
            for each in held
        ]
        for down, total in totals.items():
            total.set(sum(in_row(powers, down), total.get()))
        sums = [self._of("accumulator", [x.get() for x in each]) for each in earlier]
        return [self._of("lhs", each) for each in powers], sums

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
            for variable, (x, key, chunk, place, exists) in zip(fetched, pieces, strict=True):
                valid = tile.is_live(first + key) & k.inside(chunk, ceil_div(x.shape[-1], _PER_CHUNK))
                with k.when(exists):
                    k.write(self.memory, place, k.select(valid, variable.get(), 0))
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
                powers, results[band] = self._weights(scores, peaks[band], totals[band], results[band])
                weights.append(powers)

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
