"""Products, attention, normalizations, convolutions and pooling."""

import functools
import math
from typing import Any

import numpy as np

from tileweld.dtypes import BOOL, FLOAT32, INT32, is_float
from tileweld.errors import GraphError
from tileweld.frontends.common import layouts
from tileweld.frontends.torch.converters.reductions import safe_softmax
from tileweld.frontends.torch.converters.shapes import unshaped
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.ops.attending import scores_of, with_heads
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.reductions import moments, scale_and_shift
from tileweld.graph.ops.resampling import Sampling, Stretch, resample
from tileweld.graph.ops.shapes import along, positions, take, with_rank
from tileweld.graph.ops.windows import sum_pool
from tileweld.graph.sizes import is_fixed, same
from tileweld.graph.tensor import Array, Tensor

Sizes = list[int]


def _unflattened(x: Tensor, kept: int) -> Tensor:
    """With the leading axes that PyTorch has merged for a product."""
    whole = unshaped(x)
    return whole if whole.ndim > x.ndim and same(whole.shape[-kept:], x.shape[-kept:]) else x


@converts("mm")
def _product(step: Step, a: Tensor, b: Tensor) -> Tensor:
    return ops.reshape(_unflattened(a, 1) @ b, (a.shape[0], b.shape[1]))


@converts("addmm")
def _linear(step: Step, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    def scaled(x: Tensor, factor: Any) -> Tensor:
        return step.wide(x) if factor == 1 else step.wide(x) * step.wide(step.typed(factor))

    y = scaled((_unflattened(a, 1) if bias.ndim < 2 else a) @ b, alpha)
    y = y + scaled(bias, beta) if beta else y
    return ops.reshape(y if not is_float(y.dtype) else narrow(y, a.dtype), (a.shape[0], b.shape[1]))


@converts("bmm")
def _batched(step: Step, a: Tensor, b: Tensor) -> Tensor:
    batch = max((_unflattened(x, 2).shape[:-2] for x in (a, b)), key=len)
    lhs, rhs = (ops.reshape(unshaped(x), (*batch, *x.shape[1:])) for x in (a, b))
    return ops.reshape(lhs @ rhs, (*a.shape[:2], b.shape[2]))


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    step: Step, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, attn_mask: Any, scale: float | None
) -> list[Tensor]:
    if dropout:
        raise GraphError("it drops weights out. Call the module's eval()")
    scores = scores_of(q, k, scale)
    if attn_mask is not None:
        scores = ops.where(attn_mask, scores, -math.inf) if attn_mask.dtype == BOOL else scores + wide(attn_mask)
    if causal:  # PyTorch aligns the first query with the first key.
        scores = ops.where(positions(k.shape[2], 1, 2) <= positions(q.shape[2], 0, 2), scores, -math.inf)
    weights = ops.softmax(scores) if attn_mask is None else safe_softmax(scores, [-1])
    return [weights @ wide(with_heads(v, q.shape[1])), ops.logsumexp(scores, -1)]


@converts("native_layer_norm")
def _layer_norm(step: Step, x: Tensor, shape: Sizes, scale: Any, bias: Any, epsilon: float) -> list[Tensor]:
    mean, centred, factor = moments(x, range(x.ndim - len(shape), x.ndim), epsilon)
    return [scale_and_shift(centred * factor, scale, bias), mean, factor]


