"""Finishes a block of sums from the registers that they are in, where those lie as a warpgroup's do."""

from collections.abc import Sequence

from tileweld.blueprint import warpgroups
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index
from tileweld.kernels.contraction.matrices import Results

#: An invocation prefetches the epilogue's operands for `_IN_FLIGHT` results at a time. With more than `_FEW_SUMS`
#: sums in its registers, it has room for only half as many.
_IN_FLIGHT, _FEW_SUMS = 64, 128


class Epilogue:
    """For `count` bands, `pitch` rows apart, from this invocation's first `row` and its block's first `column`."""

    def __init__(
        self, results: Results, row: Index, column: Index, pitch: int, count: int, width: int, is_spread: bool
    ) -> None:
        self.runs = [
            (row + band * pitch + run.down, column + run.across, band, run)
            for band in range(count)
            for run in warpgroups.runs(results.tensors.k, width, is_spread)
        ]
        self.width, self.length = width, self.runs[0][3].length
        self.results = Results(results.tensors, results.problem, results.batch, min(results.lanes, self.length))
        self.ahead = _IN_FLIGHT // self.length // (1 if count * width // 2 <= _FEW_SUMS else 2)

    def start(self) -> None:
        """Starts the first loads."""
        for row, column, *_ in self.runs[: self.ahead]:
            self.results.prefetch(row, column, self.length)

    def finish(self, bands: Sequence[Sequence[Expr]]) -> None:
        """A band has the sums of each of a gate's products in turn."""
        firsts = range(0, len(bands[0]), self.width // 2)
        for at, (row, column, band, run) in enumerate(self.runs):
            for later_row, later_column, *_ in self.runs[at + self.ahead :][:1]:
                self.results.prefetch(later_row, later_column, self.length)
            sums = (run.of([bands[band][first + number] for number in run.totals]) for first in firsts)
            self.results.store([(row, column, *sums)])
