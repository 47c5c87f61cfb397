"""Attention as `matrices` independent problems, each of `rows` queries against one set of keys and values.

Heads that read the same keys and values are one problem, and their rows alternate.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, FragmentShape, fragment_shape
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.sampler import pack
from tileweld.dtypes import FLOAT16, FLOAT32
from tileweld.fusion.body import Body, BodyStep, Literal
from tileweld.graph.primitives import Attention, Cast, Elementwise
from tileweld.graph.sizes import Size, common_factor, typical
from tileweld.kernels.casts import cast
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.operand import Address, masked_address
from tileweld.kernels.place import Place, any_indices, behind_views, locate
from tileweld.kernels.schedule import ceil_div, dividing_power

#: 16-bit elements in the 16 bytes that go to a matrix unit at a time.
PER_CHUNK = 8
#: A symbolic number of queries, or of keys, counts as at least this.
_LEAST_USUAL = 128


def _usual(size: int) -> int:
    """Tall tiles lose little on a short sequence, and short ones much on a long one."""
    return min(max(typical(size), _LEAST_USUAL), size.high) if isinstance(size, Size) else size


def _common(a: np.dtype, b: np.dtype) -> np.dtype:
    return a if a == b else FLOAT32


class AttentionProblem:
    def __init__(self, body: Body) -> None:
        root = body.root
        assert root is not None and isinstance(root.op, Attention)
        self.body, self.root, self.op = body, root, root.op
        self.q, self.k, self.v, *self.others = root.inputs
        self.batch, (self.queries, self.depth) = self.q.shape[:-2], self.q.shape[-2:]
        self.keys, self.width = self.v.shape[-2:]
        heads = math.prod(self.batch)
        self.sharing = next(n for n in range(16, 0, -1) if common_factor(heads) % n == 0 and self._shares(n))
        self.matrices, self.rows = heads // self.sharing, self.queries * self.sharing
        #: The type in which a matrix unit would take the operands.
        self.element = FLOAT16 if body.half else functools.reduce(_common, (step.dtype for step in root.inputs[:3]))

    def fragment_shape(self, capabilities: Capabilities) -> FragmentShape | None:
        return fragment_shape(self.element, capabilities)

    def typical(self) -> AttentionProblem:
        """With numbers for its symbolic sizes, to choose a schedule by."""
        numbered = copy.copy(self)
        numbered.rows, numbered.keys = (_usual(size) for size in (self.rows, self.keys))
        numbered.matrices = max(1, typical(self.matrices * self.rows) // numbered.rows)
        return numbered

    def _shares(self, count: int) -> bool:
        matrix, head, key = any_indices(math.prod(self.batch) // count, count, self.keys)

        def place(step: BodyStep, head: Index) -> object:
            coordinates = (*unravel(matrix * count + head, self.batch), key, Index())
            return behind_views(step, Place(step.shape, coordinates))[1].position

        return count == 1 or all(place(step, head) == place(step, Index()) for step in (self.k, self.v))

    @cached_property
    def scale(self) -> float | None:
        """The positive constant that all the score modifiers multiply by, if they do."""
        scale, operands = 1.0, iter(self.others)
        for op, at, _ in self.op.modifiers:
            scales = op == Elementwise("multiply") or (op == Elementwise("divide") and not at)
            if not scales or not isinstance(factor := next(operands).op, Literal) or not 1e-9 < factor.value < 1e9:
                return None
            scale *= factor.value if op == Elementwise("multiply") else 1 / factor.value
        return scale


class QueryRow(NamedTuple):
    """A row of a tile. Past the last row it is clamped to that one, so that loads are safe, and `exists` is false."""

    head: Index
    query: Index
    exists: Expr


def tile_of(problem: AttentionProblem, tensors: Tensors, rows: int) -> Tile:
    """The workgroup's own, out of `ceil_div(problem.rows, rows)` for each problem."""
    grid = (ceil_div(problem.rows, rows), problem.matrices)
    if problem.op.ahead is None:
        matrix, number = unravel(tensors.k.group_id, grid[::-1])
    else:  # Late queries see the most keys, so they start first.
        number, matrix = unravel(tensors.k.group_id, grid)
        number = number * -1 + grid[0] - 1
    return Tile(problem, tensors, matrix, number * rows, rows)