def _per_channel(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    return [None if each is None else along(wide(each), 1, x.ndim) for each in parameters]


@converts("native_group_norm")
def _group_norm(step: Step, x: Tensor, scale: Any, bias: Any, *sizes_and_epsilon: Any) -> list[Tensor]:
    batch, channels, area, groups, epsilon = sizes_and_epsilon
    mean, centred, factor = moments(ops.reshape(x, (batch, groups, channels // groups, area)), (2, 3), epsilon)
    y = scale_and_shift(ops.reshape(centred * factor, x.shape), *_per_channel(x, scale, bias))
    return [y, *(ops.reshape(each, (batch, groups)) for each in (mean, factor))]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    step: Step, x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> list[Tensor]:
    scale, bias, mean, variance = _per_channel(x, scale, bias, mean, variance)
    factor, nothing = ops.rsqrt(variance + epsilon), constant(np.empty(0, FLOAT32))
    y = (wide(x) - mean) * (factor if scale is None else scale * factor)
    return [y if bias is None else y + bias, nothing, nothing]


def _each(sizes: Sizes, count: int) -> Sizes:
    return sizes * count if len(sizes) == 1 else sizes


@converts("convolution")
def _convolution(step: Step, x: Tensor, w: Tensor, bias: Any, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = options
    stride, padding, dilation, extra = (_each(sizes, x.ndim - 2) for sizes in (stride, padding, dilation, extra))
    window: dict[str, Any] = {"strides": stride, "pads": padding * 2, "dilations": dilation}
    if not is_float(x.dtype):
        raise GraphError("it convolves integers")
    if transposed:
        return layouts.transposed(x, w, bias, layouts.conv_slides(x, w, **window), extra, groups)
    return layouts.convolved(x, w, functools.partial(ops.conv2d, bias=bias), group=groups, **window)


def _window(step: Step, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> dict[str, Any]:
    size, stride, padding, dilation = (_each(s, _rank(step)) for s in (size, stride or size, padding, dilation))
    return {"kernel_shape": size, "strides": stride, "pads": padding * 2, "dilations": dilation}


def _rank(step: Step) -> int:
    return 3 if "3d" in step.kind else 2


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(step: Step, x: Tensor, *options: Any) -> list[Tensor]:
    window, batch = _window(step, *options[:4]), with_rank(x, _rank(step) + 2)
    results = [y := layouts.pooled(batch, ops.max_pool, options[4], **window)]
    if step.dtypes[1] is not None:
        results.append(layouts.peaks(batch, y, **window))
    return [ops.reshape(each, y.shape[-x.ndim :]) for each in results]


@converts("avg_pool2d avg_pool3d")
def _average_pool(step: Step, x: Tensor, *options: Any) -> Tensor:
    size, stride, padding, ceil_mode, count_padding, divisor = options
    window, batch = _window(step, size, stride, padding, [1]), with_rank(wide(x), _rank(step) + 2)
    if divisor == 0:
        raise GraphError("its divisor is 0")
    if divisor is None:
        y = layouts.average_pool(batch, ceil_mode, count_padding, **window)
    else:
        y = layouts.pooled(batch, sum_pool, ceil_mode, **window) / divisor
    return ops.reshape(y, y.shape[-x.ndim :])


def _even_window(x: Tensor, sizes: Sizes) -> Sizes | None:
    if not is_fixed(*x.shape[-len(sizes) :]):
        return None
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    return (
        [int(extent // count) for extent, count in pairs] if all(n and extent % n == 0 for extent, n in pairs) else None
    )


def _adapted(x: Tensor, axis: int, count: int, fill: float) -> tuple[Tensor, Array | Tensor]:
    """Each result's elements, along a new axis after this one, and how many it has."""
    if not is_fixed(extent := x.shape[axis]):
        numbers, divisor = positions(count, 0, x.ndim - axis + 1), max(count, 1)
        first, last = numbers * extent / divisor, ((numbers + 1) * extent + (divisor - 1)) / divisor
        spread = first + positions(extent // divisor + 2, 1, numbers.ndim)
        picked = take(x, ops.reshape(spread, spread.shape[:2]), axis)
        return ops.where(spread < last, picked, fill), ops.cast((last - first)[:, 0], FLOAT32)
    edges = np.arange(count + 1) * extent
    starts, ends = edges[:-1, None] // max(count, 1), -(-edges[1:, None] // max(count, 1))
    places, trailing = starts + np.arange((ends - starts).max(initial=1)), (1,) * (x.ndim - axis - 1)
    taps = ops.where((places < ends).reshape(places.shape + trailing), take(x, places.astype(INT32), axis), fill)
    return taps, (ends - starts).reshape(count, *trailing)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(step: Step, x: Tensor, sizes: Sizes) -> Tensor:
    if window := _even_window(x, sizes):
        return _average_pool(step, x, window, window, [0], False, True, None)
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        taps, counts = _adapted(wide(x), axis, int(count), 0)
        x = ops.sum(taps, axis + 1) / counts
    return x


def _peaks_and_places(x: Tensor, sizes: Sizes) -> list[Tensor]:
    """From the last axis, so that the first of equal elements counts."""
    plane = x.shape[-len(sizes) :]
    places = ops.broadcast_to(ops.reshape(positions(math.prod(plane), 0, 1), plane), x.shape)
    for axis, count in reversed([*enumerate(sizes, x.ndim - len(sizes))]):
        taps = _adapted(x, axis, int(count), -math.inf)[0]
        x, best = ops.max(taps, axis + 1), ops.argmax(taps, axis + 1, keepdims=True)
        places = ops.reshape(ops.take_along_axis(_adapted(places, axis, int(count), 0)[0], best, axis + 1), x.shape)
    return [x, places]


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(step: Step, x: Tensor, sizes: Sizes) -> list[Tensor]:
    if step.dtypes[1] is None and all(count == 1 for count in sizes):
        return [ops.max(x, range(x.ndim - len(sizes), x.ndim), keepdims=True)]
    if step.dtypes[1] is not None:
        x = ops.reshape(x, (*x.shape[: -len(sizes)], *map(int, x.shape[-len(sizes) :])))
    if window := _even_window(x, sizes):
        return _max_pool(step, x, window, window, [0], [1], False)
    if step.dtypes[1] is not None:
        return _peaks_and_places(x, sizes)
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        x = ops.max(_adapted(x, axis, int(count), -math.inf)[0], axis + 1)
    return [x]


@converts("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _antialiased(step: Step, x: Tensor, sizes: Sizes, align_corners: bool, *scales: float | None) -> Tensor:
    if align_corners or not is_float(x.dtype):
        raise GraphError("it aligns corners, or resizes integers")
    sampling = Sampling("cubic" if "cubic" in step.kind else "linear", "half_pixel", "floor", -0.5, True, True)
    # PyTorch leaves an axis of the same size alone, whatever the scale. With none, so does the arithmetic.
    rows = zip((2, 3), sizes, scales, strict=True)
    stretches = [Stretch(axis, n, s) for axis, n, s in rows if s is None or n != x.shape[axis]]
    return resample(x, stretches, sampling)
