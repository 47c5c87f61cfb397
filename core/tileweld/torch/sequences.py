"""Elementwise operators that follow a recurrence, for as many steps as their values ask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileweld.torch.dispatch import spells
from tileweld.torch.stepping import repeated

aten = torch.ops.aten
#: From x, the degree k, and the polynomials of degrees k and k - 1, to the next.
Next = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
#: The host waits for each step, so for a higher degree PyTorch's closed forms are the better way.
_HIGHEST_DEGREE = 4096


def _chebyshev(x: Tensor, k: Tensor, p: Tensor, before: Tensor) -> Tensor:
    return 2 * x * p - before


#: The slope and the constant of the polynomial of degree 1, and the recurrence.
_FAMILIES: dict[str, tuple[int, int, Next]] = {
    "chebyshev_polynomial_t": (1, 0, _chebyshev),
    "chebyshev_polynomial_u": (2, 0, _chebyshev),
    "chebyshev_polynomial_v": (2, -1, _chebyshev),
    "chebyshev_polynomial_w": (2, 1, _chebyshev),
    "hermite_polynomial_h": (2, 0, lambda x, k, p, before: 2 * x * p - 2 * k * before),
    "hermite_polynomial_he": (1, 0, lambda x, k, p, before: x * p - k * before),
    "laguerre_polynomial_l": (-1, 1, lambda x, k, p, before: ((2 * k + 1 - x) * p - k * before) / (k + 1)),
    "legendre_polynomial_p": (1, 0, lambda x, k, p, before: ((2 * k + 1) * x * p - k * before) / (k + 1)),
}


def _polynomial(slope: int, constant: int, following: Next, is_shifted: bool, x: Tensor, degrees: Tensor) -> Any:
    x, degrees = torch.broadcast_tensors(x.float(), degrees.float().trunc())
    if not (highest := degrees.max().item() if x.numel() else 0) <= _HIGHEST_DEGREE:
        return NotImplemented
    x = 2 * x - 1 if is_shifted else x

    def step(number: Tensor, p: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        k = number[0].float() + 1
        return torch.where(k < degrees, following(x, k, p, before), p), p

    p, _ = repeated(max(int(highest) - 1, 0), step, slope * x + constant, torch.ones_like(x))
    return torch.where(degrees > 0, p, degrees == 0)


for _name, _family in _FAMILIES.items():
    spells(getattr(aten, f"special_{_name}"))(functools.partial(_polynomial, *_family, False))
    if _family[2] is _chebyshev:
        spells(getattr(aten, f"special_shifted_{_name}"))(functools.partial(_polynomial, *_family, True))


@spells(aten.gcd)
def _gcd(a: Tensor, b: Tensor) -> Any:
    """Euclid's algorithm."""
    if (dtype := torch.result_type(a, b)) == torch.bool or dtype.is_floating_point:
        return NotImplemented

    def step(number: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(b == 0, a, b), a.fmod(torch.where(b == 0, 1, b))

    a, b = torch.broadcast_tensors(a.to(dtype).abs(), b.to(dtype).abs())
    while b.any():
        a, b = repeated(4, step, a, b)
    return a
