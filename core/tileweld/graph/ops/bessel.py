"""Bessel functions of order 0 and 1, for float32: a power series near 0, and beyond that an amplitude in 1 / x."""

import math
from collections.abc import Callable

import numpy as np

from tileweld.graph.ops.elementwise import abs, cos, equal, exp, log, rsqrt, sin, where
from tileweld.graph.ops.special import fitted, polynomial
from tileweld.graph.tensor import Tensor

#: Where the series end. That of I has no terms that cancel, so it reaches further.
_NEAR, _NEAR_FOR_I = 2, 8


def _digamma(n: int) -> float:
    return sum(1 / k for k in range(1, n)) - np.euler_gamma


def _series(x: Tensor, order: int, sign: int, count: int = 8, weight: Callable[[int], float] = lambda k: 1) -> Tensor:
    """J with a sign of -1, and I with 1."""
    terms = [sign**k * weight(k) / (math.factorial(k) * math.factorial(k + order)) for k in range(count)]
    y = polynomial(x * x * 0.25, terms)
    return y * x * 0.5 if order else y


def _logarithmic(x: Tensor, order: int, sign: int) -> Tensor:
    """What the series of Y and of K share."""
    weighted = _series(x, order, sign, weight=lambda k: (_digamma(k + 1) + _digamma(k + order + 1)) / 2)
    y = log(x * 0.5) * _series(x, order, sign) - weighted
    return y + sign / x if order else y


def _amplitude(order: int, w: complex) -> complex:
    """Hankel's integral, by the trapezoidal rule. It is 1 at 0. K has it at 1 / 2x, and J + iY at i / 2x."""
    t = np.linspace(-7, 7, 281)
    weights = np.exp(-t * t) * t ** (2 * order)
    return complex((weights * (1 + w * t * t) ** (order - 0.5)).sum() / weights.sum())


def _waves(x: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """J and Y, far from 0. The phase is turned after the sine and cosine, since adding to x would round it."""
    turn = np.exp(-0.25j * np.pi * (2 * order + 1)) * math.sqrt(2 / math.pi)
    real = fitted(1 / x, lambda t: (turn * _amplitude(order, 0.5j * t)).real, 0, 1 / _NEAR, 8)
    imag = fitted(1 / x, lambda t: (turn * _amplitude(order, 0.5j * t)).imag, 0, 1 / _NEAR, 8)
    return (real * cos(x) - imag * sin(x)) * rsqrt(x), (real * sin(x) + imag * cos(x)) * rsqrt(x)


def _with_parity(y: Tensor, x: Tensor, order: int) -> Tensor:
    return where(x < 0, -y, y) if order else y


def bessel_j(x: Tensor, order: int) -> Tensor:
    return where(abs(x) < _NEAR, _series(x, order, -1), _with_parity(_waves(abs(x), order)[0], x, order))


def bessel_y(x: Tensor, order: int) -> Tensor:
    y = where(x < _NEAR, _logarithmic(x, order, -1) * (2 / math.pi), _waves(x, order)[1])
    return where(equal(x, 0), -math.inf, y)


def bessel_i(x: Tensor, order: int, scaled: bool = False) -> Tensor:
    """Scaled, it is divided by exp(|x|)."""

    def exact(t: float) -> float:
        """Its integral over a period. Where x is large, only the angles near 0 count."""
        angles, step = np.linspace(0, min(math.pi, 10 * math.sqrt(t)), 101, retstep=True)
        heights = np.exp((np.cos(angles) - 1) / t) * np.cos(order * angles)
        return float((heights[1:] + heights[:-1]).sum() * step / (2 * math.pi * math.sqrt(t)))

    size, near = abs(x), _series(x, order, 1, 16)
    far = _with_parity(fitted(1 / size, exact, 0, 1 / _NEAR_FOR_I, 6) * rsqrt(size), x, order)
    if scaled:
        return where(size < _NEAR_FOR_I, near * exp(-size), far)
    return where(size < _NEAR_FOR_I, near, far * exp(size))


def bessel_k(x: Tensor, order: int, scaled: bool = False) -> Tensor:
    """Scaled, it is multiplied by exp(x)."""
    near = _logarithmic(x, order, 1) * (1 if order else -1)
    far = fitted(1 / x, lambda t: _amplitude(order, t / 2).real * math.sqrt(math.pi / 2), 0, 1, 10) * rsqrt(x)
    y = where(x < 1, near * exp(x), far) if scaled else where(x < 1, near, far * exp(-x))
    return where(equal(x, 0), math.inf, y)
