"""Operators that read an image at places that a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, INT32
from tileweld.errors import GraphError
from tileweld.frontends.common.layouts import conv_slides
from tileweld.frontends.onnx.converters.windows import CONV_ATTRIBUTES
from tileweld.frontends.onnx.node import Node, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.call import constant, integer, integers, sizes
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.shapes import along, as_int32, positions, take
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor

#: Along one axis of an image, the pixels that each sample reads and their weights. The taps run along the last axis.
Taps = tuple[Tensor, Tensor]


def _onto(place: Tensor, extent: int) -> Tensor:
    """The nearest place on an axis, whose extent may be symbolic."""
    return ops.minimum(ops.maximum(place, 0), extent - 1)


def _taps(place: Tensor, mode: str) -> Taps:
    place = place[..., None]
    if mode == "nearest":
        return ops.round(place), ops.broadcast_to(constant(1.0), place.shape)
    pixels = ops.floor(place) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
    d = abs(place - pixels)
    if mode == "linear":
        return pixels, 1 - d
    return pixels, ops.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3)


@converts("AffineGrid", by_value=(1,))
def _affine_grid(node: Node, *, align_corners: int = 0) -> Tensor:
    """ONNX's own definition squeezes a batch of one away."""
    theta, extents = wide(node[0]), node.integers(1)[2:]
    rank = len(extents)
    if theta.ndim != 3 or theta.shape[1:] != (rank, rank + 1):
        raise GraphError(f"{theta} must hold a matrix of {rank} by {rank + 1} for each image")
    theta = ops.reshape(theta, (theta.shape[0], *[1] * rank, rank, rank + 1))
    grid = theta[..., rank]
    for axis, extent in enumerate(sizes(extents, least=0)):
        steps, count = ops.cast(positions(extent, 1 + axis, rank + 2), FLOAT32), constant(extent, FLOAT32)
        places = 2 * steps / ops.maximum(count - 1, 1) - 1 if align_corners else (2 * steps + 1) / count - 1
        grid = grid + theta[..., rank - 1 - axis] * places
    return narrow(grid, node[0].dtype)


def _weighted(x: Tensor, image: Tensor, axes: Sequence[Taps]) -> Tensor:
    """(samples..., taps, channels) of the images that `image` numbers. A pixel outside counts as 0."""
    flat, weight, inside = image[..., None], constant([1.0]), constant([True])

    def joined(y: Tensor) -> Tensor:
        return ops.reshape(y, (*y.shape[:-2], y.shape[-2] * y.shape[-1]))

    for extent, (pixels, weights) in zip(x.shape[2:], axes, strict=True):
        flat = joined(flat[..., None] * extent + ops.cast(_onto(pixels, extent), INT32)[..., None, :])
        weight = joined(weight[..., None] * weights[..., None, :])
        inside = joined(inside[..., None] & ((pixels >= 0) & (pixels < extent))[..., None, :])
    rows = ops.reshape(ops.permute(x, (0, *range(2, x.ndim), 1)), (x.shape[0] * math.prod(x.shape[2:]), x.shape[1]))
    return ops.where(inside[..., None], ops.cast(take(rows, flat), FLOAT32) * weight[..., None], 0)


_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


@converts("GridSample", lacks=one_of(mode=tuple(_MODES), padding_mode=("zeros", "border", "reflection")))
def _grid_sample(node: Node, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0) -> Tensor:
    x, grid, mode = node[0], wide(node[1]), _MODES[mode]
    if grid.ndim != x.ndim or x.ndim < 3 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise GraphError(f"{grid} must hold a coordinate for each spatial axis of {x}, for each batch")

    def padded(place: Tensor, extent: int) -> Tensor:
        if padding_mode == "reflection":
            low, length = (0, extent - 1) if align_corners else (-0.5, extent)
            span = ops.maximum(constant(length, FLOAT32), 1)
            place = low + span - abs((place - low) % (2 * span) - span)
        return place if padding_mode == "zeros" else _onto(place, extent)

    points, axes = ops.reshape(grid, (x.shape[0], math.prod(grid.shape[1:-1]), x.ndim - 2)), []
    for axis, extent in enumerate(x.shape[2:]):
        unit = points[..., -1 - axis] + 1
        place = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        pixels, weights = _taps(place if mode == "cubic" else padded(place, extent), mode)
        axes.append((padded(pixels, extent) if mode == "cubic" else pixels, weights))
    y = ops.sum(_weighted(x, positions(x.shape[0], 0, 2), axes), 2)
    return narrow(ops.reshape(ops.permute(y, (0, 2, 1)), (*x.shape[:2], *grid.shape[1:-1])), x.dtype)


def _images(node: Node, numbers: Tensor, x: Tensor) -> Tensor:
    require_rank(x, 4, "NCHW")
    return required(
        numbers, (numbers >= 0) & (numbers < x.shape[0]), f"{node.info.label}: a batch index is out of range"
    )


