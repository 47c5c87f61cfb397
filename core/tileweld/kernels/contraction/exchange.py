"""Takes a tile's sums through workgroup memory to the epilogue, adding up sliced-K's partial sums on the way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import Shared, Type
from tileweld.blueprint.sampler import register_type
from tileweld.kernels.contraction.matrices import Results
from tileweld.kernels.contraction.staging import shares


@dataclass(frozen=True)
class Exchange:
    results: Results
    #: Vectors of four.
    memory: Shared
    #: Slices, lines and columns.
    shape: tuple[int, int, int]
    #: Vectors from one line to the next.
    pitch: int
    #: The products of a gate lie side by side, each with its share of the columns.
    products: int = 1

    def place(self, k_slice: Index | int, line: Index, column: Index) -> Index:
        return (line + k_slice * self.shape[1]) * self.pitch + column // 4

    def _sums(self, line: Index, column: Index) -> list[Expr]:
        k, lanes, scalar = self.results.tensors.k, self.results.lanes, register_type(self.results.problem.root.dtype)
        width = 4 if lanes >= 4 else 1
        type_, scalars = Type(self.memory.type.scalar, width), []
        for at in range(0, lanes, width):
            places = (self.place(k_slice, line, Index()) * 4 + column + at for k_slice in range(self.shape[0]))
            parts = [k.read(self.memory, type_, place // width).bitcast(scalar) for place in places]
            scalars += sum(parts[1:], parts[0]).split()
        return scalars

    @contextmanager
    def filling(self, row_of: Callable[[Index], Index], first_column: Index) -> Iterator[None]:
        """The body of the `with` stores sums at their `place`. They are then finished as rows `row_of(line)`."""
        results, k, (_, lines, columns) = self.results, self.results.tensors.k, self.shape
        own = columns // self.products
        across = own // results.lanes
        pieces, exists = zip(*shares(k, lines * across), strict=True)
        spots = [(piece // across, piece % across * results.lanes) for piece in pieces]
        for line, column in spots if results.lanes >= 4 else ():
            results.prefetch(row_of(line), first_column + column, results.lanes)
        k.barrier()
        yield
        k.barrier()

        def sums(line: Index, column: Index) -> Iterator[list[Expr]]:
            return (self._sums(line, column + first) for first in range(0, columns, own))

        def finish(some: list[tuple[Index, Index]]) -> None:
            results.store([(row_of(line), first_column + column, *sums(line, column)) for line, column in some])

        whole = lines * across // k.workgroup
        finish(spots[:whole])
        with k.when(exists[-1]):
            finish(spots[whole:])
