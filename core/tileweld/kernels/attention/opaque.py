"""FlashAttention on matrix units of any shape, whose fragments' layout isn't known.

The scores go through workgroup memory to a softmax on ordinary arithmetic, and the weights come back the same way. So
the two divide the work differently. In the products, a subgroup has `block[0]` rows, and a part of the keys and
then of the columns. In the softmax, a team of neighbouring invocations has a row.

A tile takes two barriers, one on each side of the softmax. The next operands are written between them.

Few tiles raise a row's peak by much. Where a fragment's elements can be read, in whatever order, the others' scores
stay in registers, and only their weights go through workgroup memory: see `settled.py`.
"""

from collections.abc import Callable, Iterable
from functools import partial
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
from tileweld.kernels.attention.settled import SettledSoftmax, dealt
from tileweld.kernels.attention.staging import CHUNK, Panel, Staging, Stream, chunks_of
from tileweld.kernels.contraction.fragments import loops_within_steps
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div

#: Float32 elements in a chunk.
_FLOATS = 4
#: Fragments, by row and column.
Bands = list[list[Expr]]


class Memory(NamedTuple):
    """Queries that go into registers take the place of the others at first."""

    queries: Panel
    keys: Panel
    values: Panel
    #: After the softmax, each part's first fragment of them holds its rows' fades, which rescale the earlier sums.
    #: For a settled softmax, the second holds their offsets.
    scores: Panel
    weights: Panel

    @property
    def length(self) -> int:
        return max(panel.end for panel in self)


