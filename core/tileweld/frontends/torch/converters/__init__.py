"""A converter for each core ATen operator, and for those that run better whole than as PyTorch decomposes them."""

from tileweld.frontends.torch.converters import (  # noqa: F401
    elementwise,
    experts,
    indexing,
    layers,
    recurrent,
    reductions,
    scalars,
    shapes,
    special,
)
from tileweld.frontends.torch.steps import CONVERTERS

__all__ = ["CONVERTERS"]
