"""The error function's relatives and the gamma function's, for float32."""

import math
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tileweld.graph.ops.elementwise import abs, equal, exp, floor, log, minimum, round, sqrt, where
from tileweld.graph.tensor import Tensor

#: B₂, B₄ and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)
#: The terms that are summed one by one, before an asymptotic series takes over.
_LEADING = 7


def polynomial(x: Tensor, coefficients: Iterable[Any]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    *others, highest = map(float, coefficients)
    y = x * highest + others.pop()
    for coefficient in reversed(others):
        y = y * x + coefficient
    return y


def fitted(x: Tensor, function: Callable[[float], float], low: float, high: float, degree: int) -> Tensor:
    """The polynomial that meets a smooth function at the Chebyshev points of a range."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return polynomial((x - (low + high) / 2) * (2 / (high - low)), np.polynomial.chebyshev.cheb2poly(series.coef))


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """exp(±x²). Rounding the square would cost digits, so its leading part is made exact."""
    leading = floor((x := minimum(abs(x), 16)) * 64) * (1 / 64)
    return exp(leading * leading * sign) * exp((x - leading) * (x + leading) * sign)


def _scaled_tail(size: Tensor) -> Tensor:
    """exp(x²) erfc(x), from 0 up."""

    def exact(t: float) -> float:
        x = 2 / t - 2
        if x < 25:
            return math.exp(x * x) * math.erfc(x) / t
        return (1 - 0.5 / x**2 + 0.75 / x**4) / (x * math.sqrt(math.pi) * t)

    t = 2 / (size + 2)
    return t * fitted(t, exact, 0, 1, 11)


def erfc(x: Tensor) -> Tensor:
    tail = _scaled_tail(abs(x)) * _exp_of_square(x, -1)
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(abs(x))
    return where(x < 0, 2 * _exp_of_square(x, 1) - tail, tail)


def _quantile(centred: Tensor, tail: Tensor) -> Tensor:
    """The normal quantile of p, from p - 1/2 and the less of p and 1 - p. Each is exact where it is used."""
    exact, root = NormalDist().inv_cdf, sqrt(-2 * log(tail))
    inner = fitted(centred * centred, lambda square: exact(0.5 + square**0.5) / square**0.5, 0, 0.35**2, 9)
    outer = root * fitted(log(root), lambda t: -exact(math.exp(-math.exp(2 * t) / 2)) / math.exp(t), 0.66, 2.67, 9)
    outer = where(tail > 0, outer, where(equal(tail, 0), math.inf, tail * math.nan))
    return where(tail > 0.15, centred * inner, where(centred < 0, -outer, outer))


def ndtri(p: Tensor) -> Tensor:
    return _quantile(p - 0.5, minimum(p, 1 - p))


def erfinv(x: Tensor) -> Tensor:
    return _quantile(x * 0.5, (1 - abs(x)) * 0.5) * math.sqrt(0.5)


def _sin_pi(x: Tensor) -> Tensor:
    """sin(πx) from -1/2 to 1/2. A device's own sine may have only an absolute accuracy."""
    return x * polynomial(x * x, [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)])


def _cot_pi(x: Tensor) -> Tensor:
    return _sin_pi(0.5 - abs(x)) / _sin_pi(x)


def lgamma(x: Tensor) -> Tensor:
    size = abs(x)
    # The roots at 1 and 2 are factors, so the result keeps its relative accuracy there.
    shifted, roots = where(size < 1, size + 1, size), (size - 1) * where(size < 1, size, size - 2)
    near = roots * fitted(shifted, lambda t: math.lgamma(t) / ((t - 1) * (t - 2)), 1, 3, 13)
    series = polynomial(1 / (size * size), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / size
    stirling = (size - 0.5) * (log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    y = where(size < 1, near - log(size), where(size < 3, near, stirling))
    reflected = math.log(math.pi) - log(abs(_sin_pi(x - round(x)))) - log(size) - y
    return where(equal(size, math.inf), math.inf, where(x < 0, reflected, y))


def digamma(x: Tensor) -> Tensor:
    start = where(x < 0, 1 - x, x)
    end = start + _LEADING
    inverse_square = 1 / (end * end)
    series = inverse_square * polynomial(inverse_square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    y = log(end) - 0.5 / end - series
    for k in reversed(range(_LEADING)):
        y = y - 1 / (start + k if k else start)
    fraction = x - round(x)
    cotangent = where(equal(fraction, 0), math.nan, _cot_pi(fraction))
    return where(x < 0, y - math.pi * cotangent, y)


def _hurwitz(s: Tensor | int, q: Tensor) -> Tensor:
    """By the Euler-Maclaurin formula, for a positive q."""
    end = q + _LEADING
    tail, term = end / (s - 1) + 0.5, s / end
    for k, b in enumerate(_BERNOULLI, 1):
        tail = tail + term * (b / math.factorial(2 * k))
        term = term * ((s + 2 * k - 1) * (s + 2 * k)) / (end * end)
    power = end**-s
    y = where(equal(power, 0), end ** (1 - s) / (s - 1), power * tail)
    for k in reversed(range(_LEADING)):
        y = y + (q + k) ** -s
    return y


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)⁻ˢ. The terms with negative bases are the difference of two such sums."""
    start = where(q < 0, q - floor(q), q)
    negatives = _hurwitz(s, 1 - start) - _hurwitz(s, 1 - q)
    y = _hurwitz(s, start) + where(q < 0, where(equal(s % 2, 0), negatives, -negatives), 0)
    y = where(q <= 0, where(equal(q, floor(q)), math.inf, where(equal(s, floor(s)), y, math.nan)), y)
    return where(s > 1, y, where(equal(s, 1), math.inf, math.nan))


def polygamma(order: int, x: Tensor) -> Tensor:
    if not order:
        return digamma(x)
    sign = 1 if order % 2 else -1
    y = _hurwitz(order + 1, where(x < 0, 1 - x, x)) * float(math.factorial(order))
    # Each derivative of the cotangent is a polynomial in it.
    derivative, fraction = Polynomial([0, math.pi]), x - round(x)
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = -y - polynomial(_cot_pi(fraction), derivative.coef)
    return where(x > 0, y * sign, where(equal(fraction, 0), sign * math.inf, reflected))
