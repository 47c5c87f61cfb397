"""An ATen graph as plain data, and what the converter of an operator is written with.

A value is a tensor of the type that carries PyTorch's, a Python number, a symbolic size, or a list of those.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tileweld.dtypes import BYTES, FLOAT32, INT32, INT64, carrier, is_float
from tileweld.errors import GraphError
from tileweld.frontends.common.types import carried_constant, wrapped
from tileweld.graph import ops
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.elementwise import accumulator, narrow
from tileweld.graph.ops.ratios import Ratio, as_tensor
from tileweld.graph.sizes import Size
from tileweld.graph.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: By name and overload, as in "add.Tensor". Each takes the `Step`, and then the operator's own arguments.
CONVERTERS: dict[str, Callable[..., Any]] = {}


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

    @functools.cached_property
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
        if isinstance(x, Tensor) or self.dtype.kind not in "iu":
            return self.typed(x)
        if isinstance(x, Size):
            return self.cast(constant(x, INT64))
        return constant(np.array(x).astype(INT64).astype(self.dtype), carrier(self.dtype))

    def wide(self, x: Any) -> Tensor:
        """The same in at least 32 bits, as PyTorch computes."""
        return ops.cast(self.promoted(x), accumulator(carrier(self.dtype)))

    def factor(self, x: Any) -> Tensor:
        """As `wide`, for a product or a quotient: there PyTorch doesn't round a scalar to 16 bits."""
        if not is_float(self.dtype) or (isinstance(x, Tensor) and x.ndim):
            return self.wide(x)
        return ops.cast(x, FLOAT32) if isinstance(x, Tensor) else filled(x, FLOAT32)

    def cast(self, x: Tensor) -> Tensor:
        """An explicit conversion, which rounds. A float becomes a byte by way of int32, and so wraps."""
        if is_float(x.dtype) and self.dtype in BYTES:
            x = ops.cast(x, INT32)
        return _wrapped(ops.cast(x, carrier(self.dtype)), self.dtype)

    def run(self, values: Mapping[str, Any]) -> Any:
        def fitted(x: Any, dtype: np.dtype | None) -> Any:
            if dtype is None:
                return x
            return _wrapped(x if x.dtype == carrier(dtype) else narrow(x, carrier(dtype)), dtype)

        kwargs = {name: resolved(value, values) for name, value in self.kwargs.items()}
        made = CONVERTERS[self.operator](self, *resolved(self.args, values), **kwargs)
        if isinstance(made, list | tuple):
            return [fitted(*pair) for pair in zip(made, self.dtypes, strict=False)]
        return fitted(made, self.dtypes[0] if self.dtypes else None)


def _wrapped(x: Tensor, dtype: np.dtype) -> Tensor:
    return wrapped(x, dtype) if dtype.kind == "i" else x


def filled(value: Any, dtype: np.dtype) -> Tensor:
    if isinstance(value, Ratio):
        return ops.cast(as_tensor(value), carrier(dtype)) if is_float(dtype) else filled(float(value), dtype)
    if dtype.kind == "u" and -256 < value < 0:  # PyTorch lets it wrap.
        value += 256
    if isinstance(value, Size):
        if dtype.kind in "iu" and dtype.itemsize == 1 and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise GraphError(f"{value} doesn't fit {dtype}")
        return constant(value, carrier(dtype))
    if dtype.kind in "iu":
        return constant(math.trunc(value), carrier(dtype))
    if is_float(dtype) and dtype.itemsize <= 4:
        return constant(float(value), dtype)
    with np.errstate(all="ignore"):
        return carried_constant(np.array(value).astype(dtype))