class Tile:
    """The `count` rows of one problem that a workgroup takes."""

    def __init__(self, problem: AttentionProblem, tensors: Tensors, matrix: Index, first: Index, count: int) -> None:
        self.problem, self.tensors, self.k, self.matrix, self.first = problem, tensors, tensors.k, matrix, first
        k, op = tensors.k, problem.op
        low, high = (at // problem.sharing for at in (first, k.clamp(first + count - 1, problem.rows)))
        self._queries = k.value(low), k.value(high)
        self._behind, self._ahead = (None if end is None else k.size(end) for end in (op.behind, op.ahead))

    def row(self, number: Index) -> QueryRow:
        k, problem = self.k, self.problem
        at = k.clamp(self.first + number, problem.rows)
        head = self.matrix * problem.sharing + at % problem.sharing
        return QueryRow(head, at // problem.sharing, k.inside(self.first + number, problem.rows))

    def _within(self, least: Expr, most: Expr, early: Expr, late: Expr, key: Index) -> Expr:
        seen = self.is_live(key)
        seen = seen if self._ahead is None else seen & (least <= late + self._ahead)
        return seen if self._behind is None else seen & (most >= early + self._behind)

    def is_live(self, key: Index) -> Expr:
        return self.k.inside(key, self.problem.keys)

    def sees_any(self, key: Index, count: int) -> Expr:
        first = self.k.value(key)
        return self._within(first, first + (count - 1), *self._queries, key)

    def first_seen(self, count: int) -> Index:
        """The first key of the first tile of `count` that it sees any of."""
        if self._behind is None:
            return Index()
        key = self.k.minimum(self.k.maximum(self._queries[0] + self._behind, 0), self.k.size(self.problem.keys - 1))
        return self.k.index(key, 0, self.problem.keys - 1) // count * count

    @contextmanager
    def each_seen(self, count: int) -> Iterator[Index]:
        """Loops over the tiles of `count` keys that it sees any of, and gives each one's first key."""
        with (
            self.k.loop(ceil_div(self.problem.keys, count)) as number,
            self.k.when(self.sees_any(number * count, count)),
        ):
            yield number * count

    def sees_all(self, key: Index, count: int) -> Expr:
        last = key + count - 1
        return self._within(self.k.value(last), self.k.value(key), *self._queries[::-1], last)

    def sees(self, row: QueryRow, key: Index) -> Expr:
        at, query = self.k.value(key), self.k.value(row.query)
        return self._within(at, at, query, query, key)

    def of_query(self, row: QueryRow, start: Index, lanes: int) -> Expr:
        return self._along(self.problem.q, row.head, row.query, start, lanes, self.k.constant(True, "bool"))

    def of_key(self, step: BodyStep, key: Index, start: Index, lanes: int, zeroed: bool = True) -> Expr:
        """Elements of a key or a value. Unless they are `zeroed`, those of a key that doesn't exist may be anything."""
        live = self.is_live(key) if zeroed else self.k.constant(True, "bool")
        head = self.matrix * self.problem.sharing
        return self._along(step, head, self.k.clamp(key, self.problem.keys), start, lanes, live)

    def address(self, step: BodyStep, place: Callable[[Index], Place], chunk: Index, valid: Expr) -> Address | None:
        """Where eight elements of a line lie, if a matrix unit can take them as they are. `place` takes a column."""
        chunks, rest = divmod(step.shape[-1], PER_CHUNK)
        found = None if rest else locate(step, place(self.k.clamp(chunk, chunks) * PER_CHUNK + Index.lane(PER_CHUNK)))
        if found is None or (sampler := self.tensors.reads[found[0].index]).dtype != self.problem.element:
            return None
        at = masked_address(self.k, sampler, found[1], PER_CHUNK, self.k.constant(True, "bool"))
        return at and at._replace(valid=valid)

    def query_words(self, row: QueryRow, chunk: Index) -> Expr:
        values = self.of_query(row, chunk * PER_CHUNK, PER_CHUNK)
        return pack(self.k, self.tensors.watched(self.problem.q, values), self.problem.element)

    def key_words(self, step: BodyStep, key: Index, chunk: Index) -> Expr:
        values = self.of_key(step, key, chunk * PER_CHUNK, PER_CHUNK)
        return pack(self.k, self.tensors.watched(step, values), self.problem.element)

    def weight_words(self, weights: Sequence[Expr]) -> list[Expr]:
        """In pairs. A bfloat16 needs no care for ties, nor for a NaN, which its row's total has too."""
        pairs = zip(weights[::2], weights[1::2], strict=True)
        if self.problem.element == FLOAT16:
            return [apply("pack_half", low, high, result="u32") for low, high in pairs]
        return [(a.bitcast("u32") + 0x8000) >> 16 | (b.bitcast("u32") + 0x8000) & 0xFFFF0000 for a, b in pairs]

    def key_place(self, step: BodyStep, key: Index, column: Index) -> Place:
        return self.place(step, self.matrix * self.problem.sharing, self.k.clamp(key, self.problem.keys), column)

    def place(self, step: BodyStep, head: Index, line: Index, column: Index) -> Place:
        return Place(step.shape, (*unravel(head, self.problem.batch), line, column))

    def _along(self, step: BodyStep, head: Index, line: Index, start: Index, lanes: int, valid: Expr) -> Expr:
        """Zeros past the last column."""
        k, size = self.k, step.shape[-1]
        width, values = dividing_power(size, lanes), []
        for number in (start // width + at for at in range(lanes // width)):
            place = self.place(step, head, line, k.clamp(number, size // width) * width + Index.lane(width))
            value = Evaluator(self.tensors, width).at(step, place).widen(width)
            values += k.select(valid & k.inside(number, size // width), value, 0).split()
        return vector(values)

    def modified(self, products: Expr, rows: Sequence[QueryRow], key: Index, run: int = 1) -> Expr:
        """The scores, for a lane to each row, or for one row and an aligned `run` of keys."""
        k, problem = self.k, self.problem
        shape = (*problem.batch, problem.queries, problem.keys)
        width = dividing_power(problem.keys, run)
        keys = [
            k.clamp(key // width + at, problem.keys // width) * width + Index.lane(width) for at in range(run // width)
        ]
        places = [Place(shape, (*unravel(row.head, problem.batch), row.query, at)) for row in rows for at in keys]

        def operand(step: BodyStep) -> Expr:
            values = [Evaluator(self.tensors, width).at(step, place.within(step)) for place in places]
            if all(value.operand == values[0].operand and value.lanes == 1 for value in values):
                return values[0]
            return vector([lane for value in values for lane in value.widen(width).split()])

        def modify(op: Elementwise | Cast, *values: Expr) -> Expr:
            return cast(k, values[0], op.dtype) if isinstance(op, Cast) else op.arithmetic(k, *values, dtype=FLOAT32)

        return problem.op.modified(products, map(operand, problem.others), modify)

    def normalized(self, sums: Expr, total: Expr) -> Expr:
        """`total` is 0 in a row that sees no key, and NaN after a score that is NaN or +inf."""
        k, op = self.k, self.problem.op
        if op.zeroes_nan:
            return k.select(total > 0, sums * (1 / total), 0)
        if op.safe:
            return sums * k.select(total.eq(0), 0, 1 / total)
        return sums * (1 / total)

    def store(
        self, row: QueryRow, start: Index, values: Expr, size: int, wanted: Expr, offset: Index | int = 0
    ) -> None:
        """Runs the epilogue on those of the columns from `start` that lie below `size`, moved by `offset`."""
        k, root = self.k, self.problem.root
        width = dividing_power(size, values.lanes)
        for at in range(0, values.lanes, width):
            if (number := (start + at) // width).low < size // width:
                with k.when(wanted & row.exists & k.inside(number, size // width)):
                    column = k.assume(number, size // width) * width + Index.lane(width) + offset
                    point = Point(self.tensors, self.place(root, row.head, row.query, column), width)
                    point.finish(vector(values.split()[at : at + width])).store()
