"""Attention as one root, whose scores never reach memory. Fusion makes it from the primitives that spell it out."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.graph.primitives.elementwise import Cast, Elementwise
from tileweld.graph.primitives.roots import Access, Root
from tileweld.graph.tensor import Array, Shape, Tensor

_Value = TypeVar("_Value")
#: After a part's results come its greatest score and its sum of weights, and then two more, to keep vectors aligned.
STATISTICS = 4


class Change(NamedTuple):
    """A step from the products to the scores: a scale, a cap, a bias or a mask."""

    op: Elementwise | Cast
    #: Which of its operands is the score, and how many it has.
    at: int = 0
    operands: int = 1


@dataclass(frozen=True)
class Attention(Root):
    """softmax(changes(q kᵀ)) v in float32, for (..., queries, depth), (..., keys, depth) and (..., keys, width).

    The three have the same leading axes. The other operands of the changes follow them, and broadcast to the scores.
    """

    changes: tuple[Change, ...]
    #: Query i sees key j only if `behind` <= j - i <= `ahead`, and j < `keys`. Each may be symbolic, or None.
    behind: Any = None
    ahead: Any = None
    keys: Any = None
    #: A safe softmax: a row whose scores are all -inf has weights of 0, and not NaN.
    safe: bool = False
    #: Whether every row whose softmax is NaN gives zeros, as a graph may ask with `where(isnan(weights), 0, weights)`.
    zeroes_nan: bool = False
    #: With more than one, the keys are dealt out. A row then has each part's unscaled results and `STATISTICS`.
    parts: int = 1

    @property
    def KEY(self) -> str:
        changes = "".join(f"{op.KEY.format(**vars(op))} {at}, " for op, at, _ in self.changes)
        # The two differ in one instruction after the loop, so they share tuning results.
        return f"Attention({changes}{{behind}}, {{ahead}}, {{keys}}, {self.safe or self.zeroes_nan}, {{parts}})"

    @property
    def accesses(self) -> tuple[Access, ...]:
        others: list[Access] = ["once"] * sum(change.operands - 1 for change in self.changes)
        return ("once", "matrix", "matrix", *others)

    def terms(self, *operands: Shape) -> int:
        return operands[1][-2]

    def flops(self, results: int, *operands: Shape) -> int:
        q, k, v = operands[:3]
        return 2 * math.prod(q[:-1]) * k[-2] * (k[-1] + v[-1])

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        width = inputs[2].shape[-1]
        return (*inputs[0].shape[:-1], width if self.parts == 1 else self.parts * (width + STATISTICS)), FLOAT32

    def changed(self, score: _Value, operands: Iterable[_Value], apply: Callable[..., _Value]) -> _Value:
        others = iter(operands)
        for op, at, count in self.changes:
            score = apply(op, *(score if position == at else next(others) for position in range(count)))
        return score

    def reference(self, *inputs: Array) -> Array:
        """A part's share of the keys is the kernel's choice. Here the first has them all."""
        q, k, v, *others = inputs
        scores = self.changed(q @ k.swapaxes(-1, -2), others, lambda op, *values: op.reference(*values))
        gaps = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None]
        scores = np.where(np.clip(gaps, self.behind, self.ahead) == gaps, scores.astype(q.dtype), -np.inf)
        peak = np.fmax.reduce(scores, -1, keepdims=True)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(-1, keepdims=True)
        if self.parts == 1:
            results = weights @ v / np.where(self.safe & (total == 0), 1, total)
            return np.where(self.zeroes_nan & ~(total > 0), 0, results)
        result = np.zeros((*q.shape[:-1], self.parts, v.shape[-1] + STATISTICS), q.dtype)
        result[..., -STATISTICS] = -np.inf
        result[..., 0, :-2] = np.concatenate([weights @ v, peak, total], -1)
        return result.reshape(*q.shape[:-1], -1)
