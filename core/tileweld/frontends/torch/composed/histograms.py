"""Counting by bins."""

import math
from typing import Any

import torch
from torch import Tensor

from tileweld.frontends.torch.composed.table import decomposes

#: Up to so many pairs of an element and a bin, comparing them all is one small kernel. A scatter takes several.
_FEW_PAIRS = 2**22


@decomposes(torch.ops.aten.histc)
def histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    """For a range that is given. It takes integers too, as CUDA's does."""
    if bins < 1 or x.dtype in (torch.bool, torch.float64) or not (low < high and math.isfinite(high - low)):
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
    if x.numel() * bins <= _FEW_PAIRS:
        hits = (places == torch.arange(bins, device=x.device)[:, None]) & is_counted
        return hits.sum(1, dtype=torch.int32).to(x.dtype)
    return places.new_zeros(bins, dtype=torch.int32).index_add(0, places, is_counted.int()).to(x.dtype)
