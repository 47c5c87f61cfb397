"""FlashAttention on matrix units. A subgroup keeps `block[0]` queries and their sums in fragments.

The scores stay in registers from the first product to the second, which takes knowing where a fragment's elements lie.
"""

from collections.abc import Sequence
from typing import Literal

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities, FragmentShape
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.tile import Accumulator
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body
from tileweld.kernels.attention.fragment_softmax import FragmentSoftmax
from tileweld.kernels.attention.problem import PER_CHUNK, AttentionProblem, tile_of
from tileweld.kernels.attention.staging import Panel, Staging, chunks_of
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div


def _panels(problem: AttentionProblem, tile: tuple[int, ...], shape: FragmentShape) -> tuple[Panel, Panel, Panel]:
    """Workgroup memory holds the queries first, and then a tile of keys and one of values."""
    (rows, span), (deep, wide) = tile, (chunks_of(size, shape.k) for size in (problem.depth, problem.width))
    keys = Panel(0, span, deep)
    return Panel(0, rows, deep), keys, Panel(keys.end, span, wide)


def shared_chunks(problem: AttentionProblem, tile: tuple[int, ...], shape: FragmentShape) -> int:
    return max(panel.end for panel in _panels(problem, tile, shape))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> ir.Blueprint:
    problem, (rows, span), (height,) = AttentionProblem(body), schedule.tile, schedule.block
    shape, layout = problem.fragment_shape(capabilities), capabilities.fragment_layout
    assert shape is not None and layout is not None
    k = Writer(name, ceil_div(problem.rows, rows) * problem.matrices, schedule.workgroup, capabilities.subgroup_size)
    tile, (queries, keys, values) = tile_of(problem, Tensors(k, body), rows), _panels(problem, schedule.tile, shape)
    staging, count = Staging(tile, shape, shared_chunks(problem, schedule.tile, shape)), len(layout.elements)

    def fragments_of(role: Literal["lhs", "accumulator"], elements: Sequence[Expr]) -> list[Expr]:
        return [staging.fragment(role, elements[at : at + count]) for at in range(0, len(elements), count)]

    def elements_of(totals: Sequence[Expr]) -> list[Expr]:
        return [x for total in totals for x in staging.elements(total)]

    subgroup, lane = k.local_id // k.subgroup_size, k.local_id % k.subgroup_size
    #: For each band of a fragment's height, its first row in the tile.
    tops = [subgroup * height + top for top in range(0, height, shape.m)]
    bands = [FragmentSoftmax(tile, layout, shape.n, top, lane) for top in tops]
    #: The first chunk of each fragment, along a key and along a value.
    deep, wide = (range(0, panel.chunks, shape.k // PER_CHUNK) for panel in (keys, values))
    staging.fill_queries(queries)
    held = [[staging.load("lhs", queries, top, chunk) for chunk in deep] for top in tops]
    zero = Expr(k, ir.Const(ir.Fragment(shape, "accumulator"), 0))
    sums = Accumulator(k, len(tops), len(wide), zero)

    with staging.each_tile(keys, values) as first:
        products = [[zero] * (span // shape.n) for _ in tops]
        for number in range(span // shape.n):
            for at, chunk in enumerate(deep):
                rhs = staging.load("rhs", keys, number * shape.n, chunk)
                for line, query in zip(products, held, strict=True):
                    line[number] = staging.mma(query[at], rhs, line[number])

        weights, results = [], sums.get()
        for at, band in enumerate(bands):
            scores = band.scores(elements_of(products[at]), first)
            earlier = [k.variable(x, "sum") for x in elements_of(results[at])]
            weights.append(fragments_of("lhs", band.weights(scores, earlier)))
            results[at] = fragments_of("accumulator", [x.get() for x in earlier])

        for number in range(span // shape.k):
            for at, chunk in enumerate(wide):
                rhs = staging.load("rhs", values, number * shape.k, chunk, transposed=True)
                for line, weight in zip(results, weights, strict=True):
                    line[at] = staging.mma(weight[number], rhs, line[at])
        sums.set(results)

    for band, line in zip(bands, sums.get(), strict=True):
        divisors, elements = band.divisors(), elements_of(line)
        for at in range(0, len(elements), band.run):
            down, column = band.spot(at)
            result = tile.normalized(vector(elements[at : at + band.run]), divisors[down])
            tile.store(band.rows[down], column, result, problem.width, k.constant(True, "bool"))
    return k.finish()
