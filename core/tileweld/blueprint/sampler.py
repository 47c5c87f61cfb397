"""Samplers read and write typed tensors in untyped buffers, and own what happens at their borders.

In registers, floats are f32, integers i32 and truth values bool. Narrow elements travel as whole 32-bit words wherever
a vector fills one, so only single elements need a device's narrow storage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import U32, Buffer, Scalar, Type
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import element_type

#: "none": the caller knows that every coordinate is inside. "clamp": outside ones move to the edge. "constant": the
#: same, and the caller replaces what it read there. "skip": the caller accesses nothing unless they are inside.
Border = Literal["none", "clamp", "constant", "skip"]

_REGISTERS: dict[str, Scalar] = {"float": "f32", "int": "i32", "uint": "i32", "bool": "bool"}


def register_type(dtype: np.dtype) -> Scalar:
    return _REGISTERS[element_type(dtype).kind]


class Encoding(NamedTuple):
    #: From one scalar u32 word, and their type in registers, to its elements in memory order.
    decode: Callable[[Writer, Expr, Scalar], list[Expr]]
    #: From a vector of elements to its words. Bits that they don't fill are undefined.
    encode: Callable[[Writer, Expr], Expr]


def _to_halves(k: Writer, value: Expr) -> Expr:
    lanes = value.split() if value.lanes > 1 else [value, value]
    return vector([apply("pack_half", *lanes[at : at + 2], result="u32") for at in range(0, len(lanes), 2)])


def _to_upper_halves(k: Writer, value: Expr) -> Expr:
    """A bfloat16 is the upper half of a float32, rounded to nearest even. A NaN must not round to an infinity."""
    bits = value.bitcast("u32")
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    return _joined((k.select(is_nan, bits | 0x400000, rounded) >> 16).split(), 16)


def _to_bytes(k: Writer, value: Expr) -> Expr:
    return _joined((k.convert(value, "u32") & 255).split(), 8)


def _joined(fields: list[Expr], bits: int) -> Expr:
    per_word = 32 // bits
    words = fields[::per_word]
    for at, field in enumerate(fields):
        if at % per_word:
            words[at // per_word] |= field << at % per_word * bits
    return vector(words)


#: By the name that the table of element types gives.
ENCODINGS = {
    "word": Encoding(lambda k, word, scalar: [word.bitcast(scalar)], lambda k, value: value.bitcast("u32")),
    "half": Encoding(
        lambda k, word, _: [apply(f"unpack_half_{half}", word, result="f32") for half in ("low", "high")], _to_halves
    ),
    "upper half": Encoding(
        lambda k, word, _: [(word << 16).bitcast("f32"), (word & 0xFFFF0000).bitcast("f32")], _to_upper_halves
    ),
    "signed byte": Encoding(
        lambda k, word, _: [(word << 24 - shift).bitcast("i32") >> 24 for shift in (0, 8, 16, 24)], _to_bytes
    ),
    "byte": Encoding(
        lambda k, word, scalar: [k.convert(word >> shift & 255, scalar) for shift in (0, 8, 16, 24)], _to_bytes
    ),
}


def unpack(k: Writer, words: Sequence[Expr], dtype: np.dtype) -> list[Expr]:
    """The elements in scalar u32 words, in memory order."""
    decode = ENCODINGS[element_type(dtype).encoding].decode
    return [element for word in words for element in decode(k, word, register_type(dtype))]


def pack(k: Writer, value: Expr, dtype: np.dtype) -> Expr:
    """The inverse of `unpack`, for a vector's lanes."""
    return ENCODINGS[element_type(dtype).encoding].encode(k, value)


def bound(
    k: Writer, coordinates: Sequence[Index], shape: Sequence[int], border: Border, lanes: int = 1
) -> tuple[tuple[Index, ...], Expr]:
    """Gives coordinates that are safe to access, and whether the given ones were inside.

    The border may not pass through a vector: see `is_uniform`.
    """
    inside = k.constant(True, "bool")
    safe = []
    for coordinate, size in zip(coordinates, shape, strict=True):
        if border != "none" and not coordinate.is_within(size):
            unit = lanes if coordinate.varies else 1
            number = coordinate.vector_number(unit)
            assert number is not None and size % unit == 0, "the border passes through a vector"
            if border != "clamp":
                inside &= k.inside(number, size // unit)
            number = (k.assume if border == "skip" else k.clamp)(number, size // unit)
            coordinate = number * unit + Index.lane(unit)
        safe.append(coordinate)
    return tuple(safe), inside


def is_uniform(coordinates: Sequence[Index], shape: Sequence[int], lanes: int) -> bool:
    """Whether a vector's lanes are sure to lie all inside or all outside."""
    return all(
        not at.varies or at.is_within(size) or (size % lanes == 0 and at.vector_number(lanes) is not None)
        for at, size in zip(coordinates, shape, strict=True)
    )


@dataclass(frozen=True)
class Sampler:
    """Elements of `dtype` in a buffer, by position."""

    k: Writer
    buffer: Buffer
    dtype: np.dtype

    def load(self, position: Index, lanes: int, block: int = 1) -> Expr:
        """Reads one vector, one scalar for all lanes, or a scalar for each lane, as the position requires.

        `block` promises that the neighbours of a scalar, in aligned blocks of that many, are wanted too. They then come
        from one vector load, which is how a tile is transposed in registers.
        """
        if not position.varies:
            return self._scalar(position, block)
        number = position.vector_number(lanes)
        if number is not None:
            return self._vector(number, lanes)
        return vector([self._scalar(position.at_lane(lane), block) for lane in range(lanes)])

    def _scalar(self, position: Index, block: int) -> Expr:
        block = min(block, 16 // self.dtype.itemsize)
        while not (position - position.constant).is_multiple(block):
            block //= 2
        return self._vector(position // block, block)[position.constant % block]

    def _vector(self, number: Index, lanes: int) -> Expr:
        k, key = self.k, (self.buffer, number, lanes)
        if self.dtype.itemsize == 4:
            return self.raw(number, lanes)
        if key not in k.known:
            elements = vector(unpack(k, self.raw(number, lanes).split(), self.dtype)[:lanes])
            k.known[key] = elements
        return k.known[key]

    def raw(self, number: Index, lanes: int) -> Expr:
        """The `number`th vector of `lanes` elements. Elements of 8 or 16 bits are still packed in words."""
        if self.dtype.itemsize == 4:
            return self.k.read(self.buffer, Type(register_type(self.dtype), lanes), number)
        size = self.dtype.itemsize * lanes
        return self.k.read(self.buffer, Type("u32", size // 4) if size >= 4 else U32, number, min(32, size * 8))

    def store(self, position: Index, lanes: int, value: Expr) -> None:
        number = position.vector_number(lanes)
        if number is None:
            for lane in range(lanes):
                self.store(position.at_lane(lane), 1, value[lane])
        elif self.dtype.itemsize == 4:
            self.k.write(self.buffer, number, value.widen(lanes))
        else:
            bits = min(32, self.dtype.itemsize * lanes * 8)
            self.k.write(self.buffer, number, pack(self.k, value.widen(lanes), self.dtype), bits)