def memory_of(
    problem: AttentionProblem, schedule: Schedule, shape: FragmentShape, capabilities: Capabilities
) -> Memory:
    (rows, span), deep = schedule.tile, chunks_of(problem.depth, shape.k)
    keys = Panel(0, span, deep)
    values = Panel(keys.end, span, chunks_of(problem.width, shape.n * schedule.slices))
    scores = Panel(values.end, rows, span // _FLOATS)
    weights = Panel(scores.end, rows, span // PER_CHUNK)
    queries = Panel(weights.end if loops_within_steps(capabilities) else 0, rows, deep)
    return Memory(queries, keys, values, scores, weights)


def by_rows(team: int, subgroup_size: int) -> FragmentLayout:
    """The members of a team take turns at a chunk's worth of a row."""
    steps = (2**bit for bit in range(subgroup_size.bit_length() - 1))
    lanes = tuple((0, step * PER_CHUNK) if step < team else (step // team, 0) for step in steps)
    return FragmentLayout(lanes, tuple((0, at) for at in range(PER_CHUNK)))


def settles(problem: AttentionProblem, schedule: Schedule, shape: FragmentShape, capabilities: Capabilities) -> bool:
    """Whether it has a `SettledSoftmax`. That can apply no bias or mask, since it doesn't know a score's key."""
    has_whole_rows = schedule.slices == 1 and schedule.tile[1] % (2 * shape.n) == 0
    return capabilities.fragment_access and problem.scale is not None and has_whole_rows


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

        (height,), self.holds_queries = schedule.block, not loops_within_steps(capabilities)
        block, self.part = unravel(k.local_id // size, (rows // height, self.parts))
        #: For each of the subgroup's bands of a fragment's height, its first row in the tile.
        self.tops = [block * height + top for top in range(0, height, shape.m)]
        #: A part's keys, and its columns of the values.
        self.own_keys, self.own_columns = self.span // self.parts, self.memory.values.chunks * PER_CHUNK // self.parts

        team, subgroup = schedule.workgroup // rows, k.local_id // size
        self.row = k.local_id // team
        #: The first of each run of this invocation's keys.
        self.runs = [k.local_id % team * PER_CHUNK + at for at in range(0, self.span, team * PER_CHUNK)]
        layout = by_rows(team, size)
        self.softmax = FragmentSoftmax(
            self.tile, layout, team * PER_CHUNK, subgroup * (size // team), k.local_id % size
        )
        self.team, self.settled = team, None
        if settles(problem, schedule, shape, capabilities):
            self.settled = SettledSoftmax(self.staging, len(self.tops), self.softmax.factor)

    def _store(self, panel: Panel, bands: Bands) -> None:
        """Puts fragments in its part's columns."""
        k = self.k
        for top, band in zip(self.tops, bands, strict=True):
            for number, total in enumerate(band):
                place = panel.at(top, (self.part * self.own_keys + number * self.shape.n) // _FLOATS)
                k.emit(ir.FragmentStore(self.staging.memory, k.value(place).operand, panel.pitch, total.operand))

    def _added(self, totals: Bands, lefts: list[Expr], rights: Iterable[Expr]) -> Bands:
        added = [list(band) for band in totals]
        for number, right in enumerate(rights):
            for band, left in zip(added, lefts, strict=True):
                band[number] = self.staging.mma(left, right, band[number])
        return added

    def _lefts(self, panel: Panel, chunk: Index | int) -> list[Expr]:
        return [self.staging.load("lhs", panel, top, chunk) for top in self.tops]

    def _column(self, key: Index) -> Index:
        """Where a key of the tile lies among the scores."""
        return dealt(key, self.shape.n) if self.settled else key

    def _place(self, column: Index) -> Index:
        return self.memory.scores.at(self.row, column // _FLOATS)

    def _read(self, column: Index) -> list[Expr]:
        """One chunk of this invocation's row, in the place of the scores."""
        return self.k.read(self.staging.memory, CHUNK, self._place(column)).bitcast("f32").split()

    def _write(self, column: Index, value: Expr) -> None:
        self.k.write(self.staging.memory, self._place(column), value.bitcast("u32").widen(_FLOATS))

    def _scores_of(self, run: Index) -> list[Expr]:
        if not self.settled:
            return self._read(run) + self._read(run + _FLOATS)
        even, odd = self._read(self._column(run)), self._read(self._column(run) + self.shape.n)
        return [x for pair in zip(even, odd, strict=True) for x in pair]

    def _first_runs(self, keys: int) -> list[tuple[Index, Expr]]:
        """Those that may lie among the first keys of a part, each with whether it does."""
        runs = (run for run in self.runs if (run % self.own_keys).low < keys)
        return [(run, self.k.inside(run % self.own_keys, keys)) for run in runs]

    def _score(self, held: list[list[Expr]]) -> Bands:
        """Without queries that are `held` in registers, it is a loop, which takes few of those."""
        k, staging, memory, shape = self.k, self.staging, self.memory, self.shape
        count, step = self.own_keys // shape.n, shape.k // PER_CHUNK

        def keys(chunk: Index | int) -> Iterable[Expr]:
            lines = (self.part * self.own_keys + number * shape.n for number in range(count))
            return (staging.load("rhs", memory.keys, line, chunk) for line in lines)

        totals = [[self.zero] * count for _ in self.tops]
        for number, queries in enumerate(held):
            totals = self._added(totals, queries, keys(number * step))
        if not held:
            products = Accumulator(k, len(self.tops), count, self.zero)
            with k.loop(memory.keys.chunks // step) as at:
                products.set(self._added(products.get(), self._lefts(memory.queries, at * step), keys(at * step)))
            totals = products.get()
        return totals

    def _weigh(self, first: Index) -> Expr:
        """Takes the scores to weights, in workgroup memory. Gives the row's fade."""
        k, memory, shared = self.k, self.memory, self.staging.memory
        scores = self.softmax.scores([x for run in self.runs for x in self._scores_of(run)], first)
        fade = k.variable(k.constant(1, "f32"), "fade")
        words = self.tile.weight_words(self.softmax.weights(scores, [fade]))
        for number, run in enumerate(self.runs):
            k.write(shared, memory.weights.at(self.row, run // PER_CHUNK), vector(words[4 * number : 4 * number + 4]))
        return fade.get()

    def _in_any_row(self, condition: Expr) -> Expr:
        """Of the subgroup's."""
        k = self.k
        return k.all_reduce("max", [k.convert(condition, "i32")], k.subgroup_size // self.team, self.team)[0].ne(0)

    def _pass_fades(self, fade: Expr) -> Expr:
        """Tells whether the subgroup has sums to rescale. It knows that only if no other subgroup shares its rows."""
        has_faded = self._in_any_row(fade.ne(1)) if self.parts == 1 else self.k.constant(True, "bool")
        for run, is_first in self._first_runs(self.shape.n):
            with self.k.when(has_faded & is_first):
                for at in range(0, PER_CHUNK, _FLOATS):
                    self._write(run + at, fade)
        return has_faded

    def _pass_offsets(self, fade: Expr, settled: SettledSoftmax) -> None:
        """And the fades. An invocation overwrites only the scores that it has read."""
        ((offset, is_usable),) = self.softmax.offsets()
        settled.is_settled.set(~self._in_any_row(~is_usable))
        for run, is_first in self._first_runs(2 * self.shape.n):
            with self.k.when(is_first):
                self._write(self._column(run), fade)
                self._write(self._column(run) + self.shape.n, offset)

    def _rescale(self, sums: Accumulator) -> None:
        k, chunk, faded = self.k, self.part * self.own_keys // _FLOATS, []
        for top, band in zip(self.tops, sums.get(), strict=True):
            fades = self.staging.load("accumulator", self.memory.scores, top, chunk).operand
            faded.append([Expr(k, k.let("scale", fades.type, x.operand, fades)) for x in band])
        sums.set(faded)

    def _add(self, sums: Accumulator) -> None:
        k, staging, memory, shape = self.k, self.staging, self.memory, self.shape

        def add(key: Index | int) -> None:
            chunks = ((self.part * self.own_columns + at) // PER_CHUNK for at in range(0, self.own_columns, shape.n))
            values = (staging.load("rhs", memory.values, key, chunk, transposed=True) for chunk in chunks)
            sums.set(self._added(sums.get(), self._lefts(memory.weights, key // PER_CHUNK), values))

        if self.holds_queries:
            for key in range(0, self.span, shape.k):
                add(key)
        else:
            with k.loop(self.span // shape.k) as number:
                add(number * shape.k)

    def _weigh_plainly(self, scores: Bands, first: Index, refill: Callable[[], None], sums: Accumulator) -> None:
        k = self.k
        self._store(self.memory.scores, scores)
        k.barrier()
        refill()
        has_faded = self._pass_fades(self._weigh(first))
        k.barrier()
        with k.when(has_faded):
            self._rescale(sums)

    def _weigh_if_unsettled(self, scores: Bands, first: Index, refill: Callable[[], None], sums: Accumulator) -> None:
        k, memory, settled = self.k, self.memory, self.settled
        assert settled is not None
        exponents = settled.exponents(scores)
        holds = settled.holds(exponents) & self.tile.sees_all(first, self.span)
        # The weights don't wait for the vote. If it goes against them, they are overwritten.
        weights = settled.weights(exponents)
        self._store(memory.weights, settled.packed(weights))
        with k.when(holds):
            settled.add(weights)
        with k.when(~holds):
            self._store(memory.scores, scores)
        k.barrier()
        refill()
        with k.when(~holds):
            self._pass_offsets(self._weigh(first), settled)
        k.barrier()
        with k.when(~holds):
            self._rescale(sums)
            self._rescale(settled.totals)
            chunk = self.shape.n // _FLOATS
            settled.offsets.set([[self.staging.load("accumulator", memory.scores, top, chunk)] for top in self.tops])

    def _gather_totals(self, settled: SettledSoftmax) -> None:
        k = self.k
        k.barrier()
        self._store(self.memory.scores, settled.totals.get())
        k.barrier()
        for run, is_first in self._first_runs(2 * self.shape.n):
            with k.when(is_first):
                self.softmax.add_to_totals([self._read(self._column(run))])

    def _finish(self, totals: Bands) -> None:
        """The sums take the scores' way, as many at a time as there is room for."""
        k, tile, count = self.k, self.tile, self.own_keys // self.shape.n
        if self.settled:
            self._gather_totals(self.settled)
        (row,), (divisor,) = self.softmax.rows.values(), self.softmax.divisors().values()
        for first in range(0, len(totals[0]), count):
            k.barrier()
            self._store(self.memory.scores, [band[first : first + count] for band in totals])
            k.barrier()
            for run in self.runs:
                part, column = run // self.own_keys, run % self.own_keys + first * self.shape.n
                result = tile.normalized(vector(self._read(run) + self._read(run + _FLOATS)), divisor)
                exists = k.inside(column, self.own_columns)
                tile.store(row, part * self.own_columns + column, result, tile.problem.width, exists)

    def write(self) -> ir.Blueprint:
        k, staging, memory, shape, span = self.k, self.staging, self.memory, self.shape, self.span
        problem, start = self.tile.problem, self.tile.first_seen(span)
        keys, values = Stream(staging, problem.k, memory.keys), Stream(staging, problem.v, memory.values)
        staging.fill_queries(memory.queries)
        chunks = range(0, memory.queries.chunks, shape.k // PER_CHUNK) if self.holds_queries else ()
        held = [self._lefts(memory.queries, chunk) for chunk in chunks]
        k.barrier()
        keys.put(start, self._column)
        keys.fetch(start + span)
        k.barrier()
        sums = Accumulator(k, len(self.tops), self.own_columns // shape.n, self.zero)
        weigh = self._weigh_if_unsettled if self.settled else self._weigh_plainly

        def refill(first: Index) -> None:
            values.put(first)
            values.fetch(first + span)
            keys.put(first + span, self._column)
            keys.fetch(first + 2 * span)

        with self.tile.each_seen(span) as first:
            weigh(self._score(held), first, partial(refill, first), sums)
            self._add(sums)
        self._finish(sums.get())
        return k.finish()


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    return _OpaqueAttention(body, schedule, capabilities, name).write()
