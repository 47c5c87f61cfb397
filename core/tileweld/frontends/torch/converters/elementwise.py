"""Arithmetic, comparisons, casts and activations. The step's type says how PyTorch has promoted the operands."""

import math
from collections.abc import Callable
from typing import Any

from tileweld.dtypes import BOOL, INT32, is_float
from tileweld.frontends.torch.steps import CONVERTERS, Step, converts
from tileweld.graph import ops
from tileweld.graph.intervals import lies_within
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.checks import divisor
from tileweld.graph.ops.elementwise import elementwise, wide
from tileweld.graph.primitives import Bitcast
from tileweld.graph.sizes import is_exactly
from tileweld.graph.tensor import Tensor


def _truncated(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def is_negative(x: Tensor) -> Tensor:
    """True of -0 too."""
    return apply(Bitcast(INT32), x) < 0


def _angle(y: Tensor, x: Tensor) -> Tensor:
    # Two zeros, or two infinities, have no quotient.
    slope = ops.where(ops.equal(abs(y), abs(x)), ops.cast(ops.not_equal(y, 0), y.dtype), abs(y / x))
    angle = ops.where(is_negative(x), math.pi - ops.atan(slope), ops.atan(slope))
    return ops.where(is_negative(y), -angle, angle)


_ELEMENTARY = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p reciprocal rsqrt sigmoid sin sinh sqrt"
#: Each takes its tensors in at least 32 bits.
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in (*_ELEMENTARY.split(), "tan", "tanh", "relu", "minimum", "maximum")},
    "atan2": _angle,
    "copysign.Tensor copysign.Scalar": lambda a, b: ops.where(is_negative(b), -abs(a), abs(a)),
    "fmax": lambda a, b: ops.where((a > b) | ops.not_equal(b, b), a, b),
    "fmin": lambda a, b: ops.where((a < b) | ops.not_equal(b, b), a, b),
    "exp2": lambda x: ops.pow(2, x),
    "log2": lambda x: ops.log(x) * (1 / math.log(2)),
    "log10": lambda x: ops.log(x) * (1 / math.log(10)),
    "sign": lambda x: ops.where(ops.equal(x, x), ops.sign(x), 0),
    "silu": ops.swish,
    "hardswish": ops.hard_swish,
    "hardsigmoid": lambda x: ops.hard_sigmoid(x, 1 / 6, 0.5),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": ops.left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": ops.right_shift,
}


def plainly(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda step, *operands: function(*map(step.wide, operands))


for _names, _function in _PLAIN.items():
    converts(_names)(plainly(_function))


@converts("abs neg mul.Tensor mul.Scalar")
def _product(step: Step, *operands: Any) -> Tensor:
    function = {"abs": ops.abs, "neg": ops.negative, "mul": ops.multiply}[step.kind]
    return function(*map(step.factor, operands))  # type: ignore[operator]


@converts("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def _add(step: Step, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    b = step.wide(b) if is_exactly(alpha, 1) else step.wide(b) * step.wide(alpha)
    return step.wide(a) + b if step.kind == "add" else step.wide(a) - b


@converts("addcmul addcdiv")
def _add_scaled(step: Step, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    scaled = step.wide(a) if is_exactly(value, 1) else step.factor(value) * step.wide(a)
    return step.wide(x) + (scaled * step.wide(b) if step.kind == "addcmul" else scaled / step.wide(b))


@converts("lerp.Scalar lerp.Tensor")
def _interpolate(step: Step, start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    start, end, weight = step.wide(start), step.wide(end), step.factor(weight)
    is_late = abs(weight) >= 0.5
    return ops.where(is_late, end, start) + ops.where(is_late, weight - 1, weight) * (end - start)


@converts("fmod.Tensor fmod.Scalar remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(step: Step, a: Any, b: Any) -> Tensor:
    a = step.wide(a)
    b = divisor(step.wide(b), a, step.label)
    return elementwise("fmod", a, b) if step.kind == "fmod" else a % b


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(step: Step, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    a = step.wide(a)
    b = divisor(step.factor(b), a, step.label)
    if rounding_mode == "floor" or step.kind == "floor_divide":
        return a // b
    if rounding_mode is None or not is_float(step.dtype):
        return a / b
    # A device's quotient may lie just below a whole number that the exact one reaches.
    return ops.where(abs(a / b) < 2.0**22, ops.round((a - elementwise("fmod", a, b)) / b), _truncated(a / b))


@converts("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(step: Step, base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return (ops.sqrt if exponent > 0 else ops.rsqrt)(step.wide(base))
    return step.wide(base) ** step.wide(step.typed(exponent))


@converts("ceil floor round trunc")
def _whole(step: Step, x: Tensor) -> Tensor:
    if not is_float(x.dtype):
        return x
    return _truncated(x) if step.kind == "trunc" else getattr(ops, step.kind)(x)


def _bitwise(step: Step, *operands: Any) -> Tensor:
    return getattr(ops, step.kind)(*map(step.promoted, operands))


for _kind in ("and", "or", "xor"):
    converts(f"bitwise_{_kind}.Tensor bitwise_{_kind}.Scalar logical_{_kind}")(_bitwise)
converts("bitwise_not logical_not")(_bitwise)

COMPARISONS = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}


def _compare(step: Step, *operands: Any) -> Tensor:
    return COMPARISONS[step.kind](*(step.cast(x) if isinstance(x, Tensor) else step.promoted(x) for x in operands))


CONVERTERS.update({f"{kind}.{overload}": _compare for kind in COMPARISONS for overload in ("Tensor", "Scalar")})


@converts("isnan isinf")
def _special(step: Step, x: Tensor) -> Tensor:
    if step.kind == "isnan" or not is_float(x.dtype):
        return ops.not_equal(x, x)
    return ops.equal(abs(ops.cast(x, x.dtype)), math.inf)


@converts("where.self")
def _where(step: Step, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.cast(condition, BOOL), step.typed(a), step.typed(b))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(step: Step, x: Tensor, low: Any, high: Any) -> Tensor:
    y = step.wide(x)
    if y.dtype == x.dtype and lies_within(y, low, high):  # As the experts that a router has chosen do.
        return y
    for function, bound in ((ops.maximum, low), (ops.minimum, high)):
        if bound is not None:
            y = function(y, step.wide(step.typed(bound)))
    return y


@converts("_to_copy convert_element_type.prims")
def _cast(step: Step, x: Tensor) -> Tensor:
    return step.cast(x)


@converts("gelu")
def _gelu(step: Step, x: Tensor, approximate: str) -> Tensor:
    return ops.gelu(x, approximate)


@converts("leaky_relu")
def _leaky_relu(step: Step, x: Tensor, slope: float) -> Tensor:
    return ops.leaky_relu(x, slope)


@converts("elu")
def _elu(step: Step, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = wide(x)
    return ops.where(x > 0, x, ops.expm1(x * input_scale) * alpha) * scale


@converts("softplus")
def _softplus(step: Step, x: Tensor, beta: float, threshold: float) -> Tensor:
    x = wide(x)
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


@converts("round.decimals")
def _round(step: Step, x: Tensor, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return ops.round(wide(x) * unit) / unit if decimals >= 0 else ops.round(wide(x) / unit) * unit
