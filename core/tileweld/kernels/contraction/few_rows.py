"""The left operand of a product with few rows, which all of a kernel's teams read whole."""

import itertools

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.fusion.body import BodyStep
from tileweld.kernels.contraction.matrices import Matrix
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.evaluate import Evaluator, Tensors
from tileweld.kernels.place import Place
from tileweld.kernels.reducers import Reducer
from tileweld.kernels.schedule import ceil_div, dividing_power

VECTOR = ir.Type("f32", 4)
#: Elements that an invocation stages at a time: 16 bytes of float16.
_PIECE = 8
#: With more, too few workgroups fit in a compute unit to keep its loads in flight.
MOST_BYTES = 20 * 1024
#: A vector is left out after so many, so that invocations which read a long step each share no bank.
_RUN = 8


def vectors(rows: int, length: int) -> int:
    return ceil_div(rows * length // VECTOR.lanes * (_RUN + 1), _RUN)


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


class Staged:
    """The rows in workgroup memory, with zeros up to `length`. A workgroup computes them once, norm and all."""

    def __init__(self, lhs: Matrix, memory: ir.Shared, length: int) -> None:
        tensors, self._memory, self._length = lhs.tensors, memory, length
        self._k = k = tensors.k
        find_statistics(tensors, _PIECE, k.local_id, k.workgroup, 1)
        for row in map(Index, range(lhs.side.lines)):
            for piece, exists in shares(k, length // _PIECE):
                values = lhs.values(row, piece * _PIECE, _PIECE).split()
                with k.when(exists):
                    for at in range(0, _PIECE, VECTOR.lanes):
                        k.write(memory, self._place(row, piece * _PIECE + at), vector(values[at : at + VECTOR.lanes]))
        k.barrier()

    def _place(self, line: Index, depth: Index) -> Index:
        number = (line * self._length + depth) // VECTOR.lanes
        return number + number // _RUN

    def values(self, line: Index, depth: Index, lanes: int) -> Expr:
        places = (self._place(line, depth + at) for at in range(0, lanes, VECTOR.lanes))
        return vector([lane for at in places for lane in self._k.read(self._memory, VECTOR, at).split()])
