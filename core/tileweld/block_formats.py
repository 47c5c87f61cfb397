"""The block formats of GGUF files: the rest of the table of element types.

A block has a fixed number of weights in a fixed number of bytes. Its decoder says where weight `i` has its code and its
scale. The same expression serves NumPy and kernels, which each bring their own `Block`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Block(Protocol):
    """Reads the fields of one block. A field starts at bit `first` of a byte, and ends within that byte."""

    def code(self, byte: Any, first: Any, bits: int) -> Any:
        """Part of a code, where neighbouring weights have neighbouring bytes. It takes only `<<` and `|`."""

    def signed_code(self, byte: Any) -> Any:
        """The same for a whole int8, with 128 added."""

    def flag(self, byte: int, i: Any) -> Any:
        """Part of a code, where neighbouring weights have neighbouring bits: bit `i`, counted from that byte."""

    def field(self, byte: Any, first: Any, bits: int) -> Any:
        """An unsigned integer that weights share."""

    def real(self, integer: Any) -> Any: ...

    def half(self, byte: int) -> Any: ...

    def power_of_two(self, exponent: Any) -> Any:
        """For an exponent from -128 to 127."""


class Terms(NamedTuple):
    """A weight is its code's level, times the scale, plus any offset. Each step rounds to float32."""

    code: Any
    scale: Any
    offset: Any = None


@dataclass(frozen=True)
class BlockFormat:
    name: str
    #: The weights and the bytes in a block.
    weights: int
    nbytes: int
    #: So many neighbouring weights share their scale and their offset.
    run: int
    #: For each code, the integer that it stands for.
    levels: range | tuple[int, ...]
    decode: Callable[[Block, Any], Terms]

    @property
    def bits(self) -> int:
        """Of a code."""
        return (len(self.levels) - 1).bit_length()

    def nbytes_for(self, weights: int) -> int:
        return -(-weights // self.weights) * self.nbytes


def _nibble(b: Block, start: Any, i: Any, span: int = 16) -> Any:
    """Each `span` bytes have as many codes in their low halves, and then as many in their high halves."""
    return b.code(start + i // (2 * span) * span + i % span, i // span % 2 * 4, 4)


def _two_bits(b: Block, start: int, i: Any) -> Any:
    """The same with quarters of bytes, in spans of 32."""
    return b.code(start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _one_bit(b: Block, start: int, i: Any) -> Any:
    return b.code(start + i % 32, i // 32, 1)


def _q4_0(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 2, i), b.half(0))


def _q4_1(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 4, i), b.half(0), b.half(2))


def _q5_0(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 6, i) | b.flag(2, i) << 4, b.half(0))


def _q5_1(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 8, i) | b.flag(4, i) << 4, b.half(0), b.half(2))


def _q8_0(b: Block, i: Any) -> Terms:
    return Terms(b.signed_code(2 + i), b.half(0))


def _q2_k(b: Block, i: Any) -> Terms:
    scale, minimum = b.field(i // 16, 0, 4), b.field(i // 16, 4, 4)
    return Terms(_two_bits(b, 16, i), b.half(80) * b.real(scale), -(b.half(82) * b.real(minimum)))


def _q3_k(b: Block, i: Any) -> Terms:
    run = i // 16
    scale = b.field(96 + run % 8, run // 8 * 4, 4) | b.field(104 + run % 4, run // 4 * 2, 2) << 4
    return Terms(_two_bits(b, 32, i) | _one_bit(b, 0, i) << 2, b.half(108) * b.real(scale - 32))


def _six_bit_factors(b: Block, i: Any) -> tuple[Any, Any]:
    """Four runs have their scales and minima in eight bytes. The later four take the spare bits and four bytes."""
    byte, is_later = 4 + i // 32 % 4, i // 128
    scale = b.field(byte + 8 * is_later, 0, 4) | b.field(byte, 4 + 2 * is_later, 2) << 4
    minimum = b.field(byte + 4 + 4 * is_later, 4 * is_later, 4) | b.field(byte + 4, 4 + 2 * is_later, 2) << 4
    return b.half(0) * b.real(scale), -(b.half(2) * b.real(minimum))


def _q4_k(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 16, i, 32), *_six_bit_factors(b, i))


def _q5_k(b: Block, i: Any) -> Terms:
    return Terms(_nibble(b, 48, i, 32) | _one_bit(b, 16, i) << 4, *_six_bit_factors(b, i))


def _q6_k(b: Block, i: Any) -> Terms:
    scale = (b.field(192 + i // 16, 0, 8) ^ 128) - 128
    return Terms(_nibble(b, 0, i, 64) | _two_bits(b, 128, i) << 4, b.half(208) * b.real(scale))


def _iq4_xs(b: Block, i: Any) -> Terms:
    run = i // 32
    scale = b.field(4 + run // 2, run % 2 * 4, 4) | b.field(2 + run // 4, run % 4 * 2, 2) << 4
    return Terms(_nibble(b, 8, i), b.half(0) * b.real(scale - 32))


def _mxfp4(b: Block, i: Any) -> Terms:
    """Its levels are doubled to make them whole, so its scale is halved."""
    return Terms(_nibble(b, 1, i), b.power_of_two(b.field(0, 0, 8) - 128))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

FORMATS = {
    row.name: row
    for row in (
        BlockFormat("Q4_0", 32, 18, 32, range(-8, 8), _q4_0),
        BlockFormat("Q4_1", 32, 20, 32, range(16), _q4_1),
        BlockFormat("Q5_0", 32, 22, 32, range(-16, 16), _q5_0),
        BlockFormat("Q5_1", 32, 24, 32, range(32), _q5_1),
        BlockFormat("Q8_0", 32, 34, 32, range(-128, 128), _q8_0),
        BlockFormat("Q2_K", 256, 84, 16, range(4), _q2_k),
        BlockFormat("Q3_K", 256, 110, 16, range(-4, 4), _q3_k),
        BlockFormat("Q4_K", 256, 144, 32, range(16), _q4_k),
        BlockFormat("Q5_K", 256, 176, 32, range(32), _q5_k),
        BlockFormat("Q6_K", 256, 210, 16, range(-32, 32), _q6_k),
        BlockFormat("IQ4_NL", 32, 18, 32, _NON_LINEAR, _q4_0),
        BlockFormat("IQ4_XS", 256, 136, 32, _NON_LINEAR, _iq4_xs),
        BlockFormat("MXFP4", 32, 17, 32, _E2M1, _mxfp4),
    )
}
