"""The optional functions, in arithmetic that every backend has.

None of them branches, so they work on vectors. Each computes something for every argument and then selects the special
cases, which is why no float that might not fit is ever converted to an integer. `fma` need not be fused: a product that
must be exact has factors of 12 bits each, or as few in all.

The polynomials are minimax fits of the function's relative error, lowest power first. Each coefficient was rounded to
float32 before the higher ones were fitted again.
"""

import math
from collections.abc import Callable, Sequence

from tileweld.blueprint.expression import Expr
from tileweld.blueprint.writer import Writer

#: e^r for |r| <= ln(2) / 2, within 1.6 × 2^-24, and within 0.06 × 2^-24.
_EXP = (1.0, 0.9999997, 0.49999148, 0.16667649, 0.041898157, 0.00828962)
_EXP_PRECISE = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820744)
#: (ln(1 + f) - f) / f², for 1 + f from √½ to √2.
_LOG = (-0.49999988, 0.33333325, -0.25001606, 0.20002012, -0.16608547, 0.14180712, -0.13246381, 0.12913325, -0.07624539)
#: 2 (atanh(s) - s) / s³ in s², for |s| <= 0.1716.
_ATANH = (0.66666776, 0.3997758, 0.29870942)
#: (sin(r) - r) / r³ and cos(r) in r², for |r| <= π/4.
_SIN = (-0.16666655, 0.008332189, -0.00019518285)
_COS = (1.0, -0.5, 0.041666646, -0.0013887311, 2.443256e-05)
#: (tanh(x) - x) / x³ in x², for |x| <= 0.55.
_TANH = (-0.33332947, 0.13320729, -0.052672014, 0.016437892)
#: (erf(x) - x) / x in x², for |x| <= 0.9, and ln(1 - erf(x)) from there to 4, where erf rounds to 1.
_ERF = (0.12837915, -0.37612507, 0.11281961, -0.026772097, 0.0050014965, -0.0006034507)
_LOG_ERFC = (-0.00016644475, -1.1277972, -0.6369761, -0.10411357, 0.02231511, -0.0030654469, 0.00019821305)

#: The bits of 2/π, after one word of its integer part.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)

#: ln(2) in two parts. The first has 15 bits, so its product with any exponent is exact.
_LN2_HIGH = 22713 / 32768
_LN2_LOW = math.log(2) - _LN2_HIGH
#: The arguments between which e^x is a normal float32.
_EXP_LEAST, _EXP_GREATEST = -87.33654, 88.72283
#: Adding this rounds a small float to a whole number, and leaves that number in the sum's low bits.
_ROUNDER = 1.5 * 2**23

_SIGN, _FRACTION, _ONE, _SQRT_HALF = 0x80000000, 0x007FFFFF, 0x3F800000, 0x3F3504F3


