"""Pooling and sampling at places that a tensor gives."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.frontends.torch.composed.table import decomposes

aten = torch.ops.aten


@decomposes(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def _fractional(x: Tensor, window: Sequence[int], sizes: Sequence[int], samples: Tensor) -> Any:
    """Graham, "Fractional Max-Pooling" (2014). `samples` has a number for each image, channel and axis."""
    if x.dtype != torch.float32 or not x.numel():  # PyTorch works out the windows in x's own type.
        return NotImplemented
    rank = len(window)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    samples = samples.reshape(-1, rank)[: len(planes)]
    places: Any = 0
    for axis, (extent, taps, count) in enumerate(zip(x.shape[-rank:], window, sizes, strict=True)):
        share, steps = samples[:, 1 - axis if rank == 2 else axis, None], torch.arange(count, device=x.device)
        ratio = (extent - taps) / max(count - 1, 1)
        starts = torch.where(steps < count - 1, ((steps + share) * ratio).int() - (share * ratio).int(), extent - taps)
        shape = [len(planes), *[1] * 2 * rank]
        shape[1 + axis], shape[1 + rank + axis] = count, taps
        places = places * extent + (starts[..., None] + torch.arange(taps, device=x.device)).reshape(shape)
    places = places.flatten(-rank).long()
    peaks, best = planes.gather(1, places.flatten(1)).reshape(places.shape).max(-1, keepdim=True)
    return tuple(each.reshape(*x.shape[:-rank], *sizes) for each in (peaks, places.gather(-1, best)))


def _coordinate(unit: Tensor, extent: int, padding: int, align_corners: bool) -> Tensor:
    """Paddings 0, 1 and 2 are zeros, the border and reflection."""
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    place = (unit + 1) * (span / 2)
    if padding == 2:
        place = span - (place.abs() % (2 * span) - span).abs() if span else torch.zeros_like(place)
    return (place + low).nan_to_num(0).clamp(0, extent - 1) if padding else place + low


@decomposes(aten.grid_sampler_3d)
def _grid_sample(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Any:
    """Interpolations 0 and 1 are linear and nearest."""
    if interpolation > 1 or grid.dtype != x.dtype:
        return NotImplemented
    sizes, neighbours = grid.shape[1:4], []
    grid = grid.to(torch.promote_types(x.dtype, torch.float32)).flatten(1, 3)
    for axis, extent in enumerate(x.shape[2:]):
        place = _coordinate(grid[:, None, :, 2 - axis], extent, padding, align_corners)
        below = place.round() if interpolation else place.floor()
        neighbours.append([(below, 1)] if interpolation else [(below, below + 1 - place), (below + 1, place - below)])
    total: Any = 0
    for corner in itertools.product(*neighbours):
        flat, is_inside, weight = 0, True, 1
        for (place, share), extent in zip(corner, x.shape[2:], strict=True):
            flat, is_inside = flat * extent + place.int(), (place >= 0) & (place < extent) & is_inside
            weight = weight * share
        index = torch.where(is_inside, flat, 0).long().expand(-1, x.shape[1], -1)
        total = total + torch.where(is_inside, x.flatten(2).gather(2, index) * weight, 0)
    return total.to(x.dtype).unflatten(2, sizes)
