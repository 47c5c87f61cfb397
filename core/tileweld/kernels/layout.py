"""How a constant lies in device memory. It never depends on the schedule or the batch, so one copy serves them all."""

import math
from dataclasses import dataclass

import numpy as np

from tileweld.blueprint.index import Index, ravel
from tileweld.graph.tensor import Array, Shape
from tileweld.kernels.schedule import ceil_div


@dataclass(frozen=True)
class ConstantLayout:
    """Dense and row-major."""

    dtype: np.dtype

    def pack(self, array: Array) -> Array:
        return np.ascontiguousarray(array, self.dtype)

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Blocked(ConstantLayout):
    """Weights as matrices of `lines` (one for each output) by `depth`, cut into blocks and padded with zeros.

    The order in memory is: matrix, block of lines, block of depth, line, depth.
    """

    lines: int
    depth: int
    block: tuple[int, int]
    #: Whether the constant's own last two axes are depth, then lines.
    transposed: bool = False

    @property
    def padded(self) -> tuple[int, int]:
        return ceil_div(self.lines, self.block[0]) * self.block[0], ceil_div(self.depth, self.block[1]) * self.block[1]

    def position(self, matrix: Index, line: Index, depth: Index) -> Index:
        (lines, length), (height, width) = self.padded, self.block
        coordinates = (matrix, line // height, depth // width, line % height, depth % width)
        return ravel(coordinates, (1, lines // height, length // width, height, width))

    def pack(self, array: Array) -> Array:
        array = array.astype(self.dtype, copy=False)
        matrices = (array.swapaxes(-1, -2) if self.transposed else array).reshape(-1, self.lines, self.depth)
        (lines, depth), (height, width) = self.padded, self.block
        if (lines, depth) != (self.lines, self.depth):
            matrices = np.pad(matrices, ((0, 0), (0, lines - self.lines), (0, depth - self.depth)))
        return np.ascontiguousarray(matrices.reshape(-1, height, depth // width, width).swapaxes(1, 2))

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) // (self.lines * self.depth) * math.prod(self.padded) * self.dtype.itemsize
