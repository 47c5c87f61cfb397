"""Finds attention, however a graph spells it, and puts the one root in its place.

It works backwards from the second product: through the softmax, and any elementwise changes, to the first.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, has_matrix_units
from tileweld.dtypes import FLOAT32, FLOATS, HALVES
from tileweld.fusion.bands import Band, band_of, band_of_bias, hides, known
from tileweld.graph.primitives import (
    Attention,
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    Materialize,
    Matmul,
    Permute,
    Reduce,
    Reshape,
    Slice,
)
from tileweld.graph.primitives.attention import STATISTICS, ScoreModifier
from tileweld.graph.sizes import at_most, bounds, is_fixed, typical
from tileweld.graph.tensor import Computation, Op, Origin, Shape, Tensor, ancestors, check_limits, derive

#: An invocation holds a query and its results in registers.
_MAX_WIDTH = 256
_MAX_MODIFIERS = 12
#: Split-K: with at most so many queries, workgroups share out the keys, and each takes at least so many.
_FEW_QUERIES, _MIN_SPLIT = 4, 128
#: A symbolic number of keys is split as if it were this.
_USUAL_KEYS = 2048


class _NoMatch(Exception):
    pass


def fuse_attention(computation: Computation, capabilities: Capabilities) -> Computation:
    order = ancestors(computation.results)
    if not any(_kind(x) == "exp" for x in order):
        return computation
    uses = Counter([*computation.results, *(source for x in order for source in x.inputs)])
    new: dict[Tensor, Tensor] = {}
    for x in order:
        try:
            new[x] = _Match(x, new, uses).fused(capabilities)
        except _NoMatch:
            inputs = tuple(new[each] for each in x.inputs)
            new[x] = x if inputs == x.inputs else replace(x, inputs=inputs)
    return computation.rewritten(new.__getitem__)


def _kind(x: Tensor) -> str:
    return getattr(x.op, "kind", "")


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _is(x: Tensor, value: float) -> bool:
    return x.size == 1 and (found := known(x)) is not None and found.item() == value


def _swap(x: Tensor) -> Permute:
    return Permute((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _changes_nothing(x: Tensor) -> bool:
    """To attention's rows, which are float32 throughout."""
    if isinstance(x.op, Reshape):
        return x.inputs[0].shape[-2:] == x.shape[-2:]
    return isinstance(x.op, Cast) and x.inputs[0].dtype in FLOATS and x.dtype in FLOATS


def _has_product(x: Tensor, depth: int) -> bool:
    if isinstance(x.op, Matmul):
        return True
    passes = depth and (isinstance(x.op, Elementwise) or _changes_nothing(x))
    return bool(passes) and any(each.size == x.size and _has_product(each, depth - 1) for each in x.inputs)


