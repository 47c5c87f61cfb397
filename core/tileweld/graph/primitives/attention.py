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
#: The columns after each split's results: its greatest score, its sum of weights, and two that keep vectors aligned.
STATISTICS = 4


class ScoreModifier(NamedTuple):
    """A step from the products to the scores: a scale, a cap, a bias or a mask."""

    op: Elementwise | Cast
    #: Which of its operands is the score, and how many it has.
    at: int = 0
    operands: int = 1


@dataclass(frozen=True)
class Attention(Root):
    """softmax(modifiers(q kᵀ)) v in float32, for (..., queries, depth), (..., keys, depth) and (..., keys, width).

    The three have the same leading axes. The score modifiers' other operands follow them, and broadcast to the scores.
    """

    modifiers: tuple[ScoreModifier, ...]
    #: Query i sees key j only if `behind` <= j - i <= `ahead`. Each may be symbolic, or None.
    behind: Any = None
    ahead: Any = None
    #: A safe softmax: a row whose scores are all -inf has weights of 0, and not NaN.
    safe: bool = False
    #: Whether every row whose softmax is NaN gives zeros, as a graph may ask with `where(isnan(weights), 0, weights)`.
    zeroes_nan: bool = False
    #: Split-K, as in Flash-Decoding: so many workgroups share the keys. With more than one, a row of the result has
    #: each split's unnormalized sums and its `STATISTICS`, for a later kernel to combine.
    splits: int = 1

    @property
    def KEY(self) -> str:
        modifiers = "".join(f"{op.KEY.format(**vars(op))} {at}, " for op, at, _ in self.modifiers)
        # The two differ in one instruction after the loop, so they share tuning results.
        return f"Attention({modifiers}{{behind}}, {{ahead}}, None, {self.safe or self.zeroes_nan}, {{splits}})"

    @property
    def accesses(self) -> tuple[Access, ...]:
        others: list[Access] = ["once"] * sum(modifier.operands - 1 for modifier in self.modifiers)
        return ("once", "matrix", "matrix", *others)

    def terms(self, *operands: Shape) -> int:
        return operands[1][-2]

    def flops(self, results: int, *operands: Shape) -> int:
        q, k, v = operands[:3]
        return 2 * math.prod(q[:-1]) * k[-2] * (k[-1] + v[-1])

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        width = inputs[2].shape[-1]
        return (*inputs[0].shape[:-1], width if self.splits == 1 else self.splits * (width + STATISTICS)), FLOAT32

    def modified(self, score: _Value, operands: Iterable[_Value], apply: Callable[..., _Value]) -> _Value:
        others = iter(operands)
        for op, at, count in self.modifiers:
            score = apply(op, *(score if position == at else next(others) for position in range(count)))
        return score

    def reference(self, *inputs: Array) -> Array:
        """A split's share of the keys is the kernel's choice. Here the first has them all."""
        q, k, v, *others = inputs
        scores = self.modified(q @ k.swapaxes(-1, -2), others, lambda op, *values: op.reference(*values))
        gaps = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None]
        scores = np.where(np.clip(gaps, self.behind, self.ahead) == gaps, scores.astype(q.dtype), -np.inf)
        peak = np.fmax.reduce(scores, -1, keepdims=True)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(-1, keepdims=True)
        if self.splits == 1:
            results = weights @ v / np.where(self.safe & (total == 0), 1, total)
            return np.where(self.zeroes_nan & ~(total > 0), 0, results)
        result = np.zeros((*q.shape[:-1], self.splits, v.shape[-1] + STATISTICS), q.dtype)
        result[..., -STATISTICS] = -np.inf
        result[..., 0, :-2] = np.concatenate([weights @ v, peak, total], -1)
        return result.reshape(*q.shape[:-1], -1)
