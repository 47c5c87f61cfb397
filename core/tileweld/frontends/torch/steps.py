"""An ATen graph as plain data, and what the converter of an operator is written with.

A value is a tensor of the type that carries PyTorch's, a Python number, a symbolic size, or a list of those.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tileweld.dtypes import FLOAT32, INT32
from tileweld.errors import GraphError
from tileweld.frontends.common.types import INT64, carried, carrier, is_float, rounded
from tileweld.graph import ops
from tileweld.graph import primitives as p
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import narrow
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: By name and overload, as in "add.Tensor". Each takes the `Step`, and then the operator's own arguments.
CONVERTERS: dict[str, Callable[..., Any]] = {}
#: Sums of a few lengths up to this need no check.
_USUAL_LENGTH = 2**26


def converts(names: str) -> Callable[[_Function], _Function]:
    """A name with no overload means the default one."""

    def register(function: _Function) -> _Function:
        CONVERTERS.update({name if "." in name else f"{name}.default": function for name in names.split()})
        return function

    return register


@dataclass(frozen=True)
class Ref:
    """Stands for a value among a step's arguments."""

    name: str


def resolved(given: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(given, list | tuple):
        return [resolved(each, values) for each in given]
    return values[given.name] if isinstance(given, Ref) else given


@dataclass(frozen=True)
class Step:
    name: str
    operator: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: PyTorch's type for each result. It is None for one that is no tensor, or that nothing uses.
    dtypes: tuple[np.dtype | None, ...] = ()
    #: The type of the result, or of the first. For a comparison, the one that its operands are promoted to.
    dtype: np.dtype = INT64

    @property
    def kind(self) -> str:
        return self.operator.partition(".")[0]

    @property
    def label(self) -> str:
        return f"{self.kind} node {self.name!r}"

    def typed(self, x: Any) -> Tensor:
        """A tensor or a number, in the step's type."""
        if not isinstance(x, Tensor):
            return filled(x, self.dtype)
        return x if x.dtype == carrier(self.dtype) else self.cast(x)

    def promoted(self, x: Any) -> Tensor:
        """An operand of arithmetic, in the step's type. An integer wraps to it, and a float is rounded to it."""
        if isinstance(x, Tensor):
            # A scalar that is carried as float32 may be one, beside bfloat16 tensors.
            return self.cast(x) if self.dtype.name == "bfloat16" and not x.ndim else self.typed(x)
        if self.dtype.kind not in "iu" or self.dtype == INT64:
            return self.typed(x)
        return constant(x if isinstance(x, Size) else np.array(x, INT64).astype(self.dtype), self.dtype)

    def wide(self, x: Any) -> Tensor:
        """The same in 32 bits, as PyTorch computes."""
        return ops.cast(self.promoted(x), FLOAT32 if is_float(self.dtype) else INT32)

    def factor(self, x: Any) -> Tensor:
        """As `wide`, for a product or a quotient: there PyTorch doesn't round a scalar to 16 bits."""
        if not is_float(self.dtype) or (isinstance(x, Tensor) and x.ndim):
            return self.wide(x)
        return ops.cast(x, FLOAT32) if isinstance(x, Tensor) else filled(x, FLOAT32)

    def cast(self, x: Tensor) -> Tensor:
        """An explicit conversion, which rounds."""
        if self.dtype.name == "bfloat16":
            return rounded(ops.cast(x, FLOAT32), self.dtype)
        if x.dtype.kind != "f" or self.dtype.kind not in "iu":
            return ops.cast(x, carrier(self.dtype))
        whole, size = ops.cast(x, INT32), abs(ops.cast(x, FLOAT32))
        # No int64 holds an infinity either. Models cast the logarithm of 0, and then choose something else.
        whole = self.guard(whole, (size < 2.0**31) | ~(size < 2.0**63)) if self.dtype == INT64 else whole
        return ops.cast(whole, carrier(self.dtype))

    def exactly(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """Applies arithmetic that could take an int64 beyond int32, and has each run make sure that it didn't."""
        result = function(*operands)
        if self.dtype != INT64 or _bound(result) < 2**31:
            return result
        # A result that wrapped is off by a multiple of 2³², far more than float32's error.
        estimate = function(*(ops.cast(x, FLOAT32) for x in operands))
        return self.guard(result, abs(estimate - ops.cast(result, FLOAT32)) < 2.0**30)

    def quotient(self, result: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """The least int32, divided by -1, is the one quotient of int64s that leaves 32 bits."""
        if self.dtype != INT64 or _bound(a) < 2**31 or (isinstance(b.op, p.Constant) and (b.op.value != -1).all()):
            return result
        return self.guard(result, ops.not_equal(a, -(2**31)) | ops.not_equal(b, -1))

    def guard(self, result: Tensor, fits: Tensor) -> Tensor:
        message = f"{self.label}: an int64 result doesn't fit the device's 32-bit integers. Pass smaller values"
        return required(result, fits, message)

    def run(self, values: Mapping[str, Any]) -> Any:
        def fitted(x: Any, dtype: np.dtype | None) -> Any:
            return x if dtype is None or x.dtype == carrier(dtype) else narrow(x, carrier(dtype))

        kwargs = {name: resolved(value, values) for name, value in self.kwargs.items()}
        made = CONVERTERS[self.operator](self, *resolved(self.args, values), **kwargs)
        if isinstance(made, list | tuple):
            return [fitted(*pair) for pair in zip(made, self.dtypes, strict=False)]
        return fitted(made, self.dtypes[0] if self.dtypes else None)


def filled(value: Any, dtype: np.dtype) -> Tensor:
    if dtype.kind == "u" and -256 < value < 0:  # PyTorch lets it wrap.
        value += 256
    if isinstance(value, Size):
        if dtype.kind in "iu" and dtype.itemsize == 1 and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise GraphError(f"{value} doesn't fit {dtype}")
        x = constant(value, carrier(dtype))
        return rounded(x, dtype) if dtype.name == "bfloat16" else x
    if dtype.kind in "iu":
        return constant(math.trunc(value), carrier(dtype))
    if dtype.kind == "f" and dtype.itemsize <= 4:
        return constant(float(value), dtype)
    with np.errstate(all="ignore"):
        return constant(carried(np.array(value).astype(dtype), "a number"))


def _bound(x: Tensor, depth: int = 12) -> float:
    """What an integer's size can't pass, as far as a few steps show it."""

    def most(size: Any) -> float:
        return abs(size) if is_fixed(size) else _USUAL_LENGTH if -_USUAL_LENGTH <= size <= _USUAL_LENGTH else math.inf

    if x.dtype != INT32 or not depth:
        return {"b": 1, "i": 128, "u": 255}[x.dtype.kind] if x.dtype.itemsize == 1 else math.inf
    inner = (_bound(each, depth - 1 - 2 * (depth > 2 and len(x.inputs) > 1)) for each in x.inputs)
    match x.op:
        case p.Constant(value):
            return max(-int(value.min(initial=0)), int(value.max(initial=0)))
        case p.Iota(shape, start, step):
            return most(start) + abs(step) * most(math.prod(shape))
        case p.Cast() | p.Reshape() | p.Permute() | p.Broadcast() | p.Slice() | p.Gather() | p.Require():
            return next(inner)
        case p.Elementwise("add" | "subtract" | "negative" | "abs"):
            return sum(inner)
        case p.Elementwise("multiply"):
            return math.prod(inner)
        case p.Elementwise("where" | "minimum" | "maximum"):
            return max(inner)
        case p.Reduce("sum") | p.Scan("sum") if (each := next(inner)) < 2**31:
            return each * most(x.inputs[0].size)
    return math.inf
