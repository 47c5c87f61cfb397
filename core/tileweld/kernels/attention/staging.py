"""Brings queries, and tile after tile of keys and values, through workgroup memory into fragments."""

from collections.abc import Iterator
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

    def fill_queries(self, panel: Panel) -> None:
        k = self.k
        for piece, exists in shares(k, panel.lines * panel.chunks):
            line, chunk = piece // panel.chunks, piece % panel.chunks
            words = self.tile.query_words(self.tile.row(line), chunk)
            with k.when(exists):
                k.write(self.memory, panel.at(line, chunk), words)
        k.barrier()

    def _words(self, x: BodyStep, key: Index, chunk: Index) -> Expr:
        """Anything, where they don't exist: to zero them here would wait for the load."""
        if at := self.tile.address(x, partial(self.tile.key_place, x, key), chunk, self.k.constant(True, "bool")):
            return at.sampler.raw(at.number, PER_CHUNK)
        return self.tile.key_words(x, key, chunk)

    @contextmanager
    def each_tile(self, keys: Panel, values: Panel) -> Iterator[Index]:
        """Loops over the tiles that any query sees, and gives each one's first key. The next is loaded meanwhile."""
        k, tile, problem, span = self.k, self.tile, self.tile.problem, keys.lines
        pieces = [
            (x, piece // panel.chunks, piece % panel.chunks, panel, exists)
            for x, panel in ((problem.k, keys), (problem.v, values))
            for piece, exists in shares(k, span * panel.chunks)
        ]
        fetched = [
            k.variable(self._words(x, tile.first_seen(span) + key, chunk), "next") for x, key, chunk, *_ in pieces
        ]

        with k.loop(ceil_div(problem.keys, span)) as iteration, k.when(tile.sees_any(first := iteration * span, span)):
            k.barrier()
            for variable, (x, key, chunk, panel, exists) in zip(fetched, pieces, strict=True):
                valid = tile.is_live(first + key) & k.inside(chunk, ceil_div(x.shape[-1], PER_CHUNK))
                with k.when(exists):
                    k.write(self.memory, panel.at(key, chunk), k.select(valid, variable.get(), 0))
            k.barrier()
            for variable, (x, key, chunk, *_) in zip(fetched, pieces, strict=True):
                variable.set(self._words(x, first + span + key, chunk))
            yield first
