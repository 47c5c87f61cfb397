"""int64 arithmetic on pairs of int32 tensors. It wraps, and follows the elementwise kinds in every corner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tileweld.dtypes import FLOAT32, INT32
from tileweld.graph import ops
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.tensor import Array, Tensor

SIGN = -(2**31)
#: The bits of a quotient that one estimate in float32 surely gets right.
_ESTIMATE_BITS = 19


@dataclass(frozen=True)
class Words:
    """high · 2³² + low, where `low` counts as unsigned. Both have one shape."""

    low: Tensor
    high: Tensor

    @staticmethod
    def extended(word: Tensor) -> Words:
        return Words(word, word >> 31)

    @staticmethod
    def constant(value: Array | int) -> Words:
        whole = np.asarray(value, np.int64)
        return Words(constant(whole.astype(INT32)), constant((whole >> 32).astype(INT32)))

    def each(self, function: Callable[..., Tensor], *others: Words) -> Words:
        """Applies to both words what treats each bit alike."""
        return Words(function(self.low, *(x.low for x in others)), function(self.high, *(x.high for x in others)))

    def __add__(self, other: Words) -> Words:
        low = self.low + other.low
        carry = ops.cast(_is_below(low, self.low), INT32)
        return Words(low, self.high + other.high + carry)

    def __sub__(self, other: Words) -> Words:
        borrow = ops.cast(_is_below(self.low, other.low), INT32)
        return Words(self.low - other.low, self.high - other.high - borrow)

    def __neg__(self) -> Words:
        borrow = ops.cast(ops.not_equal(self.low, 0), INT32)
        return Words(-self.low, -self.high - borrow)

    def __abs__(self) -> Words:
        return where(self.high < 0, -self, self)

    def __mul__(self, other: Words) -> Words:
        crossed = self.low * other.high + self.high * other.low
        return Words(self.low * other.low, _upper_product(self.low, other.low) + crossed)

    def __lt__(self, other: Words) -> Tensor:
        return (self.high < other.high) | (ops.equal(self.high, other.high) & _is_below(self.low, other.low))

    def __lshift__(self, count: int) -> Words:
        if count >= 32:
            return Words(self.low & 0, self.low << count - 32)
        return Words(self.low << count, self.high << count | unsigned_shift(self.low, 32 - count)) if count else self

    def __rshift__(self, count: int) -> Words:
        if count >= 32:
            return Words.extended(self.high >> count - 32)
        return Words(unsigned_shift(self.low, count) | self.high << 32 - count, self.high >> count) if count else self


def _is_below(a: Tensor, b: Tensor) -> Tensor:
    """a < b, as unsigned words."""
    return (a ^ SIGN) < (b ^ SIGN)


def _upper_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper word of the product of two unsigned ones, from their 16-bit halves."""
    (a_low, a_high), (b_low, b_high) = ((x & 0xFFFF, unsigned_shift(x, 16)) for x in (a, b))
    first = a_high * b_low + unsigned_shift(a_low * b_low, 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + unsigned_shift(first, 16) + unsigned_shift(second, 16)


def where(condition: Tensor, a: Words, b: Words) -> Words:
    return a.each(lambda x, y: ops.where(condition, x, y), b)


def equal(a: Words, b: Words) -> Tensor:
    return ops.equal(a.low, b.low) & ops.equal(a.high, b.high)


def is_zero(x: Words) -> Tensor:
    return ops.equal(x.low | x.high, 0)


def minimum(a: Words, b: Words) -> Words:
    return where(b < a, b, a)


def maximum(a: Words, b: Words) -> Words:
    return where(a < b, b, a)


def _count(count: Words) -> Tensor:
    """64 for any that is out of range."""
    return ops.where(ops.equal(count.high | count.low & -64, 0), count.low, 64)


def _logical_shift(word: Tensor, count: Tensor) -> Tensor:
    """Fills with zeros, and gives 0 for a count outside 0 to 31."""
    return ops.where(ops.equal(count & -32, 0), word >> count & ~(-1 << 32 - count), 0)


def shift_left(x: Words, by: Words) -> Words:
    count = _count(by)
    crossing = _logical_shift(x.low, 32 - count) | x.low << count - 32
    return Words(x.low << count, x.high << count | crossing)


def shift_right(x: Words, by: Words) -> Words:
    count = _count(by)
    near = _logical_shift(x.low, count) | x.high << 32 - count
    return Words(ops.where(count < 32, near, x.high >> count - 32), x.high >> count)


def to_float(x: Words) -> Tensor:
    """Rounds once, as the sum of two float32s that each hold 24 bits exactly.

    A larger number first drops 16 bits, and sets its last one if any of those was set. That is rounding to odd, after
    which a second rounding gives what a single one would.
    """
    is_large = (x.high < -(2**16)) | (x.high >= 2**16)
    shorter = x >> 16
    sticky = ops.cast(ops.not_equal(x.low & 0xFFFF, 0), INT32)
    y = where(is_large, Words(shorter.low | sticky, shorter.high), x)
    total = ops.cast((y >> 24).low, FLOAT32) * 2.0**24 + ops.cast(y.low & 2**24 - 1, FLOAT32)
    return ops.where(is_large, total * 2.0**16, total)


def _truncated(size: Tensor) -> Words:
    """Of a float32 from 0 to below 2⁶³. Each step is exact."""
    high = ops.floor(size * 2.0**-32)
    rest = size - high * 2.0**32
    low = ops.where(rest >= 2.0**31, ops.cast(rest - 2.0**31, INT32) ^ SIGN, ops.cast(rest, INT32))
    return Words(low, ops.cast(high, INT32))


def from_float(x: Tensor) -> Words:
    """Truncates and saturates. NaN gives 0."""
    size = where(abs(x) >= 2.0**63, Words.constant(2**63 - 1), _truncated(abs(x)))
    return where(x <= -(2.0**63), Words.constant(-(2**63)), where(x < 0, -size, size))


def divide(a: Words, b: Words, bits: int) -> Words:
    """Truncates, and gives 0 where b is 0. The quotient has at most so many bits.

    Each round takes away a multiple of the divisor that float32 has estimated, a little too low.
    """
    rest, divisor, quotient = abs(a), abs(b), Words.constant(0)
    # The least int64 is its own absolute value, which is right as an unsigned number.
    reciprocal = (1 - 2.0**-20) / abs(to_float(divisor))
    for _ in range(bits // _ESTIMATE_BITS + 1):
        step = _truncated(abs(to_float(rest)) * reciprocal)
        quotient, rest = quotient + step, rest - step * divisor
    is_done = Words(rest.low, rest.high ^ SIGN) < Words(divisor.low, divisor.high ^ SIGN)
    quotient = where(is_done, quotient, quotient + Words.constant(1))
    signed = where((a.high ^ b.high) < 0, -quotient, quotient)
    return where(is_zero(b), Words.constant(0), signed)


def power(base: Words, exponent: Words, bits: int) -> Words:
    """By squaring. An exponent that isn't negative has at most so many bits."""
    one = Words.constant(1)
    result, square = one, base
    for bit in range(max(bits, 1)):
        is_set = ops.not_equal((exponent >> bit).low & 1, 0)
        result = where(is_set, result * square, result)
        square = square * square
    # A negative power is a fraction, which truncates to 0, except of 1 and -1, where only its lowest bit matters.
    return where((exponent.high < 0) & ~equal(abs(base), one), Words.constant(0), result)
