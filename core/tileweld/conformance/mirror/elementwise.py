"""Elementwise operators, casts and quantization."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tileweld.conformance.bounds import ULP, Bounded, exact, through
from tileweld.conformance.twins import FLOATS, NUMBERS, TYPES, Twin
from tileweld.graph import ops
from tileweld.graph.tensor import Array, Tensor

erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class ElementwiseRule(NamedTuple):
    types: tuple[str, ...]
    operands: int
    operator: Callable[..., Tensor]
    meaning: Callable[..., Array]
    #: The error allowed in floats: so many ULP plus an absolute amount. Either may be a function of the operands.
    ulps: float | Callable[..., Array] = 0
    absolute: float | Callable[..., Array] = 0


def exp_ulps(x: Array) -> Array:
    """Vulkan allows 3 + 2|x|, since a GPU rounds x · log₂e before it exponentiates."""
    return 4 + 2 * np.minimum(np.abs(x), 128)


def truncated_quotient(a: Array, b: Array) -> Array:
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else truncated_quotient(a, b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.power(*(np.array(x) for x in np.broadcast_arrays(a, b)))

    def whole(base: int, exponent: int) -> int:
        return pow(base, abs(exponent), 2**32) if exponent >= 0 or abs(base) == 1 else 0

    return np.vectorize(lambda base, exponent: whole(int(base), int(exponent)), otypes=[np.int64])(a, b)


def _logistic(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _gate(x: Array, gate: Array) -> Array:
    """x · gate, and its limit where x is -∞."""
    return np.where(x == -np.inf, 0, x * gate)


def _gelu_tanh(x: Array) -> Array:
    return _gate(x, (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def _near(scale: float) -> Callable[[Array], Array]:
    """An absolute error that grows with x until the function has flattened out."""
    return lambda x: np.minimum(np.abs(x), 8) * scale * ULP


def _plain(name: str, types: tuple[str, ...], operands: int, *rest: Any) -> tuple[str, ElementwiseRule]:
    return name, ElementwiseRule(types, operands, getattr(ops, name), *rest)


_TINY = 2.0**-118

RULES: dict[str, ElementwiseRule] = dict(
    [
        _plain("add", NUMBERS, 2, np.add, 0.5),
        _plain("subtract", NUMBERS, 2, np.subtract, 0.5),
        _plain("multiply", NUMBERS, 2, np.multiply, 0.5),
        _plain("divide", NUMBERS, 2, _divide, 2.5, 2.0**-122),
        _plain("pow", NUMBERS, 2, _power, 16),
        _plain("minimum", TYPES, 2, np.minimum),
        _plain("maximum", TYPES, 2, np.maximum),
        _plain("prelu", NUMBERS, 2, lambda x, slope: np.where(x < 0, x * slope, x), 0.5),
        _plain("equal", TYPES, 2, np.equal),
        _plain("not_equal", TYPES, 2, np.not_equal),
        _plain("less", TYPES, 2, np.less),
        _plain("less_equal", TYPES, 2, np.less_equal),
        _plain("greater", TYPES, 2, np.greater),
        _plain("greater_equal", TYPES, 2, np.greater_equal),
        _plain("logical_and", ("bool",), 2, np.logical_and),
        _plain("logical_or", ("bool",), 2, np.logical_or),
        _plain("logical_xor", ("bool",), 2, np.logical_xor),
        _plain("logical_not", ("bool",), 1, np.logical_not),
        _plain("squared_difference", NUMBERS, 2, lambda a, b: (a - b) ** 2, 2),
        _plain("where", TYPES, 3, np.where),
        _plain("abs", NUMBERS, 1, np.abs),
        _plain("negative", NUMBERS, 1, np.negative),
        _plain("reciprocal", FLOATS, 1, lambda x: 1 / x, 2.5),
        _plain("exp", FLOATS, 1, np.exp, exp_ulps),
        _plain("log", FLOATS, 1, np.log, 4),
        _plain("sqrt", FLOATS, 1, np.sqrt, 4),
        _plain("rsqrt", FLOATS, 1, lambda x: 1 / np.sqrt(x), 4),
        _plain("sin", FLOATS, 1, np.sin, 4),
        _plain("cos", FLOATS, 1, np.cos, 4),
        _plain("erf", FLOATS, 1, erf, 16),
        _plain("floor", FLOATS, 1, np.floor),
        _plain("ceil", FLOATS, 1, np.ceil),
        _plain("round", FLOATS, 1, np.rint),
        _plain("relu", NUMBERS, 1, lambda x: np.maximum(x, 0)),
        _plain("sigmoid", FLOATS, 1, _logistic, lambda x: 4 + exp_ulps(np.minimum(x, 1)), _TINY),
        _plain("tanh", FLOATS, 1, np.tanh, 8),
        _plain("softplus", FLOATS, 1, lambda x: np.logaddexp(x, 0), lambda x: 6 + exp_ulps(np.minimum(x, 1)), _TINY),
        _plain("swish", FLOATS, 1, lambda x: _gate(x, _logistic(x)), lambda x: 5 + exp_ulps(np.minimum(x, 1)), _TINY),
        _plain("hard_swish", FLOATS, 1, lambda x: _gate(x, np.clip(x / 6 + 0.5, 0, 1)), 3, _near(1)),
        _plain("hard_sigmoid", FLOATS, 1, lambda x: np.clip(x / 5 + 0.5, 0, 1), 1, ULP),
        _plain("gelu", FLOATS, 1, lambda x: _gate(x, _erfc(-x / math.sqrt(2)) / 2), 4, _near(8)),
    ]
) | {
    "gelu_tanh": ElementwiseRule(FLOATS, 1, lambda x: ops.gelu(x, "tanh"), _gelu_tanh, 4, _near(8)),
    "scaled_tanh": ElementwiseRule(
        FLOATS, 1, lambda x: ops.tanh(x, 1.75, 0.625), lambda x: 1.75 * np.tanh(0.625 * x), 9, _TINY
    ),
    "bounded_relu": ElementwiseRule(NUMBERS, 1, lambda x: ops.clip(x, 0, 6), lambda x: np.clip(x, 0, 6)),
    "clip": ElementwiseRule(NUMBERS, 1, lambda x: ops.clip(x, 2, 100), lambda x: np.clip(x, 2, 100)),
    "leaky_relu": ElementwiseRule(FLOATS, 1, lambda x: ops.leaky_relu(x, 0.1), lambda x: np.where(x < 0, x / 10, x), 1),
    "elu": ElementwiseRule(FLOATS, 1, lambda x: ops.elu(x, 1.5), lambda x: np.where(x < 0, 1.5 * np.expm1(x), x), 16),
    "affine": ElementwiseRule(FLOATS, 1, lambda x: ops.affine(x, 0.75, -2), lambda x: 0.75 * x - 2, 1, 2 * ULP),
}


def bounded(rule: ElementwiseRule, *args: Bounded) -> Bounded:
    want = through(rule.meaning, *args)
    if want.value.dtype.kind != "f" or not (rule.ulps or rule.absolute):
        return want
    errors = (error(*(arg.value for arg in args)) if callable(error) else error for error in (rule.ulps, rule.absolute))
    return want.widen(*errors)


def apply(name: str, *operands: Twin) -> Twin:
    rule = RULES[name]
    return operands[0].derive(rule.operator(*(x.tensor for x in operands)), bounded(rule, *(x.seen for x in operands)))


def relu(x: Twin) -> Twin:
    return apply("relu", x)


def _saturate(x: Array, dtype: np.dtype) -> Array:
    return np.clip(np.where(np.isnan(x), 0, x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(np.int64)


def cast(x: Twin, name: str) -> Twin:
    dtype = np.dtype(name)
    if dtype.kind == "f":
        want = x.seen.map(lambda values: values.astype(np.float64)).rounded(dtype)
    elif dtype.kind == "b":
        want = through(lambda values: values != 0, x.seen)
    else:
        want = x.seen.map(lambda values: _saturate(np.trunc(values), dtype) if x.dtype.kind == "f" else values)
    return x.derive(ops.cast(x.tensor, dtype), want)


def _along(parameter: Twin, x: Twin, axis: int) -> Array:
    values = parameter.want.value
    return values.reshape((-1,) + (1,) * (len(x.shape) - 1 - axis % len(x.shape))) if values.ndim else values


def quantize(x: Twin, scale: Twin, zero: Twin, axis: int = -1) -> Twin:
    """The quotient is float32's, correctly rounded, so that ties fall as they do in ONNX."""

    def meaning(values: Array) -> Array:
        quotient = values.astype(np.float32) / _along(scale, x, axis).astype(np.float32)
        return _saturate(np.rint(quotient).astype(np.float64) + _along(zero, x, axis), zero.dtype)

    return x.derive(ops.quantize(x.tensor, scale.tensor, zero.tensor, axis=axis), through(meaning, x.seen))


def dequantize(q: Twin, scale: Twin, zero: Twin, axis: int = -1) -> Twin:
    want = through(lambda values: (values - _along(zero, q, axis)) * _along(scale, q, axis), q.seen)
    return q.derive(ops.dequantize(q.tensor, scale.tensor, zero.tensor, axis=axis), want.widen(1).rounded(scale.dtype))


def requantize(x: Twin, scale: Twin, zero: Twin, bias: Twin | None = None, low: int | None = None) -> Twin:
    total = (x.seen.value + (bias.seen.value if bias else 0)).astype(np.int32)
    scaled = total.astype(np.float32) * scale.seen.value.astype(np.float32)
    want = _saturate(np.rint(scaled).astype(np.float64) + zero.seen.value, zero.dtype)
    tensor = ops.requantize(x.tensor, scale.tensor, zero.tensor, bias=bias.tensor if bias else None, low=low)
    return x.derive(tensor, exact(want if low is None else np.maximum(want, low)))