class _Match:
    def __init__(self, result: Tensor, new: dict[Tensor, Tensor], uses: Counter[Tensor]) -> None:
        _expect(result.op == Matmul() and result.dtype in FLOATS and result.size)
        self.result, self.new, self.uses = result, new, uses
        self.origin = replace(result.origin, operator="attention")
        #: The tensors of the scores' size that it takes the place of.
        self.inner: set[Tensor] = set()
        self.safe = self.zeroes_nan = False
        scores = self._before_softmax(result.inputs[0])
        self.batch, (self.queries, self.count) = result.shape[:-2], scores.shape[-2:]
        _expect(scores.size == math.prod(self.batch) * self.queries * self.count != 0)
        #: In order, each with its other operands.
        self.modifiers: list[tuple[ScoreModifier, list[Tensor]]] = []
        self.product = self._before_modifiers(scores)
        inside = Counter(source for x in (*self.inner, result) for source in x.inputs)
        _expect(all(uses[x] == inside[x] for x in self.inner))

    def _take(self, x: Tensor) -> Tensor:
        self.inner.add(x)
        return x

    def _bare(self, x: Tensor) -> Tensor:
        """Before any casts, and reshapes of the batch."""
        while _changes_nothing(x):
            x = self._take(x).inputs[0]
        return x

    def _reduced(self, x: Tensor, kind: str) -> Tensor:
        """The operand of a reduction of rows."""
        while isinstance(x.op, Reshape | Cast | Broadcast) and x.shape[:-1] == x.inputs[0].shape[: x.ndim - 1]:
            x = self._take(x).inputs[0]
        _expect(x.op == Reduce(kind, (x.ndim - 1,)))
        return self._bare(self._take(x).inputs[0])

    def _before_softmax(self, x: Tensor) -> Tensor:
        x = self._bare(x)
        if _kind(x) != "where":
            return self._before_plain_softmax(x)
        test, zero, weights = self._take(x).inputs
        _expect(_kind(self._take(test)) in ("equal", "not_equal") and _is(zero, 0))
        scores = self._before_plain_softmax(self._bare(weights))
        if _kind(test) == "equal":
            peak, least = test.inputs
            _expect(_is(least, -math.inf) and self._reduced(peak, "max") is self._bare(scores))
            self.safe = True
        else:
            _expect(test.inputs == (weights, weights))
            self.zeroes_nan = True
        return scores

    def _before_plain_softmax(self, x: Tensor) -> Tensor:
        _expect(_kind(x) in ("multiply", "divide"))
        powers, total = self._take(x).inputs
        if _kind(x) == "multiply":
            _expect(_kind(total) == "divide" and _is(total.inputs[0], 1))
            total = self._take(total).inputs[1]
        _expect(_kind(powers := self._bare(powers)) == "exp" and self._reduced(total, "sum") is powers)
        shifted = self._bare(self._take(powers).inputs[0])
        _expect(_kind(shifted) == "subtract")
        scores, peak = self._take(shifted).inputs
        _expect(self._reduced(peak, "max") is self._bare(scores))
        return scores

    def _before_modifiers(self, x: Tensor) -> Tensor:
        while not isinstance(x.op, Matmul):
            _expect(len(self.modifiers) < _MAX_MODIFIERS and x.dtype in FLOATS)
            if isinstance(x.op, Elementwise):
                fitting = (at for at, each in enumerate(x.inputs) if each.size == x.size and _has_product(each, 8))
                _expect((at := next(fitting, -1)) >= 0 and x.inputs.count(x.inputs[at]) == 1)
                others = [self._batched(self.new[each], x.shape[:-2]) for each in x.inputs if each is not x.inputs[at]]
                self.modifiers.insert(0, (ScoreModifier(x.op, at, len(x.inputs)), others))
            else:
                _expect(_changes_nothing(x))
                at = 0
                if x.dtype in HALVES and x.op == Cast(x.dtype):
                    self.modifiers.insert(0, (ScoreModifier(Cast(x.dtype)), []))
            x = self._take(x).inputs[at]
        _expect(x.op == Matmul() and x.dtype in FLOATS and x.shape[-2:] == (self.queries, self.count))
        return self._take(x)

    def _then(self, op: Op | str, *inputs: Tensor, origin: Origin | None = None) -> Tensor:
        return derive(Elementwise(op) if isinstance(op, str) else op, inputs, origin or self.origin)

    def _batched(self, x: Tensor, batch: Shape, whole: bool = False) -> Tensor:
        """From leading axes that broadcast to `batch`, to ones that do to the result's, or that are those."""
        if not whole and (batch == self.batch or x.ndim <= 2):
            return x
        return self._then(Reshape(self.batch + x.shape[-2:]), self._then(Broadcast(batch + x.shape[-2:]), x))

    def _operand(self, x: Tensor, scales: bool) -> Tensor:
        """Takes a scale out, and a cast up, so that the kernel reads the tensor where it lies."""
        if isinstance(x.op, Reshape | Permute | Broadcast):
            return self._then(x.op, self._operand(x.inputs[0], scales), origin=x.origin)
        if isinstance(x.op, Cast) and x.inputs[0].dtype in HALVES and x.dtype == FLOAT32:
            return self._operand(x.inputs[0], scales)
        if scales and _kind(x) in ("multiply", "divide") and self.uses[x] == 1 and x.inputs[1].size == 1 != x.size:
            factor = self._then(Reshape(()), self.new[x.inputs[1]])
            self.modifiers.insert(0, (ScoreModifier(x.op, 0, 2), [factor]))  # type: ignore[arg-type]
            return self._then(Reshape(x.shape), self._operand(x.inputs[0], scales))
        return self.new[x]

    def _band(self) -> Band:
        """Drops the last masks, as far as a band says all that they do."""
        band = Band()
        for number in reversed(range(len(self.modifiers))):
            (op, at, _), others = self.modifiers[number]
            kind = getattr(op, "kind", "")
            if kind == "add":
                found, infinite = band_of_bias(others[0], self.queries)
            elif kind == "where" and at and hides(fill := known(others[1]), others[1].dtype).all():
                found, infinite = band_of(others[0], at == 1, self.queries), bool(np.isneginf(fill).all())  # type: ignore[arg-type]
            else:
                break
            # A row with no key in sight would spread its weight over those that a finite mask hides.
            alone = number == len(self.modifiers) - 1 and band == Band() and found.exact and self._sees_a_key(found)
            if infinite or (alone and all(kind in ("multiply", "divide", "tanh") for kind in self._kinds()[:-1])):
                if (both := band._replace(exact=True).within(found)).exact:
                    del self.modifiers[number]
                band = both
            if kind == "where" and not infinite:
                break
        return band

    def _kinds(self) -> list[str]:
        return [getattr(modifier.op, "kind", "") for modifier, _ in self.modifiers]

    def _sees_a_key(self, band: Band) -> bool:
        first = band.ahead is None or at_most(0, band.ahead)
        if band.behind is None:
            return first
        is_open = band.ahead is None or at_most(band.behind, band.ahead)
        return first and is_open and at_most(self.queries + band.behind, self.count)

    def fused(self, capabilities: Capabilities) -> Tensor:
        (q, k), v = self.product.inputs, self.result.inputs[1]
        _expect(is_fixed(q.shape[-1], v.shape[-1]) and q.shape[-1] > 0)
        q, k = (self._batched(self._operand(x, True), self.product.shape[:-2], True) for x in (q, k))
        k = self._then(_swap(k), k)
        v = self._batched(self._operand(v, False), self.batch, True)
        is_wide = max(q.shape[-1], v.shape[-1]) > _MAX_WIDTH
        band = Band() if is_wide else self._band()
        others = [x for _, operands in self.modifiers for x in operands]
        _expect(4 + sum(not (x.size == 1 and known(x) is not None) for x in others) <= capabilities.max_buffers)
        for x in (q, k, v, *others):
            check_limits(x.shape)
        op = Attention(tuple(modifier for modifier, _ in self.modifiers), *band[:2], self.safe, self.zeroes_nan)
        keys = self.count if is_fixed(self.count) else min(bounds(self.count)[1], _USUAL_KEYS)
        splits = min(keys // _MIN_SPLIT, 4 * capabilities.compute_units // max(1, typical(math.prod(q.shape[:-1]))))
        if is_wide:
            _expect(has_matrix_units(capabilities) and q.dtype == k.dtype == v.dtype and q.dtype in HALVES)
            y = self._through_memory(op, q, k, v, others)
        elif capabilities.kind == "gpu" and at_most(self.queries, _FEW_QUERIES) and splits >= 4 and q.ndim < 8:
            y = self._combined(self._then(replace(op, splits=splits), q, k, v, *others), splits)
        else:
            y = self._then(op, q, k, v, *others)
        y = self._then(Reshape(self.result.shape), y)
        return y if self.result.dtype == FLOAT32 else self._then(Cast(self.result.dtype, rounds=False), y)

    def _through_memory(self, op: Attention, q: Tensor, k: Tensor, v: Tensor, others: list[Tensor]) -> Tensor:
        """Heads too wide for one kernel, rounded as that would round them, so that matrix units take both products.

        `Materialize` keeps a product's last steps in its kernel, so that no raw sum is stored in 16 bits.
        """
        then, rows = self._then, (q.ndim - 1,)
        products = then(Cast(FLOAT32), then(Matmul(), q, then(_swap(k), k)))
        scores = op.modified(then(Materialize(), products), others, self._modified)
        weights = self._weights(scores, then(Reduce("max", rows), scores))
        sums = then(Cast(FLOAT32), then(Matmul(), then(Cast(v.dtype), weights), v))
        return then(Materialize(), self._normalized(sums, then(Reduce("sum", rows), weights)))

    def _modified(self, op: Elementwise | Cast, *inputs: Tensor) -> Tensor:
        widened = (self._then(Cast(FLOAT32), x) if x.dtype in HALVES else x for x in inputs)
        return self._then(Cast(FLOAT32), self._then(op, *widened))

    def _number(self, value: float) -> Tensor:
        return self._then(Constant(np.array(value, FLOAT32)))

    def _weights(self, scores: Tensor, peak: Tensor) -> Tensor:
        then = self._then
        return then("exp", then("subtract", scores, then("maximum", peak, self._number(np.finfo(FLOAT32).min))))

    def _normalized(self, sums: Tensor, total: Tensor) -> Tensor:
        then, zero = self._then, self._number(0)
        # The greatest score weighs 1, so only a row that sees no key has less than half. A NaN stays one.
        y = then("divide", sums, then("maximum", total, self._number(0.5)) if self.safe else total)
        return then("where", then("less", zero, total), y, zero) if self.zeroes_nan else y

    def _combined(self, x: Tensor, splits: int) -> Tensor:
        """Combines the splits of split-K attention, each weighted by exp(its peak - the greatest peak).

        Each statistic is broadcast to the shape of the results, so that all the reductions fuse into one kernel.
        """
        then, rank, width = self._then, x.ndim + 1, self.result.shape[-1]
        x, shape = then(Reshape((*x.shape[:-1], splits, width + STATISTICS)), x), (*x.shape[:-1], splits, width)

        def columns(first: int, count: int) -> Tensor:
            return then(Slice((0,) * (rank - 1) + (first,), (1,) * rank, (*shape[:-1], count)), x)

        def total(y: Tensor, kind: str = "sum") -> Tensor:
            return then(Reduce(kind, (rank - 2,)), y)

        peaks = then(Broadcast(shape), columns(width, 1))
        shares = self._weights(peaks, total(peaks, "max"))
        # With `abs`, the rules for float16 can see that no terms cancel in this divisor.
        weight = total(then("multiply", shares, then("abs", columns(width + 1, 1))))
        return self._normalized(total(then("multiply", shares, columns(0, width))), weight)
