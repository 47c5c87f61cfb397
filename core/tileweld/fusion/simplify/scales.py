"""Folds batch norm, however it is spelled, into the weights and the bias of the contraction before it.

Only in float32: scaled float16 weights would have to be rounded again.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.graph.primitives import Constant, Contraction, Elementwise
from tileweld.graph.tensor import Array, Tensor, ancestors, derive


def fold_scales(results: Sequence[Tensor]) -> list[Tensor]:
    order = ancestors(results)
    if not any(isinstance(x.op, Contraction) for x in order):
        return list(results)
    uses = Counter([*results, *(source for x in order for source in x.inputs)])
    new: dict[Tensor, Tensor] = {}
    # Tensors that are a contraction plus a bias for each channel, and have no other user.
    biased: dict[Tensor, tuple[Tensor, Array | None]] = {}
    for x in order:
        if (folded := _absorb(x, biased)) is not None:
            root, bias = folded
            addend = None if bias is None else derive(Constant(bias), (), x.origin)
            new[x] = root if addend is None else derive(Elementwise("add"), (root, addend), x.origin)
        else:
            new[x] = derive(x.op, (new[source] for source in x.inputs), x.origin) if x.inputs else x
            folded = (new[x], None) if isinstance(x.op, Contraction) and x.dtype == FLOAT32 else None
        if folded is not None and uses[x] == 1:
            biased[x] = folded
    return [new[x] for x in results]


def _absorb(x: Tensor, biased: dict[Tensor, tuple[Tensor, Array | None]]) -> tuple[Tensor, Array | None] | None:
    if not isinstance(x.op, Elementwise) or (kind := x.op.kind) not in ("add", "subtract", "multiply", "divide"):
        return None
    source, other = x.inputs
    if kind in ("add", "multiply") and other in biased:
        source, other = other, source
    if source not in biased or not isinstance(other.op, Constant) or x.shape != source.shape:
        return None
    if not other.size == x.shape[-1] == (other.shape or (1,))[-1]:
        return None
    (root, bias), operand = biased[source], other.op.value.reshape(-1).astype(FLOAT32)
    try:
        # Whatever overflows when it is computed in this order is left as the user wrote it.
        with np.errstate(all="raise", under="ignore"):
            if kind in ("add", "subtract"):
                operand = operand if kind == "add" else -operand
                return root, operand if bias is None else bias + operand
            data, weights = root.inputs
            factor = operand if kind == "multiply" else 1 / operand
            if not isinstance(weights.op, Constant) or not np.isfinite(factor).all():
                return None
            assert isinstance(root.op, Contraction)
            scaled = weights.op.value * factor.reshape(-1, *[1] * (~root.op.output_axis % weights.ndim))
            weights = derive(Constant(scaled), (), weights.origin, weights.name)
            return derive(root.op, (data, weights), root.origin), None if bias is None else bias * factor
    except FloatingPointError:
        return None
