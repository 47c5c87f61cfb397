"""What the kernels for products with few rows share: a row's norm, and the end of a sum that is sliced."""

import itertools
from collections.abc import Sequence

from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index
from tileweld.fusion.body import BodyStep
from tileweld.kernels.contraction.matrices import Results
from tileweld.kernels.evaluate import Evaluator, Tensors
from tileweld.kernels.place import Place
from tileweld.kernels.reducers import Reducer
from tileweld.kernels.schedule import ceil_div, dividing_power


def find_statistics(tensors: Tensors, step: int, k_slice: Index, slices: int, stride: int) -> None:
    """Sums a row for its norm. Each slice takes the elements that it will go on with."""
    for each in tensors.body.statistics:
        tensors.statistics[each] = _total(tensors, each, step, k_slice, slices, stride)


def _total(tensors: Tensors, reduction: BodyStep, step: int, k_slice: Index, slices: int, stride: int) -> Expr:
    k, (row,) = tensors.k, reduction.inputs
    lanes = dividing_power(row.size, min(step, 8))
    reducer, iterations = Reducer(k, reduction, lanes), ceil_div(row.size, step * slices)
    unroll = iterations if iterations <= 4 else dividing_power(iterations, 4)
    with k.loop(iterations // unroll) as iteration:
        for at, within in itertools.product(range(unroll), range(step // lanes)):
            number = ((iteration * unroll + at) * slices + k_slice) * (step // lanes) + within
            position = k.clamp(number, row.size // lanes) * lanes + Index.lane(lanes)
            value = Evaluator(tensors, lanes).at(row, Place(row.shape, position))
            reducer.add(value.widen(lanes), position, k.inside(number, row.size // lanes))
    return reducer.total(True, slices, stride)


def finish_slices(
    results: Results,
    corner: tuple[Index, Index],
    exists: Expr,
    sums: Sequence[Sequence[Sequence[Expr]]],
    k_slice: Index,
    slices: int,
    stride: int = 1,
) -> None:
    """Takes a block's partial sums, by product, row and column. Every slice gets all totals, and finishes its share."""
    k, (row, column), columns = results.tensors.k, corner, len(sums[0][0])
    shares, count = [], len(sums[0]) * columns
    for first in range(0, count, slices):
        which = k.clamp(k_slice + first, count)
        point, inside = results.point(row + which // columns, column + which % columns)
        point.prefetch(spares_registers=False)  # The epilogue's loads overlap the exchange.
        shares.append((first, point, exists & inside & k.inside(k_slice + first, count)))
    scalars = k.all_reduce("add", [each for block in sums for line in block for each in line], slices, stride)

    def own(candidates: Sequence[Expr]) -> Expr:
        chosen = candidates[0]
        for at, other in enumerate(candidates[1:], 1):
            chosen = k.select(k.value(k_slice).eq(at), other, chosen)
        return chosen

    for first, point, _ in shares:
        point.finish(*(own(scalars[at : at + count][first : first + slices]) for at in range(0, len(scalars), count)))
    for _, point, wanted in shares:
        with k.when(wanted):
            point.store()
