"""Which operators PyTorch spells out in others before Tileweld sees them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tileweld.frontends.torch.converters import CONVERTERS

aten = torch.ops.aten

#: PyTorch has decompositions for these too, beside those to its core operators.
_FURTHER = (
    "_native_batch_norm_legit _native_batch_norm_legit_functional _batch_norm_no_update native_batch_norm "
    "adaptive_max_pool2d adaptive_max_pool3d addmv affine_grid_generator col2im dist erfc grid_sampler_2d "
    "bucketize copysign hypot isneginf isposinf native_dropout scatter_add signbit std_mean sym_numel "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d upsample_bicubic2d "
    "upsample_linear1d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**get_decompositions([getattr(aten, name) for name in _FURTHER.split()]), **core_aten_decompositions()}
    return {op: function for op, function in table.items() if op.namespace != "aten" or op.__name__ not in CONVERTERS}
