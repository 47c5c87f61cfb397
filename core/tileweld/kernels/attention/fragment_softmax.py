"""The online softmax on fragments of scores, where each invocation holds some elements of a few rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import FragmentLayout
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import MutableExpr
from tileweld.kernels.attention.problem import Tile
from tileweld.kernels.attention.softmax import OnlineSoftmax

#: A weight may reach 2 to this power before its row's peak is brought up to date.
LAG = 8
#: From this size, the rounding of peak * factor would show in a weight.
_LARGE = 1024


class FragmentSoftmax:
    """The `side` rows from `top` that `lane`'s subgroup holds. Its scores and sums are rows of square fragments."""

    def __init__(self, tile: Tile, layout: FragmentLayout, side: int, top: Index, lane: Index) -> None:
        self.tile, self.k, self.layout, self.side = tile, (k := tile.k), layout, side
        row, self.column = (
            sum((lane // 2**bit % 2 * step[axis] for bit, step in enumerate(layout.lanes)), Index()).recombined()
            for axis in (0, 1)
        )
        #: This invocation's rows, by offset.
        self.rows = {down: tile.row(top + row + down) for down in sorted({down for down, _ in layout.elements})}
        pairs = zip(layout.elements[::2], layout.elements[1::2], strict=False)
        adjacent = all(b == (a[0], a[1] + 1) and a[1] % 2 == 0 for a, b in pairs) and self.column.is_multiple(2)
        #: How many consecutive elements lie side by side.
        self.run = 2 if adjacent and len(layout.elements) > 1 else 1
        # exp(scale * x) is exp2(factor * x).
        self.factor = math.log2(math.e) * (tile.problem.scale or 1)
        self._softmax = OnlineSoftmax.start(k, len(self.rows), factor=self.factor)
        self._states = {down: self._softmax.row(number) for number, down in enumerate(self.rows)}

    def spot(self, number: int) -> tuple[int, Index]:
        """The row's offset, and the column, of one of an invocation's elements."""
        fragment, at = divmod(number, len(self.layout.elements))
        down, across = self.layout.elements[at]
        return down, self.column + fragment * self.side + across

    def _in_row(self, values: Sequence[Any], down: int) -> list[Any]:
        return [value for at, value in enumerate(values) if self.spot(at)[0] == down]

    def _across_row(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for bit, (down, _) in enumerate(self.layout.lanes):
            if not down:
                other = self.k.let("shuffle_xor", ir.F32, value.operand, ir.Const(ir.I32, 2**bit))
                value = combine(value, Expr(self.k, other))
        return value

    def scores(self, products: list[Expr], first: Index) -> list[Expr]:
        """Takes the products with the keys from `first`."""
        k, tile, run, scores = self.k, self.tile, self.run, products
        spots = [(self.rows[down], first + column) for down, column in map(self.spot, range(len(scores)))]
        if tile.problem.scale is None:
            runs = (
                tile.modified(vector(scores[at : at + run]), [spots[at][0]], spots[at][1], run)
                for at in range(0, len(spots), run)
            )
            scores = [lane for each in runs for lane in each.split()]
        if not (whole := tile.sees_all(first, len(scores) // len(self.layout.elements) * self.side)).is_true:
            held = [k.variable(score, "score") for score in scores]
            with k.when(~whole):
                for variable, score, spot in zip(held, scores, spots, strict=True):
                    variable.set(k.select(tile.sees(*spot), score, -math.inf))
            scores = [variable.get() for variable in held]
        return scores

    def weights(self, scores: list[Expr], sums: Sequence[MutableExpr]) -> list[Expr]:
        """One step of the softmax, which also brings the earlier sums to the scale of the weights that it gives.

        It is slow to rescale the sums, and a float16 weight has room to spare. So a row keeps its old peak until some
        score passes that by more than `LAG`.
        """
        k, softmax, factor = self.k, self._softmax, self.factor
        held = [k.variable(x, "score") for x in scores]
        olds = dict(zip(self.rows, softmax.peaks(), strict=True))
        news = {
            down: self._across_row(softmax.greatest(old, self._in_row(scores, down)), softmax.greater)
            for down, old in olds.items()
        }
        # A weight's exponent is score * factor + offset, which is one instruction.
        offsets = {down: k.variable(old * -factor, "offset") for down, old in olds.items()}
        # A large peak would lose too much in its product with the factor, so there it is subtracted first.
        stale = ((k.abs(old) > _LARGE / factor) | (news[at] > old + LAG / factor) for at, old in olds.items())
        with k.when(functools.reduce(Expr.__or__, stale)):
            for down, row in self._states.items():
                fade = row.weight(olds[down], news[down])
                row.set_peaks([news[down]])
                offsets[down].set(k.constant(0, "f32"))
                row.update_totals([fade])
                for x in self._in_row(sums, down):
                    x.set(x.get() * fade)
                for x in self._in_row(held, down):
                    x.set(x.get() - row.shift(news[down]))
        terms = {down: offset.get() for down, offset in offsets.items()}
        weights = [apply("exp2", k.fma(x.get(), factor, terms[self.spot(at)[0]])) for at, x in enumerate(held)]
        for down, row in self._states.items():
            row.update_totals(weights=[self._in_row(weights, down)])
        return weights

    def offsets(self) -> list[tuple[Expr, Expr]]:
        """What each row's exponents add to score * `factor`, and whether its peak is small enough for that."""
        return [(peak * -self.factor, self.k.abs(peak) <= _LARGE / self.factor) for peak in self._softmax.peaks()]

    def add_to_totals(self, weights: Sequence[Sequence[Expr]]) -> None:
        """For each row, weights that didn't come from `weights`."""
        self._softmax.update_totals(weights=weights)

    def divisors(self) -> dict[int, Expr]:
        """What each row's sums are to be divided by, by its offset. Until now, each invocation had its own total."""
        return {down: self._across_row(row.totals()[0], Expr.__add__) for down, row in self._states.items()}
