"""Fourier transforms. A long one is factored into short ones, which are matrix products."""

import math

import numpy as np

from tileweld.errors import GraphError
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.shapes import pad, permute, reshape, take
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
        return reshape(reshape(x, (lines, 2 * length)) @ matrix.reshape(2 * length, -1), x.shape)
    if (rows := max(n for n in range(1, math.isqrt(length) + 1) if not length % n)) == 1:
        # Bluestein's: a convolution with a chirp, through transforms whose length is a power of two.
        size, chirp = 2 << (length - 1).bit_length(), _turns(steps * steps, 2 * length)
        kernel = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj())
        spectrum = _times(_transformed(pad(_times(x, chirp), [(0, 0), (0, size - length), (0, 0)])), kernel / size)
        return _times(_transformed(spectrum[..., ::-1])[:, :length, ::-1], chirp)

    def down(y: Tensor) -> Tensor:
        turned = permute(y, (0, 2, 1, 3))
        return reshape(_transformed(reshape(turned, (-1, *turned.shape[2:]))), turned.shape)

    columns = length // rows
    half = _times(down(reshape(x, (lines, rows, columns, 2))), _turns(steps[:columns, None] * steps[:rows], length))
    return reshape(permute(down(half), (0, 2, 1, 3)), x.shape)


def fourier(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one, which is first cut or padded to the length."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise GraphError(f"the last axis of {x} must hold a real number, or the two parts of a complex one")
    check_table(length, 2)
    half, steps = length // 2 + 1, np.arange(length)
    kept = half if inverse and onesided else length
    y = pad(wide(x), [(0, 0)] * (x.ndim - 2) + [(0, kept - x.shape[-2]), (0, 2 - x.shape[-1])])
    if inverse and onesided:
        y = take(y, np.minimum(steps, length - steps), y.ndim - 2) * np.where(steps[:, None] < half, 1, [1, -1])
    # Swapping the parts before and after gives the inverse.
    swap = -1 if inverse else 1
    y = reshape(_transformed(reshape(y[..., ::swap], (math.prod(y.shape[:-2]), length, 2))), y.shape)
    y = y[..., ::swap] / length if inverse else y
    return narrow((y[..., :1] if inverse else y[..., :half, :]) if onesided else y, x.dtype)
