"""Arithmetic, comparisons, logic and casts. Operands have one type, and broadcast as in NumPy."""

import numpy as np
from numpy.typing import DTypeLike

from tileweld.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INT32, INT64, as_dtype, is_float
from tileweld.graph.ops.call import Operand, apply, operands, operator, tensor
from tileweld.graph.primitives import Cast, Elementwise
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.tensor import Tensor


def elementwise(kind: str, *values: Operand) -> Tensor:
    return apply(Elementwise(kind), *operands(*values))


def _logical(kind: str, *values: Operand) -> Tensor:
    tensors = [tensor(value, BOOL) for value in values]
    for x in tensors:
        require_type(x, (BOOL,))
    return elementwise(kind, *tensors)


@operator
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Converts to another type. Floats truncate and saturate to integers (NaN gives 0), and integers wrap."""
    dtype = as_dtype(dtype)
    # Between fused operators a 16-bit float is held in 32 bits, so a cast to its own type still rounds it.
    return x if x.dtype == dtype and dtype not in HALVES else apply(Cast(dtype), x)


def wide(x: Tensor) -> Tensor:
    """A float as float32. Operators of several steps work in it, in case a step in between has to be stored."""
    require_type(x, FLOATS)
    return cast(x, FLOAT32)


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic of several steps works in."""
    return FLOAT32 if is_float(dtype) else INT64 if dtype == INT64 else INT32


def narrow(x: Tensor, dtype: np.dtype) -> Tensor:
    """Undoes `wide`. As with any 16-bit arithmetic, whatever is fused with the result still gets all 32 bits."""
    return apply(Cast(dtype, rounds=False), x) if x.dtype == FLOAT32 and dtype in HALVES else cast(x, dtype)


@operator
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, else `b`."""
    return apply(Elementwise("where"), tensor(condition, BOOL), *operands(a, b))


@operator
def squared_difference(a: Operand, b: Operand) -> Tensor:
    """(a - b)²."""
    difference = subtract(a, b)
    return difference * difference


@operator
def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    require_type(x, FLOATS)
    return divide(1, x)


@operator
def add(a: Operand, b: Operand) -> Tensor:
    """a + b. Integers wrap."""
    return elementwise("add", a, b)


@operator
def subtract(a: Operand, b: Operand) -> Tensor:
    """a - b."""
    return elementwise("subtract", a, b)


@operator
def multiply(a: Operand, b: Operand) -> Tensor:
    """a · b."""
    return elementwise("multiply", a, b)


@operator
def divide(a: Operand, b: Operand) -> Tensor:
    """a / b. An integer quotient is truncated, and is 0 where b is 0."""
    return elementwise("divide", a, b)


@operator
def pow(a: Operand, b: Operand) -> Tensor:
    """a to the power of b."""
    return elementwise("pow", a, b)


@operator
def minimum(a: Operand, b: Operand) -> Tensor:
    """The lesser, or NaN if either is."""
    return elementwise("minimum", a, b)


@operator
def maximum(a: Operand, b: Operand) -> Tensor:
    """The greater, or NaN if either is."""
    return elementwise("maximum", a, b)


@operator
def equal(a: Operand, b: Operand) -> Tensor:
    """a = b, as bool."""
    return elementwise("equal", a, b)


@operator
def not_equal(a: Operand, b: Operand) -> Tensor:
    """a ≠ b, as bool."""
    return elementwise("not_equal", a, b)


@operator
def less(a: Operand, b: Operand) -> Tensor:
    """a < b, as bool."""
    return elementwise("less", a, b)


@operator
def less_equal(a: Operand, b: Operand) -> Tensor:
    """a ≤ b, as bool."""
    return elementwise("less_equal", a, b)


@operator
def greater(a: Operand, b: Operand) -> Tensor:
    """a > b, as bool."""
    return less(b, a)


@operator
def greater_equal(a: Operand, b: Operand) -> Tensor:
    """a ≥ b, as bool."""
    return less_equal(b, a)


@operator
def logical_and(a: Operand, b: Operand) -> Tensor:
    """Whether both hold."""
    return _logical("and", a, b)


@operator
def logical_or(a: Operand, b: Operand) -> Tensor:
    """Whether either holds."""
    return _logical("or", a, b)


@operator
def logical_xor(a: Operand, b: Operand) -> Tensor:
    """Whether exactly one holds."""
    return _logical("xor", a, b)


@operator
def logical_not(x: Tensor) -> Tensor:
    """Whether x is false."""
    return _logical("not", x)


@operator
def abs(x: Tensor) -> Tensor:
    """The absolute value."""
    return elementwise("abs", x)


@operator
def negative(x: Tensor) -> Tensor:
    """-x."""
    return elementwise("negative", x)


@operator
def exp(x: Tensor) -> Tensor:
    """e to the power of x."""
    return elementwise("exp", x)


@operator
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return elementwise("log", x)


@operator
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return elementwise("sqrt", x)


@operator
def rsqrt(x: Tensor) -> Tensor:
    """1 / √x."""
    return elementwise("rsqrt", x)


@operator
def sin(x: Tensor) -> Tensor:
    """The sine."""
    return elementwise("sin", x)


@operator
def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return elementwise("cos", x)


@operator
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return elementwise("erf", x)


@operator
def floor(x: Tensor) -> Tensor:
    """Rounds down."""
    return elementwise("floor", x)


@operator
def ceil(x: Tensor) -> Tensor:
    """Rounds up."""
    return elementwise("ceil", x)


@operator
def round(x: Tensor) -> Tensor:
    """Rounds to the nearest whole number, ties to even."""
    return elementwise("round", x)
