"""The online softmax that all attention kernels share, as in FlashAttention.

A row of scores arrives a tile of keys at a time. It keeps its greatest score so far (its peak) and its sum of weights
(its total), where a score's weight is exp(score - peak). For each tile, a kernel takes these steps:

    old = softmax.peaks()
    new = softmax.greatest(old, scores)
    fade = softmax.weight(old, new)  # Brings what was summed under the old peak to the scale of the new one.
    weights = softmax.weight(scores, new)
    softmax.set_peaks(new)
    softmax.update_totals(fade, weights)
    sums = sums * fade + weights @ values

The result is sums / total. Kernels differ in where they keep the scores and the sums, so they order the steps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.writer import MutableExpr, Writer


@dataclass(frozen=True)
class OnlineSoftmax:
    """The running state of some rows. Each of its "rows" may be a vector, with a query in each lane."""

    k: Writer
    _peaks: tuple[MutableExpr, ...]
    _totals: tuple[MutableExpr, ...]
    #: If given, a weight is exp2((score - peak) * factor), by the instructions of `Capabilities.fragment_access`.
    factor: float | None = None

    @staticmethod
    def start(k: Writer, rows: int, lanes: int = 1, name: str = "row", factor: float | None = None) -> OnlineSoftmax:
        peaks = tuple(k.variable(k.constant(-math.inf, "f32", lanes), name) for _ in range(rows))
        totals = tuple(k.variable(k.constant(0, "f32", lanes), name) for _ in range(rows))
        return OnlineSoftmax(k, peaks, totals, factor)

    def row(self, number: int) -> OnlineSoftmax:
        """One row, which shares its state with this."""
        return replace(self, _peaks=(self._peaks[number],), _totals=(self._totals[number],))

    def peaks(self) -> list[Expr]:
        return [peak.get() for peak in self._peaks]

    def totals(self) -> list[Expr]:
        return [total.get() for total in self._totals]

    def set_peaks(self, peaks: Sequence[Expr]) -> None:
        for variable, peak in zip(self._peaks, peaks, strict=True):
            variable.set(peak)

    def greater(self, peak: Expr, score: Expr) -> Expr:
        """A NaN score needn't become the peak, since its weight makes the total NaN anyway."""
        return self.k.select(score > peak, score, peak) if self.factor is None else apply("greater", peak, score)

    def greatest(self, peak: Expr, scores: Iterable[Expr]) -> Expr:
        return functools.reduce(self.greater, scores, peak)

    def shift(self, peak: Expr) -> Expr:
        """What is subtracted from the scores. Until a row has seen a key its peak is -inf, and -inf - -inf is NaN."""
        return self.k.select(peak.eq(-math.inf), 0, peak)

    def weight(self, score: Expr, peak: Expr) -> Expr:
        difference = score - self.shift(peak)
        return self.k.exp(difference) if self.factor is None else apply("exp2", difference * self.factor)

    def update_totals(self, fades: Sequence[Expr] = (), weights: Sequence[Sequence[Expr]] = ()) -> None:
        """Multiplies each row's total by its fade, and then adds its weights. Either may be left for another call."""
        totals = self.totals()
        if fades:
            totals = [total * fade for total, fade in zip(totals, fades, strict=True)]
        if weights:
            totals = [sum(row, total) for row, total in zip(weights, totals, strict=True)]
        for variable, total in zip(self._totals, totals, strict=True):
            variable.set(total)
