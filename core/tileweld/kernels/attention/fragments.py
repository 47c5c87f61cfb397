"""FlashAttention on matrix units. A subgroup keeps `block[0]` queries and their sums in fragments.

The scores stay in registers from the first product to the second, which takes knowing where a fragment's elements lie.
"""

from collections.abc import Sequence
from functools import partial

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT16
from tileweld.fusion.body import Body, BodyStep
from tileweld.kernels.attention.fragment_softmax import FragmentSoftmax
from tileweld.kernels.attention.problem import PER_CHUNK, AttentionProblem, tile_of
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div

_CHUNK = ir.Type("u32", 4)


def _chunks(size: int, shape: FragmentShape) -> int:
    return ceil_div(size, shape.k) * shape.k // PER_CHUNK


def shared_chunks(problem: AttentionProblem, tile: tuple[int, ...], shape: FragmentShape) -> int:
    """It holds the queries first, and then a tile of keys and one of values. Odd pitches spread over the banks."""
    deep, wide = (_chunks(size, shape) | 1 for size in (problem.depth, problem.width))
    return max(tile[0] * deep, tile[1] * (deep + wide))


class _FragmentAttention:
    def __init__(self, body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> None:
        shape, layout = fragment_shape(FLOAT16, capabilities), capabilities.fragment_layout
        assert shape is not None and layout is not None
        self.problem = problem = AttentionProblem(body)
        self.shape, self.layout, (rows, self.span), (height,) = shape, layout, schedule.tile, schedule.block
        groups = ceil_div(problem.rows, rows) * problem.matrices
        self.k = k = Writer(name, groups, schedule.workgroup, capabilities.subgroup_size)
        self.tile = tile_of(problem, Tensors(k, body), rows)
        self.memory = k.workgroup_memory("tile", _CHUNK, shared_chunks(problem, schedule.tile, shape))
        subgroup, lane = k.local_id // k.subgroup_size, k.local_id % k.subgroup_size
        #: For each band of a fragment's height, its first row in the tile.
        self.tops = [subgroup * height + top for top in range(0, height, shape.m)]
        self.bands = [FragmentSoftmax(self.tile, layout, shape.n, top, lane) for top in self.tops]
        self.query = self._queries(rows)

    def _fragment(self, role: str, place: Index, pitch: int, transposed: bool = False) -> Expr:
        result = self.k.new_value(ir.Fragment(self.shape, role))  # type: ignore[arg-type]
        self.k.emit(ir.FragmentLoad(result, self.memory, self.k.value(place).operand, pitch, transposed))
        return Expr(self.k, result)

    def _of(self, role: str, elements: Sequence[Expr]) -> list[Expr]:
        type_, count = ir.Fragment(self.shape, role), len(self.layout.elements)  # type: ignore[arg-type]
        operands = [each.operand for each in elements]
        starts = range(0, len(operands), count)
        return [Expr(self.k, self.k.let("fragment", type_, *operands[at : at + count])) for at in starts]

    def _elements(self, totals: Sequence[Expr]) -> list[Expr]:
        numbers = [ir.Const(ir.I32, at) for at in range(len(self.layout.elements))]
        return [Expr(self.k, self.k.let("element", ir.F32, total.operand, at)) for total in totals for at in numbers]

    def _mma(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return Expr(self.k, self.k.let("mma", total.operand.type, a.operand, b.operand, total.operand))

    def _queries(self, rows: int) -> list[list[Expr]]:
        k, chunks = self.k, _chunks(self.problem.depth, self.shape)
        for piece, exists in shares(k, rows * chunks):
            words = self.tile.query_words(self.tile.row(piece // chunks), piece % chunks)
            with k.when(exists):
                k.write(self.memory, piece // chunks * (chunks | 1) + piece % chunks, words)
        k.barrier()
        starts = range(0, chunks, self.shape.k // PER_CHUNK)
        return [[self._fragment("lhs", top * (chunks | 1) + at, chunks | 1) for at in starts] for top in self.tops]

    def _words(self, x: BodyStep, key: Index, chunk: Index) -> Expr:
        """Anything, where they don't exist: to zero them here would wait for the load."""
        if at := self.tile.address(x, partial(self.tile.key_place, x, key), chunk, self.k.constant(True, "bool")):
            return at.sampler.raw(at.number, PER_CHUNK)
        return self.tile.key_words(x, key, chunk)

    def write(self) -> ir.Blueprint:
        k, problem, tile, shape, span = self.k, self.problem, self.tile, self.shape, self.span
        deep, wide = (_chunks(size, shape) for size in (problem.depth, problem.width))
        base, per_fragment = span * (deep | 1), shape.k // PER_CHUNK
        zero = Expr(k, ir.Const(ir.Fragment(shape, "accumulator"), 0))
        sums = Accumulator(k, len(self.tops), wide // per_fragment, zero)
        pieces = [
            (x, piece // chunks, piece % chunks, piece // chunks * (chunks | 1) + piece % chunks + start, exists)
            for x, chunks, start in ((problem.k, deep, 0), (problem.v, wide, base))
            for piece, exists in shares(k, span * chunks)
        ]
        # Each tile is loaded while the one before it is multiplied.
        fetched = [
            k.variable(self._words(x, tile.first_seen(span) + key, chunk), "next") for x, key, chunk, _, _ in pieces
        ]

        with k.loop(ceil_div(problem.keys, span)) as iteration, k.when(tile.sees_any(first := iteration * span, span)):
            k.barrier()
            for variable, (x, key, chunk, place, exists) in zip(fetched, pieces, strict=True):
                valid = tile.is_live(first + key) & k.inside(chunk, ceil_div(x.shape[-1], PER_CHUNK))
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
            for at, band in enumerate(self.bands):
                scores = band.scores(self._elements(products[at]), first)
                earlier = [k.variable(x, "sum") for x in self._elements(results[at])]
                weights.append(self._of("lhs", band.weights(scores, earlier)))
                results[at] = self._of("accumulator", [x.get() for x in earlier])

            for number in range(span // shape.k):
                for at in range(wide // per_fragment):
                    place = Index(base + number * shape.k * (wide | 1) + at * per_fragment)
                    values = self._fragment("rhs", place, wide | 1, transposed=True)
                    for line, weight in zip(results, weights, strict=True):
                        line[at] = self._mma(weight[number], values, line[at])
            sums.set(results)

        for band, line in zip(self.bands, sums.get(), strict=True):
            divisors, elements = band.divisors(), self._elements(line)
            for at in range(0, len(elements), band.run):
                down, column = band.spot(at)
                values = tile.normalized(vector(elements[at : at + band.run]), divisors[down])
                tile.store(band.rows[down], column, values, problem.width, k.constant(True, "bool"))
        return k.finish()


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    return _FragmentAttention(body, schedule, capabilities, name).write()
