"""The three transforms that `torch.fft`, `stft` and `istft` come to."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import tensor as graph
from tileweld.graph.ops.fourier import fourier
from tileweld.torch.dispatch import spells

aten = torch.ops.aten

_library = torch.library.Library("tileweld", "FRAGMENT")
_library.define("fourier(Tensor lines, int length, bool inverse, bool onesided) -> Tensor")


@torch.library.impl(_library, "fourier", "Meta")
def _like(lines: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    return lines.new_empty(
        len(lines), length // 2 + 1 if onesided and not inverse else length, 1 if onesided and inverse else 2
    )


@converts("fourier.tileweld")
def _fourier(step: Step, lines: graph.Tensor, length: int, inverse: bool, onesided: bool) -> graph.Tensor:
    return fourier(lines, length, inverse, onesided)


def _along(x: Tensor, dim: int, length: int, inverse: bool, onesided: bool = False) -> Tensor:
    """An inverse transform divides by the length."""
    x = x.movedim(dim, -1)
    pairs = torch.view_as_real(x) if x.is_complex() else x[..., None]
    y = torch.ops.tileweld.fourier(pairs.reshape(-1, *pairs.shape[-2:]), length, inverse, onesided)
    if not x.is_complex():
        # Two bins are real. A trace of rounding there would turn an angle from π to -π.
        places = torch.arange(2 * y.shape[1], dtype=torch.int32, device=y.device).view(-1, 2)
        y = y.masked_fill((places == 1) | (places == (-1 if length % 2 else length + 1)), 0)
    y = y[..., 0] if onesided and inverse else torch.view_as_complex(y)
    return y.view(*x.shape[:-1], y.shape[-1]).movedim(-1, dim)


def _normalized(y: Tensor, lengths: Sequence[int], normalization: int, inverse: bool) -> Tensor:
    """PyTorch counts how many times it divides by the root of the size."""
    factor = math.prod(lengths) ** (inverse - normalization / 2)
    return y if factor == 1 else y * factor


@spells(aten._fft_c2c)
def _complex_to_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    for dim in dims:
        x = _along(x, dim, x.shape[dim], not forward)
    return _normalized(x, [x.shape[dim] for dim in dims], normalization, not forward)


@spells(aten._fft_r2c)
def _real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    y = _along(x, dims[-1], x.shape[dims[-1]], False, onesided)
    for dim in dims[:-1]:
        y = _along(y, dim, x.shape[dim], False)
    return _normalized(y, [x.shape[dim] for dim in dims], normalization, False)


@spells(aten._fft_c2r)
def _complex_to_real(x: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    for dim in dims[:-1]:
        x = _along(x, dim, x.shape[dim], True)
    y = _along(x, dims[-1], length, True, True)
    return _normalized(y, [y.shape[dim] for dim in dims], normalization, True)
