"""Float arithmetic on symbolic sizes, as in floor(n × 0.7), or a scale of n / m.

In floats, 10 × 0.7 is 7 in one width and just less in another. So a result is rounded to a size only where the floats
have been seen to agree with the fraction that they stand for, and guards keep each run within those lengths.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.ops.elementwise import cast, minimum, not_equal
from tileweld.graph.primitives import Bitcast, Materialize
from tileweld.graph.sizes import Size, common_factor, exact_quotient, is_exactly, is_fixed, is_within, likely, same
from tileweld.graph.tensor import Tensor

_LARGEST_DENOMINATOR = 10_000
#: float32 holds every integer up to this.
_EXACT = 2**24
#: How many lengths are tried: so many times those up to the example, within these limits.
_HEADROOM, _LEAST_TRIED, _MOST_TRIED = 64, 2**16, 2**22
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}

#: Gives a symbolic size as itself, as its value, or as an array of values to try.
Read = Callable[[Size], Any]


@dataclass(frozen=True, eq=False)
class Ratio:
    """A sum, difference, product or quotient in floats. Each operand is a number, a size or a Ratio."""

    combine: Callable[[Any, Any], Any]
    a: Any
    b: Any
    dtype: np.dtype

    def __float__(self) -> float:
        """The graph then holds for this value alone."""
        return float(_in_floats(self, self.dtype, int))


def is_symbolic(number: Any) -> bool:
    return isinstance(number, Size | Ratio)


def fraction_of(number: float) -> Fraction:
    """The simple fraction that a float may stand for."""
    return Fraction(float(number)).limit_denominator(_LARGEST_DENOMINATOR)


def combined(combine: Callable[[Any, Any], Any], a: Any, b: Any, dtype: np.dtype) -> Any:
    """A Ratio, or a float if neither is symbolic."""
    ratio = Ratio(combine, a, b, dtype)
    return ratio if is_symbolic(a) or is_symbolic(b) else float(ratio)


def _leaves(x: Any) -> list[Any]:
    return [*_leaves(x.a), *_leaves(x.b)] if isinstance(x, Ratio) else [x]


def _in_floats(x: Any, dtype: np.dtype, read: Read) -> Any:
    if not isinstance(x, Ratio):
        return np.asarray(read(x) if isinstance(x, Size) else x).astype(dtype)
    with np.errstate(all="ignore"):
        return x.combine(_in_floats(x.a, x.dtype, read), _in_floats(x.b, x.dtype, read))


def _in_integers(x: Any, read: Read) -> tuple[Any, Any]:
    """The numerator and the denominator."""
    if not isinstance(x, Ratio):
        return (read(x), 1) if isinstance(x, Size) else fraction_of(x).as_integer_ratio()
    (a, b), (c, d) = _in_integers(x.a, read), _in_integers(x.b, read)
    if x.combine is operator.mul:
        return a * c, b * d
    if x.combine is operator.truediv:
        return a * d, b * c
    return x.combine(a * d, c * b), b * d


def _is_simple(x: Ratio) -> bool:
    """Whether each of its constants stands for a simple fraction."""
    numbers = [leaf for leaf in _leaves(x) if not isinstance(leaf, Size)]
    return all(abs(n) <= _EXACT and x.dtype.type(fraction_of(n)) == x.dtype.type(n) for n in numbers)


def _whole(x: Any, dtype: np.dtype) -> Any:
    """Its value, if each step gives an integer that floats hold exactly, as n × m / m does."""
    if isinstance(x, Ratio):
        if (a := _whole(x.a, dtype)) is None or (b := _whole(x.b, dtype)) is None or is_exactly(b, 0):
            return None
        x = exact_quotient(a, b) if x.combine is operator.truediv else x.combine(a, b)
    elif isinstance(x, float):
        x = int(x) if x.is_integer() else None
    most = 2**53 if dtype == FLOAT64 else _EXACT
    return x if x is not None and is_within(x, -most, most) else None


def rounded(x: Any, rounding: str, dtype: np.dtype) -> Any:
    """The "floor", "ceil" or "trunc" of a float. None if that is no polynomial of the sizes."""
    if not is_symbolic(x):
        return getattr(math, rounding)(x) if math.isfinite(x) else None
    if (whole := _whole(x, dtype)) is not None or isinstance(x, Size):
        return whole
    size, *others = (leaf for leaf in _leaves(x) if isinstance(leaf, Size))
    if not _is_simple(x) or not same(others, [size] * len(others)):
        return None
    numerator, denominator = _in_integers(x, lambda size: size)
    if not is_fixed(denominator) or not denominator:
        return None
    is_up = rounding == "ceil" or (rounding == "trunc" and likely(numerator) * denominator < 0)

    def divided(numerator: Any) -> Any:
        return -(-numerator // denominator) if is_up else numerator // denominator

    def agrees(values: Any) -> Any:
        floats = _ROUNDINGS[rounding](_in_floats(x, dtype, lambda _: values))
        return floats == divided(_in_integers(x, lambda _: values)[0])

    if max(abs(likely(numerator)), abs(likely(size))) * _MOST_TRIED >= 2**62:
        return None
    return divided(numerator) if _agrees_around(size, agrees) else None


def _agrees_around(size: Size, agrees: Callable[[Any], Any]) -> bool:
    """Tries the values that a size takes around its example, and guards the run of those that agree."""
    example, step = likely(size), common_factor(size - size.offset)
    reach = min(max(_HEADROOM * abs(example) // step, _LEAST_TRIED), _MOST_TRIED)
    below, above = min((example - size.low) // step, reach), min((size.high - example) // step, reach)
    steps = np.arange(-below, above + 1)
    wrong = steps[~agrees(example + steps * step)]
    first, last = wrong[wrong <= 0].max(initial=-below - 1) + 1, wrong[wrong >= 0].min(initial=above + 1) - 1
    return is_within(size, example + int(first) * step, example + int(last) * step)


def as_tensor(x: Any) -> Tensor:
    """As a float32 scalar."""
    if not isinstance(x, Ratio):
        return constant(x, FLOAT32)
    is_one_quotient = x.combine is operator.truediv and not isinstance(x.a, Ratio) and not isinstance(x.b, Ratio)
    if _is_simple(x) and (x.dtype == FLOAT64 or is_one_quotient):
        numerator, denominator = _in_integers(x, lambda size: size)
        if is_within(numerator, 0, _EXACT - 1) and is_within(denominator, 1, _EXACT - 1):
            return _quotient(numerator, denominator)
    return constant(float(x), FLOAT32) if x.dtype == FLOAT64 else x.combine(as_tensor(x.a), as_tensor(x.b))


def _quotient(numerator: Any, denominator: Any) -> Tensor:
    """Correctly rounded, which a device's division isn't. The positions that a resize reads depend on the last bit."""
    if (exact := exact_quotient(numerator, denominator)) is not None:
        return constant(exact, FLOAT32)
    estimate = constant(numerator, FLOAT32) / constant(denominator, FLOAT32)
    # Scaled by this power of two, the quotient has about 30 bits.
    exponent = (apply(Bitcast(INT32), estimate) >> 23) - 127
    shift = minimum(30 - exponent, 60)
    scaled, divisor = constant(numerator, INT64) << cast(shift, INT64), constant(denominator, INT64)
    whole = scaled / divisor
    # A remainder sets the lowest bit, so that it can't look like a tie.
    sticky = whole | cast(not_equal(whole * divisor, scaled), INT64)
    return apply(Materialize(), cast(sticky, FLOAT32) * apply(Bitcast(FLOAT32), (127 - shift) << 23))
