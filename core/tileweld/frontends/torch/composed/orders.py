"""Order statistics, and the running sum of exponentials."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileweld.frontends.torch.composed.table import decomposes

aten = torch.ops.aten


def _picked(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]) -> Any:
    """`rank` takes the sorted lines, along the last axis, and gives a position in each."""
    if not x.numel() or x.dtype == torch.bool or x.is_complex():
        return NotImplemented
    lines, order = x.reshape(x.shape or 1).movedim(dim, -1).sort(stable=True)
    place = rank(lines)
    results = (each.gather(-1, place).movedim(-1, dim) for each in (lines, order))
    return tuple((each if keepdim and x.ndim else each.squeeze(dim)).contiguous() for each in results)


@decomposes(aten.kthvalue)
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not 1 <= k <= (x.shape or [1])[dim]:
        return NotImplemented
    return _picked(x, dim, keepdim, lambda lines: torch.full_like(lines[..., :1], k - 1, dtype=torch.int64))


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    def rank(lines: Tensor) -> Tensor:
        """NaN is sorted last."""
        count = (lines == lines).sum(-1, keepdim=True)
        middle = (count - 1).clamp(min=0) >> 1
        return middle if skips_nan else torch.where(count < lines.shape[-1], count, middle)

    if dim is not None:
        return _picked(x, dim, keepdim, rank)
    found = _picked(x.reshape(-1), 0, False, rank)
    return found if found is NotImplemented else found[0]


decomposes(aten.median, aten.median.dim)(functools.partial(_median, False))
decomposes(aten.nanmedian, aten.nanmedian.dim)(functools.partial(_median, True))


@decomposes(aten.mode)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    def rank(lines: Tensor) -> Tensor:
        """The end of the first of the longest runs."""
        places = torch.arange(lines.shape[-1], dtype=torch.int32, device=x.device)
        before = torch.cat([lines[..., :1], lines[..., :-1]], -1)
        starts = torch.where(lines != before, places, 0).cummax(-1).values
        return (places - starts).argmax(-1, keepdim=True)

    return _picked(x, dim, keepdim, rank)


@decomposes(aten.logcumsumexp, aten._logcumsumexp)
def _running_log_sum(x: Tensor, dim: int) -> Any:
    """Each pass doubles the stretch that an element has summed. One shift for a whole line would lose its start."""
    if not x.is_floating_point():
        return NotImplemented
    y, shift = x.reshape(x.shape or 1).movedim(dim, -1).to(torch.promote_types(x.dtype, torch.float32)), 1
    while shift < y.shape[-1]:
        y = torch.logaddexp(y, aten.constant_pad_nd(y[..., :-shift], [shift, 0], -math.inf))
        shift *= 2
    return y.movedim(-1, dim).reshape(x.shape).to(x.dtype, copy=True, memory_format=torch.contiguous_format)
