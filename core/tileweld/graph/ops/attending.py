"""Attention, spelled out. Fusion finds it here as it does in a model's file."""

import math

from tileweld.dtypes import BOOL, FLOAT32
from tileweld.errors import GraphError
from tileweld.graph.ops.call import Operand, constant, operands, operator, real, tensor
from tileweld.graph.ops.elementwise import narrow, where, wide
from tileweld.graph.ops.reductions import softmax
from tileweld.graph.ops.shapes import broadcast_to, permute, positions, reshape
from tileweld.graph.primitives import Broadcast
from tileweld.graph.primitives.rules import common_type, require_rank
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Tensor


def with_heads(x: Tensor, heads: int) -> Tensor:
    """Each of the heads of x serves several consecutive ones."""
    batch, own, *rest = x.shape
    if own == heads:
        return x
    if not own or heads % own:
        raise GraphError(f"the {own} heads of {x} don't divide the {heads} of the queries")
    return reshape(broadcast_to(x[:, :, None], (batch, own, heads // own, *rest)), (batch, heads, *rest))


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    products = wide(q) @ permute(wide(with_heads(k, q.shape[1])), (0, 1, 3, 2))
    if scale is None and not is_fixed(q.shape[3]):
        return products * constant(q.shape[3], FLOAT32) ** -0.5
    return products * (1 / math.sqrt(q.shape[3] or 1) if scale is None else real(scale, "the scale"))


def causally(scores: Tensor, past: int) -> Tensor:
    """Hides from each query the keys after its own. `past` keys come before the first query's."""
    queries, keys = scores.shape[-2:]
    return where(positions(keys, 1, 2) <= positions(queries, 0, 2) + past, scores, -math.inf)


@operator
def attention(
    q: Operand, k: Operand, v: Operand, mask: Operand | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """softmax(q kᵀ · scale + mask) v, on (batch, heads, length, width). A bool mask is true where a key is seen."""
    q, k, v = operands(q, k, v)
    common_type((q, k, v))
    for x in (q, k, v):
        require_rank(x, 4, "batch, heads, length, width")
    if q.shape[3] != k.shape[3] or k.shape[2] != v.shape[2]:
        raise GraphError(f"the keys {k} must have the width of the queries {q}, and the length of the values {v}")
    scores = scores_of(q, k, scale)
    if mask is not None:
        Broadcast(scores.shape).infer(mask := tensor(mask))
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + wide(mask)
    if causal:
        scores = causally(scores, k.shape[2] - q.shape[2])
    return narrow(softmax(scores) @ wide(with_heads(v, q.shape[1])), q.dtype)
