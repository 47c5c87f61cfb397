"""Gradients that PyTorch has no decomposition for, as compositions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweld.torch.dispatch import composes

aten = torch.ops.aten


def _each(sizes: Sequence[int], count: int) -> list[int]:
    return [*sizes] * count if len(sizes) == 1 else [*sizes]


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
        y = aten.convolution(
            grad, filters, None, stride, padding, dilation, not transposed, unreached if not transposed else [0], groups
        )
        return y[(..., *map(slice, x.shape[2:]))]

    def of_filters() -> Tensor:
        """The batch is summed over, so it takes the channels' place."""
        images = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        y = aten.convolution(images, small.transpose(0, 1), None, dilation, padding, stride, False, [0], groups)
        return y.transpose(0, 1)[(..., *map(slice, filters.shape[2:]))].contiguous()

    parts = of_input, of_filters, lambda: grad.sum([0, *range(2, grad.ndim)])
    return tuple(part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True))
