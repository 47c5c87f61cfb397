"""Python's arithmetic on sizes, which PyTorch's graphs have beside the operators on tensors."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tileweld.dtypes import BOOL, FLOAT64
from tileweld.errors import GraphError
from tileweld.frontends.torch.steps import CONVERTERS, Step, converts
from tileweld.graph import ops
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.ratios import Ratio, combined, is_symbolic, rounded
from tileweld.graph.sizes import Size, larger, smaller
from tileweld.graph.tensor import Tensor


def plain(number: Any) -> Any:
    """A symbolic size gives its value, and the graph then holds for that alone."""
    return int(number) if isinstance(number, Size) else float(number) if isinstance(number, Ratio) else number


_OPERATORS = "add sub mul floordiv mod neg pos abs eq ne lt le gt ge"
#: They keep a size symbolic, unless it meets a float.
_WHOLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **dict.fromkeys(("sym_float", "sym_int", "ceil", "floor", "trunc"), lambda size: size),
    "sym_max": larger,
    "sym_min": smaller,
    "sym_ite": lambda condition, a, b: a if condition else b,
}
_ROUNDINGS = {"ceil": "ceil", "floor": "floor", "trunc": "trunc", "sym_int": "trunc"}
_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("truediv", "pow", "and_", "or_", "lshift", "rshift")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "sym_float": float,
    "sym_int": int,
    "sym_not": operator.not_,
    "_sym_sqrt": math.sqrt,
    "_sym_log2": math.log2,
    "round": round,
}


def _arithmetic(step: Step, *numbers: Any) -> Any:
    if any(map(is_symbolic, numbers)):
        if step.kind in _WHOLE and not any(isinstance(n, float | Ratio) for n in numbers):
            return _WHOLE[step.kind](*numbers)
        if step.kind in ("add", "sub", "mul", "truediv"):
            return combined(getattr(operator, step.kind), numbers[0], numbers[1], FLOAT64)
        if step.kind in _ROUNDINGS and (size := rounded(numbers[0], _ROUNDINGS[step.kind], FLOAT64)) is not None:
            return size
        if step.kind == "sym_float":
            return numbers[0]
    return (_OTHERS.get(step.kind) or _WHOLE[step.kind])(*map(plain, numbers))


CONVERTERS.update({f"{name}.python": _arithmetic for name in (*_WHOLE, *_OTHERS)})


@converts("sym_sum.python")
def _sum(step: Step, sizes: list[Any]) -> Any:
    return sum(sizes)


@converts("getitem.python")
def _item(step: Step, results: list[Tensor], position: int) -> Tensor:
    return results[position]


@converts("sym_size.int")
def _size(step: Step, x: Tensor, dim: int) -> Any:
    return x.shape[dim]


@converts("sym_numel")
def _count(step: Step, x: Tensor) -> Any:
    return x.size


@converts("_assert_scalar")
def _assert(step: Step, holds: bool, message: str) -> None:
    if not holds:
        raise GraphError(message)


@converts("within.python")
def _within(step: Step, x: Any, axis: int | None, low: int | None, high: int | None) -> None:
    size = x if axis is None else x.shape[axis]
    if (low is not None and size < low) or (high is not None and size > high):
        bounds = f"from {low or 0}" + ("" if high is None else f" to {high}")
        raise GraphError(f"it was exported for sizes {bounds} there. Export it for a wider range")


@converts("guard.python")
def _guard(step: Step, condition: Any, text: str) -> None:
    def value(term: Any) -> Any:
        if not isinstance(term, list):
            return term
        return CONVERTERS[term[0]](replace(step, operator=term[0]), *map(value, term[1:]))

    if not value(condition):
        raise GraphError(f"it was exported for sizes where {text}. Export it again with an example of this kind")


@converts("_assert_async.msg")
def _assert_tensor(step: Step, holds: Tensor, message: str) -> Tensor:
    return required(holds, ops.cast(holds, BOOL), message)


@converts("after.python")
def _after(step: Step, x: Tensor, assertions: list[Tensor]) -> Tensor:
    """A run makes only the checks that its outputs depend on."""
    return functools.reduce(lambda y, check: apply(check.op, y, check.inputs[1]), assertions, x)
