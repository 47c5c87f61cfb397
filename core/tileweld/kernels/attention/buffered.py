"""FlashAttention on a CPU, as two small matrix products in workgroup memory, which there is the first-level cache.

One invocation takes `tile[0]` queries, one to each lane of a few vectors, and `tile[1]` keys at a time. Both products
keep `block[0]` sums in registers for each of those vectors: of as many keys, or of as many columns of the values.
"""

import math
from collections.abc import Iterator, Sequence

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import F32, Blueprint, Type
from tileweld.blueprint.tile import Accumulator, add_outer_product
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, BodyStep
from tileweld.kernels.attention.problem import AttentionProblem, QueryRow, tile_of
from tileweld.kernels.attention.softmax import OnlineSoftmax
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div

#: With two vectors of queries, that is eight sums: enough to keep two multiply-add units of latency 4 busy.
_SUMS = 4
#: The most keys at a time. More would skip less of what a band or a live length hides.
_SPAN = 32
#: Rescaling the sums after a tile of keys costs about as much as this many keys.
_RESCALING_KEYS = 2


def schedules(problem: AttentionProblem, capabilities: Capabilities) -> Iterator[Schedule]:
    lanes = capabilities.vector_width
    if capabilities.lockstep > 1 or capabilities.max_workgroup == 1 or capabilities.max_iterations:
        return
    if lanes < _SUMS or problem.rows < lanes or problem.op.splits > 1:
        return
    span = min(range(_SPAN, 0, -_SUMS), key=lambda n: ceil_div(problem.keys, n) * (n + _RESCALING_KEYS))
    depth, width = (ceil_div(size, lanes) * lanes for size in (problem.depth, problem.width))
    for height in (2 * lanes, lanes) if problem.rows > lanes else (lanes,):
        if 4 * (height * (depth + width + span) + span * max(depth, width)) <= capabilities.workgroup_memory:
            yield Schedule(kind="buffered", workgroup=1, lanes=lanes, block=(_SUMS,), tile=(height, span))


class _Lines:
    """Lines in workgroup memory, each with an element for every query."""

    def __init__(self, k: Writer, name: str, count: int, lanes: int, vectors: int) -> None:
        self._k, self._vectors = k, vectors
        self._memory = k.workgroup_memory(name, Type("f32", lanes), count * vectors)

    def __getitem__(self, line: Index) -> list[Expr]:
        return [self._k.read(self._memory, self._memory.type, line * self._vectors + at) for at in range(self._vectors)]

    def __setitem__(self, line: Index, values: Sequence[Expr]) -> None:
        for at, value in enumerate(values):
            self._k.write(self._memory, line * self._vectors + at, value.widen(self._memory.type.lanes))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    problem, lanes, (together,), (height, span) = AttentionProblem(body), schedule.lanes, schedule.block, schedule.tile
    k = Writer(name, problem.matrices * ceil_div(problem.rows, height))
    tile, vectors = tile_of(problem, Tensors(k, body), height), height // lanes
    bands = [[tile.row(Index(first + lane)) for lane in range(lanes)] for first in range(0, height, lanes)]
    depth, width = (ceil_div(size, lanes) * lanes for size in (problem.depth, problem.width))
    queries, scores, sums = (
        _Lines(k, *each, lanes, vectors) for each in (("queries", depth), ("scores", span), ("sums", width))
    )
    panel = k.workgroup_memory("keys", Type("f32", lanes), span * max(depth, width) // lanes)
    zero = k.constant(0, "f32", lanes)

    def stage(x: BodyStep, first: Index, pitch: int) -> None:
        with k.loop(span) as key, k.loop(pitch // lanes, unroll=True) as at:
            values = tile.of_key(x, first + key, at * lanes, lanes, zeroed=x is problem.v)
            k.write(panel, key * (pitch // lanes) + at, values)

    def accumulate(products: Accumulator, positions: Sequence[Index], line: Sequence[Expr]) -> None:
        column = [k.read(panel, F32, position) for position in positions]
        products.set(add_outer_product(products.get(), column, line, k.fma))

    def score(products: Expr, band: Sequence[QueryRow], key: Index) -> Expr:
        return k.select(vector([tile.sees(row, key) for row in band]), tile.modified(products, band, key), -math.inf)

    with k.loop(depth // _SUMS) as iteration:
        loaded = [[tile.of_query(row, iteration * _SUMS, _SUMS) for row in band] for band in bands]
        for at in range(_SUMS):
            queries[iteration * _SUMS + at] = [vector([each[at] for each in band]) for band in loaded]
    with k.loop(width) as column:
        sums[column] = [zero] * vectors
    softmax = OnlineSoftmax.start(k, vectors, lanes, "acc")

    with k.loop(ceil_div(problem.keys, span)) as iteration, k.when(tile.sees_any(first := iteration * span, span)):
        stage(problem.k, first, depth)
        with k.loop(span // together) as group:
            keys, products = [group * together + at for at in range(together)], Accumulator(k, together, vectors, zero)
            with k.loop(problem.depth) as column:
                accumulate(products, [key * depth + column for key in keys], queries[column])
            for key, line in zip(keys, products.get(), strict=True):
                scores[key] = line

        old = softmax.peaks()
        with k.loop(span) as key:
            scores[key] = line = [score(x, band, first + key) for x, band in zip(scores[key], bands, strict=True)]
            softmax.set_peaks([softmax.greater(peak, x) for peak, x in zip(softmax.peaks(), line, strict=True)])
        new = softmax.peaks()
        fades = [softmax.weight(before, peak) for before, peak in zip(old, new, strict=True)]
        softmax.update_totals(fades)
        with k.loop(span) as key:
            scores[key] = line = [softmax.weight(x, peak) for x, peak in zip(scores[key], new, strict=True)]
            softmax.update_totals(weights=[[weight] for weight in line])

        stage(problem.v, first, width)
        with k.loop(ceil_div(problem.width, together)) as group:
            columns = [group * together + at for at in range(together)]
            products = Accumulator(k, together, vectors, zero)
            products.set([[x * fade for x, fade in zip(sums[column], fades, strict=True)] for column in columns])
            with k.loop(span) as key:
                accumulate(products, [key * width + column for column in columns], scores[key])
            for column, line in zip(columns, products.get(), strict=True):
                sums[column] = line

    with k.loop(ceil_div(problem.width, _SUMS)) as iteration:
        lines = [sums[iteration * _SUMS + at] for at in range(_SUMS)]
        for band, total, *results in zip(bands, softmax.totals(), *lines, strict=True):
            results = [tile.normalized(each, total) for each in results]
            for lane, row in enumerate(band):
                values = vector([each[lane] for each in results])
                tile.store(row, iteration * _SUMS, values, problem.width, k.constant(True, "bool"))
    return k.finish()
