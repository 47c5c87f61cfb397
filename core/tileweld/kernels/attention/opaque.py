"""FlashAttention on matrix units of any shape, whose fragments' layout isn't known.

The scores go through workgroup memory to a softmax on ordinary arithmetic, and the weights come back the same way. So
the two divide the work differently. In the products, a subgroup has a band of a fragment's height, and a part of the
keys and then of the columns. In the softmax, a team of neighbouring invocations has a row.
"""

from typing import NamedTuple

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentLayout, FragmentShape
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.kernels.attention.fragment_softmax import FragmentSoftmax
from tileweld.kernels.attention.problem import PER_CHUNK, AttentionProblem, tile_of
from tileweld.kernels.attention.staging import CHUNK, Panel, Staging, chunks_of
from tileweld.kernels.contraction.fragments import loops_within_steps
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div

#: Float32 elements in a chunk.
_FLOATS = 4


class Memory(NamedTuple):
    """The weights and the fades take the place of the keys. So do the queries at first, if they go into registers."""

    queries: Panel
    keys: Panel
    values: Panel
    scores: Panel
    weights: Panel
    #: For each row, a fragment's width of the factor that brings its earlier sums to the scale of the new weights.
    fades: Panel

    @property
    def length(self) -> int:
        return max(panel.end for panel in self)


