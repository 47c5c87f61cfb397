"""Gradients that PyTorch has no decomposition for, as compositions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from tileweld.torch.dispatch import composes, spells
from tileweld.torch.settings import settings

aten = torch.ops.aten
#: About as many as 128 tiles have.
_FEW_WEIGHTS = 2**21
_MOST_PATCH_BYTES = 2**28


def _each(sizes: Sequence[int], count: int) -> list[int]:
    return [*sizes] * count if len(sizes) == 1 else [*sizes]


def _spread(y: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    for axis, step in enumerate(stride, 2):
        y = y.new_zeros([*shape[: axis + 1], *y.shape[axis + 1 :]]).slice_scatter(y, axis, step=step)
    return y


def _suits_a_product(large: Tensor, small: Tensor, filters: Tensor) -> bool:
    """Few filters with long sums would leave a GPU idle, unless a matrix product splits those sums."""
    patch_bytes = small.numel() // max(small.shape[1], 1) * math.prod(filters.shape[1:]) * large.itemsize
    most = min(_MOST_PATCH_BYTES, settings.device.capabilities.max_buffer_bytes)
    return statically_known_true(filters.numel() < _FEW_WEIGHTS) and statically_known_true(patch_bytes <= most)


def _patches(x: Tensor, counts: Sequence[int], window: Sequence[int], *geometry: Sequence[int]) -> Tensor:
    """im2col: for each image, a row for each channel and tap, and a column for each result."""
    rank, (stride, padding, dilation) = x.ndim - 2, geometry
    x = functional.pad(x, [pad for pad in padding[::-1] for _ in range(2)]) if any(padding) else x
    for axis in reversed(range(rank)):
        if window[axis] == 1:
            x = aten.slice(x, 2 + axis, 0, counts[axis] * stride[axis], stride[axis]).unsqueeze(2 + axis)
        else:
            taps, results = (torch.arange(n, dtype=torch.int32, device=x.device) for n in (window[axis], counts[axis]))
            x = aten._unsafe_index(x, [*[None] * (2 + axis), taps[:, None] * dilation[axis] + results * stride[axis]])
    return x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)).flatten(1, 1 + rank).flatten(2)


def _summed_products(a: Tensor, b: Tensor) -> Tensor:
    """The sum of each image's a @ b.T. Split-K: shares of the batch are multiplied apart, to fill the device."""
    images, results = a.shape[0], a.shape[1] * b.shape[1]
    shares = 1
    if type(images) is int and type(results) is int:
        shares = max((n for n in range(1, images + 1) if images % n == 0 and n * results <= _FEW_WEIGHTS), default=1)
    a, b = (x.unflatten(0, (shares, images // shares)).transpose(1, 2).flatten(2) for x in (a, b))
    return (a @ b.mT).sum(0)


@composes(aten.convolution_backward)
def _convolution(grad: Tensor, x: Tensor, filters: Tensor, bias_sizes: Any, *options: Any) -> tuple[Tensor | None, ...]:
    stride, padding, dilation, transposed, _, groups, wanted = options
    stride, padding, dilation = (_each(sizes, x.ndim - 2) for sizes in (stride, padding, dilation))
    #: A transposed convolution is the gradient of a plain one, from the large image to the small.
    large, small = (grad, x) if transposed else (x, grad)
    rows = zip(large.shape[2:], small.shape[2:], filters.shape[2:], stride, padding, dilation, strict=True)
    unreached = [
        size + 2 * pad - (count - 1) * step - (taps - 1) * gap - 1 for size, count, taps, step, pad, gap in rows
    ]

    def of_input() -> Tensor:
        if transposed:
            y = aten.convolution(grad, filters, None, stride, padding, dilation, False, [0], groups)
        elif max(stride) > 1 and max(filters.shape[2:]) == 1 and not any(padding):
            return _spread(aten.convolution(grad, filters, None, [1], [0], [1], True, [0], groups), x.shape, stride)
        else:
            # With a whole number of strides in its window, a transposed convolution spreads no zeros through the image.
            added = [
                -taps % step if max(dilation) == 1 else 0 for taps, step in zip(filters.shape[2:], stride, strict=True)
            ]
            wider = functional.pad(filters, [n for more in added[::-1] for n in (0, more)]) if any(added) else filters
            extra = [max(count - more, 0) for count, more in zip(unreached, added, strict=True)]
            y = aten.convolution(grad, wider, None, stride, padding, dilation, True, extra, groups)
        return y[(..., *map(slice, x.shape[2:]))]

    def of_filters() -> Tensor:
        if groups == 1 and _suits_a_product(large, small, filters):
            patches = _patches(large, small.shape[2:], filters.shape[2:], stride, padding, dilation)
            return _summed_products(small.flatten(2), patches).reshape(filters.shape)
        # The batch is summed over, so it takes the channels' place.
        images = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        y = aten.convolution(images, small.transpose(0, 1), None, dilation, padding, stride, False, [0], groups)
        return y.transpose(0, 1)[(..., *map(slice, filters.shape[2:]))].contiguous()

    parts = of_input, of_filters, lambda: grad.sum([0, *range(2, grad.ndim)])
    return tuple(part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True))


def _transposed(grad: Tensor, sizes: Sequence[int], along: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For a linear operator that treats each of the last axes alone. On an identity matrix, it gives its own matrix.

    `along` takes lines, (1, count, size), and the number of their axis.
    """
    y = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for axis, size in enumerate(sizes):
        matrix = along(torch.eye(size, dtype=y.dtype, device=y.device)[None], axis)[0]
        y = (y.movedim(axis - len(sizes), -1) @ matrix.T).movedim(-1, axis - len(sizes))
    return y.to(grad.dtype)


def _average_pool(rank: int, grad: Tensor, x: Tensor, window: Any, stride: Any, padding: Any, *options: Any) -> Tensor:
    ceil_mode, counts_padding, divisor = options
    rows = [*zip(*(_each(sizes, rank) for sizes in (window, stride or window, padding)), strict=True)]

    def along(lines: Tensor, axis: int) -> Tensor:
        (taps, step, pad), own = rows[axis], divisor and (1 if axis else divisor)
        return functional.avg_pool2d(lines, (1, taps), (1, step), (0, pad), ceil_mode, counts_padding, own)

    return _transposed(grad, x.shape[-rank:], along)


def _adaptive_pool(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    counts = grad.shape[-rank:]
    return _transposed(grad, x.shape[-rank:], lambda lines, axis: functional.adaptive_avg_pool1d(lines, counts[axis]))


def _replication(rank: int, grad: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    pairs = [widths[at : at + 2] for at in reversed(range(0, 2 * rank, 2))]
    return _transposed(grad, x.shape[-rank:], lambda lines, axis: aten.replication_pad1d(lines, pairs[axis]))


def _resizing(resize: Callable[..., Tensor], grad: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    """The options are `align_corners`, if it has that, and then each axis's scale, if that is given."""
    flags = [each for each in options[:1] if isinstance(each, bool)]
    scales = [*options[len(flags) :], None, None, None]
    return _transposed(grad, shape[2:], lambda lines, axis: resize(lines, [counts[axis]], *flags, scales[axis]))


def _in_one_row(resize: Any, lines: Tensor, counts: list[int], align_corners: bool, scale: float | None) -> Tensor:
    return resize(lines[:, :, None], [1, *counts], align_corners, None, scale)[:, :, 0]


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    spells(getattr(aten, f"replication_pad{_rank}d_backward"))(functools.partial(_replication, _rank))
    if _rank > 1:
        spells(getattr(aten, f"avg_pool{_rank}d_backward"))(functools.partial(_average_pool, _rank))
        spells(getattr(aten, f"_adaptive_avg_pool{_rank}d_backward"))(functools.partial(_adaptive_pool, _rank))
    for _name, _resize in (
        (f"upsample_{_linear}", aten.upsample_linear1d.default),
        ("upsample_nearest", aten.upsample_nearest1d.default),
        ("_upsample_nearest_exact", aten._upsample_nearest_exact1d.default),
    ):
        spells(getattr(aten, f"{_name}{_rank}d_backward"))(functools.partial(_resizing, _resize))
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _resize = functools.partial(_in_one_row, getattr(aten, _name).default)
    spells(getattr(aten, f"{_name}_backward"))(functools.partial(_resizing, _resize))
