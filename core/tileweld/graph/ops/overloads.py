"""Gives `Tensor` Python's operators. They are defined in terms of it, so it can't import them."""

from collections.abc import Callable
from typing import Any

from tileweld.graph.ops import elementwise, products, shapes
from tileweld.graph.tensor import Tensor

_REVERSIBLE: dict[str, Callable[..., Tensor]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "and": elementwise.logical_and,
    "or": elementwise.logical_or,
    "xor": elementwise.logical_xor,
}
_OTHERS: dict[str, Callable[..., Tensor]] = {
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "getitem": shapes.index,
    "neg": elementwise.negative,
    "abs": elementwise.abs,
    "invert": elementwise.logical_not,
}


def _reversed(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda b, a: function(a, b)


for name, function in (_REVERSIBLE | _OTHERS | {f"r{name}": _reversed(f) for name, f in _REVERSIBLE.items()}).items():
    setattr(Tensor, f"__{name}__", function)
