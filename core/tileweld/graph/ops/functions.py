"""The rest of the elementary functions. Each keeps its relative accuracy near 0 and near its other roots."""

import math

from tileweld.dtypes import NUMBERS, is_float
from tileweld.graph.ops.call import operator
from tileweld.graph.ops.elementwise import abs, cast, cos, elementwise, exp, log, narrow, sin, sqrt, where, wide
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.tensor import Tensor

#: From here on, x² + 1 and x² - 1 are x² in float32.
_LARGE = 2.0**13


@operator
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    require_type(x, NUMBERS)
    return where(abs(x) > 0 if is_float(x.dtype) else True, cast(x > 0, x.dtype) - cast(x < 0, x.dtype), x)


@operator
def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1."""
    return elementwise("expm1", x)


@operator
def log1p(x: Tensor) -> Tensor:
    """log(1 + x)."""
    return elementwise("log1p", x)


@operator
def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return narrow(sin(wide(x)) / cos(wide(x)), x.dtype)


@operator
def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return elementwise("atan", x)


@operator
def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    y = wide(x)
    return narrow(atan(y / sqrt((1 - y) * (1 + y))), x.dtype)


@operator
def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    y = wide(x)
    return narrow(2 * atan(sqrt((1 - y) / (1 + y))), x.dtype)


def _half_exp(size: Tensor) -> Tensor:
    """exp(size) / 2, which is finite a little beyond where exp(size) is."""
    root = exp(size * 0.5)
    return root * 0.5 * root


@operator
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    y = wide(x)
    half = _half_exp(abs(y))
    return narrow(where(abs(y) < 1, (expm1(y) - expm1(-y)) * 0.5, sign(y) * (half - 0.25 / half)), x.dtype)


@operator
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    half = _half_exp(abs(wide(x)))
    return narrow(half + 0.25 / half, x.dtype)


@operator
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    size = abs(y := wide(x))
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return narrow(sign(y) * where(size > _LARGE, log(size) + math.log(2), near), x.dtype)


@operator
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    y = wide(x)
    return narrow(where(y > _LARGE, log(y) + math.log(2), log1p(y - 1 + sqrt(y - 1) * sqrt(y + 1))), x.dtype)


@operator
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    y = wide(x)
    return narrow((log1p(y) - log1p(-y)) * 0.5, x.dtype)
