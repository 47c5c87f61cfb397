"""Small matrices in registers. Loops over them are Python's, so they are always unrolled."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tileweld.blueprint.expression import Expr
from tileweld.blueprint.writer import Writer

#: Rows of scalars, vectors or fragments.
Tile = list[list[Expr]]
MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]


def add_outer_product(tile: Tile, column: Sequence[Expr], row: Sequence[Expr], multiply_add: MultiplyAdd) -> Tile:
    return [
        [multiply_add(a, b, total) for b, total in zip(row, totals, strict=True)]
        for a, totals in zip(column, tile, strict=True)
    ]


class Accumulator:
    """A tile that lives across the iterations of a loop."""

    def __init__(self, k: Writer, rows: int, columns: int, initial: Expr) -> None:
        self._k, self._initial = k, initial
        self._variables = [[k.variable(initial, "acc") for _ in range(columns)] for _ in range(rows)]

    def get(self) -> Tile:
        return [[variable.get() for variable in row] for row in self._variables]

    def set(self, tile: Tile) -> None:
        for variables, values in zip(self._variables, tile, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)

    @contextmanager
    def block(self, apart: bool) -> Iterator[Accumulator]:
        """For a block of a sum's terms. With `apart`, they are summed on their own, and then added to the rest."""
        if not apart:
            yield self
            return
        yield (own := Accumulator(self._k, len(self._variables), len(self._variables[0]), self._initial))
        self.set([[*map(operator.add, *rows)] for rows in zip(self.get(), own.get(), strict=True)])
