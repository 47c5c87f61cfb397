"""Random bits, as a hash of a key and each element's position."""

import math
from collections.abc import Sequence

from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.ops.shapes import positions, reshape
from tileweld.graph.tensor import Tensor


def mixed(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer."""
    x = (x ^ unsigned_shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ unsigned_shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ unsigned_shift(x, 16)


def random_words(shape: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
    """int32s, for a key of two."""
    return mixed(mixed(reshape(positions(math.prod(shape), 0, 1), shape) ^ first) + second)
