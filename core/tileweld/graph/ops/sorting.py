"""Sorting, by merging: short runs are ranked directly, and each pass then halves their number."""

import math

import numpy as np

from tileweld.dtypes import INT32, INT64, NUMBERS, is_float
from tileweld.errors import GraphError
from tileweld.graph.intervals import fits_int32, interval_of
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import apply, axis_of, constant, operator, size
from tileweld.graph.ops.elementwise import cast, equal, where, wide
from tileweld.graph.ops.shapes import pad, permute, positions, reshape, take
from tileweld.graph.primitives import Bitcast, Merge, Pad, Slice
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.sizes import (
    MAX_LENGTH,
    bounds,
    is_at_most,
    is_empty,
    is_exactly,
    is_fixed,
    is_within,
    likely,
)
from tileweld.graph.tensor import Tensor

#: Up to this many keys, comparing all pairs costs less than the launches of merging them.
_RUN = 32
#: So does comparing up to so many pairs in all, as when a router ranks its experts for one token.
_FEW_PAIRS = 2**16
#: So few of so short a row, as a router keeps of its experts, are selected one by one.
_FEW_KEPT, _SHORT_ROW = 8, 512
_LAST = 2**31 - 1
#: A graph sorts a symbolic axis up to so many times the length that it is built for.
_HEADROOM = 16


def _keys(x: Tensor) -> Tensor:
    """Integers in the same order. Both zeros are equal, and NaN is the greatest."""
    if not is_float(x.dtype):
        return x if x.dtype == INT64 and not fits_int32(interval_of(x)) else cast(x, INT32)
    bits = apply(Bitcast(INT32), wide(cast(x, x.dtype)))
    size = bits & _LAST
    return where(size > 0x7F800000, _LAST, where(bits < 0, -size, size))


def first_in_order(keys: Tensor, count: int) -> Tensor:
    """Where the `count` least of each row's integer keys are. Of equal ones, the earlier comes first."""
    rows, length = keys.shape
    if is_empty((rows, count)):
        return cast(keys[:, :count], INT32)
    if is_exactly(count, 1):
        return reductions.argmin(keys, 1, keepdims=True)
    if keys.dtype == INT64:
        # A radix sort: by the low word as an unsigned number, and then, keeping that order among equals, by the high.
        firsts = positions(rows, 0, 2) * length
        by_low = first_in_order(cast(keys, INT32) ^ -(2**31), length)
        by_high = first_in_order(take(reshape(cast(keys >> 32, INT32), keys.size), by_low + firsts), count)
        return take(reshape(by_low, keys.size), by_high + firsts)
    if not is_fixed(length):
        return _of_any_length(keys, count)
    kept = count if is_fixed(count) else length
    is_short = is_fixed(rows) and rows * length**2 <= _FEW_PAIRS
    runs = 1 if is_short else 1 << (-(-length // _RUN) - 1).bit_length()
    keys, order = _in_runs(keys, runs, -(-length // runs), kept)
    while order.shape[1] > 1:
        order = apply(Merge(min(kept, 2 * order.shape[2])), keys, order)
    return reshape(order, (rows, kept))[:, :count]


def _by_selection(keys: Tensor, count: int) -> Tensor:
    """Takes the least key that is left, again and again. None may be `_LAST`, which marks those that are taken.

    The order is gathered in a row as long as the keys', so that it all fuses into one kernel.
    """
    places, order = positions(keys.shape[1], 0, 1), constant(0, INT32)
    for rank in range(count):
        place = reductions.argmin(keys, 1, keepdims=True)
        keys, order = where(equal(places, place), _LAST, keys), where(equal(places, rank), place, order)
    return order[:, :count]


def _in_runs(keys: Tensor, runs: int, run: int, kept: int) -> tuple[Tensor, Tensor]:
    """The keys, padded to whole runs, and where the first of each run are."""
    rows, length = keys.shape
    keys, places = pad(keys, [(0, 0), (0, runs * run - length)], value=_LAST), np.arange(run)
    own, other = reshape(keys, (rows, runs, run, 1)), reshape(keys, (rows, runs, 1, run))
    ranks = reductions.sum(cast((other < own) | (equal(other, own) & (places < places[:, None])), INT32), 3)
    chosen = equal(ranks[:, :, None], places[:kept, None])
    return keys, reductions.sum(where(chosen, constant(places), 0), 3) + positions(runs, 0, 2) * run


def _of_any_length(keys: Tensor, count: int) -> Tensor:
    """The number of passes is fixed, so a guard bounds the length. A pass evens out its runs with one of padding."""
    rows, length = keys.shape
    # The last passes take time for all that they keep, however short the rows are.
    headroom = _HEADROOM**2 if is_fixed(count) else _HEADROOM
    most = min(max(likely(length) * headroom, _RUN**2), bounds(length)[1], MAX_LENGTH // 2)
    if not is_within(length, 0, most):
        raise GraphError(f"a symbolic axis that is sorted may have at most {most:,} elements")
    kept = count if is_fixed(count) else most
    # A position beyond the keys reads the last one, which is always padding.
    keys, order = _in_runs(keys, length // _RUN + 1, _RUN, kept)
    for _ in range((most // _RUN).bit_length()):
        runs = order.shape[1]
        even = apply(Pad((0, 0, 0), (0, (runs + 1) // 2 * 2 - runs, 0)), order, constant(_LAST, INT32))
        order = apply(Merge(min(kept, 2 * order.shape[2])), keys, even)
    return reshape(apply(Slice((0, 0, 0), (1, 1, 1), (rows, 1, count)), order), (rows, count))


@operator
def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k greatest, or least, elements along an axis in order, and their int32 positions. NaN is the greatest."""
    require_type(x, NUMBERS)
    axis, k = axis_of(x, axis), size(k, "k", least=0)
    if not is_at_most(k, length := x.shape[axis]):
        raise GraphError(f"k is {k}, but axis {axis} of {x} has only {length} elements")
    others = [at for at in range(x.ndim) if at != axis]
    lines = permute(x, [*others, axis])
    count = math.prod(lines.shape[:-1])
    keys = _keys(reshape(lines, (count, length)))
    is_brief = is_fixed(k, length) and 1 < k <= _FEW_KEPT < length <= _SHORT_ROW and not is_empty(x.shape)
    choose = _by_selection if is_brief and largest and is_float(x.dtype) else first_in_order
    order = choose(~keys if largest else keys, k)
    values = take(reshape(lines, x.size), order + positions(count, 0, 2) * length)
    back = np.argsort([*others, axis]).tolist()
    return permute(reshape(values, (*lines.shape[:-1], k)), back), permute(reshape(order, (*lines.shape[:-1], k)), back)


@operator
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along an axis."""
    return topk(x, x.shape[axis_of(x, axis)], axis, descending)[0]


@operator
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int32 positions that sort an axis. Of equal elements, the earlier comes first."""
    return topk(x, x.shape[axis_of(x, axis)], axis, descending)[1]