@converts(
    "RoiAlign", lacks=one_of(mode=("avg", "max"), coordinate_transformation_mode=("half_pixel", "output_half_pixel"))
)
def _roi_align(
    node: Node,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    x, centred = node[0], node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    images, rois = (
        _images(node, as_int32(node[2]), x),
        ops.reshape(wide(node[1]), (node[2].size, 4)) * spatial_scale - centred / 2,
    )
    axes, counts = [], constant(1.0)
    # The axes are: region, row of bins, column of bins, sample's row, sample's column.
    for axis, bins in enumerate(integers((output_height, output_width), "the output's size", least=1)):
        extent, start, end = x.shape[2 + axis], along(rois[:, 1 - axis], 0, 5), along(rois[:, 3 - axis], 0, 5)
        size = (end - start if centred else ops.maximum(end - start, 1)) / bins
        most, count = sampling_ratio, constant(float(sampling_ratio))
        if sampling_ratio <= 0:
            most, count = -(-extent * 3 // (2 * bins)) + 1, ops.ceil(size)
            advice = "a region is far larger than the image. Clip the regions, or set sampling_ratio"
            count = required(count, count <= most, f"{node.info.label}: {advice}")
        samples = ops.cast(positions(most, 3 + axis, 5), FLOAT32)
        place = (
            start
            + size * ops.cast(positions(bins, 1 + axis, 5), FLOAT32)
            + (samples + 0.5) * size / ops.maximum(count, 1)
        )
        pixels, weights = _taps(_onto(place, extent), "linear")
        axes.append((ops.where(((place >= -1) & (place <= extent))[..., None], pixels, -1), weights))
        counts = ops.where(samples < count, counts * count, 0)
    counts, values = counts[..., None, None], _weighted(x, along(images, 0, 5), axes)
    if mode == "avg":
        y = ops.sum(ops.where(counts > 0, values / counts, 0), (3, 4, 5))
    else:
        y = ops.max(ops.where(counts > 0, values, -np.inf), (3, 4, 5))
        y = ops.where(ops.equal(y, -np.inf), 0, y)
    return narrow(ops.permute(y, (0, 3, 1, 2)), x.dtype)


@converts("MaxRoiPool")
def _max_roi_pool(node: Node, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    x, rois = node[0], ops.reshape(wide(node[1]), (-1, 5))
    y, empty = take(x, _images(node, ops.cast(rois[:, 0], INT32), x)), constant(False)
    corners = ops.cast(ops.sign(rois) * ops.floor(abs(rois * spatial_scale) + 0.5), INT32)
    for axis, bins in enumerate(integers(pooled_shape, "pooled_shape", 2, least=1)):
        start, end = along(corners[:, 2 - axis], 0, 5), along(corners[:, 4 - axis], 0, 5)
        size, number = ops.maximum(end - start + 1, 1), positions(bins, 2 + axis, 5)
        offset = positions(x.shape[2 + axis], 3 + axis, 5) - start
        inside = (offset >= size * number / bins) & (offset < (size * (number + 1) + bins - 1) / bins)
        spread = ops.reshape(y, (*y.shape[: 2 + axis], 1, *y.shape[2 + axis :]))
        y, empty = ops.max(ops.where(inside, spread, -np.inf), 3 + axis), empty | ~ops.max(inside, 3 + axis)
    return ops.where(empty, 0, y)


@converts("DeformConv", shared=CONV_ATTRIBUTES)
def _deform_conv(node: Node, *, group: int = 1, offset_group: int = 1, **attributes: Any) -> Tensor:
    x, w, groups = node[0], node[1], integer(group, "group", least=1)
    slides, fields = conv_slides(x, w, **attributes), integer(offset_group, "offset_group", least=1)
    steps, taps, (batch, channels) = [slide.steps for slide in slides], math.prod(w.shape[2:]), x.shape[:2]
    shape = (batch * fields, taps, math.prod(steps))
    offsets = ops.reshape(wide(node[2]), (*shape[:2], len(slides), shape[2]))
    windows, outputs = (np.indices(sizes).reshape(len(slides), -1) for sizes in (w.shape[2:], steps))
    axes = [
        _taps(offsets[:, :, at] + windows[at, :, None] * s.dilation + (outputs[at] * s.stride - s.before), "linear")
        for at, s in enumerate(slides)
    ]
    images = ops.reshape(x, (shape[0], channels // fields, *x.shape[2:]))
    patches = ops.sum(_weighted(images, positions(shape[0], 0, 3), axes), 3)
    if node.has(4):
        patches *= ops.reshape(wide(node[4]), (*shape, 1))
    columns = ops.reshape(ops.permute(patches, (0, 3, 1, 2)), (batch, groups, -1, shape[2]))
    y = ops.reshape(ops.reshape(wide(w), (groups, w.shape[0] // groups, -1)) @ columns, (batch, w.shape[0], *steps))
    return narrow(y + along(wide(node[3]), 1, y.ndim) if node.has(3) else y, x.dtype)
