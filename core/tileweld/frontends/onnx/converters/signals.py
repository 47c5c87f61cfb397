"""Fourier transforms. A long one is factored into short ones, which are matrix products."""

import math

import numpy as np

from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, converts
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops.call import axis_of, integer
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.shapes import positions, take
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Array, Tensor, check_table

#: The longest transform that is one product.
_DIRECT = 256


def _times(x: Tensor, factors: Array) -> Tensor:
    """Complex numbers have their two parts along the last axis."""
    return x * factors.real[..., None] + x[..., ::-1] * np.stack([-factors.imag, factors.imag], -1)


def _turns(numerators: Array, length: int) -> Array:
    return np.exp(-2j * np.pi * (numerators % length) / length)


def _transformed(x: Tensor) -> Tensor:
    """Of complex lines: (lines, length, 2)."""
    (lines, length, _), steps = x.shape, np.arange(x.shape[1])
    if length <= _DIRECT:
        turns = _turns(steps[:, None] * steps, length)
        matrix = np.stack([np.stack([z.real, z.imag], -1) for z in (turns, 1j * turns)], 1)
        return ops.reshape(ops.reshape(x, (lines, 2 * length)) @ matrix.reshape(2 * length, -1), x.shape)
    if (rows := max(n for n in range(1, math.isqrt(length) + 1) if not length % n)) == 1:
        # Bluestein's: a convolution with a chirp, through transforms whose length is a power of two.
        size, chirp = 2 << (length - 1).bit_length(), _turns(steps * steps, 2 * length)
        kernel = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj())
        spectrum = _times(_transformed(ops.pad(_times(x, chirp), [(0, 0), (0, size - length), (0, 0)])), kernel / size)
        return _times(_transformed(spectrum[..., ::-1])[:, :length, ::-1], chirp)

    def down(y: Tensor) -> Tensor:
        turned = ops.permute(y, (0, 2, 1, 3))
        return ops.reshape(_transformed(ops.reshape(turned, (-1, *turned.shape[2:]))), turned.shape)

    columns = length // rows
    half = _times(down(ops.reshape(x, (lines, rows, columns, 2))), _turns(steps[:columns, None] * steps[:rows], length))
    return ops.reshape(ops.permute(down(half), (0, 2, 1, 3)), x.shape)


def _fourier(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one, which is first cut or padded to the length."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise GraphError(f"the last axis of {x} must hold a real number, or the two parts of a complex one")
    check_table(length, 2)
    half, steps = length // 2 + 1, np.arange(length)
    kept = half if inverse and onesided else length
    y = ops.pad(wide(x), [(0, 0)] * (x.ndim - 2) + [(0, kept - x.shape[-2]), (0, 2 - x.shape[-1])])
    if inverse and onesided:
        y = take(y, np.minimum(steps, length - steps), y.ndim - 2) * np.where(steps[:, None] < half, 1, [1, -1])
    # Swapping the parts before and after gives the inverse.
    swap = -1 if inverse else 1
    y = ops.reshape(_transformed(ops.reshape(y[..., ::swap], (math.prod(y.shape[:-2]), length, 2))), y.shape)
    y = y[..., ::swap] / length if inverse else y
    return narrow((y[..., :1] if inverse else y[..., :half, :]) if onesided else y, x.dtype)


@converts("DFT", by_value=(1, 2))
def _dft(node: Node, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    x = node[0]
    if (axis := axis_of(x, node.scalar(2, axis if node.opset < 20 else -2))) == x.ndim - 1:
        raise GraphError(f"the last axis of {x} holds each number's parts, and can't be transformed")
    length = node.scalar(1, 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis])
    order = [*(at for at in range(x.ndim - 1) if at != axis), axis, x.ndim - 1]
    y = _fourier(ops.permute(x, order), integer(length, "the length", least=1), bool(inverse), bool(onesided))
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
    return _fourier(frames * node[2][:, None] if node.has(2) else frames, length, False, bool(onesided))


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
