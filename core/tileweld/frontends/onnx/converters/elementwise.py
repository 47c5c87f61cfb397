"""Arithmetic, comparisons, and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, is_float
from tileweld.frontends.onnx.node import CONVERTERS, Converter, Node, Result, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.checks import divisor
from tileweld.graph.ops.elementwise import elementwise, narrow, wide
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.tensor import Tensor


def _over(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(function, tensors)


_ELEMENTARY = "Acos Asin Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sign Sin Sinh Sqrt Tan"
#: Operators that are one of Tileweld's, with the attributes that both take under the same name and default.
_SAME: dict[str, tuple[Any, ...]] = {
    **{name: (getattr(ops, name.lower()),) for name in _ELEMENTARY.split()},
    **{f"Bitwise{name}": (getattr(ops, f"bitwise_{name.lower()}"),) for name in ("And", "Or", "Xor", "Not")},
    "Abs": (ops.abs,),
    "Add": (ops.add,),
    "And": (ops.logical_and,),
    "Equal": (ops.equal,),
    "Greater": (ops.greater,),
    "GreaterOrEqual": (ops.greater_equal,),
    "Less": (ops.less,),
    "LessOrEqual": (ops.less_equal,),
    "Max": (_over(ops.maximum),),
    "Min": (_over(ops.minimum),),
    "Mul": (ops.multiply,),
    "Neg": (ops.negative,),
    "PRelu": (ops.prelu,),
    "Sub": (ops.subtract,),
    "Sum": (_over(ops.add),),
    "Elu": (ops.elu, "alpha"),
    "HardSigmoid": (ops.hard_sigmoid, "alpha", "beta"),
    "HardSwish": (ops.hard_swish,),
    "IsNaN": (lambda x: ops.not_equal(x, x),),
    "LeakyRelu": (ops.leaky_relu, "alpha"),
    "Mean": (lambda *tensors: narrow(_over(ops.add)(*map(wide, tensors)) / len(tensors), tensors[0].dtype),),
    "Not": (ops.logical_not,),
    "Or": (ops.logical_or,),
    "Reciprocal": (ops.reciprocal,),
    "Relu": (ops.relu,),
    "Round": (ops.round,),
    "Sigmoid": (ops.sigmoid,),
    "Softplus": (ops.softplus,),
    "Swish": (lambda x, alpha=1.0: ops.swish(x, alpha), "alpha"),
    "Tanh": (ops.tanh,),
    "Xor": (ops.logical_xor,),
}


def _same(node: Node, **attributes: Any) -> Tensor:
    return _SAME[node.info.op_type][0](*node.tensors(), **attributes)


CONVERTERS.update({op_type: Converter(_same, frozenset(entry[1:])) for op_type, entry in _SAME.items()})


@converts("Acosh", "Asinh")
def _area(node: Node) -> Result:
    """The operators' shortcut for a large operand holds only in float32."""
    if node.on_host and node.value(0).dtype == FLOAT64:
        with np.errstate(invalid="ignore"):
            return np.asarray((np.arccosh if node.info.op_type == "Acosh" else np.arcsinh)(node.array(0)))
    return getattr(ops, node.info.op_type.lower())(node[0])


@converts("Gelu", lacks=one_of(approximate=("none", "tanh")))
def _gelu(node: Node, *, approximate: str = "none") -> Tensor:
    return ops.gelu(node[0], approximate)


@converts("IsInf")
def _is_inf(node: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = node[0]
    return ops.equal(x, -math.inf) & bool(detect_negative) | ops.equal(x, math.inf) & bool(detect_positive)


@converts("Where")
def _where(node: Node) -> Tensor:
    node.wide_type = node.value(1).dtype
    return ops.where(*node.tensors())


@converts("Div")
def _div(node: Node) -> Tensor:
    return node[0] / divisor(node[1], node[0], node.info.label)


@converts("Mod")
def _mod(node: Node, *, fmod: int = 0) -> Tensor:
    a, b = node[0], divisor(node[1], node[0], node.info.label)
    return elementwise("fmod", a, b) if fmod else a % b


@converts("Pow")
def _pow(node: Node) -> Result:
    base, exponent = node.tensors()
    if base.dtype == exponent.dtype:
        return ops.pow(base, exponent)
    if is_float(base.dtype):
        return narrow(ops.pow(wide(base), ops.cast(exponent, FLOAT32)), base.dtype)
    integer = INT64 if INT64 in (base.dtype, exponent.dtype) else INT32
    whole = ops.pow(ops.cast(base, integer), ops.cast(exponent, integer))
    if node.on_host and is_float(exponent.dtype):
        with np.errstate(all="ignore"):
            return np.asarray(np.power(node.array(0), node.array(1), dtype=np.float64)).astype(node.value(0).dtype)
    if is_float(exponent.dtype):
        power = ops.pow(ops.cast(base, FLOAT32), ops.cast(exponent, FLOAT32))
        # A float power that is a few ULP below a whole number would truncate to the one before.
        nearest = ops.round(power)
        snapped = ops.cast(ops.where(abs(power - nearest) <= abs(power) * 2.0**-21, nearest, power), integer)
        whole = ops.where(ops.equal(exponent, ops.floor(exponent)), whole, snapped)
    return ops.cast(whole, base.dtype)


@converts("Clip")
def _clip(node: Node, *, min: float = float(np.finfo("f").min), max: float = float(np.finfo("f").max)) -> Tensor:
    x = node[0]
    if node.opset < 11:
        return ops.clip(x, min, max)

    def bound(position: int) -> Any:
        if not node.has(position):
            return None
        value = node.value(position)
        if value.array is None or value.is_input or node.on_host or value.dtype.kind == "V" or value.array.size != 1:
            return ops.reshape(node[position], ())
        return value.array.item()  # As a number it costs no buffer.

    return ops.clip(x, bound(1), bound(2))


@converts("BitShift", lacks=one_of(direction=("LEFT", "RIGHT")))
def _shift(node: Node, *, direction: str) -> Result:
    dtype = node.value(0).dtype
    if node.on_host:
        return np.asarray((np.left_shift if direction == "LEFT" else np.right_shift)(node.array(0), node.array(1)))
    x, count = node.tensors()
    if direction == "LEFT":
        return x << count
    if dtype not in (UINT32, UINT64):
        return x >> count
    return ops.where(ops.equal(count, 0), x, unsigned_shift(x, 1) >> count - 1)


@converts("Einsum")
def _einsum(node: Node, *, equation: str) -> Tensor:
    return ops.einsum(equation, *node.tensors())
