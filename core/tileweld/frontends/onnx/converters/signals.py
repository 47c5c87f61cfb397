"""Fourier transforms, and the Mel scale."""

import math

import numpy as np

from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, converts
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops.call import axis_of, integer
from tileweld.graph.ops.fourier import fourier
from tileweld.graph.ops.shapes import positions, take
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Array, Tensor, check_table


@converts("DFT", by_value=(1, 2))
def _dft(node: Node, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    x = node[0]
    if (axis := axis_of(x, node.scalar(2, axis if node.opset < 20 else -2))) == x.ndim - 1:
        raise GraphError(f"the last axis of {x} holds each number's parts, and can't be transformed")
    length = node.scalar(1, 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis])
    order = [*(at for at in range(x.ndim - 1) if at != axis), axis, x.ndim - 1]
    y = fourier(ops.permute(x, order), integer(length, "the length", least=1), bool(inverse), bool(onesided))
    return ops.permute(y, np.argsort(order).tolist())


@converts("STFT", by_value=(1, 3))
def _stft(node: Node, *, onesided: int = 1) -> Tensor:
    x = node[0] if node[0].ndim != 2 else node[0][..., None]
    total, hop = x.shape[axis_of(x, 1)], integer(node.scalar(1), "frame_step", least=1)
    length = integer(node.scalar(3, node[2].size if node.has(2) else total), "frame_length", least=1)
    count = max((total - length) // hop + 1, 0)
    if is_fixed(count):
        check_table(count, length)
    frames = take(x, positions(count, 0, 2) * hop + positions(length, 1, 2), 1)
    return fourier(frames * node[2][:, None] if node.has(2) else frames, length, False, bool(onesided))


@converts("MelWeightMatrix", by_value=(0, 1, 2, 3, 4))
def _mel_weights(node: Node, *, output_datatype: int = 1) -> Array:
    count, length, rate = (integer(node.scalar(at), "a size or rate", least=1) for at in range(3))
    check_table(length // 2 + 1, count)
    low, high = (2595 * math.log10(1 + max(node.scalar(at), 0) / 700) for at in (3, 4))
    hertz = 700 * (10 ** ((low + np.arange(count + 2) * (high - low) / (count + 2)) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    rising, falling = (
        (bins - side) / np.where(side == edges[1:-1], np.inf, edges[1:-1] - side) for side in (edges[:-2], edges[2:])
    )
    weights = np.where(bins == edges[1:-1], 1, np.where(bins < edges[1:-1], rising, falling))
    return np.maximum(weights, 0).astype(numpy_type(output_datatype))
