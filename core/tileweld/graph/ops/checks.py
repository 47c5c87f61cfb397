"""Conditions that a run makes sure of."""

from tileweld.graph.dtypes import INT32
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import cast
from tileweld.graph.primitives import Require
from tileweld.graph.tensor import Tensor


def anywhere(condition: Tensor) -> Tensor:
    return reductions.max(cast(condition, INT32), keepdims=True) > 0


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """x, in a run that fails with the message unless the condition holds everywhere."""
    return apply(Require(message), x, anywhere(~condition))
