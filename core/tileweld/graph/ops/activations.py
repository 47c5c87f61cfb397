"""Activation functions. At an infinity, each gives its limit."""

import math

import numpy as np

from tileweld.dtypes import INT64, NUMBERS, extremes
from tileweld.graph import arrays
from tileweld.graph.ops.call import Operand, apply, choice, operator, real
from tileweld.graph.ops.elementwise import maximum, minimum, where
from tileweld.graph.primitives import Elementwise
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.tensor import Tensor


def _activation(kind: str, x: Tensor, **params: float) -> Tensor:
    with np.errstate(over="ignore"):
        rounded = tuple(float(np.float32(real(value, name))) for name, value in params.items())
    return apply(Elementwise(kind, rounded), x)


@operator
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return _activation("relu", x)


def _is_past(bound: Operand, extreme: float, side: int) -> bool:
    return isinstance(bound, int | float) and bound * side > extreme * side


@operator
def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """min(max(x, low), high): the bounded relus. A bound may be a tensor, or None."""
    require_type(x, NUMBERS)
    least, greatest = extremes(x.dtype)
    bounds = (least if low is None else low, greatest if high is None else high)
    numbers = [float(b) for b in bounds if isinstance(b, int | float | np.integer | np.floating) and not math.isnan(b)]
    if len(numbers) < 2 or x.dtype == INT64:  # A float can't hold its bounds.
        x = x if low is None or _is_past(low, least, -1) else maximum(x, low)
        return x if high is None or _is_past(high, greatest, 1) else minimum(x, high)
    limits = arrays.convert([max(numbers[0], least), min(numbers[1], greatest)], x.dtype, "the pair of bounds")
    return apply(Elementwise("clip", tuple(map(float, limits))), x)


@operator
def sigmoid(x: Tensor) -> Tensor:
    """The logistic function, 1 / (1 + exp(-x))."""
    return _activation("sigmoid", x)


@operator
def tanh(x: Tensor, a: float = 1.0, b: float = 1.0) -> Tensor:
    """a · tanh(b · x)."""
    y = _activation("tanh", x if real(b, "b") == 1 else affine(x, b, 0))
    return y if real(a, "a") == 1 else affine(y, a, 0)


@operator
def affine(x: Tensor, a: float, b: float) -> Tensor:
    """a · x + b."""
    return _activation("affine", x, a=a, b=b)


@operator
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    """alpha · x below 0, else x."""
    return _activation("leaky_relu", x, alpha=alpha)


@operator
def prelu(x: Tensor, slope: Operand) -> Tensor:
    """slope · x below 0, else x. The slope is a tensor that broadcasts."""
    require_type(x, NUMBERS)
    return where(x < 0, x * slope, x)


@operator
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """alpha · (exp(x) - 1) below 0, else x."""
    return _activation("elu", x, alpha=alpha)


@operator
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return _activation("softplus", x)


@operator
def swish(x: Tensor, beta: float = 1.0) -> Tensor:
    """x · sigmoid(beta · x)."""
    return _activation("swish", x, beta=beta)


@operator
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """clip(alpha · x + beta, 0, 1)."""
    return _activation("hard_sigmoid", x, alpha=alpha, beta=beta)


@operator
def hard_swish(x: Tensor) -> Tensor:
    """x · clip(x + 3, 0, 6) / 6."""
    return _activation("hard_swish", x)


@operator
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x · Φ(x), or its approximation with `approximate="tanh"`."""
    return _activation("gelu" if choice(approximate, "approximate", ("none", "tanh")) == "none" else "gelu_tanh", x)
