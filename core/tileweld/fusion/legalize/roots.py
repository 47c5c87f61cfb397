"""Sums, products, scans and extremes of int64 tensors that need both words."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tileweld.dtypes import INT32, INT64, extremes
from tileweld.errors import GraphError
from tileweld.fusion.legalize import words
from tileweld.fusion.legalize.words import SIGN, Words
from tileweld.graph import ops
from tileweld.graph import primitives as p
from tileweld.graph.intervals import Interval, magnitude
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.sizes import bounds
from tileweld.graph.tensor import Shape, Tensor

_LEAST, _GREATEST = extremes(INT64)
#: For each kind of scan but a sum: how it combines two elements, and its identity.
_SCANS: dict[str, tuple[Callable[[Words, Words], Words], int]] = {
    "product": (Words.__mul__, 1),
    "max": (words.maximum, _LEAST),
    "min": (words.minimum, _GREATEST),
}


def root(
    x: Tensor, operands: Sequence[Words], intervals: Sequence[Interval], others: Sequence[Tensor]
) -> Words | Tensor:
    """Computes the root x. It takes its int64 operands with their intervals, and then any others."""
    match x.op:
        case p.Reduce("sum") | p.Scan("sum") | p.Pool("sum") | p.Matmul() | p.Conv2d():
            return _by_limbs(x, operands, intervals, others)
        case p.Reduce(kind, axes):
            return _extreme(kind, axes, operands[0])
        case p.Scan(kind):
            return _scanned(kind, operands[0], *others)
        case p.Pool() as pool:
            return _greatest_tap(pool, operands[0], x.shape)
    raise GraphError("it takes no int64 beyond 32 bits. Cast its operands to int32")


def _by_limbs(x: Tensor, operands: Sequence[Words], intervals: Sequence[Interval], others: Sequence[Tensor]) -> Words:
    """A root that is linear in each operand runs on limbs so narrow that its sums fit an int32."""
    assert isinstance(x.op, p.Root)
    terms = max(min(bounds(x.op.terms(*(each.shape for each in x.inputs)))[1], 2**30 - 1), 1)
    width = max((31 - terms.bit_length()) // len(operands), 1)
    limbs = [
        _limbs(each, magnitude(interval).bit_length(), width)
        for each, interval in zip(operands, intervals, strict=True)
    ]
    parts = []
    for chosen in itertools.product(*limbs):
        if (shift := sum(place for place, _ in chosen)) < 64:
            parts.append(Words.extended(apply(x.op, *(limb for _, limb in chosen), *others)) << shift)
    return functools.reduce(Words.__add__, parts)


def _limbs(x: Words, bits: int, width: int) -> list[tuple[int, Tensor]]:
    """Each comes with its place. The last one has the sign."""
    *places, last = range(0, max(min(bits, 63), 1), width)
    return [*((place, (x >> place).low & 2**width - 1) for place in places), (last, (x >> last).low)]


def _extreme(kind: str, axes: Shape, x: Words) -> Words | Tensor:
    """The extreme high word decides, and among the elements that have it the extreme low word."""
    side = "max" if "max" in kind else "min"
    reduce = functools.partial(apply, p.Reduce(side, axes))
    high = reduce(x.high)
    losing = extremes(INT32)[side == "min"]
    low = reduce(ops.where(ops.equal(x.high, high), x.low ^ SIGN, losing)) ^ SIGN
    if not kind.startswith("arg"):
        return Words(low, high)
    is_extreme = ops.cast(words.equal(x, Words(low, high)), INT32)
    return apply(p.Reduce(kind.replace("min", "max"), axes), is_extreme)


def _scanned(kind: str, x: Words, starts: Tensor | None = None) -> Words:
    """Hillis and Steele's scan: each round joins an element with the one that lies twice as far back as before."""
    combine, identity = _SCANS[kind]

    def delayed(y: Tensor, fill: Tensor, distance: int) -> Tensor:
        padded = apply(p.Pad((0, distance, 0), (0, 0, 0)), y, fill)
        return apply(p.Slice((0, 0, 0), (1, 1, 1), y.shape), padded)

    for doubling in range(max(bounds(x.low.shape[1])[1] - 1, 0).bit_length()):
        back = functools.partial(delayed, distance=2**doubling)
        joined = combine(x.each(back, Words.constant(identity)), x)
        if starts is None:
            x = joined
        else:
            x, starts = words.where(starts, x, joined), starts | back(starts, constant(False))
    return x


def _greatest_tap(pool: p.Pool, x: Words, shape: Shape) -> Words:
    top, left, bottom, right = pool.padding
    x = x.each(functools.partial(apply, p.Pad((0, top, left, 0), (0, bottom, right, 0))), Words.constant(_LEAST))
    taps = []
    for tap in range(math.prod(pool.window)):
        row, column = divmod(tap, pool.window[1])
        starts = (0, row * pool.dilation[0], column * pool.dilation[1], 0)
        taps.append(x.each(functools.partial(apply, p.Slice(starts, (1, *pool.stride, 1), shape))))
    return functools.reduce(words.maximum, taps)
