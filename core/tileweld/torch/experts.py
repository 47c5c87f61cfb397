"""What a mixture of experts runs on. No size depends on the routing, so the host reads nothing and it compiles once."""

import math
from typing import Any

import torch
from torch import Tensor

from tileweld.torch.dispatch import composes

aten = torch.ops.aten


@composes(aten.histc)
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    """It takes integers too, as CUDA's does."""
    if low == high and x.numel():
        low, high = x.min().item(), x.max().item()
    if low == high:
        low, high = low - 1, high + 1
    if bins < 1 or x.dtype == torch.bool or not (low < high and math.isfinite(high - low)):
        return NotImplemented
    if x.is_floating_point():
        values = x.flatten().float()
        scaled = (values - low) * bins
        places = (scaled / (high - low)).round()  # A device's quotient may fall just short of a whole number.
        places = places - (places * (high - low) > scaled).float()
    else:
        values, low, high = x.flatten().long(), int(low), int(high)
        places = (values - low) * bins // (high - low)
    is_counted = (values >= low) & (values <= high)
    places = torch.where(is_counted, places.clamp(0, bins - 1), 0).long()
    return places.new_zeros(bins, dtype=torch.int32).index_add(0, places, is_counted.int()).to(x.dtype)


@composes(aten._grouped_mm)
def _grouped_product(a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None) -> Any:
    if bias is not None or dtype not in (None, a.dtype):
        return NotImplemented
    if ends is None:
        return torch.bmm(a, b)
    if (a.ndim, b.ndim) == (2, 3) and ends.shape == b.shape[:1]:
        return _by_rows(a, b, ends)
    if (a.ndim, b.ndim) == (3, 2) and ends.shape == a.shape[:1]:
        return _by_rows(b.mT, a.mT, ends).mT.contiguous()
    return NotImplemented


def _by_rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each group of rows is padded to whole tiles of the mean group's height, which at most doubles the work."""
    count, groups = len(x), len(weights)
    height = max(-(-count // groups), 1)
    tiles = torch.arange((count + groups * (height - 1)) // height, dtype=ends.dtype, device=x.device)
    rows = torch.arange(count, dtype=ends.dtype, device=x.device)
    lengths = torch.diff(ends, prepend=ends.new_zeros(1))
    padded = (lengths + (height - 1)) // height * height
    padded_ends = padded.cumsum(0, dtype=ends.dtype)
    #: How far the padding moves each group's rows.
    shifts = (padded_ends - padded) - (ends - lengths)

    def group_of(places: Tensor, bounds: Tensor) -> Tensor:
        return torch.searchsorted(bounds, places, right=True, out_int32=True).clamp(max=groups - 1)

    chosen = group_of(tiles * height, padded_ends)
    sources = (tiles * height - shifts[chosen])[:, None] + torch.arange(height, dtype=ends.dtype, device=x.device)
    products = torch.bmm(x[sources.clamp(0, count - 1)], weights[chosen]).flatten(0, 1)
    places = (rows + shifts[group_of(rows, ends)]).clamp(0, len(products) - 1)
    return torch.where((rows < ends[-1])[:, None], products[places], 0)
