"""Gives `Tensor` Python's operators. They are defined in terms of it, so it can't import them."""

from collections.abc import Callable
from typing import Any

from tileweld.graph.ops import elementwise, integers, products, shapes
from tileweld.graph.tensor import Tensor


def _by_type(logical: Callable[..., Tensor], bitwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: (bitwise if any(isinstance(x, Tensor) and x.dtype.kind in "iu" for x in args) else logical)(
        *args
    )


_REVERSIBLE: dict[str, Callable[..., Tensor]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "floordiv": integers.floor_divide,
    "mod": integers.remainder,
    "lshift": integers.left_shift,
    "rshift": integers.right_shift,
    "and": _by_type(elementwise.logical_and, integers.bitwise_and),
    "or": _by_type(elementwise.logical_or, integers.bitwise_or),
    "xor": _by_type(elementwise.logical_xor, integers.bitwise_xor),
}
_OTHERS: dict[str, Callable[..., Tensor]] = {
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "getitem": shapes.index,
    "neg": elementwise.negative,
    "abs": elementwise.abs,
    "invert": _by_type(elementwise.logical_not, integers.bitwise_not),
}


def _reversed(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda b, a: function(a, b)


for name, function in (_REVERSIBLE | _OTHERS | {f"r{name}": _reversed(f) for name, f in _REVERSIBLE.items()}).items():
    setattr(Tensor, f"__{name}__", function)
