"""The roots that scans, sorting and scatter are made of."""

from dataclasses import dataclass

import numpy as np

from tileweld.dtypes import INT32, NUMBERS
from tileweld.graph.primitives.roots import Access, Root
from tileweld.graph.primitives.rules import require_fixed, require_type
from tileweld.graph.sizes import bounds
from tileweld.graph.tensor import Array, Shape, Tensor

_COMBINE = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Scan(Root):
    """The running "sum", "product", "max" or "min" along the short middle axis of three.

    It starts afresh wherever a second operand, a bool of shape (outer, length, 1), is true.
    """

    kind: str
    segmented: bool

    KEY = "Scan({kind}, {segmented})"

    @property
    def accesses(self) -> tuple[Access, ...]:
        return ("any", "any") if self.segmented else ("any",)

    def terms(self, *operands: Shape) -> int:
        return operands[0][1]

    def flops(self, results: int, *operands: Shape) -> int:
        return results

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        require_type(inputs[0], NUMBERS)
        return inputs[0].shape, inputs[0].dtype

    def reference(self, *inputs: Array) -> Array:
        result = np.array(inputs[0])
        for at in range(1, result.shape[1]):
            running = _COMBINE[self.kind](result[:, at - 1], result[:, at])
            result[:, at] = np.where(inputs[1][:, at], result[:, at], running) if self.segmented else running
        return result


@dataclass(frozen=True)
class Merge(Root):
    """One pass of a stable merge sort, which keeps the first `keep` of each merged run.

    It takes int32 keys (rows, length), and positions in their rows (rows, 2 × runs, run), each run in their order.
    A position beyond the keys stands for the last.
    """

    keep: int

    KEY = "Merge({keep})"
    accesses = ("matrix", "matrix")

    def terms(self, *operands: Shape) -> int:
        return 2 * operands[1][2].bit_length()

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        require_fixed(inputs[1].shape[2:])
        rows, runs, _ = inputs[1].shape
        return (rows, runs // 2, self.keep), INT32

    def reference(self, *inputs: Array) -> Array:
        keys, order = inputs
        pairs = order.reshape(len(order), -1, 2 * order.shape[2])
        within = np.minimum(pairs, keys.shape[1] - 1)
        ranked = np.argsort(np.take_along_axis(keys[:, None], within, 2), 2, kind="stable")
        return np.take_along_axis(pairs, ranked[..., : self.keep], 2)


@dataclass(frozen=True)
class Locate(Root):
    """For each number below `count`, where it last occurs in a sorted int32 vector, or -1."""

    count: int

    KEY = "Locate({count})"
    accesses = ("matrix",)

    def terms(self, *operands: Shape) -> int:
        return bounds(operands[0][0])[1].bit_length()

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return (self.count,), INT32

    def reference(self, *inputs: Array) -> Array:
        (ordered,), numbers = inputs, np.arange(self.count)
        last = np.searchsorted(ordered, numbers, "right") - 1
        return np.where(ordered[last] == numbers, last, -1).astype(INT32)
