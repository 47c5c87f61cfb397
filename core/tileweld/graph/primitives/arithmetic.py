"""The register arithmetic of those elementwise kinds that take more than a line, each beside its NumPy meaning."""

import math
from typing import Any, Protocol

import numpy as np

from tileweld.dtypes import is_float
from tileweld.graph.tensor import Array

#: A value in a register: f32 for both float types, i32 for all integer types, or bool. It has Python's arithmetic,
#: ordering and bit operators, and the methods `eq` and `ne`.
Expression = Any


class Arithmetic(Protocol):
    """What elementwise arithmetic needs of the blueprint writer."""

    def select(self, condition: Any, a: Any, b: Any, /) -> Expression: ...
    def minimum(self, a: Any, b: Any, /) -> Expression: ...
    def maximum(self, a: Any, b: Any, /) -> Expression: ...
    def abs(self, x: Any, /) -> Expression: ...
    def floor(self, x: Any, /) -> Expression: ...
    def ceil(self, x: Any, /) -> Expression: ...
    def round(self, x: Any, /) -> Expression: ...
    def sqrt(self, x: Any, /) -> Expression: ...
    def rsqrt(self, x: Any, /) -> Expression: ...
    def exp(self, x: Any, /) -> Expression: ...
    def log(self, x: Any, /) -> Expression: ...
    def sin(self, x: Any, /) -> Expression: ...
    def cos(self, x: Any, /) -> Expression: ...
    def tanh(self, x: Any, /) -> Expression: ...
    def erf(self, x: Any, /) -> Expression: ...
    def pow(self, a: Any, b: Any, /) -> Expression: ...
    def fma(self, a: Any, b: Any, c: Any, /) -> Expression: ...
    def bitcast(self, x: Any, scalar: Any, /) -> Expression: ...
    def convert(self, x: Any, scalar: Any, /) -> Expression: ...
    def constant(self, value: Any, scalar: Any, /) -> Expression: ...


def _float(k: Arithmetic, value: float) -> Expression:
    return k.constant(value, "f32")


def divide(k: Arithmetic, a: Expression, b: Expression) -> Expression:
    # Drivers multiply by a reciprocal, which flushes to zero for the greatest divisors.
    scale = k.select(k.abs(b) > 2.0**126, _float(k, 0.25), _float(k, 1.0))
    return (a * scale) / (b * scale)


def divide_integers(k: Arithmetic, a: Expression, b: Expression) -> Expression:
    # A CPU traps on both of these divisors: on 0 always, on -1 for the least integer.
    special = b.eq(0) | b.eq(-1)
    return k.select(special, a * b, a / k.select(special, k.constant(1, "i32"), b))


