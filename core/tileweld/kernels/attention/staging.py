"""Brings queries, and tile after tile of keys and values, through workgroup memory into fragments."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import FragmentShape
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index
from tileweld.fusion.body import BodyStep
from tileweld.kernels.attention.problem import PER_CHUNK, Tile
from tileweld.kernels.contraction.staging import shares
from tileweld.kernels.schedule import ceil_div

CHUNK = ir.Type("u32", 4)


class Panel(NamedTuple):
    """Lines in workgroup memory. An odd pitch spreads them over the banks."""

    start: int
    lines: int
    chunks: int

    @property
    def pitch(self) -> int:
        return self.chunks | 1

    @property
    def end(self) -> int:
        return self.start + self.lines * self.pitch

    def at(self, line: Index | int, chunk: Index | int) -> Index:
        return Index(self.start) + line * self.pitch + chunk


def chunks_of(size: int, unit: int) -> int:
    """For so many 16-bit elements, padded to whole units."""
    return ceil_div(size, unit) * unit // PER_CHUNK


class Staging:
    def __init__(self, tile: Tile, shape: FragmentShape, length: int) -> None:
        self.tile, self.k, self.shape = tile, tile.k, shape
        self.memory = self.k.workgroup_memory("tile", CHUNK, length)

    def load(
        self,
        role: Literal["lhs", "rhs", "accumulator"],
        panel: Panel,
        line: Index | int,
        chunk: Index | int,
        transposed: bool = False,
    ) -> Expr:
        k, result = self.k, self.k.new_value(ir.Fragment(self.shape, role))
        k.emit(ir.FragmentLoad(result, self.memory, k.value(panel.at(line, chunk)).operand, panel.pitch, transposed))
        return Expr(k, result)

    def mma(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return Expr(self.k, self.k.let("mma", total.operand.type, a.operand, b.operand, total.operand))

    def elements(self, accumulator: Expr) -> list[Expr]:
        """This invocation's share."""
        k, count = self.k, self.shape.m * self.shape.n // self.k.subgroup_size
        return [Expr(k, k.let("element", ir.F32, accumulator.operand, ir.Const(ir.I32, at))) for at in range(count)]

    def fragment(self, role: Literal["lhs", "accumulator"], elements: Sequence[Expr]) -> Expr:
        return Expr(self.k, self.k.let("fragment", ir.Fragment(self.shape, role), *(x.operand for x in elements)))

    def fill_queries(self, panel: Panel) -> None:
        k = self.k
        for piece, exists in shares(k, panel.lines * panel.chunks):
            line, chunk = piece // panel.chunks, piece % panel.chunks
            words = self.tile.query_words(self.tile.row(line), chunk)
            with k.when(exists):
                k.write(self.memory, panel.at(line, chunk), words)
        k.barrier()

    @contextmanager
    def each_tile(self, keys: Panel, values: Panel) -> Iterator[Index]:
        """Loops over the tiles that any query sees, and gives each one's first key. The next is loaded meanwhile."""
        k, problem, span = self.k, self.tile.problem, keys.lines
        streams = Stream(self, problem.k, keys), Stream(self, problem.v, values)
        with self.tile.each_seen(span) as first:
            k.barrier()
            for stream in streams:
                stream.put(first)
            k.barrier()
            for stream in streams:
                stream.fetch(first + span)
            yield first


class Stream:
    """Keys or values on their way into a panel. It starts by fetching the first tile that any query sees."""

    def __init__(self, staging: Staging, x: BodyStep, panel: Panel) -> None:
        self.k, self.tile, self.memory, self.x, self.panel = staging.k, staging.tile, staging.memory, x, panel
        pieces = shares(self.k, panel.lines * panel.chunks)
        self._pieces = [(piece // panel.chunks, piece % panel.chunks, exists) for piece, exists in pieces]
        self._fetched = [self.k.variable(words, "next") for words in self._loaded(self.tile.first_seen(panel.lines))]

    def _loaded(self, first: Index) -> Iterator[Expr]:
        """Anything, where they don't exist: to zero them here would wait for the load."""
        tile, x, anywhere = self.tile, self.x, self.k.constant(True, "bool")
        for line, chunk, _ in self._pieces:
            at = tile.address(x, partial(tile.key_place, x, first + line), chunk, anywhere)
            yield at.sampler.raw(at.number, PER_CHUNK) if at else tile.key_words(x, first + line, chunk)

    def fetch(self, first: Index) -> None:
        """Starts loading the tile from that key into registers."""
        for variable, words in zip(self._fetched, self._loaded(first), strict=True):
            variable.set(words)

    def put(self, first: Index, line_of: Callable[[Index], Index] = lambda key: key) -> None:
        """Writes the tile that was fetched, with each of its keys in the line that `line_of` gives."""
        k = self.k
        for variable, (line, chunk, exists) in zip(self._fetched, self._pieces, strict=True):
            valid = self.tile.is_live(first + line) & k.inside(chunk, ceil_div(self.x.shape[-1], PER_CHUNK))
            with k.when(exists):
                k.write(self.memory, self.panel.at(line_of(line), chunk), k.select(valid, variable.get(), 0))
