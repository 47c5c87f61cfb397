"""Reductions, normalizations and pooling."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tileweld.conformance.bounds import Bounded, exact, linear
from tileweld.conformance.mirror.elementwise import RULES, bounded, truncated_quotient
from tileweld.conformance.mirror.products import pair, sides
from tileweld.conformance.twins import Twin
from tileweld.graph import ops
from tileweld.graph.tensor import Array

Axes = int | tuple[int, ...]


def _do(name: str, *args: Bounded) -> Bounded:
    return bounded(RULES[name], *args)


def _length(x: Bounded, axes: Axes) -> int:
    return math.prod(x.value.shape[axis] for axis in np.atleast_1d(axes))


def _sum(x: Bounded, axes: Axes, keepdims: bool = True) -> Bounded:
    return linear(lambda values: values.sum(axes, keepdims=keepdims), x, _length(x, axes))


def _mean(x: Bounded, axes: Axes, keepdims: bool = True) -> Bounded:
    total, count = _sum(x, axes, keepdims), _length(x, axes)
    if x.value.dtype.kind != "f":
        return total.map(lambda values: truncated_quotient(values, np.asarray(count)))
    return _do("divide", total, exact(float(count)))


def reduce(kind: str, x: Twin, axes: Axes, keepdims: bool = False) -> Twin:
    if kind in ("min", "max"):
        want = x.seen.map(lambda values: getattr(values, kind)(axes, keepdims=keepdims))
    else:
        want = (_sum if kind == "sum" else _mean)(x.seen, axes, keepdims)
    return x.derive(getattr(ops, kind)(x.tensor, axes, keepdims), want)


def argument(kind: str, x: Twin, axes: Axes, last: bool = False) -> Twin:
    """argmax or argmin. Between elements whose intervals overlap, either may win."""
    chosen = np.sort(np.atleast_1d(axes) % len(x.shape)).tolist()
    rows = x.seen.map(lambda values: np.moveaxis(values, chosen, range(-len(chosen), 0)))
    rows = rows.map(lambda values: values.reshape(*values.shape[: -len(chosen)], -1).astype(np.float64))
    value, low, high = (rows.value, rows.low, rows.high) if kind == "argmax" else (-rows.value, -rows.high, -rows.low)

    def final(scores: Array) -> Array:
        return scores.shape[-1] - 1 - scores[..., ::-1].argmax(-1)

    want = exact(final(value) if last else value.argmax(-1))
    if not rows.is_exact:
        contenders = high >= low.max(-1, keepdims=True)
        want = Bounded(want.value, np.asarray(contenders.argmax(-1)), np.asarray(final(contenders)))
    return x.derive(getattr(ops, kind)(x.tensor, axes, last=last), want)


def _shifted(x: Twin, axes: Axes) -> Bounded:
    # Any shift gives the same result, so the peak's own error doesn't count.
    return _do("subtract", x.seen, exact(x.seen.value.max(axes, keepdims=True)))


def softmax(x: Twin, axes: Axes = -1) -> Twin:
    powers = _do("exp", _shifted(x, axes))
    return x.derive(ops.softmax(x.tensor, axes), _do("divide", powers, _sum(powers, axes)).widen(1))


def log_softmax(x: Twin, axes: Axes = -1) -> Twin:
    shifted = _shifted(x, axes)
    return x.derive(
        ops.log_softmax(x.tensor, axes), _do("subtract", shifted, _do("log", _sum(_do("exp", shifted), axes)))
    )


def layer_norm(x: Twin, scale: Twin, bias: Twin, axes: Axes = -1) -> Twin:
    centred = _do("subtract", x.seen, _mean(x.seen, axes))
    variance = _mean(_do("squared_difference", centred, exact(0.0)), axes)
    normal = _do("multiply", centred, _do("rsqrt", _do("add", variance, exact(1e-5))))
    want = _do("add", _do("multiply", normal, scale.seen), bias.seen)
    return x.derive(ops.layer_norm(x.tensor, scale.tensor, bias.tensor, axes), want)


def _starts(size: int, span: int, stride: int, before: int, after: int, ceil_mode: bool) -> Array:
    steps = (math.ceil if ceil_mode else math.floor)((before + size + after - span) / stride) + 1
    starts = np.arange(steps) * stride - before
    # Ceil mode adds no window that starts beyond the input.
    return starts[:-1] if ceil_mode and starts[-1] >= size else starts


def pool(
    kind: str,
    x: Twin,
    window: Any,
    stride: Any,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **counting: bool,
) -> Twin:
    """kind is "max" or "average". A tensor of rank 3 has a single window size, stride and padding."""
    tensor = getattr(ops, f"{kind}_pool")(x.tensor, window, stride, padding, dilation, ceil_mode, **counting)
    seen = x.seen
    if len(x.shape) == 3:
        seen, window, padding = seen.map(lambda values: values[:, None]), (1, window), (0, padding, 0, padding)
    size, window, stride, dilation = seen.value.shape[1:3], pair(window), pair(stride), pair(dilation)
    span = tuple((n - 1) * d + 1 for n, d in zip(window, dilation, strict=True))
    borders = sides(padding, size, span, stride)
    starts = [_starts(size[at], span[at], stride[at], *borders[at], ceil_mode) for at in range(2)]
    taps = list(itertools.product(*([starts[at] + n * dilation[at] for n in range(window[at])] for at in range(2))))

    def within(tap: tuple[Array, ...], margins: list[tuple[int, int]]) -> Array:
        inside = [(at >= -a) & (at < n + b) for at, n, (a, b) in zip(tap, size, margins, strict=True)]
        return np.logical_and.outer(*inside)[..., None]

    def fold(combine: Callable[[Array, Array], Array], identity: float, values: Array) -> Array:
        parts = (
            np.where(
                within(tap, [(0, 0)] * 2), values.take(tap[0], 1, mode="clip").take(tap[1], 2, mode="clip"), identity
            )
            for tap in taps
        )
        return functools.reduce(combine, parts)

    if kind == "max":
        want = seen.map(lambda values: fold(np.maximum, -np.inf, values))
    else:
        count = sum(within(tap, borders if counting.get("count_padding") else [(0, 0)] * 2) for tap in taps)
        total = linear(lambda values: fold(np.add, 0, values), seen, len(taps))
        is_float = x.dtype.kind == "f"
        want = _do("divide", total, exact(count * 1.0)) if is_float else total.map(lambda sums: np.rint(sums / count))
    return x.derive(tensor, want.map(lambda values: values[:, 0]) if len(x.shape) == 3 else want)
