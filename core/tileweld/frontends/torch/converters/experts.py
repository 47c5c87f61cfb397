"""The products of a mixture of experts."""

from typing import Any

from tileweld.errors import GraphError
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph.ops.experts import grouped_matmul
from tileweld.graph.tensor import Tensor


# PyTorch traces its own only in bfloat16, so `transformers` has one for the other types.
@converts("_grouped_mm grouped_mm_fallback.transformers")
def _grouped(
    step: Step, x: Tensor, experts: Tensor, ends: Tensor | None, bias: Any = None, dtype: Any = None
) -> Tensor:
    if ends is None or bias is not None:
        raise GraphError("it has a bias, or no offsets")
    return grouped_matmul(x, experts, ends)
