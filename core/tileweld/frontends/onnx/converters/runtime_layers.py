"""The fused layers that ONNX Runtime's optimizers write."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tileweld.dtypes import INT32
from tileweld.errors import GraphError
from tileweld.frontends.common.source import WRONG_ASSUMPTION, liberties
from tileweld.frontends.onnx.converters.indexing import overwritten
from tileweld.frontends.onnx.converters.layers import gemm
from tileweld.frontends.onnx.converters.recurrent import ACTIVATIONS
from tileweld.frontends.onnx.converters.windows import CONV_ATTRIBUTES, conv, conv_lacks
from tileweld.frontends.onnx.node import Node, NodeInfo, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.attending import causally, scores_of, with_heads
from tileweld.graph.ops.call import apply, axis_of, constant, integer
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.reductions import moments, scale_and_shift
from tileweld.graph.ops.shapes import along, as_int32, positions
from tileweld.graph.primitives import Append, Input
from tileweld.graph.primitives.rules import common_type, require_rank
from tileweld.graph.sizes import is_fixed, larger
from tileweld.graph.tensor import Tensor

MS = "com.microsoft."


def without(first: int, **choices: Sequence[Any]) -> Callable[[NodeInfo], Iterable[str]]:
    """Refuses the inputs from `first` on, and other values of these attributes."""
    return lambda info: [
        *(f"input {at}" for at, n in enumerate(info.inputs) if n and at >= first),
        *one_of(**choices)(info),
    ]


@converts(MS + "Gelu", MS + "BiasGelu", MS + "FastGelu")
def _gelu(node: Node) -> Tensor:
    return ops.gelu(
        node[0] + node[1] if node.has(1) else node[0], "tanh" if node.info.op_type == "FastGelu" else "none"
    )


@converts(MS + "QuickGelu")
def _quick_gelu(node: Node, *, alpha: float = 1.702) -> Tensor:
    return ops.swish(node[0], alpha)


@converts(MS + "FusedMatMul")
def _fused_matmul(
    node: Node, *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Tensor:
    def turned(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = ops.permute(x, (*range(1, x.ndim - 1), 0, -1)) if batch else x
        return ops.permute(x, (*range(x.ndim - 2), -1, -2)) if matrix and x.ndim > 1 else x

    return turned(node[0], transBatchA, transA) @ turned(node[1], transBatchB, transB) * alpha


_FUSED = {**ACTIVATIONS, "": (lambda x: x,), "clip": (ops.clip, None, None), "hardswish": (ops.hard_swish,)}


def _activation_lacks(info: NodeInfo) -> Iterable[str]:
    yield from conv_lacks(info)
    if (name := info.attributes.get("activation", "")).lower() not in _FUSED:
        yield f"the activation {name!r}"


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    function, *defaults = _FUSED[name.lower()]
    return function(x, *(*parameters, *defaults[len(parameters) :])[: len(defaults)])


@converts(MS + "FusedConv", lacks=_activation_lacks, shared=CONV_ATTRIBUTES)
def _fused_conv(node: Node, *, activation: str = "", activation_params: Sequence[float] = (), **others: Any) -> Tensor:
    y = conv(node, **others)
    return _activated(y + node[3] if node.has(3) else y, activation, activation_params)


@converts(
    MS + "FusedGemm",
    lacks=_activation_lacks,
    shared=("alpha", "beta", "transA", "transB", "activation_alpha", "activation_beta"),
)
def _fused_gemm(node: Node, *, activation: str = "", activation_gamma: float = 0.0, **others: Any) -> Tensor:
    """Only Selu has a gamma, and that activation is refused."""
    function, *defaults = _FUSED[activation.lower()]
    given = [others.pop(name, None) for name in ("activation_alpha", "activation_beta")]
    parameters = [default if value is None else value for value, default in zip(given, defaults, strict=False)]
    return function(gemm(node, **others), *parameters)


def _root_mean_square(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    factor = ops.rsqrt(ops.mean(wide(x) * wide(x), range(axis_of(x, axis), x.ndim), keepdims=True) + epsilon)
    return narrow(wide(x) * factor * wide(scale), scale.dtype), factor


@converts("SimplifiedLayerNormalization")
def _simplified_norm(node: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Sequence[Tensor]:
    return _root_mean_square(node[0], node[1], axis, epsilon)


@converts(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_norm(node: Node, *, epsilon: float = 1e-12) -> list[Tensor | None]:
    simplified = "Simplified" in node.info.op_type
    total = node[0] + node[1] + node[4 - simplified] if node.has(4 - simplified) else node[0] + node[1]
    if simplified:
        y, factor = _root_mean_square(total, node[2], -1, epsilon)
        return [y, None, factor, total]
    mean, centred, factor = moments(total, -1, epsilon)
    return [narrow(scale_and_shift(centred * factor, node[2], node.get(3)), total.dtype), mean, factor, total]


@converts(MS + "EmbedLayerNormalization")
def _embed_norm(node: Node, *, epsilon: float = 1e-12, mask_index_type: int = 1) -> list[Tensor]:
    require_rank(tokens := node[0], 2, "a batch of sequences")
    total = ops.gather(node[2], tokens) + ops.gather(node[3], node.get(8, positions(tokens.shape[1], 0, 1)))
    total = total + ops.gather(node[4], node[1]) if node.has(1) else total
    lengths = (
        ops.sum(ops.cast(ops.equal(node[7], 1), INT32), 1)
        if node.has(7)
        else ops.broadcast_to(constant(0), tokens.shape[:1])
    )
    return [ops.layer_norm(total, node[5], node[6], -1, epsilon), lengths, total]


def _heads(x: Tensor, count: int) -> Tensor:
    """(batch, step, features) as (batch, head, step, features)."""
    require_rank(x, 3, "a batch of sequences")
    return ops.permute(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // integer(count, "heads", 1))), (0, 2, 1, 3))


def _merged(x: Tensor) -> Tensor:
    return ops.reshape(ops.permute(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`cos` and `sin` are (batch, step, pairs). Further features stay as they are."""
    pairs = cos.shape[-1]
    turning = ops.reshape(x[..., : 2 * pairs], (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    if interleaved:
        y = turning * cos[:, None, :, :, None] + turning[..., ::-1] * (sin[:, None, :, :, None] * [-1, 1])
    else:
        y = turning * cos[:, None, :, None] + turning[..., ::-1, :] * (sin[:, None, :, None] * [[-1], [1]])
    y = ops.reshape(y, (*x.shape[:3], 2 * pairs))
    return y if y.shape == x.shape else ops.concat([y, x[..., 2 * pairs :]], 3)


@converts(
    MS + "RotaryEmbedding", lacks=one_of(is_packed_batching=(0,), scale=(1.0,)), shared=("is_packed_batching", "scale")
)
def _rotary(node: Node, *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, **_: Any) -> Tensor:
    given, steps, cos, sin = node[0], as_int32(node[1]), node[2], node[3]
    x = given if given.ndim == 4 else _heads(given, num_heads or given.shape[-1] // (2 * cos.shape[-1]))
    steps = steps if steps.ndim == 2 and steps.size > 1 else ops.reshape(steps, (1, 1)) + positions(x.shape[2], 0, 1)
    pairs = (rotary_embedding_dim or x.shape[3]) // 2
    # ONNX Runtime reads a wider table as if its rows were this short.
    cos, sin = (ops.reshape(ops.reshape(table, -1)[: table.shape[0] * pairs], (-1, pairs)) for table in (cos, sin))
    y = _rotated(x, ops.gather(cos, steps), ops.gather(sin, steps), interleaved)
    return y if given.ndim == 4 else _merged(y)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, past: Any, scale: float, fill: float
) -> Tensor:
    """`past` is the number of keys before the first query's own, or None where queries also see later keys."""
    scores, batch, keys = scores_of(q, k, scale or None), q.shape[0], positions(k.shape[2], 0, 1)
    scores = scores if bias is None else scores + wide(bias)
    if mask is not None:
        if mask.ndim == 1:
            # The lengths, and then perhaps the starts.
            seen = keys < along(mask[:batch], 0, 4)
            seen = seen & (keys >= along(mask[batch:], 0, 4)) if mask.size == 2 * batch else seen
        else:
            seen = ops.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])) > 0
        scores = scores + ops.where(seen, 0.0, fill)
    if past is not None and past + q.shape[2] >= k.shape[2]:
        scores = causally(scores, past)
    elif past is not None:
        # Where there are more new keys than queries, ONNX Runtime lets the last query see them all.
        scores = ops.where(positions(q.shape[2], 0, 2) < q.shape[2] - 1, causally(scores, past), scores)
    return narrow(_merged(ops.softmax(scores) @ wide(v)), q.dtype)


