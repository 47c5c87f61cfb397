"""torchvision's operators that its detectors need."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweld.torch.dispatch import composes


def register() -> None:
    """They exist once torchvision is imported, unless it was built without them."""
    for name, function in (("nms", _nms), ("roi_align", _roi_align)):
        if hasattr(torch.ops.torchvision, name):
            composes(getattr(torch.ops.torchvision, name))(function)


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    """A box stays unless a better one that stays overlaps it. All are judged at once, until no answer changes."""
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or not boxes.is_floating_point():
        return NotImplemented
    order = scores.argsort(descending=True, stable=True)
    boxes = boxes[order].to(torch.promote_types(boxes.dtype, torch.float32))
    stays, before = torch.ones_like(order, dtype=torch.bool), None
    while before is None or not torch.equal(stays, before):
        stays, before = ~(_suppresses(boxes, threshold) & stays).any(1), stays
    return order[stays]


def _suppresses(boxes: Tensor, threshold: float) -> Tensor:
    """Whether each column's box would remove each row's. It fuses into its reader, so the matrix is never stored."""
    left, top, right, bottom = boxes.unbind(1)
    width = (torch.minimum(right[:, None], right) - torch.maximum(left[:, None], left)).clamp(min=0)
    height = (torch.minimum(bottom[:, None], bottom) - torch.maximum(top[:, None], top)).clamp(min=0)
    areas, shared = (right - left) * (bottom - top), width * height
    ranks = torch.arange(len(boxes), device=boxes.device)
    return (shared / (areas[:, None] + areas - shared) > threshold) & (ranks < ranks[:, None])


class _Tap(NamedTuple):
    """Both are by region, bin and sample."""

    pixels: Tensor
    weights: Tensor


def _taps(start: Tensor, extent: Tensor, bins: int, size: int, samples: int) -> tuple[_Tap, _Tap]:
    """Along one axis: the two neighbours of each sample. With `samples` of 0 or less, there is one for each pixel."""
    step = (extent / bins)[:, None, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.round()
    if samples <= 0:  # The ceiling, which a quotient that is one bit too large mustn't raise.
        counts = counts + (counts * bins < extent[:, None, None])
        samples = max(int(counts.max()), 1)
    each_bin, each_sample = (torch.arange(count, device=start.device) for count in (bins, samples))
    places = start[:, None, None] + each_bin[:, None] * step + (each_sample + 0.5) * step / counts.clamp(min=1)
    shares = ((places >= -1) & (places <= size) & (each_sample < counts)) / counts.clamp(min=1)
    places = places.clamp(0, size - 1)
    low, fraction = places.long().clamp(0, size - 1), places - places.floor()
    return _Tap(low, shares * (1 - fraction)), _Tap((low + 1).clamp(max=size - 1), shares * fraction)


def _roi_align(x: Tensor, regions: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool) -> Any:
    if not len(regions):
        return x.new_empty(0, x.shape[1], height, width)
    corners = regions[:, 1:].float() * scale - 0.5 * aligned
    extents = corners[:, 2:] - corners[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    rows = _taps(corners[:, 1], extents[:, 1], height, x.shape[2], samples)
    columns = _taps(corners[:, 0], extents[:, 0], width, x.shape[3], samples)
    images = regions[:, 0].long()[:, None, None, None, None]
    total: Any = 0  # By region, row, column, their two samples, and channel.
    for row, column in itertools.product(rows, columns):
        pixels = x.movedim(1, 3)[images, row.pixels[:, :, None, :, None], column.pixels[:, None, :, None, :]]
        total = total + pixels * (row.weights[:, :, None, :, None] * column.weights[:, None, :, None, :])[..., None]
    return total.sum((3, 4)).movedim(3, 1).to(x.dtype)
