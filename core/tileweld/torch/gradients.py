"""Gradients that PyTorch has no decomposition for, as compositions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileweld.torch.dispatch import composes, spells

aten = torch.ops.aten


def _each(sizes: Sequence[int], count: int) -> list[int]:
    return [*sizes] * count if len(sizes) == 1 else [*sizes]


def _spread(y: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    spread = y.new_zeros(shape)
    spread[(..., *(slice(None, None, step) for step in stride))] = y
    return spread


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
        """The batch is summed over, so it takes the channels' place."""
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
