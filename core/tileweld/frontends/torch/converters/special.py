"""Special functions, and those that take a float apart."""

import functools
import math
from collections.abc import Callable

from tileweld.dtypes import FLOAT32, INT32
from tileweld.errors import GraphError
from tileweld.frontends.torch.converters.elementwise import is_negative, plainly
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.ops import bessel, special
from tileweld.graph.ops.call import apply
from tileweld.graph.primitives import Bitcast
from tileweld.graph.tensor import Tensor

#: Of float32: all but the sign, and where the exponent starts.
_MAGNITUDE, _FRACTION_BITS = 2**31 - 1, 23
#: Beyond it, the factorial overflows float32.
_HIGHEST_ORDER = 24


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """It squares only a ratio, which can't overflow."""
    larger, smaller = ops.maximum(abs(a), abs(b)), ops.minimum(abs(a), abs(b))
    ratio = ops.where(ops.equal(smaller, 0), 0, smaller / larger)
    is_infinite = ops.equal(abs(a), math.inf) | ops.equal(abs(b), math.inf)
    return ops.where(is_infinite, math.inf, larger * ops.sqrt(1 + ratio * ratio))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "hypot": _hypot,
    "angle": lambda x: ops.where(x < 0, math.pi, ops.where(x >= 0, 0, x)),
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "special_erfcx": special.erfcx,
    "special_ndtri": special.ndtri,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "special_zeta": special.zeta,
}
for _order in (0, 1):
    _FUNCTIONS |= {
        f"special_bessel_j{_order}": functools.partial(bessel.bessel_j, order=_order),
        f"special_bessel_y{_order}": functools.partial(bessel.bessel_y, order=_order),
        f"special_modified_bessel_i{_order} {'special_i1' if _order else 'i0'}": functools.partial(
            bessel.bessel_i, order=_order
        ),
        f"special_i{_order}e": functools.partial(bessel.bessel_i, order=_order, scaled=True),
        f"special_modified_bessel_k{_order}": functools.partial(bessel.bessel_k, order=_order),
        f"special_scaled_modified_bessel_k{_order}": functools.partial(bessel.bessel_k, order=_order, scaled=True),
    }
for _names, _function in _FUNCTIONS.items():
    converts(_names)(plainly(_function))


@converts("special_spherical_bessel_j0")
def _spherical(step: Step, x: Tensor) -> Tensor:
    x = step.wide(x)
    near = special.polynomial(x * x, [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)])
    return ops.where(abs(x) < 1, near, ops.where(ops.equal(abs(x), math.inf), 0, ops.sin(x) / x))


@converts("polygamma")
def _polygamma(step: Step, order: int, x: Tensor) -> Tensor:
    if not 0 <= order <= _HIGHEST_ORDER:
        raise GraphError(f"its order isn't from 0 to {_HIGHEST_ORDER}")
    return special.polygamma(order, step.wide(x))


@converts("signbit")
def _sign_bit(step: Step, x: Tensor) -> Tensor:
    return is_negative(ops.cast(x, FLOAT32))


@converts("nextafter")
def _next_after(step: Step, a: Tensor, b: Tensor) -> Tensor:
    """It compares bits, since a device may take a subnormal number for 0."""
    if step.dtype != FLOAT32:
        raise GraphError("its type has 16 bits")
    a, b = step.wide(a), step.wide(b)
    bits, goal = (apply(Bitcast(INT32), x) for x in (a, b))
    rank, wanted = (ops.where(x < 0, -(x & _MAGNITUDE), x) for x in (bits, goal))
    moved = ops.where(ops.equal(rank < wanted, rank > 0), bits + 1, bits - 1)
    moved = ops.where(ops.equal(rank, wanted), goal, ops.where(ops.equal(rank, 0), goal & ~_MAGNITUDE | 1, moved))
    return ops.where(ops.equal(a, a) & ops.equal(b, b), apply(Bitcast(FLOAT32), moved), math.nan)


@converts("frexp.Tensor")
def _mantissa_and_exponent(step: Step, x: Tensor) -> list[Tensor]:
    x = step.wide(x)
    size = apply(Bitcast(INT32), x) & _MAGNITUDE
    # A subnormal number is its bits, as an integer, times 2⁻¹⁴⁹.
    is_subnormal = size < 2**_FRACTION_BITS
    normal = ops.where(is_subnormal, apply(Bitcast(INT32), ops.cast(size, FLOAT32)), size)
    exponent = (normal >> _FRACTION_BITS) - 126 - ops.cast(is_subnormal, INT32) * 149
    mantissa = apply(Bitcast(FLOAT32), normal & (2**_FRACTION_BITS - 1) | 126 << _FRACTION_BITS)
    stays = ops.equal(size, 0) | (size >= 255 << _FRACTION_BITS)
    return [ops.where(stays, x, ops.where(is_negative(x), -mantissa, mantissa)), ops.where(stays, 0, exponent)]
