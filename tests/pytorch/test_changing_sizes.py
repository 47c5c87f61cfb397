"""PyTorch's operators along a changing axis share one general variant."""

import math

import pytest
import torch
from torch.nn import functional

from tileweld.compiler import driver

SIZES = (12, 17), (20, 14), (9, 11), (31, 10), (7, 45), (16, 33)


def nearest(x):
    return (
        functional.interpolate(x, size=(13, 7)),
        functional.interpolate(x, size=x.shape[:1:-1], mode="nearest-exact"),
        functional.interpolate(x, scale_factor=1.5),
    )


def blended(x):
    return (
        functional.interpolate(x, size=x.shape[:1:-1], mode="bilinear", align_corners=True),
        functional.interpolate(x, scale_factor=0.7, mode="bilinear"),
        functional.interpolate(x, size=(6, 9), mode="bicubic"),
        functional.interpolate(x, size=(4, 5), mode="bilinear", antialias=True),
    )


def pooled(x):
    return (
        functional.adaptive_avg_pool2d(x, (3, 5)),
        functional.adaptive_max_pool2d(x, (2, 3)),
        functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        functional.group_norm(functional.pad(x, (2, 3, 1, 0), "reflect"), 1),
    )


def ordered(x):
    values, order = x.sort()
    return values, x.topk(3, 2)[0], x.scatter(3, order, x), x[..., : math.ceil(x.shape[3] / 4)] / x.shape[2]


@pytest.mark.parametrize("function", [nearest, blended, pooled, ordered])
def test_only_the_first_two_sizes_compile(function, monkeypatch, poisoned):
    calls, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    fast = torch.compile(function, backend="tileweld", fullgraph=True, options={"backend": "vulkan-direct"})
    for number, size in enumerate(SIZES):
        x, before = torch.randn(1, 2, *size, generator=torch.Generator().manual_seed(number)), len(calls)
        torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-4)
        assert number < 2 or len(calls) == before, f"call {number} compiled"
