"""Decodes packed weights in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tileweld.block_formats import FORMATS, BlockFormat, Terms
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import Writer
from tileweld.graph.primitives import Decode

#: A block format's codes are decoded four at a time, each in one byte of a word.
_QUAD = 4
_EACH_BYTE = 0x01010101


class Factors(NamedTuple):
    """Weights are level · scale + offset. A product can take the last two out of its sum."""

    level: Expr
    scale: Expr
    offset: Expr | None = None

    @property
    def weights(self) -> Expr:
        return self.level * self.scale if self.offset is None else self.level * self.scale + self.offset


def level_of(k: Writer, word: Expr, shift: Expr, bits: int, zero: Expr) -> Expr:
    """The code that starts at bit `shift` of an i32 word, less a whole zero point of at most 255, as a float.

    GPUs are slow to convert integers, and to shift them. In the float 2^(23 - n), bit n of the mantissa is worth 1. So
    a code that starts at bit n is masked where it lies and or-ed into that float, which gives 2^(23 - n) + code.
    Subtracting the power and the zero point leaves the level.
    """
    low, mask = shift & 15, (1 << bits) - 1
    power, zero = ((127 + 23 - low) << 23).bitcast("f32"), k.convert(zero, "f32")
    # This is `power`, computed so that the compiler can't see a constant. From a register, it is or-ed in by the
    # same instruction that applies the mask.
    exponent = (zero + power - zero).bitcast("i32")
    return (word >> (shift & 16) & mask << low | exponent).bitcast("f32") - (zero + power)


def decoded(k: Writer, op: Decode, read: Callable[[Index], Expr], positions: Sequence[Index]) -> Factors:
    """A lane for each row-major position. `read` gives a word of the blocks, by its number."""
    kind, quads = FORMATS[op.format], dict[Index, Terms]()
    lanes = []
    for position in positions:
        if (quad := position // _QUAD) not in quads:
            block = _Block(k, read, position // kind.weights * kind.nbytes, op.nbytes)
            quads[quad] = kind.decode(block, quad % (kind.weights // _QUAD) * _QUAD)
        codes, scale, offset = quads[quad]
        lanes.append((_level(k, kind, codes, k.value(position % _QUAD * 8)), scale, offset))
    levels, scales, offsets = zip(*lanes, strict=True)
    return Factors(vector(levels), vector(scales), None if offsets[0] is None else vector(offsets))


def _level(k: Writer, kind: BlockFormat, codes: Expr, shift: Expr) -> Expr:
    if isinstance(kind.levels, range):
        return level_of(k, codes, shift, 8, k.constant(-kind.levels.start, "i32"))
    # The table is four constant words, with 128 added to each of its bytes.
    code, table = codes >> shift, (np.array(kind.levels) + 128).astype(np.uint8).view("<i4")
    words = [k.constant(int(word), "i32") for word in table]
    low, high = (k.select((code & 4).ne(0), odd, even) for even, odd in (words[:2], words[2:]))
    entry = k.select((code & 8).ne(0), high, low) >> (code & 3) * 8
    return level_of(k, entry, k.constant(0, "i32"), 8, k.constant(128, "i32"))


class _Block:
    """A `Block` for kernels. It is asked for the first weight of a quad, and gives the codes of all four."""

    def __init__(self, k: Writer, read: Callable[[Index], Expr], start: Index, total: int) -> None:
        self._k, self._read, self._start, self._words = k, read, start, -(-total // 4)

    def _from(self, byte: Index | int, first: Index | int = 0) -> Expr:
        """The rest of the word that has this bit, moved down."""
        at = self._start + byte
        return self._read(at // 4).bitcast("u32") >> self._k.value(at % 4 * 8 + first).bitcast("u32")

    def _four_bytes(self, byte: Index) -> Expr:
        k, at = self._k, self._start + byte
        if at.is_multiple(4):
            return self._read(at // 4)
        # The next word is shifted in two steps, since none of it is wanted where the bytes are aligned after all.
        later = self._read(k.clamp(at // 4 + 1, self._words)) << 8 << k.value(at % 4 * -8 + 24)
        return self._from(byte).bitcast("i32") | later

    def code(self, byte: Index, first: Index, bits: int) -> Expr:
        return self._four_bytes(byte) >> self._k.value(first) & _EACH_BYTE * ((1 << bits) - 1)

    def signed_code(self, byte: Index) -> Expr:
        return (self._four_bytes(byte).bitcast("u32") ^ _EACH_BYTE * 128).bitcast("i32")

    def flag(self, byte: int, i: Index) -> Expr:
        """The product has a copy of the four bits every seven places, so bit n lands in byte n."""
        return self.field(byte + i // 8, i % 8, _QUAD) * 0x204081 & _EACH_BYTE

    def field(self, byte: Index | int, first: Index | int, bits: int) -> Expr:
        return (self._from(byte, first) & (1 << bits) - 1).bitcast("i32")

    def real(self, integer: Expr) -> Expr:
        return self._k.convert(integer, "f32")

    def half(self, byte: int) -> Expr:
        """Scales are often subnormal, and a device's own conversion may flush those."""
        k, bits = self._k, self._from(byte)
        small = (k.convert(bits & 0x3FF, "f32") * 2.0**-24).bitcast("u32") | (bits & 0x8000) << 16
        return k.select((bits & 0x7C00).eq(0), small.bitcast("f32"), apply("unpack_half_low", bits, result="f32"))

    def power_of_two(self, exponent: Expr) -> Expr:
        subnormal = 0x200000 << (exponent & 1)
        return self._k.select(exponent < -126, subnormal, exponent + 127 << 23).bitcast("f32")
