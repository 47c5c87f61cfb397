"""The softmax of a tile that leaves every row's peak as it is, which needs no knowledge of the fragments' layout.

Accumulators all lie alike. So with one that has each row's offset in every column, a weight comes from its score
element by element. Two fragments of weights are packed into the words of one, which is stored as it is. A word's
halves are neighbours in memory, so the first of such a pair has the even keys, and the second the odd ones.
"""

import functools
from collections.abc import Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.tile import Accumulator
from tileweld.kernels.attention.fragment_softmax import LAG
from tileweld.kernels.attention.staging import Staging

#: An invocation's own, by band and by fragment.
Elements = list[list[list[Expr]]]


def dealt(key: Index, width: int) -> Index:
    """A key's column among the scores, where they are pairs of fragments of that width."""
    return key // (2 * width) * (2 * width) + key % 2 * width + key // 2 % width


class SettledSoftmax:
    """For a subgroup's bands of rows. A score's exponent is score * `factor` + its row's offset."""

    def __init__(self, staging: Staging, bands: int, factor: float) -> None:
        self.staging, self.k, self.factor = staging, (k := staging.k), factor
        zero = Expr(k, ir.Const(ir.Fragment(staging.shape, "accumulator"), 0))
        self.offsets = Accumulator(k, bands, 1, zero)
        #: The weights that it has given for a row, summed into as many columns as a fragment has.
        self.totals = Accumulator(k, bands, 1, zero)
        #: Whether every row has an offset.
        self.is_settled = k.variable(k.constant(False, "bool"), "settled")

    def exponents(self, scores: Sequence[Sequence[Expr]]) -> Elements:
        def shifted(fragment: Expr, offsets: Expr) -> list[Expr]:
            pairs = zip(self.staging.elements(fragment), self.staging.elements(offsets), strict=True)
            return [self.k.fma(score, self.factor, offset) for score, offset in pairs]

        bands = zip(scores, self.offsets.get(), strict=True)
        return [[shifted(fragment, offsets) for fragment in band] for band, (offsets,) in bands]

    def holds(self, exponents: Elements) -> Expr:
        """Whether no score is far above its row's peak. The whole subgroup gets the same answer."""
        k = self.k
        passes = functools.reduce(Expr.__or__, (x > LAG for band in exponents for fragment in band for x in fragment))
        (anywhere,) = k.all_reduce("max", [k.convert(passes, "i32")], k.subgroup_size)
        return self.is_settled.get() & anywhere.eq(0)

    def weights(self, exponents: Elements) -> Elements:
        """They mean nothing unless it `holds`."""
        return [[[apply("exp2", x) for x in fragment] for fragment in band] for band in exponents]

    def packed(self, weights: Elements) -> list[list[Expr]]:
        """By band, a fragment of words for each pair."""

        def words(even: list[Expr], odd: list[Expr]) -> Expr:
            pairs = self.staging.tile.weight_words([x for pair in zip(even, odd, strict=True) for x in pair])
            return self.staging.fragment("accumulator", [word.bitcast("f32") for word in pairs])

        return [[words(even, odd) for even, odd in zip(band[::2], band[1::2], strict=True)] for band in weights]

    def add(self, weights: Elements) -> None:
        staging, totals = self.staging, []
        for band, (total,) in zip(weights, self.totals.get(), strict=True):
            sums = [sum(column, earlier) for earlier, *column in zip(staging.elements(total), *band, strict=True)]
            totals.append([staging.fragment("accumulator", sums)])
        self.totals.set(totals)
