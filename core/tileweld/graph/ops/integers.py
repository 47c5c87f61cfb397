"""Remainders, whole quotients and bits."""

from tileweld.dtypes import is_float
from tileweld.graph.ops.call import Operand, operands, operator
from tileweld.graph.ops.elementwise import abs, cast, elementwise, floor, not_equal, round, where
from tileweld.graph.tensor import Tensor


def _truncated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The remainder that has a's sign, and where rounding the quotient down would give another."""
    rest = elementwise("fmod", a, b)
    return rest, not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


@operator
def remainder(a: Operand, b: Operand) -> Tensor:
    """a % b, exactly, with the sign of b. That of integers is a where b is 0."""
    a, b = operands(a, b)
    rest, differs = _truncated(a, b)
    return where(differs, rest + b, rest)


@operator
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """a // b, rounded down. That of integers is 0 where b is 0."""
    a, b = operands(a, b)
    rest, differs = _truncated(a, b)
    if not is_float(a.dtype):
        return a / b - cast(differs & not_equal(b, 0), a.dtype)
    return where(abs(b) > 0, round((a - rest) / b) - cast(differs, a.dtype), floor(a / b))


@operator
def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """a & b."""
    return elementwise("and", a, b)


@operator
def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """The bits that are set in either."""
    return elementwise("or", a, b)


@operator
def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """a ^ b."""
    return elementwise("xor", a, b)


@operator
def bitwise_not(x: Tensor) -> Tensor:
    """~x."""
    return elementwise("not", x)


@operator
def left_shift(a: Operand, b: Operand) -> Tensor:
    """a << b. It is 0 where b is negative, or at least the type's width."""
    return elementwise("shift_left", a, b)


@operator
def right_shift(a: Operand, b: Operand) -> Tensor:
    """a >> b, which keeps a's sign. Only that is left where b is negative, or at least the type's width."""
    return elementwise("shift_right", a, b)


def unsigned_shift(x: Tensor, count: int) -> Tensor:
    """Shifts an integer's bits right by at least one place, and fills with zeros."""
    return bitwise_and(right_shift(x, count), (1 << 8 * x.dtype.itemsize - count) - 1)