@converts(
    MS + "Attention",
    lacks=without(6, do_rotary=(0,), past_present_share_buffer=(0,)),
    shared=("do_rotary", "past_present_share_buffer", "rotary_embedding_dim"),
)
def _attention(
    node: Node,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -1e4,
    **_: int,
) -> list[Tensor | None]:
    projected = node[0] @ node[1] + node[2] if node.has(2) else node[0] @ node[1]
    cuts = np.cumsum(qkv_hidden_sizes[:2]).tolist() or 3
    q, k, v = (_heads(part, num_heads) for part in ops.split(projected, cuts, -1))
    if node.has(4):
        k, v = ops.concat([node[4][0], k], 2), ops.concat([node[4][1], v], 2)
    past = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend(q, k, v, node.get(3), node.get(5), past, scale, mask_filter_value)
    return [y, ops.stack([k, v]) if k.shape == v.shape else None]


@converts(MS + "MultiHeadAttention", lacks=without(8))
def _multi_head(
    node: Node, *, num_heads: int, unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = -1e4
) -> list[Tensor]:
    def unpacked(x: Tensor) -> list[Tensor]:
        return [ops.reshape(x[:, :, :, at], (*x.shape[:2], -1)) for at in range(x.shape[3])] if x.ndim == 5 else [x]

    parts = [part for at in range(3) if node.has(at) for part in unpacked(node[at])]
    if len(parts) != 3:
        raise GraphError("it needs a query, a key and a value")
    if node.has(3):
        biases = ops.split(node[3], [parts[0].shape[-1], 2 * parts[0].shape[-1]])
        parts = [part + bias if part.ndim == 3 else part for part, bias in zip(parts, biases, strict=True)]
    q, k, v = (part if part.ndim == 4 else _heads(part, num_heads) for part in parts)
    if node.has(6):
        k, v = ops.concat([node[6], k], 2), ops.concat([node[7], v], 2)
    past = (node[6].shape[2] if node.has(6) else 0) if unidirectional else None
    return [_attend(q, k, v, node.get(4), node.get(5), past, scale, mask_filter_value), k, v]