def divide_reference(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return a / b
    wide_a, wide_b = a.astype(np.int64), b.astype(np.int64)
    return ((wide_a - np.fmod(wide_a, wide_b)) // wide_b).astype(a.dtype)


def round_divide(k: Arithmetic, a: Expression, b: Expression) -> Expression:
    """round(a / b), exactly as IEEE division would give it for quotients below 2048, on a device whose own is not.

    The estimate picks the nearest half-way point h. The remainder a - h * b is exact where it is small, since h and
    each half of b have at most 12 bits. IEEE's quotient is h if the remainder is within b times half an ULP of h.
    """
    size = k.abs(b)
    scale = k.select(size < 2.0**-60, _float(k, 2.0**60), k.select(size > 2.0**60, _float(k, 2.0**-60), _float(k, 1.0)))
    estimate = (a * scale) / (b * scale)
    a, b = k.abs(a) * scale, size * scale
    below = k.floor(k.abs(estimate))
    half = below + 0.5
    b_high = k.bitcast(k.bitcast(b, "i32") & -4096, "f32")
    remainder = (a - half * b_high) - half * (b - b_high)
    margin = k.bitcast(k.bitcast(half, "i32") & 0x7F800000, "f32") * 2.0**-24 * b
    rounded = k.select(remainder > margin, below + 1.0, k.select(remainder < -margin, below, k.round(half)))
    return k.select(below < 2048.0, k.select(estimate < 0.0, -rounded, rounded), k.round(estimate))


def round_divide_reference(a: Array, b: Array) -> Array:
    return np.rint(a.astype(np.float32) / b.astype(np.float32))


def power_integers(k: Arithmetic, base: Expression, exponent: Expression) -> Expression:
    result, square = k.constant(1, "i32"), base
    for bit in range(31):
        result = k.select((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    # A negative power is a fraction, which truncates to 0, except of 1 and -1, where only its lowest bit matters.
    return k.select((exponent < 0) & base.ne(1) & base.ne(-1), k.constant(0, "i32"), result)


def power_reference(base: Array, exponent: Array) -> Array:
    if is_float(base.dtype):
        # With an exponent of one element, NumPy takes 0.5 for a square root, which differs from pow at -inf.
        return np.where((base == -np.inf) & (exponent == 0.5), np.inf, np.power(base, exponent))
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def clip(k: Arithmetic, x: Expression, low: float, high: float) -> Expression:
    # Comparisons are false for a NaN, which so passes through, at less cost than minimum and maximum.
    if low > -math.inf:
        x = k.select(x < low, _float(k, low), x)
    return k.select(x > high, _float(k, high), x) if high < math.inf else x


def clip_integers(k: Arithmetic, x: Expression, low: float, high: float) -> Expression:
    return k.minimum(k.maximum(x, k.constant(int(low), "i32")), k.constant(int(high), "i32"))


def clip_reference(x: Array, low: float, high: float) -> Array:
    return np.minimum(np.maximum(x, x.dtype.type(low)), x.dtype.type(high))


def sigmoid(k: Arithmetic, x: Expression) -> Expression:
    return 1.0 / (1.0 + k.exp(-x))


def sigmoid_reference(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def gated(k: Arithmetic, x: Expression, gate: Expression) -> Expression:
    """x * gate, where a shut gate gives 0 even for an infinite x: the function's limit."""
    return k.select(gate.eq(0.0), gate, x * gate)


def gated_reference(x: Array, gate: Array) -> Array:
    return np.where(gate == 0, gate, x * gate)


def hard_sigmoid(k: Arithmetic, x: Expression, alpha: float, beta: float) -> Expression:
    return clip(k, x * alpha + beta, 0.0, 1.0)


#: ln Φ(-t) for t from 0 to 6, highest power first: a minimax fit that puts Φ within 2^-24. It falls from there.
_LOG_TAIL = (
    -6.6538826e-07,
    1.13452825e-05,
    -5.221381e-05,
    -2.8093383e-04,
    0.005136299,
    -0.036549572,
    -0.31824744,
    -0.7978913,
    -0.69314706,
)


def gelu(k: Arithmetic, x: Expression) -> Expression:
    """One polynomial and one exponential, which is half of what erf takes."""
    size, logarithm = k.abs(x), _float(k, _LOG_TAIL[0])
    for coefficient in _LOG_TAIL[1:]:
        logarithm = k.fma(logarithm, size, coefficient)
    tail = k.exp(logarithm)
    return k.select(x < -6.0, _float(k, 0.0), x * k.select(x < 0.0, tail, 1.0 - tail))


def gelu_reference(x: Array) -> Array:
    return gated_reference(x, 0.5 * each(math.erfc, x * -math.sqrt(0.5)))


#: (1 + tanh(u)) / 2 is sigmoid(2u), which costs one exponential and doesn't cancel.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


def _expm1_series(k: Arithmetic, x: Expression) -> Expression:
    """(exp(x) - 1) / x, for |x| below 0.35, where the difference would cancel."""
    series = _float(k, 1 / math.factorial(7))
    for n in range(6, 0, -1):
        series = k.fma(series, x, _float(k, 1 / math.factorial(n)))
    return series


def elu(k: Arithmetic, x: Expression, alpha: float) -> Expression:
    series = _expm1_series(k, x)
    return k.select(x < 0.0, k.select(x > -0.35, series * x, k.exp(x) - 1.0) * alpha, x)


def expm1(k: Arithmetic, x: Expression) -> Expression:
    return k.select(k.abs(x) < 0.35, _expm1_series(k, x) * x, k.exp(x) - 1.0)


def _with_sign_of(k: Arithmetic, size: Expression, x: Expression) -> Expression:
    return k.bitcast(k.bitcast(size, "i32") | k.bitcast(x, "i32") & -(2**31), "f32")


def atan(k: Arithmetic, x: Expression) -> Expression:
    """Takes off 0, π/4 or π/2, which leaves a tangent below 0.42 for the series."""
    size = k.abs(x)
    middle, far = size > math.sqrt(2) - 1, size > math.sqrt(2) + 1
    t = k.select(far, -1.0 / k.minimum(size, _float(k, 2.0**100)), k.select(middle, (size - 1.0) / (size + 1.0), size))
    series = _float(k, 1 / 17)
    for n in range(15, 0, -2):
        series = k.fma(series, t * t, _float(k, (-1) ** (n // 2) / n))
    start = k.select(far, _float(k, math.pi / 2), k.select(middle, _float(k, math.pi / 4), _float(k, 0.0)))
    return _with_sign_of(k, start + series * t, x)


def fmod(k: Arithmetic, a: Expression, b: Expression) -> Expression:
    """Exact: long division of the mantissas, seven bits at a time, over the whole range of exponents."""

    def parts(x: Expression) -> tuple[Expression, Expression]:
        bits = k.bitcast(k.abs(x), "i32")
        exponent = k.maximum(bits >> 23, 1)
        return bits - (exponent - 1 << 23), exponent

    (rest, high), (divisor, low) = parts(a), parts(b)
    divisor, steps = k.maximum(divisor, 1), k.maximum(high - low, 0)
    for _ in range(37):
        shift = k.minimum(steps, 7)
        rest, steps = rest << shift, steps - shift
        rest -= rest / divisor * divisor
    # The unit of b's mantissa is 2^(low - 150), which takes two factors.
    half = low >> 1
    size = k.convert(rest, "f32") * k.bitcast(half + 52 << 23, "f32") * k.bitcast(low - half + 52 << 23, "f32")
    defined = (k.abs(a) < math.inf) & (k.abs(b) > 0.0)
    return k.select(defined, k.select(k.abs(a) < k.abs(b), a, _with_sign_of(k, size, a)), _float(k, math.nan))


def fmod_reference(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if is_float(a.dtype) else a - divide_reference(a, b) * b


def shift_left(k: Arithmetic, x: Expression, count: Expression) -> Expression:
    return k.select((count & -32).eq(0), x << (count & 31), k.constant(0, "i32"))


def shift_right(k: Arithmetic, x: Expression, count: Expression) -> Expression:
    return x >> k.select((count & -32).eq(0), count, k.constant(31, "i32"))


def _log1p_series(k: Arithmetic, x: Expression) -> Expression:
    """log(1 + x) for x from -0.5 to 1, where the sum would lose a small x. It is 2 atanh(x / (2 + x))."""
    s = x / (x + 2.0)
    series = _float(k, 2 / 13)
    for n in range(11, 0, -2):
        series = k.fma(series, s * s, _float(k, 2 / n))
    return series * s


def log1p(k: Arithmetic, x: Expression) -> Expression:
    return k.select((x > -0.5) & (x < 1.0), _log1p_series(k, x), k.log(x + 1.0))


def softplus(k: Arithmetic, x: Expression) -> Expression:
    return clip(k, x, 0.0, math.inf) + _log1p_series(k, k.exp(-k.abs(x)))


def each(function: Any, x: Array) -> Array:
    """Applies one of `math`'s functions that NumPy lacks."""
    return np.fromiter(map(function, map(float, x.flat)), x.dtype, x.size).reshape(x.shape)
