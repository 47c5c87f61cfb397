"""ONNX Runtime's mixtures of experts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tileweld.dtypes import UINT8
from tileweld.errors import GraphError
from tileweld.frontends.onnx.converters.packed import block_weights, unpacked
from tileweld.frontends.onnx.converters.runtime_layers import MS, without
from tileweld.frontends.onnx.node import Node, converts
from tileweld.graph import ops
from tileweld.graph.ops.call import integer
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.experts import routed
from tileweld.graph.ops.shapes import take
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor

_ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, "tanh"),
    "silu": ops.swish,
}
_CHOICES: dict[str, Sequence[Any]] = {
    "activation_type": (*_ACTIVATIONS, "swiglu"),
    "swiglu_fusion": (0, 1, 2),
    "swiglu_limit_after_activation": (0,),
    "use_sparse_mixer": (0,),
}
_SHARED = (*_CHOICES, "k", "normalize_routing_weights", "activation_alpha", "activation_beta", "swiglu_limit")
#: The width of all weights, and each layer's own.
_WIDTHS = {f"{layer}expert_weight_bits": (2, 4, 8) for layer in ("", "fc1_", "fc2_", "fc3_")}


class _Layer(NamedTuple):
    #: (experts, columns, depth)
    weights: Tensor
    bias: Tensor | None


@converts(MS + "MoE", lacks=without(8, **_CHOICES), shared=_SHARED)
def _mixture(node: Node, **attributes: Any) -> Tensor:
    return _mixed(node, [_Layer(node[at], node.get(at + 1)) for at in (2, 4, 6) if node.has(at)], **attributes)


# `accuracy_level` allows less accuracy, and asks for none.
@converts(
    MS + "QMoE",
    by_value=(2, 3, 5, 6, 8, 9, 11, 12, 13),
    lacks=without(14, **_CHOICES, **_WIDTHS, quant_type=("int",), weights_prepacked=(-1, 0)),
    shared=(*_SHARED, *_WIDTHS, "accuracy_level", "quant_type", "weights_prepacked"),
)
def _quantized_mixture(node: Node, *, block_size: int = 0, **attributes: Any) -> Tensor:
    def layer(name: str, at: int, zeros_at: int) -> _Layer:
        codes, scales = node.array(at), node.array(at + 1)
        bits = attributes.get(f"{name}_expert_weight_bits", attributes.get("expert_weight_bits", 4))
        if codes.ndim != 3 or codes.dtype != UINT8:
            raise GraphError(f"its weights must be a stack of matrices of uint8, but are {codes.dtype}{codes.shape}")
        rows, depth = math.prod(codes.shape[:2]), codes.shape[2] * 8 // bits
        block = block_size if scales.ndim == 3 and block_size > 0 else depth
        if scales.size != rows * (blocks := -(-depth // block)):
            raise GraphError(f"it has {scales.size} scales for {rows} rows of {depth} in blocks of {block}")
        zeros = np.full((rows, blocks), 1 << bits - 1, UINT8)
        if node.has(zeros_at):  # They are packed along each row's blocks, or else along each expert's rows.
            given = node.array(zeros_at)
            each = blocks if given.ndim == 3 else codes.shape[1]
            zeros = unpacked(given.reshape(-1, given.shape[-1]), bits)[:, :each].reshape(rows, blocks)
        matrix = block_weights(codes.reshape(rows, -1), bits, scales.reshape(rows, blocks), zeros, block, packed=depth)
        return _Layer(ops.reshape(matrix, (*codes.shape[:2], depth)), node.get(at + 2))

    places = ("fc1", 2, 11), ("fc2", 5, 12), ("fc3", 8, 13)
    return _mixed(node, [layer(name, at, zeros_at) for name, at, zeros_at in places if node.has(at)], **attributes)


def _mixed(
    node: Node, layers: Sequence[_Layer], *, k: int = 1, normalize_routing_weights: int = 0, **attributes: Any
) -> Tensor:
    x, logits = ops.reshape(node[0], (-1, node[0].shape[-1])), node[1]
    for layer in layers:
        require_rank(layer.weights, 3, "a matrix for each expert")
    if logits.shape != (x.shape[0], layers[0].weights.shape[0]):
        raise GraphError(f"{logits} must have a row for each token of {node[0]}, and a column for each expert")
    top, choices = ops.topk(wide(logits), integer(k, "k", least=1))
    shares = ops.softmax(top) if normalize_routing_weights else ops.take_along_axis(ops.softmax(wide(logits)), choices)
    y = routed(x, choices, layers[0].weights.shape[0], functools.partial(_expert, layers, attributes))
    return narrow(ops.reshape(ops.sum(wide(y) * shares[..., None], 1), node[0].shape), x.dtype)


def _expert(layers: Sequence[_Layer], attributes: dict[str, Any], x: Tensor, choices: Tensor, multiply: Any) -> Tensor:
    def through(layer: _Layer, rows: Tensor) -> Tensor:
        y = multiply(rows, ops.permute(narrow(layer.weights, x.dtype), (0, 2, 1)))
        return y if layer.bias is None else y + take(layer.bias, choices)

    first, second, *third = layers
    hidden = _activated(through(first, x), [through(layer, x) for layer in third], **attributes)
    return through(second, hidden)


def _activated(
    gate: Tensor,
    ups: Sequence[Tensor],
    *,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    **_: Any,
) -> Tensor:
    if activation_type != "swiglu":
        return functools.reduce(ops.multiply, ups, _ACTIVATIONS[activation_type](gate))
    if ups:
        (up,) = ups
    elif swiglu_fusion == 2:
        gate, up = gate[:, : gate.shape[1] // 2], gate[:, gate.shape[1] // 2 :]
    else:
        gate, up = gate[:, 0::2], gate[:, 1::2]
    up = ops.clip(up, -swiglu_limit, swiglu_limit) + activation_beta
    return ops.swish(ops.minimum(gate, swiglu_limit), activation_alpha) * up
