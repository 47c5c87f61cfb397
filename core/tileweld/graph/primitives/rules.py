"""Checks that several primitives share. The operator that applies a primitive puts its own name before a message."""

from collections.abc import Iterable, Sequence

import numpy as np

from tileweld.dtypes import Types, spell
from tileweld.errors import GraphError
from tileweld.graph.sizes import is_exactly
from tileweld.graph.tensor import Shape, Tensor


class WrongType(GraphError):
    """A front end, whose users can't call `tw.cast`, gives the `fault` with a remedy of its own."""

    REMEDY = ". Convert with tw.cast"

    @property
    def fault(self) -> str:
        return str(self).removesuffix(self.REMEDY)


def require_type(x: Tensor, allowed: Types | tuple[np.dtype, ...]) -> None:
    if x.dtype not in allowed:
        raise WrongType(f"{x} is {x.dtype}, but must be {spell(allowed)}{WrongType.REMEDY}")


def require_rank(x: Tensor, rank: int, layout: str) -> None:
    if x.ndim != rank:
        raise GraphError(f"{x} has rank {x.ndim}, but must have rank {rank} ({layout})")


def require_fixed(sizes: Iterable[int]) -> None:
    """Taking a symbolic size's value ties the graph to it."""
    for size in sizes:
        int(size)


def common_type(tensors: Sequence[Tensor]) -> np.dtype:
    first = tensors[0]
    for other in tensors[1:]:
        if other.dtype != first.dtype:
            raise WrongType(
                f"the types of {first} and {other} differ: {first.dtype} and {other.dtype}{WrongType.REMEDY}"
            )
    return first.dtype


def broadcasts(have: int, want: int) -> bool:
    """In this order, neither a literal 1 nor two sizes that are the same need a guard."""
    return is_exactly(have, 1) or have == want or have == 1


def broadcast_shape(tensors: Sequence[Tensor], skip: int = 0) -> Shape:
    """Broadcasts as NumPy does, leaving out the last `skip` axes."""
    rank = max(x.ndim for x in tensors)
    shape = [1] * rank
    for x in tensors:
        for axis, extent in enumerate(x.shape[: x.ndim - skip], rank - x.ndim):
            if is_exactly(shape[axis], 1):
                shape[axis] = extent
            elif not broadcasts(extent, shape[axis]):
                if shape[axis] != 1:
                    raise GraphError(
                        f"{' and '.join(map(repr, tensors))} don't broadcast: axis {axis - rank} has sizes "
                        f"{shape[axis]} and {extent}, which must be equal, or one of them 1"
                    )
                shape[axis] = extent
    return tuple(shape[: rank - skip])
