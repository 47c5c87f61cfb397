"""What a mixture of experts runs on. No size depends on the routing, so the host reads nothing and it compiles once."""

from typing import Any

import torch
from torch import Tensor

from tileweld.frontends.torch.composed.histograms import histogram
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.torch.dispatch import composes
from tileweld.torch.gradients import products_by_group

aten = torch.ops.aten
_library = torch.library.Library("tileweld", "FRAGMENT")
_library.define("grouped_matmul(Tensor x, Tensor experts, Tensor ends) -> Tensor")
_library.impl("grouped_matmul", lambda x, experts, ends: x.new_empty(len(x), experts.shape[2]), "Meta")
CONVERTERS["grouped_matmul.tileweld"] = CONVERTERS["_grouped_mm.default"]


@composes(aten.histc)
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    """With no range, the host reads that of x."""
    if low == high and x.numel():
        low, high = x.min().item(), x.max().item()
    if low == high:
        low, high = low - 1, high + 1
    return histogram(x, bins, low, high)


@composes(aten._grouped_mm)
def _grouped_product(a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None) -> Any:
    if bias is not None or dtype not in (None, a.dtype) or a.dtype != b.dtype or a.shape[-1] != b.shape[-2]:
        return NotImplemented
    if ends is None:
        return torch.bmm(a, b)
    if (a.ndim, b.ndim) == (2, 3) and ends.shape == b.shape[:1]:
        return torch.ops.tileweld.grouped_matmul(a, b, ends)
    if (a.ndim, b.ndim) == (3, 2) and ends.shape == a.shape[:1]:
        return torch.ops.tileweld.grouped_matmul(b.mT, a.mT, ends).mT.contiguous()
    if (a.ndim, b.ndim) == (2, 2) and ends.ndim == 1:  # The experts' gradient, where the groups divide the depth.
        return products_by_group(a.T, b, ends)
    return NotImplemented
