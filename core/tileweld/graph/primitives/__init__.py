"""The few operations that all public operators are made of. Fusion and the kernels know only these."""

from tileweld.graph.primitives.arithmetic import Writer
from tileweld.graph.primitives.elementwise import Cast, Elementwise
from tileweld.graph.primitives.roots import Contraction, Conv2d, Matmul, Pool, Reduce, Root
from tileweld.graph.primitives.sources import Constant, Input
from tileweld.graph.primitives.views import Broadcast, Concat, Gather, Pad, Permute, Reshape, Slice, Stored

__all__ = [
    "Broadcast",
    "Cast",
    "Concat",
    "Constant",
    "Contraction",
    "Conv2d",
    "Elementwise",
    "Gather",
    "Input",
    "Matmul",
    "Pad",
    "Permute",
    "Pool",
    "Reduce",
    "Reshape",
    "Root",
    "Slice",
    "Stored",
    "Writer",
]
