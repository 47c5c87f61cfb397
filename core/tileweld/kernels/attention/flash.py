"""FlashAttention on ordinary arithmetic: the schedules of kind "streamed".

An invocation keeps a few queries and their sums in registers, one to each lane. A team of `block[0]` invocations shares
out a query's columns, and takes `block[1]` keys at a time. Either teams have queries of their own, and may then stage
the keys in workgroup memory, or `slices` teams have the same queries and share out the keys (sliced-K).
"""

import math
from collections.abc import Callable

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint, Type
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, BodyStep
from tileweld.graph.primitives.attention import STATISTICS
from tileweld.kernels.attention.problem import AttentionProblem, Tile
from tileweld.kernels.attention.softmax import OnlineSoftmax
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.evaluate import Tensors
from tileweld.kernels.schedule import Schedule, ceil_div

#: Gives a vector of a key or a value: its tensor, the key's number in the tile, and the vector's in the key.
Fetch = Callable[[BodyStep, Index, Index], Expr]


def staged_vectors(problem: AttentionProblem, team: int) -> int:
    """Vectors of four in workgroup memory, for each key."""
    return sum(ceil_div(size, 4 * team) * team for size in (problem.depth, problem.width))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    problem, lanes, slices, (team, together) = AttentionProblem(body), schedule.lanes, schedule.slices, schedule.block
    splits, teams = problem.op.splits, schedule.workgroup // (team * slices)
    staged, span = bool(schedule.tile), schedule.tile[0] if schedule.tile else together * slices
    # A team that shares out one query reads 16 bytes of float16 each.
    step = 8 if slices > 1 and problem.depth % 8 == problem.width % 8 == 0 else 4
    grid = (problem.matrices, ceil_div(problem.rows, teams * lanes), splits)
    k = Writer(name, math.prod(grid), schedule.workgroup)
    matrix, number, split = unravel(k.group_id, grid)
    tile = Tile(problem, Tensors(k, body), matrix, number * teams * lanes, teams * lanes)
    own_team, own_slice, member = unravel(k.local_id, (teams, slices, team))
    rows = [tile.row(own_team * lanes + lane) for lane in range(lanes)]
    #: This invocation's vectors of a key, and of a value.
    mine = {
        size: [member + at for at in range(0, ceil_div(size, step), team)] for size in (problem.depth, problem.width)
    }

    loaded = [[x for at in mine[problem.depth] for x in tile.of_query(row, at * step, step).split()] for row in rows]
    query = [vector(column) for column in zip(*loaded, strict=True)]
    softmax = OnlineSoftmax.start(k, 1, lanes)
    sums = [k.variable(k.constant(0, "f32", lanes), "sum") for _ in range(len(mine[problem.width]) * step)]

    def add(first: Index, numbers: list[Index], fetch: Fetch) -> None:
        def columns(x: BodyStep, key: Index) -> list[Expr]:
            return [lane for at in mine[x.shape[-1]] for lane in fetch(x, key, at).split()]

        products = [_dot(k, query, columns(problem.k, key)) for key in numbers]
        scores = []
        for key, product in zip(numbers, k.all_reduce("add", products, team), strict=True):
            seen = vector([tile.sees(row, first + key) for row in rows])
            scores.append(k.select(seen, tile.modified(product, rows, first + key), -math.inf))
        (old,) = softmax.peaks()
        new = softmax.greatest(old, scores)
        fade = softmax.weight(old, new)
        weights = [softmax.weight(score, new) for score in scores]
        softmax.set_peaks([new])
        softmax.update_totals([fade], [weights])
        totals = [each.get() * fade for each in sums]
        for key, weight in zip(numbers, weights, strict=True):
            totals = [k.fma(weight, *pair) for pair in zip(columns(problem.v, key), totals, strict=True)]
        for variable, value in zip(sums, totals, strict=True):
            variable.set(value)

    memory = k.workgroup_memory("keys", Type("f32", 4), span * staged_vectors(problem, team)) if staged else None
    with k.loop(ceil_div(problem.keys, span * splits)) as iteration:
        first = (iteration * splits + split) * span

        def direct(x: BodyStep, key: Index, at: Index) -> Expr:
            return tile.of_key(x, first + key, at * step, step, zeroed=x is problem.v)

        with k.when(tile.sees_any(first, span)):
            if memory is None:
                add(first, [own_slice + at * slices for at in range(together)], direct)
            else:
                deep, wide = (len(mine[size]) * team for size in (problem.depth, problem.width))
                # One tensor may be both the keys and the values.
                panels = {problem.k: (0, deep), problem.v: (span * deep, wide)}
                k.barrier()
                for x, (base, pitch) in panels.items():
                    for piece, exists in shares(k, span * pitch):
                        value = direct(x, piece // pitch, piece % pitch)
                        with k.when(exists):
                            k.write(memory, piece + base, value)
                k.barrier()
                with k.loop(span // together) as inner:
                    add(
                        first,
                        [inner * together + at for at in range(together)],
                        lambda x, key, at: k.read(memory, memory.type, key * panels[x][1] + at + panels[x][0]),
                    )

    (top,) = softmax.peaks()
    totals = [*softmax.totals(), *(each.get() for each in sums)]
    if slices > 1:  # Each slice's sums are brought to the scale of the greatest peak, and then added up.
        (top,) = k.all_reduce("max", [top], slices, team)
        fade = softmax.weight(softmax.peaks()[0], top)
        totals = k.all_reduce("add", [each * fade for each in totals], slices, team)
    weight, *results = totals
    results = [tile.normalized(each, weight) for each in results] if splits == 1 else results
    offset, leads = split * (problem.width + STATISTICS), k.inside(own_slice, 1)
    for lane, row in enumerate(rows):
        for at, place in enumerate(mine[problem.width]):
            values = vector([each[lane] for each in results[at * step : (at + 1) * step]])
            tile.store(row, place * step, values, problem.width, leads, offset)
        if splits > 1:
            statistics = vector([top[lane], weight[lane], *[k.constant(0, "f32")] * (STATISTICS - 2)])
            tile.store(row, Index(), statistics, STATISTICS, leads & k.inside(member, 1), offset + problem.width)
    return k.finish()


def _dot(k: Writer, query: list[Expr], key: list[Expr]) -> Expr:
    total = query[0] * key[0]
    for a, b in zip(query[1:], key[1:], strict=True):
        total = k.fma(a, b, total)
    return total
