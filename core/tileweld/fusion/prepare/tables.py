"""Large constants: splits those that no buffer can hold, and finds an embedding that a product uses again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.graph.primitives import Constant, Gather
from tileweld.graph.tensor import Array, Tensor, derive

#: Elements from which a second copy, packed for its product, costs more than reading the first one less well.
_SHARED = 2**22


class Tables:
    def __init__(self, order: Sequence[Tensor], max_buffer_bytes: int, half: bool) -> None:
        self.limit, self.half = max_buffer_bytes // 16 * 16, half
        tables = (x.inputs[0] for x in order if x.op == Gather(0))
        self.tables = {
            x: x.op.value for x in tables if isinstance(x.op, Constant) and x.ndim == 2 and x.size >= _SHARED
        }
        self._shards: dict[tuple[Tensor, int], list[Tensor]] = {}

    def transposed_in(self, weights: Tensor) -> Tensor | None:
        """The table of a gather, if these weights of a product are its transpose."""
        if not isinstance(weights.op, Constant):
            return None
        for table, values in self.tables.items():
            if (weights.size, weights.shape[-2:], weights.dtype) == (table.size, table.shape[::-1], table.dtype):
                transposed: Array = weights.op.value.reshape(weights.shape[-2:]).T
                if transposed.__array_interface__ == values.__array_interface__ or all(
                    np.array_equal(transposed[at : at + 4096], values[at : at + 4096])
                    for at in range(0, len(values), 4096)
                ):
                    return table
        return None

    def shards(self, x: Tensor, axis: int) -> list[Tensor]:
        """A table or weights, cut evenly along an axis if it is too large."""
        itemsize = 2 if self.half and x.dtype == FLOAT32 else x.dtype.itemsize
        if not isinstance(x.op, Constant) or x.size * itemsize <= self.limit:
            return [x]
        if (x, axis) not in self._shards:
            # Any shard may have to stay in 32 bits. Whole tiles of lines keep their products' vectors aligned.
            extent = x.shape[axis]
            most = max(1, self.limit // (x.size // extent * x.dtype.itemsize))
            most -= most % 128 * (most > 128)
            length = min(most, -(-extent // -(-extent // most) // 128) * 128)
            pieces = np.split(x.op.value, range(length, extent, length), axis)
            self._shards[x, axis] = [derive(replace(x.op, value=piece), [], x.origin, x.name) for piece in pieces]
        return self._shards[x, axis]
