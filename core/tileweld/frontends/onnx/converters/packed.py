"""Quantized weights that stay packed on the device."""

import numpy as np

from tileweld.dtypes import INT32, UINT8
from tileweld.frontends.common.types import carried
from tileweld.graph.ops.call import apply
from tileweld.graph.primitives import Constant, Unpack
from tileweld.graph.tensor import Array, Tensor


def unpacked(rows: Array, bits: int) -> Array:
    """The codes in rows of bytes, lowest bits first."""
    return (rows[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1).reshape(len(rows), -1)


def block_weights(codes: Array, bits: int, scales: Array, zeros: Array, block: int, packed: int = 0) -> Tensor:
    """A matrix of unsigned codes, less a zero and times a scale for each block of a row.

    If the codes are already packed into bytes, `packed` is the number in a row.
    """
    columns = packed or codes.shape[1]
    if not packed:
        each = 8 // bits
        codes = np.pad(codes.astype(UINT8), [(0, 0), (0, -columns % each)]).reshape(len(codes), -1, each)
        codes = np.bitwise_or.reduce(codes << np.arange(0, 8, bits, dtype=UINT8), 2)
    if spare := -codes.shape[1] % 4:
        codes = np.pad(codes, [(0, 0), (0, spare)])
    words = np.ascontiguousarray(codes).view(INT32)
    parts = (apply(Constant(each)) for each in (words, carried(scales), zeros))
    return apply(Unpack(bits, block, columns), *parts)