def memory_of(
    problem: AttentionProblem, schedule: Schedule, shape: FragmentShape, capabilities: Capabilities
) -> Memory:
    (rows, span), deep = schedule.tile, chunks_of(problem.depth, shape.k)
    keys, weights = Panel(0, span, deep), Panel(0, rows, span // PER_CHUNK)
    fades = Panel(weights.end, rows, shape.n // _FLOATS)
    values = Panel(max(keys.end, fades.end), span, chunks_of(problem.width, shape.n * schedule.slices))
    scores = Panel(values.end, rows, span // _FLOATS)
    queries = Panel(scores.end if loops_within_steps(capabilities) else 0, rows, deep)
    return Memory(queries, keys, values, scores, weights, fades)


def _by_rows(team: int, subgroup_size: int) -> FragmentLayout:
    """The members of a team take turns at a chunk's worth of a row."""
    steps = (2**bit for bit in range(subgroup_size.bit_length() - 1))
    lanes = tuple((0, step * PER_CHUNK) if step < team else (step // team, 0) for step in steps)
    return FragmentLayout(lanes, tuple((0, at) for at in range(PER_CHUNK)))


class _OpaqueAttention:
    def __init__(self, body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> None:
        problem, (rows, self.span), self.parts = AttentionProblem(body), schedule.tile, schedule.slices
        shape, size = problem.fragment_shape(capabilities), capabilities.subgroup_size
        assert shape is not None
        self.shape, self.memory = shape, memory_of(problem, schedule, shape, capabilities)
        self.k = k = Writer(name, ceil_div(problem.rows, rows) * problem.matrices, schedule.workgroup, size)
        self.tile = tile_of(problem, Tensors(k, body), rows)
        self.staging = Staging(self.tile, shape, self.memory.length)
        self.zero = Expr(k, ir.Const(ir.Fragment(shape, "accumulator"), 0))

        band, self.part = unravel(k.local_id // size, (rows // shape.m, self.parts))
        self.top, self.holds_queries = band * shape.m, not loops_within_steps(capabilities)
        #: A part's keys, and its columns of the values.
        self.own_keys, self.own_columns = self.span // self.parts, self.memory.values.chunks * PER_CHUNK // self.parts

        team, subgroup = schedule.workgroup // rows, k.local_id // size
        self.row = k.local_id // team
        #: The first of each run of this invocation's keys.
        self.runs = [k.local_id % team * PER_CHUNK + at for at in range(0, self.span, team * PER_CHUNK)]
        layout = _by_rows(team, size)
        self.softmax = FragmentSoftmax(
            self.tile, layout, team * PER_CHUNK, subgroup * (size // team), k.local_id % size
        )
        self.team = team

    def _store(self, total: Expr, number: int) -> None:
        """Puts a fragment among the scores, as that one of its part's."""
        scores, column = self.memory.scores, self.part * self.own_keys + number * self.shape.n
        place = self.k.value(scores.at(self.top, column // _FLOATS)).operand
        self.k.emit(ir.FragmentStore(self.staging.memory, place, scores.pitch, total.operand))

    def _read(self, first: Index) -> list[Expr]:
        places = (self.memory.scores.at(self.row, (first + at) // _FLOATS) for at in range(0, PER_CHUNK, _FLOATS))
        return [x for at in places for x in self.k.read(self.staging.memory, CHUNK, at).bitcast("f32").split()]

    def _score(self, held: list[Expr]) -> None:
        """Without queries that are `held` in registers, it is a loop, which takes few of those."""
        k, staging, memory, shape = self.k, self.staging, self.memory, self.shape
        count, step = self.own_keys // shape.n, shape.k // PER_CHUNK

        def added(totals: list[Expr], query: Expr, chunk: Index | int) -> list[Expr]:
            lines = (self.part * self.own_keys + number * shape.n for number in range(count))
            pairs = zip(lines, totals, strict=True)
            return [staging.mma(query, staging.load("rhs", memory.keys, line, chunk), x) for line, x in pairs]

        totals = [self.zero] * count
        for number, query in enumerate(held):
            totals = added(totals, query, number * step)
        if not held:
            products = Accumulator(k, 1, count, self.zero)
            with k.loop(memory.keys.chunks // step) as at:
                query = staging.load("lhs", memory.queries, self.top, at * step)
                products.set([added(products.get()[0], query, at * step)])
            (totals,) = products.get()
        for number, total in enumerate(totals):
            self._store(total, number)

    def _weigh(self, first: Index) -> None:
        k, memory, shared = self.k, self.memory, self.staging.memory
        scores = self.softmax.scores([x for run in self.runs for x in self._read(run)], first)
        fade = k.variable(k.constant(1, "f32"), "fade")
        words = self.tile.weight_words(self.softmax.weights(scores, [fade]))
        for number, run in enumerate(self.runs):
            k.write(shared, memory.weights.at(self.row, run // PER_CHUNK), vector(words[4 * number : 4 * number + 4]))
        for start in range(0, memory.fades.chunks, self.team):
            with k.when(k.inside(chunk := k.local_id % self.team + start, memory.fades.chunks)):
                k.write(shared, memory.fades.at(self.row, chunk), fade.get().bitcast("u32").widen(_FLOATS))

    def _add(self, sums: Accumulator) -> None:
        k, staging, memory, shape = self.k, self.staging, self.memory, self.shape
        fades = staging.load("accumulator", memory.fades, self.top, 0).operand
        faded = [Expr(k, k.let("scale", fades.type, x.operand, fades)) for x in sums.get()[0]]

        def added(totals: list[Expr], key: Index | int) -> list[Expr]:
            weights = staging.load("lhs", memory.weights, self.top, key // PER_CHUNK)
            chunks = ((self.part * self.own_columns + at) // PER_CHUNK for at in range(0, self.own_columns, shape.n))
            pairs = zip(chunks, totals, strict=True)
            return [staging.mma(weights, staging.load("rhs", memory.values, key, at, True), x) for at, x in pairs]

        for key in range(0, self.span, shape.k) if self.holds_queries else ():
            faded = added(faded, key)
        sums.set([faded])
        if not self.holds_queries:
            with k.loop(self.span // shape.k) as number:
                sums.set([added(sums.get()[0], number * shape.k)])

    def _finish(self, totals: list[Expr]) -> None:
        """The sums take the scores' way, as many at a time as there is room for."""
        k, tile, count = self.k, self.tile, self.own_keys // self.shape.n
        (row,), (divisor,) = self.softmax.rows.values(), self.softmax.divisors().values()
        for first in range(0, len(totals), count):
            k.barrier()
            for number, total in enumerate(totals[first : first + count]):
                self._store(total, number)
            k.barrier()
            for run in self.runs:
                part, column = run // self.own_keys, run % self.own_keys + first * self.shape.n
                result, exists = tile.normalized(vector(self._read(run)), divisor), k.inside(column, self.own_columns)
                tile.store(row, part * self.own_columns + column, result, tile.problem.width, exists)

    def write(self) -> ir.Blueprint:
        k, staging, memory, shape = self.k, self.staging, self.memory, self.shape
        staging.fill_queries(memory.queries)
        chunks = range(0, memory.queries.chunks, shape.k // PER_CHUNK) if self.holds_queries else ()
        held = [staging.load("lhs", memory.queries, self.top, chunk) for chunk in chunks]
        sums = Accumulator(k, 1, self.own_columns // shape.n, self.zero)
        with staging.each_tile(memory.keys, memory.values) as first:
            self._score(held)
            k.barrier()
            self._weigh(first)
            k.barrier()
            self._add(sums)
        self._finish(sums.get()[0])
        return k.finish()


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    return _OpaqueAttention(body, schedule, capabilities, name).write()
