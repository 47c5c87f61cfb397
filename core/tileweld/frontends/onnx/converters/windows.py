"""Convolutions and pooling. Each is Tileweld's NHWC operator between two permutes, which the compiler cancels."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, NodeInfo, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.call import integer, integers
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.windows import Slide, slides
from tileweld.graph.tensor import Tensor

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_POOL_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")
_known_padding = one_of(auto_pad=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def conv_lacks(info: NodeInfo) -> Iterable[str]:
    yield from _known_padding(info)
    weights = info.ranks.get(3 if info.op_type == "QLinearConv" else 1, 0)
    if (count := max(len(info.attributes.get("kernel_shape", ())), weights - 2)) > 2:
        yield f"{count} spatial axes"


def _pool_lacks(info: NodeInfo) -> Iterable[str]:
    yield from _known_padding(info)
    if any(info.outputs[1:]):
        yield "the output Indices"


def to_nhwc(x: Tensor) -> Tensor:
    """Also takes OIHW weights to OHWI. A single spatial axis becomes the width."""
    if x.ndim not in (3, 4):
        raise GraphError(f"{x} has rank {x.ndim}, and Tileweld convolves along 1 or 2 axes only: rank 3 or 4")
    x = ops.permute(x, (0, *range(2, x.ndim), 1))
    return x if x.ndim == 4 else ops.reshape(x, (x.shape[0], 1, *x.shape[1:]))


def from_nhwc(y: Tensor, rank: int) -> Tensor:
    y = y if rank == 4 else ops.reshape(y, (y.shape[0], *y.shape[2:]))
    return ops.permute(y, (0, rank - 1, *range(1, rank - 1)))


def _slides(
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> list[Slide]:
    count = x.ndim - 2
    if len(kernel_shape) != count or not count:
        raise GraphError(f"the window {tuple(kernel_shape)} must have a size for each axis of {x} but the first two")
    if auto_pad != "NOTSET" and any(pads):
        raise GraphError(f"it has both auto_pad={auto_pad} and pads={pads}, and may have only one")
    padding = integers(pads or 0, "pads", 2 * count) if auto_pad == "NOTSET" else auto_pad
    return slides(x.shape[2:], kernel_shape, strides or 1, padding, dilations or 1)


def _conv_slides(x: Tensor, w: Tensor, kernel_shape: Sequence[int] = (), **attributes: Any) -> list[Slide]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise GraphError(f"kernel_shape is {kernel_shape}, but the weights {w} have a window of {w.shape[2:]}")
    return _slides(x, w.shape[2:], **attributes)


def _options(axes: Sequence[Slide]) -> dict[str, Any]:
    return {
        "stride": [slide.stride for slide in axes],
        "padding": [(slide.before, slide.after) for slide in axes],
        "dilation": [slide.dilation for slide in axes],
    }


def _planar(axes: list[Slide]) -> list[Slide]:
    return [Slide(1, 1, 1, 1), *axes][-2:]


def conv_options(x: Tensor, w: Tensor, group: int = 1, **attributes: Any) -> dict[str, Any]:
    """ONNX's attributes, as the arguments of `conv2d`."""
    return {**_options(_planar(_conv_slides(x, w, **attributes))), "groups": group}


@converts("Conv", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _conv(node: Node, **attributes: Any) -> Tensor:
    x, w = node[0], node[1]
    return from_nhwc(ops.conv2d(to_nhwc(x), to_nhwc(w), node.get(2), **conv_options(x, w, **attributes)), x.ndim)


@converts("ConvTranspose", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _conv_transpose(
    node: Node, *, output_padding: Sequence[int] = (), output_shape: Sequence[int] = (), **attributes: Any
) -> Tensor:
    x, w = node[0], node[1]
    image, groups = to_nhwc(x), integer(attributes.pop("group", 1), "group", least=1)
    rule, axes = attributes.get("auto_pad", "NOTSET"), _conv_slides(x, w, **attributes)
    extra = integers(output_padding or 0, "output_padding", len(axes))
    if output_shape or rule.startswith("SAME"):
        sizes = output_shape[-len(axes) :] or [slide.extent * slide.stride for slide in axes]
        for at, (slide, size) in enumerate(zip(axes, integers(sizes, "output_shape", len(axes)), strict=True)):
            total = slide.stride * (slide.extent - 1) + extra[at] + slide.span - size
            before = max(total + (rule != "SAME_UPPER"), 0) // 2
            axes[at] = slide._replace(before=before, after=total - before)
    if w.shape[0] != x.shape[1] or w.shape[0] % groups:
        raise GraphError(f"{x} has {x.shape[1]} channels, but the weights {w} take {w.shape[0]}, in {groups} groups")
    depth, share, window = w.shape[0] // groups, w.shape[1], (1, *w.shape[2:])[-2:]
    w = ops.permute(ops.reshape(w, (groups, depth, share, *window)), (0, 2, 3, 4, 1))
    w = ops.reshape(w, (groups * share, *window, depth))
    options = _options(_planar(axes))
    y = ops.conv2d_transpose(image, w, node.get(2), output_padding=(0, *extra)[-2:], groups=groups, **options)
    return from_nhwc(y, x.ndim)


def _pool(x: Tensor, pool: Any, ceil_mode: int, **attributes: Any) -> Tensor:
    axes = _slides(x, **attributes)
    # With auto_pad, the specification's sizes are the same in both modes.
    ceil = bool(ceil_mode) and attributes.get("auto_pad", "NOTSET") == "NOTSET"
    y = ops.permute(x, (0, *range(2, x.ndim), 1))
    # Both kinds are separable, so more than two axes are pooled two at a time.
    for first in range(0, len(axes), 2):
        some = axes[first : first + 2]
        head, tail = y.shape[: first + 1], y.shape[first + 1 + len(some) :]
        y = ops.reshape(y, (math.prod(head), *(slide.extent for slide in some), math.prod(tail)))
        y = pool(y, [slide.window for slide in some], ceil_mode=ceil, **_options(some))
        y = ops.reshape(y, (*head, *y.shape[1:-1], *tail))
    return ops.permute(y, (0, x.ndim - 1, *range(1, x.ndim - 1)))


# `storage_order` concerns only the output Indices, which is refused.
@converts("MaxPool", lacks=_pool_lacks, shared=_POOL_ATTRIBUTES)
def _max_pool(node: Node, *, ceil_mode: int = 0, storage_order: int = 0, **attributes: Any) -> Tensor:
    return _pool(node[0], ops.max_pool, ceil_mode, **attributes)


@converts("AveragePool", lacks=_pool_lacks, shared=_POOL_ATTRIBUTES)
def _average_pool(node: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    x, pool = node[0], functools.partial(ops.average_pool, count_padding=bool(count_include_pad))
    axes = _slides(x, **attributes)
    if ceil_mode and count_include_pad and any(s.dilation > 1 and s.rounded_up() != s for s in axes):
        # Without dilation PyTorch settles it, and so does ONNX Runtime: the overhang isn't counted.
        raise GraphError(
            "a dilated window overhangs the padding, and ONNX's tests and ONNX Runtime disagree on whether "
            "count_include_pad counts that part. Export the model with explicit padding instead of ceil_mode"
        )
    return narrow(_pool(wide(x), pool, ceil_mode, **attributes), x.dtype)
