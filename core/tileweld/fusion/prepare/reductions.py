"""Splits a reduction whose few long rows would leave the device idle, or would pass its limit on loops."""

import math

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, most_sweeps
from tileweld.dtypes import FLOAT32, HALVES, INT32, extremes
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Cast, Constant, Elementwise, Iota, Pad, Reduce, Reshape
from tileweld.graph.sizes import MAX_LENGTH, at_most, bounds, is_fixed, typical
from tileweld.graph.tensor import Op, Origin, Tensor, derive

#: Elements that one team of invocations should have to reduce while most of the device idles.
_LONG_REDUCTION = 2**18
#: The same where there are so many times more compute units than teams, as for a language model's logits.
_LONG_FOR_FEW, _FEW = 2**16 + 1, 8
#: A row is never split for speed if it is shorter than the first, and always from the second.
_SHORT_ROW, _HUGE_ROW = 2**10, 2**22
#: Rows that lie side by side in memory are counted as one team's work, up to so many.
_NEIGHBOURS = 16
#: A symbolic length counts as so many times its example, and is cut into so many pieces.
_GROWTH, _SYMBOLIC_PIECES = 16, 64
#: The elements of a vector.
_LANES = 4


def reduced(views: Materializer, op: Reduce, x: Tensor, origin: Origin) -> Tensor:
    """The reduction's result, from one kernel or from several."""
    too_long = _is_too_long(op, x, views.capabilities)
    if any(x.shape[axis] != 1 for axis in op.axes) and (too_long or _is_too_slow(op, x, views.capabilities)):
        return (_by_extremes if op.kind.startswith("arg") else _in_stages)(views, op, x, origin)
    return views.apply(op, [x], origin)


def _is_too_long(op: Reduce, x: Tensor, capabilities: Capabilities) -> bool:
    """Whether the device would cut the loops of a kernel that reduces a row, and then sweeps it once more."""
    length = typical(op.terms(x.shape))
    return length > _LANES and most_sweeps(length, capabilities) < 2


def _is_too_slow(op: Reduce, x: Tensor, capabilities: Capabilities) -> bool:
    """Whether one kernel would give a few teams a lot of work each."""
    _, last = _last_run(op, x)
    length = math.prod(x.shape[axis] for axis in op.axes)
    neighbours = min(typical(math.prod(x.shape[last + 1 :])), _NEIGHBOURS)
    teams = max(1, typical(x.size // length)) // max(1, neighbours)
    are_few = is_fixed(length) and teams * _FEW <= capabilities.compute_units
    length = length if is_fixed(length) else min(_GROWTH * typical(length), bounds(length)[1])
    fills_device = teams >= capabilities.compute_units and length < _HUGE_ROW
    is_long = length * neighbours >= _LONG_REDUCTION or (are_few and length >= _LONG_FOR_FEW)
    return not fills_device and is_long and length >= _SHORT_ROW


def _last_run(op: Reduce, x: Tensor) -> tuple[int, int]:
    """The first and the last axis of the innermost run of reduced axes. Axes of size 1 don't interrupt it."""
    first = last = max(axis for axis in op.axes if x.shape[axis] != 1)
    while first > 0 and (first - 1 in op.axes or x.shape[first - 1] == 1):
        first -= 1
    return first, last


def _by_extremes(views: Materializer, op: Reduce, x: Tensor, origin: Origin) -> Tensor:
    """An argmax is the least, or the greatest, of the positions that hold the maximum. Both reductions can be split."""

    def then(kind: str, *inputs: Tensor) -> Tensor:
        return views.apply(Elementwise(kind), inputs, origin)

    last = op.kind.endswith("last")
    shape = [n if axis in op.axes else 1 for axis, n in enumerate(x.shape)]
    count = math.prod(shape)
    extreme = reduced(views, Reduce("max" if "max" in op.kind else "min", op.axes), x, origin)
    is_extreme = then("or", then("equal", x, extreme), then("not_equal", x, x))  # A NaN counts as the extreme.
    if is_fixed(count):
        positions = derive(Constant(np.arange(count, dtype=INT32).reshape(shape)), [], origin)
    else:
        positions = views.apply(Reshape(tuple(shape)), [derive(Iota((count,)), [], origin)], origin)
    nowhere = derive(Constant(np.array(-1 if last else min(bounds(count)[1], MAX_LENGTH), INT32)), [], origin)
    found = then("where", is_extreme, positions, nowhere)
    return reduced(views, Reduce("max" if last else "min", op.axes), found, origin)


def _piece_count(length: int) -> int:
    """Near the length's square root. At best the pieces are equal, and each is whole vectors."""
    ideal = 1 << length.bit_length() // 2
    counts = range(max(1, ideal // 2), min(2 * ideal, length))
    return min(counts, key=lambda count: (length % count > 0, (length // count) % _LANES > 0))


def _in_stages(views: Materializer, op: Reduce, x: Tensor, origin: Origin) -> Tensor:
    """Cuts the innermost run of reduced axes into pieces and reduces each. Then reduces their results."""

    def then(next_op: Op, *inputs: Tensor) -> Tensor:
        return views.apply(next_op, inputs, origin)

    first, last = _last_run(op, x)
    outer = math.prod(x.shape[:first])
    length = math.prod(x.shape[first : last + 1])
    inner = math.prod(x.shape[last + 1 :])
    is_short = at_most(length, _SHORT_ROW - 1) and not _is_too_long(op, x, views.capabilities)
    pieces = 1 if is_short else _piece_count(length) if is_fixed(length) else _SYMBOLIC_PIECES

    rows = then(Cast(FLOAT32), x) if x.dtype in HALVES else x
    if extra := -length % pieces:
        least, greatest = extremes(rows.dtype)
        identity = np.array({"sum": 0, "max": least, "min": greatest}[op.kind], rows.dtype)
        rows = then(Reshape((outer, length, inner)), rows)
        rows = then(Pad((0, 0, 0), (0, extra, 0)), rows, derive(Constant(identity), [], origin))
    rows = then(Reshape((outer, pieces, (length + extra) // pieces, inner)), rows)
    partial = then(Reduce(op.kind, (2,)), rows)

    partial = then(Reshape((*x.shape[:first], *(1,) * (last - first), pieces, *x.shape[last + 1 :])), partial)
    result = reduced(views, op, partial, origin) if _is_too_long(op, partial, views.capabilities) else then(op, partial)
    return then(Cast(x.dtype, rounds=False), result) if x.dtype in HALVES else result
