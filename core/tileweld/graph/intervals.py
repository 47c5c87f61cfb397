"""Bounds the values of integer tensors, by interval arithmetic. A result that may wrap can be anything in its type."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tileweld.dtypes import BOOL, INT32, INT64, extremes, is_float
from tileweld.graph import primitives as p
from tileweld.graph.sizes import bounds
from tileweld.graph.tensor import Tensor

#: The least and the greatest value.
Interval = tuple[int, int]

_ANY: Interval = (-(2**64), 2**64)
#: They give elements of their first operand, or else of any operand.
_OF_THE_FIRST = p.Reshape | p.Permute | p.Broadcast | p.Slice | p.Gather | p.Materialize | p.Require
_OF_ANY = p.Pad | p.Concat


def fits_int32(interval: Interval) -> bool:
    least, greatest = extremes(INT32)
    return least <= interval[0] and interval[1] <= greatest


def magnitude(interval: Interval) -> int:
    return max(-interval[0], interval[1])


def interval_of(x: Tensor) -> Interval:
    """It looks no further back than the floats, which bound nothing."""
    seen, stack = {x}, [x]
    while stack:
        fresh = {source for source in stack.pop().inputs if not is_float(source.dtype)} - seen
        seen |= fresh
        stack += fresh
    return intervals(sorted(seen, key=lambda tensor: tensor.serial))[x]


def lies_within(x: Tensor, least: Any, most: Any) -> bool:
    """Whether it is proved of an integer tensor. Bounds that aren't whole numbers prove nothing."""
    if x.dtype.kind != "i" or type(least) is not int or type(most) is not int:
        return False
    low, high = interval_of(x)
    return least <= low and high <= most


def intervals(order: Iterable[Tensor], narrow_inputs: bool = False) -> dict[Tensor, Interval]:
    """Takes tensors with their inputs first. Gives those that aren't floats."""
    found: dict[Tensor, Interval] = {}
    for x in order:
        if not is_float(x.dtype):
            least, greatest = map(int, extremes(x.dtype))
            if narrow_inputs and x.dtype == INT64 and isinstance(x.op, p.Input):
                least, greatest = extremes(INT32)
            low, high = _ANY if x.dtype == BOOL else _interval(x, [found.get(each, _ANY) for each in x.inputs])
            found[x] = (low, high) if least <= low and high <= greatest else (least, greatest)
    return found


def _hull(*values: int) -> Interval:
    return min(values), max(values)


def _interval(x: Tensor, operands: Sequence[Interval]) -> Interval:
    match x.op:
        case p.Constant() as constant:
            return (int(constant.core.min()), int(constant.core.max())) if x.size else (0, 0)
        case p.Iota(shape, start, step):
            reach = max(bounds(math.prod(shape))[1] - 1, 0) * step
            return _hull(*(end + offset for end in bounds(start) for offset in (0, reach)))
        case p.Cast():
            return operands[0]
        case p.Elementwise(kind):
            return _elementwise(kind, x.op.params, *operands)
        case p.Merge():
            return 0, bounds(x.inputs[0].shape[1])[1]
        case p.Locate():
            return -1, bounds(x.inputs[0].size)[1]
        case p.Reduce(kind) | p.Scan(kind) | p.Pool(kind):
            return _combined(kind, operands[0], bounds(x.op.terms(x.inputs[0].shape)))
        case p.Matmul():
            return _combined("sum", _elementwise("multiply", (), *operands), bounds(x.inputs[0].shape[-1]))
    if isinstance(x.op, _OF_THE_FIRST):
        return operands[0]
    return _hull(*(end for each in operands for end in each)) if isinstance(x.op, _OF_ANY) else _ANY


def _combined(kind: str, each: Interval, count: Interval) -> Interval:
    if kind.startswith("arg"):
        return 0, max(count[1] - 1, 0)
    if kind == "sum":
        return _hull(0, each[0] * count[1], each[1] * count[1])
    if kind == "product":
        return (-1, 1) if magnitude(each) <= 1 else _ANY
    return each if count[0] else _ANY  # The extreme of nothing is the type's own.


def _elementwise(kind: str, params: Sequence[float], *operands: Interval) -> Interval:
    a, b = operands[0], operands[-1]
    match kind:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "subtract":
            return a[0] - b[1], a[1] - b[0]
        case "multiply":
            return _hull(*(x * y for x in a for y in b))
        case "negative":
            return -a[1], -a[0]
        case "not":
            return ~a[1], ~a[0]
        case "abs":
            return 0, magnitude(a)
        case "relu":
            return max(a[0], 0), max(a[1], 0)
        case "clip":
            return _hull(*(int(min(max(end, params[0]), params[1])) for end in a))
        case "minimum":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum":
            return max(a[0], b[0]), max(a[1], b[1])
        case "where":
            return _hull(*operands[1], *b)
        case "divide" if b[0] > 0:
            return _hull(0, a[0] // b[0], a[1] // b[0] + 1)
        case "divide":
            return _hull(0, *a) if b[0] == 0 else (-magnitude(a), magnitude(a))
        case "fmod":
            # The remainder of a division by 0 is the dividend.
            most = magnitude(a) if b[0] <= 0 <= b[1] else magnitude(b) - 1
            return max(min(a[0], 0), -most), min(max(a[1], 0), most)
        case "pow" if magnitude(a) <= 1 or b[1] < 64:
            most = max(magnitude(a), 1) ** min(max(b[1], 0), 64)
            return 0 if a[0] >= 0 else -most, most
        case "shift_left" if b[1] < 64:
            return _hull(0, a[0] << max(b[1], 0), a[1] << max(b[1], 0))
        case "shift_right":
            least = min(max(b[0], 0), 63)
            return _hull(0, a[0] >> least, a[1] >> least)
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "and" | "or" | "xor":
            bits = max((~end if end < 0 else end).bit_length() for end in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -(2**bits), 2**bits - 1
    return _ANY
