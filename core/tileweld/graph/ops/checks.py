"""Conditions that a run makes sure of."""

from tileweld.dtypes import INT32, INT64, is_float
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import cast, not_equal
from tileweld.graph.primitives import Broadcast, Cast, Concat, Constant, Iota, Require, Reshape
from tileweld.graph.sizes import bounds, is_empty
from tileweld.graph.tensor import Tensor


def anywhere(condition: Tensor) -> Tensor:
    return reductions.max(cast(condition, INT32), keepdims=True) > 0


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """x, in a run that fails with the message unless the condition holds everywhere."""
    return apply(Require(message), x, anywhere(~condition))


def _is_never_zero(x: Tensor) -> bool:
    match x.op:
        case Constant(value):
            return bool(value.all())
        case Iota((), size):
            return bounds(size)[0] > 0
        case Cast(dtype) if dtype == INT64 and x.inputs[0].dtype == INT32:
            return _is_never_zero(x.inputs[0])
        case Broadcast() | Concat() | Reshape():
            return all(map(_is_never_zero, x.inputs))
    return False


def divisor(x: Tensor, dividend: Tensor, label: str) -> Tensor:
    """x, in a run that fails if it is an integer and holds a 0, unless there is nothing to divide."""
    if is_float(x.dtype) or _is_never_zero(x) or is_empty(dividend.shape):
        return x
    return required(x, not_equal(x, 0), f"{label}: an integer is divided by zero")
