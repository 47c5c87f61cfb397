"""The operands of contractions and windows, which are read many times and beyond their borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.sampler import Sampler, bound, unpack
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import BodyStep
from tileweld.kernels.evaluate import Evaluator, Tensors
from tileweld.kernels.place import Place, locate


class Address(NamedTuple):
    """One aligned vector in memory. Where it isn't `valid`, it points at the buffer's first, which is safe to read."""

    sampler: Sampler
    number: Index
    lanes: int
    valid: Expr


def masked_address(k: Writer, sampler: Sampler, position: Index, lanes: int, valid: Expr) -> Address | None:
    """The address for a masked load, or None if the position isn't one aligned vector.

    Where it isn't valid, address 0 is chosen. That one select is cheaper than clamping each coordinate.
    """
    number = position.vector_number(lanes)
    if number is None:
        return None
    if not valid.is_true:
        number = k.index(k.select(valid, k.value(number), 0), 0, 2**31 // lanes - 1)
    return Address(sampler, number, lanes, valid)


def address(tensors: Tensors, step: BodyStep, coordinates: Sequence[Index], lanes: int, valid: Expr) -> Address | None:
    """Where a vector of an operand is, if it lies in memory as it is. `valid` covers the borders."""
    found = locate(step, Place(step.shape, coordinates))
    return masked_address(tensors.k, tensors.reads[found[0].index], found[1], lanes, valid) if found else None


def fill_word(fill: float, dtype: np.dtype) -> int:
    return int(np.full(4 // dtype.itemsize, fill, dtype).view("<u4")[0])


def read(k: Writer, at: Address, fill: float) -> Expr:
    """The elements at an address, or `fill` where it isn't valid."""
    dtype, raw = at.sampler.dtype, at.sampler.raw(at.number, at.lanes)
    if dtype.itemsize == 4:
        return k.select(at.valid, raw, fill)
    # Replacing whole words takes a half or a quarter of the instructions.
    return vector(unpack(k, k.select(at.valid, raw, fill_word(fill, dtype)).split(), dtype)[: at.lanes])


def sample(
    tensors: Tensors, step: BodyStep, coordinates: Sequence[Index], lanes: int, fill: float, valid: Expr
) -> Expr:
    """An operand's elements, or `fill` outside it and where not `valid`. No border passes through the vector."""
    k = tensors.k
    lanes = lanes if any(at.varies for at in coordinates) else 1
    safe, inside = bound(k, coordinates, step.shape, "constant", lanes)
    valid &= inside
    if not valid.is_true and (at := address(tensors, step, coordinates, lanes, valid)):
        return read(k, at, fill)
    return k.select(valid, Evaluator(tensors, lanes).at(step, Place(step.shape, safe)), fill)