def _polynomial(k: Writer, x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def _flip_sign(x: Expr, word: Expr) -> Expr:
    """-x where the word's top bit is set."""
    return (x.bitcast("u32") ^ word.bitcast("u32") & _SIGN).bitcast("f32")


def _leading(x: Expr) -> Expr:
    """The first 12 bits of x."""
    return (x.bitcast("u32") & 0xFFFFF000).bitcast("f32")


def _nearest_power(k: Writer, x: Expr) -> tuple[Expr, Expr]:
    """The n for which 2^n is nearest e^x: as a float, and as an amount to add to a float's bits."""
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    return rounded - _ROUNDER, rounded.bitcast("u32") << 23


def _exp(k: Writer, x: Expr) -> Expr:
    n, scale = _nearest_power(k, x)
    rest = k.fma(n, -_LN2_LOW, k.fma(n, -_LN2_HIGH, x))
    result = (_polynomial(k, rest, _EXP).bitcast("u32") + scale).bitcast("f32")
    return k.select(x <= _EXP_GREATEST, k.select(x < _EXP_LEAST, 0.0, result), x + math.inf)


def _tanh(k: Writer, x: Expr) -> Expr:
    size, square = k.abs(x), x * x
    small = k.fma(size * square, _polynomial(k, square, _TANH), size)
    # The exponent is negative, so nothing overflows and the divisor stays near 1.
    decay = k.exp(size * -2.0)
    return _flip_sign(k.select(size < 0.55, small, 1.0 - decay / k.fma(decay, 0.5, 0.5)), x)


def _erf(k: Writer, x: Expr) -> Expr:
    size = k.abs(x)
    # Where fma rounds twice, its product would be flushed to zero for the smallest arguments.
    small = k.select(size < 2.0**-100, size * (1 + _ERF[0]), k.fma(size, _polynomial(k, x * x, _ERF), size))
    large = 1.0 - k.exp(_polynomial(k, k.minimum(size, 4.0), _LOG_ERFC))
    return _flip_sign(k.select(size < 0.9, small, large), x)


def _decompose(k: Writer, x: Expr) -> tuple[Expr, Expr]:
    """Writes a positive x as m × 2^e, with m from √½ to √2."""
    # Float arithmetic may take a subnormal for 0. Its bits count it in units of 2^-149.
    subnormal = x < 2.0**-126
    offset = k.select(subnormal, k.convert(x.bitcast("i32"), "f32"), x).bitcast("u32") - _SQRT_HALF
    exponent = k.convert(offset.bitcast("i32") >> 23, "f32")
    return ((offset & _FRACTION) + _SQRT_HALF).bitcast("f32"), k.select(subnormal, exponent - 149.0, exponent)


def _log(k: Writer, x: Expr) -> Expr:
    mantissa, exponent = _decompose(k, x)
    f = mantissa - 1.0
    small_terms = k.fma(f * f, _polynomial(k, f, _LOG), exponent * _LN2_LOW)
    result = k.fma(exponent, _LN2_HIGH, f + small_terms)
    positive, zero = x.bitcast("i32") > 0, (x.bitcast("u32") << 1).eq(0)
    return k.select(positive, k.select(x < math.inf, result, x), k.select(zero, -math.inf, math.nan))


def _high_product(a: Expr, b: Expr) -> Expr:
    """The high word of the product of two u32s."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_low * b_high + (a_low * b_low >> 16)
    second = a_high * b_low + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _reduce_angle(k: Writer, size: Expr) -> tuple[Expr, Expr]:
    """Writes an angle as r + q × π/2, with |r| <= π/4. Gives r, and q modulo 4 in the top bits of a word.

    This is Payne and Hanek's method. Of 2/π, only 96 bits matter to an angle: earlier ones give whole turns, and later
    ones are too small. Their product with the mantissa is the angle in quarter turns, with 62 bits after the point.
    """
    bits = size.bitcast("u32")
    mantissa, first = bits & _FRACTION | _FRACTION + 1, (bits >> 23) - 120
    words = [bits.like(word) for word in _TWO_OVER_PI]
    window = [k.select((first & 64).ne(0), words[at + 2], words[at]) for at in range(5)]
    window = [k.select((first & 32).ne(0), window[at + 1], window[at]) for at in range(4)]
    window = [k.select(first >= 128, words[at + 4], window[at]) for at in range(4)]
    shift = first & 31
    high, middle, low = (window[at] << shift | window[at + 1] >> 1 >> 31 - shift for at in range(3))

    # The last word's share is below 2^24, and may be off by a few units: floats are exact enough for it.
    share = k.convert(k.convert(mantissa, "f32") * k.convert(low >> 8, "f32") * 2.0**-24, "u32")
    lower = mantissa * middle + share
    upper = mantissa * high + _high_product(mantissa, middle) + k.convert(lower < share, "u32")
    # With the lower word signed, the two words never cancel.
    upper += lower >> 31
    quadrant = upper + (1 << 29) & 3 << 30
    coarse, fine = (k.convert(word.bitcast("i32"), "f32") for word in (upper - quadrant, lower))
    rest = k.fma(coarse, math.pi * 2.0**-31, fine * (math.pi * 2.0**-63))
    small = size < math.pi / 4
    return k.select(small, size, rest), k.select(small, quadrant.like(0), quadrant)


def _shifted_sine(k: Writer, x: Expr, quarter_turns: int) -> Expr:
    """sin(|x| + quarter_turns × π/2)."""
    size = k.abs(x)
    r, quadrant = _reduce_angle(k, size)
    quadrant += quarter_turns << 30
    square = r * r
    sine, cosine = k.fma(r * square, _polynomial(k, square, _SIN), r), _polynomial(k, square, _COS)
    result = _flip_sign(k.select((quadrant & 1 << 30).ne(0), cosine, sine), quadrant)
    return k.select(size < math.inf, result, math.nan)


def _precise_log(k: Writer, x: Expr) -> tuple[Expr, Expr]:
    """ln(x) to about 30 bits, as 12 leading bits and the rest: ln(m) is 2 atanh(s), with s = (m - 1) / (m + 1)."""
    mantissa, exponent = _decompose(k, x)
    above, below = mantissa - 1.0, mantissa + 1.0
    reciprocal = 1.0 / below
    s_high, below_high = _leading(above * reciprocal), _leading(below)
    below_low = mantissa - (below_high - 1.0)
    s_low = (above - s_high * below_high - s_high * below_low) * reciprocal
    s = s_high + s_low
    square = s * s
    low = k.fma(s * square, _polynomial(k, square, _ATANH), k.fma(s_low, 2.0, exponent * _LN2_LOW))
    whole, fraction = exponent * _LN2_HIGH, s_high * 2.0
    high = _leading(whole + fraction + low)
    return high, low - (high - whole - fraction)


def _general_power(k: Writer, size: Expr, y: Expr) -> Expr:
    """e^(y ln(size)). The exponent reaches 88, so it needs 7 more bits than the result has."""
    log_high, log_low = _precise_log(k, size)
    # Beyond this, every base but 1 overflows or underflows.
    bounded = k.minimum(k.maximum(y, -(2.0**40)), 2.0**40)
    y_high = _leading(bounded)
    high, low = y_high * log_high, k.fma(bounded, log_low, (bounded - y_high) * log_high)
    total = high + low
    n, _ = _nearest_power(k, total)
    near_one = _polynomial(k, k.fma(n, -_LN2_HIGH, high) + k.fma(n, -_LN2_LOW, low), _EXP_PRECISE)
    # Scaling in two steps overflows and underflows at exactly the right results.
    biased = (n + (_ROUNDER + 254)).bitcast("u32")
    result = near_one * (biased >> 1 << 23).bitcast("f32") * (biased - (biased >> 1) << 23).bitcast("f32")
    singular = size.eq(0.0) | size.eq(math.inf)
    total = k.select(singular, k.select(size.eq(0.0) ^ (y < 0.0), -math.inf, math.inf), total)
    return k.select(total > 90.0, math.inf, k.select(total < -105.0, 0.0, result))


def _small_power(k: Writer, x: Expr, count: Expr) -> Expr:
    """x to the low four bits of `count`, by squaring."""
    result = k.select((count & 1).ne(0), x, 1.0)
    for bit in (2, 4, 8):
        x *= x
        result = k.select((count & bit).ne(0), result * x, result)
    return result


def _pow(k: Writer, x: Expr, y: Expr) -> Expr:
    size, whole = k.abs(x), k.floor(y).eq(y)

    # A whole power is a float32 if that of its mantissa's odd part is below 2^24, and then no product on the way to it
    # rounds. 3^15 is the last of those; the general path is exact for powers of two.
    mantissa = size.bitcast("u32") & _FRACTION | _FRACTION + 1
    lowest_bit = k.convert(mantissa & 0 - mantissa, "f32")
    odd_part = (k.convert(mantissa, "f32").bitcast("u32") - lowest_bit.bitcast("u32") + _ONE).bitcast("f32")
    count = (y + _ROUNDER).bitcast("u32")
    exact = whole & (y > 0.0) & (y < 16.0) & ((y < 3.0) | (_small_power(k, odd_part, count) < 2.0**24))
    result = k.select(exact, _small_power(k, size, count), _general_power(k, size, y))

    odd = whole & (k.floor(y * 0.5) * 2.0).ne(y)
    result = k.select(odd, _flip_sign(result, x), result)
    undefined = x.ne(x) | y.ne(y) | ((x < 0.0) & (size < math.inf) & ~whole)
    return k.select(x.eq(1.0) | y.eq(0.0), 1.0, k.select(undefined, math.nan, result))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "log": _log,
    "sin": lambda k, x: _flip_sign(_shifted_sine(k, x, 0), x),
    "cos": lambda k, x: _shifted_sine(k, x, 1),
    "tanh": _tanh,
    "erf": _erf,
    "pow": _pow,
}