_PLAIN_CACHE = {"qk_output": (0,), "sliding_window_cache": (0,), "k_quant_type": ("NONE",), "v_quant_type": ("NONE",)}
#: These concern inputs that are refused.
_UNUSED = ("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")


@converts(
    MS + "GroupQueryAttention", by_value=(6,), lacks=without(12, **_PLAIN_CACHE), shared=(*_PLAIN_CACHE, *_UNUSED)
)
def _group_query(
    node: Node,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
    **_: Any,
) -> list[Tensor]:
    if node.has(1):
        q, k, v = _heads(node[0], num_heads), _heads(node[1], kv_num_heads), _heads(node[2], kv_num_heads)
    else:
        q, k, v = ops.split(_heads(node[0], num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    if local_window_size == 0:
        raise GraphError("a local_window_size of 0 leaves no key to attend to. -1 stands for no window")
    length, (total,) = q.shape[2], node.integers(6)
    held, ends = node[3].shape[2] if node.has(3) else 0, ops.reshape(node[5], q.shape[0]) + 1
    # If no sequence is padded, all new keys go to one place: the cache's end, or within a buffer that may be written.
    assumes, donated = liberties.get()
    grows = assumes and not is_fixed(held) and total == held + length
    is_donated = all(node.has(at) and isinstance(op := node[at].op, Input) and op.name in donated for at in (3, 4))
    overwrites = assumes and not grows and is_donated and not is_fixed(total) and length <= total <= held
    if is_unpadded := grows or overwrites:
        capacity = total = held + length if grows else total
        q = required(q, ops.equal(ends, total), WRONG_ASSUMPTION)
        starts, ends = (ops.broadcast_to(constant(size, INT32), ends.shape) for size in (total - length, total))
    else:
        # A prompt starts at 0, and may be padded at its end.
        capacity, starts = larger(total, held), ends * 0 if length == total else ends - length
        starts = required(starts, (starts >= 0) & (ends <= capacity), f"{node.info.label}: seqlens_k is out of range")
    steps = starts[:, None] + positions(length, 0, 1)
    if do_rotary:
        turns = steps
        if node.has(9):
            given = as_int32(node[9])
            # For a first prompt, ONNX Runtime counts on from the first position that it is given.
            turns = ops.reshape(given, -1)[:1] + steps if length == total else ops.reshape(given, steps.shape)
        cos, sin = ops.gather(node[7], turns), ops.gather(node[8], turns)
        q, k = _rotated(q, cos, sin, rotary_interleaved), _rotated(k, cos, sin, rotary_interleaved)

    def appended(new: Tensor, position: int) -> Tensor:
        past = node.get(position, new[:, :, :0])
        if grows:
            return ops.concat([past, new], 2)
        if overwrites:
            common_type((past, new))
            if (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
                raise GraphError(f"the cache {past} and its new part {new} may differ only in length")
            return apply(Append(2, total - length, past.shape), past, new)
        return overwritten(ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)]), new, starts, 2)

    k, v, keys = appended(k, 3), appended(v, 4), positions(total, 0, 1)
    scores, written = scores_of(q, k[:, :, :total], scale or None), along(ends, 0, 4) > keys
    scores = ops.tanh(scores / softcap) * softcap if softcap else scores
    scores = scores + wide(node[10])[..., :total] if node.has(10) else scores
    ages = ops.minimum(steps, ends[:, None] - 1)[:, None, :, None] - keys
    seen = ages >= 0 if causal else written
    if is_unpadded and local_window_size < 0:
        scores = causally(scores, total - length) if causal else scores
    else:
        scores = ops.where(seen & (ages < local_window_size) if local_window_size > 0 else seen, scores, -np.inf)
    if node.has(11) or smooth_softmax == 1:
        sink = along(wide(node[11]), 1, 4) if node.has(11) else constant(0.0)
        scores = ops.concat([scores, ops.broadcast_to(sink, (*scores.shape[:3], 1))], 3)
    values = (
        wide(v[:, :, :total])
        if is_unpadded
        else ops.where(ops.permute(written, (0, 1, 3, 2)), wide(v[:, :, :total]), 0)
    )
    return [narrow(_merged(ops.softmax(scores)[..., :total] @ with_heads(values, num_heads)), q.dtype), k, v]
