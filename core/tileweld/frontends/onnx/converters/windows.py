"""Convolutions and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, INT64
from tileweld.errors import GraphError
from tileweld.frontends.common.layouts import (
    average_pool,
    conv_slides,
    convolved,
    flat_places,
    peaks,
    pooled,
    slides_of,
    transposed,
)
from tileweld.frontends.onnx.node import Node, Result, Typed, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.call import constant, integer, integers
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.shapes import take
from tileweld.graph.ops.windows import slides, sum_pool
from tileweld.graph.tensor import Tensor, counting

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
POOL_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
conv_lacks = one_of(auto_pad=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


@converts("Conv", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def conv(node: Node, **attributes: Any) -> Tensor:
    if (pair := node.quantized_operands(0)) is None:
        return convolved(node[0], node[1], functools.partial(ops.conv2d, bias=node.get(2)), **attributes)
    x, w = pair

    def planar(image: Tensor, weights: Tensor, **options: Any) -> Tensor:
        sums = ops.conv2d_integer(image, weights, None, x.zero_point, w.zero_point, **options)
        y = ops.cast(sums, FLOAT32) * (wide(x.scale) * wide(w.scale))
        return narrow(y + wide(node[2]) if node.has(2) else y, node[0].dtype)

    return convolved(x.codes, w.codes, planar, x.zero_point, **attributes)


@converts("ConvTranspose", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _conv_transpose(
    node: Node, *, output_padding: Sequence[int] = (), output_shape: Sequence[int] = (), **attributes: Any
) -> Tensor:
    x, w = node[0], node[1]
    groups = integer(attributes.pop("group", 1), "group", least=1)
    rule, axes = attributes.get("auto_pad", "NOTSET"), conv_slides(x, w, **attributes)
    extra = integers(output_padding or 0, "output_padding", len(axes))
    if output_shape or rule.startswith("SAME"):
        wanted = output_shape[-len(axes) :] or [slide.extent * slide.stride for slide in axes]
        if len(wanted) != len(axes):
            raise GraphError(f"output_shape must have {len(axes)} sizes, but is {output_shape}")
        for at, (slide, size) in enumerate(zip(axes, wanted, strict=True)):
            total = slide.stride * (slide.extent - 1) + extra[at] + slide.span - size
            before = max(total + (rule != "SAME_UPPER"), 0) // 2
            axes[at] = slide._replace(before=before, after=total - before)
    if w.shape[0] != x.shape[1] or w.shape[0] % groups:
        raise GraphError(f"{x} has {x.shape[1]} channels, but the weights {w} take {w.shape[0]}, in {groups} groups")
    return transposed(x, w, node.get(2), axes, extra, groups)


@converts("MaxPool", lacks=conv_lacks, shared=POOL_ATTRIBUTES)
def _max_pool(node: Node, *, ceil_mode: int = 0, storage_order: int = 0, **attributes: Any) -> Result | list[Result]:
    x = node[0]
    y = pooled(x, ops.max_pool, ceil_mode, **attributes)
    if not any(node.info.outputs[1:]):
        return y
    firsts = np.arange(math.prod(x.shape[:2])) * math.prod(x.shape[2:])
    return [
        y,
        Typed(peaks(x, y, storage_order, **attributes) + firsts.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), INT64),
    ]


@converts("MaxUnpool", by_value=(2,), shared=POOL_ATTRIBUTES)
def _max_unpool(
    node: Node, *, kernel_shape: Sequence[int], pads: Sequence[int] = (), strides: Sequence[int] = ()
) -> Tensor:
    x = node[0]
    sizes = [
        (s.extent - 1) * s.stride + s.span - s.before - s.after
        for s in slides_of(x, kernel_shape, "NOTSET", pads, strides)
    ]
    shape = integers(node.integers(2, [*x.shape[:2], *sizes]), "output_shape", x.ndim, least=0)
    zeros = ops.broadcast_to(constant(0, x.dtype), (math.prod(shape),))
    return ops.reshape(ops.scatter(zeros, ops.reshape(node[1], x.size), ops.reshape(x, x.size)), shape)


@converts("Col2Im", by_value=(1, 2))
def _col2im(
    node: Node, *, pads: Sequence[int] = (), strides: Sequence[int] = (), dilations: Sequence[int] = ()
) -> Tensor:
    """Each pixel sums what the windows that cover it hold for it."""
    x, image = node[0], integers(node.integers(1), "image_shape", least=1)
    axes = slides(image, node.integers(2), strides or 1, integers(pads or 0, "pads", 2 * len(image)), dilations or 1)
    taps, count = math.prod(s.window for s in axes), math.prod(s.steps for s in axes)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != count:
        raise GraphError(f"{x} must hold {count} windows, with {taps} elements for each channel")
    pairs = (
        np.divmod(counting(s.extent)[:, None] + s.before - np.arange(s.window) * s.dilation, s.stride) for s in axes
    )
    places = flat_places([np.where(between, -1, step) for step, between in pairs], [s.steps for s in axes])
    columns = ops.reshape(x, (x.shape[0], x.shape[1] // taps, taps * count))
    parts = take(columns, np.maximum(places, 0) + np.arange(taps) * count, 2)
    return ops.reshape(ops.sum(ops.where(places >= 0, parts, 0), 3), (*columns.shape[:2], *image))


@converts("LpPool", lacks=conv_lacks, shared=POOL_ATTRIBUTES)
def _lp_pool(node: Node, *, p: int = 2, ceil_mode: int = 0, **attributes: Any) -> Tensor:
    x = node[0]
    return narrow(
        pooled(abs(wide(x)) ** integer(p, "p", least=1), sum_pool, ceil_mode, **attributes) ** (1 / p), x.dtype
    )


@converts("AveragePool", lacks=conv_lacks, shared=(*POOL_ATTRIBUTES, "ceil_mode", "count_include_pad"))
def _average_pool(node: Node, **attributes: Any) -> Tensor:
    return average_pool(node[0], **attributes)
