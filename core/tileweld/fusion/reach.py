"""Views are never computed on their own: a kernel sees through them to the tensors behind."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from tileweld.graph.primitives import (
    Broadcast,
    Concat,
    Constant,
    Decode,
    Gather,
    Input,
    Iota,
    Pad,
    Permute,
    Reshape,
    Slice,
    Unpack,
)
from tileweld.graph.tensor import Tensor

#: Views whose every element comes from one place, found by arithmetic alone.
AFFINE_VIEWS = (Reshape, Permute, Broadcast, Slice)
VIEWS = (*AFFINE_VIEWS, Pad, Concat, Gather, Unpack, Decode)
SOURCES = (Input, Constant, Iota)


def behind(x: Any, views: Any = AFFINE_VIEWS) -> Any:
    """What a tensor, or a kernel's step, shows through a chain of such views."""
    while isinstance(x.op, views):
        x = x.inputs[0]
    return x


def is_stored_matrix(x: Tensor) -> bool:
    """Whether it is weights that lie in memory as they are."""
    x = behind(x, Permute | Reshape)
    return isinstance(x.op, Constant) or (isinstance(x.op, Input) and x.op.resident)


def chooses_experts(x: Any) -> bool:
    """Whether a tensor, or a kernel's step, takes whole matrices from a stack of them."""
    return x.op == Gather(0) and len(x.inputs[0].shape) == 3


def column_parts(x: Any) -> tuple[Any, ...]:
    """What lies side by side in the rows of a tensor, or of a kernel's step, if it is such a concatenation."""
    while isinstance(x.op, Reshape) and x.shape[-1:] == x.inputs[0].shape[-1:]:
        x = x.inputs[0]
    return x.inputs if x.op == Concat(len(x.shape) - 1) else ()


def is_literal(tensor: Tensor) -> bool:
    if not isinstance(tensor.op, Constant):
        return False
    value = tensor.op.value
    return all(stride == 0 or extent == 1 for stride, extent in zip(value.strides, value.shape, strict=True))


class Reach(NamedTuple):
    """What reading one element of a tensor comes down to."""

    #: The tensors behind it, with how many loads of each.
    sources: Counter[Tensor]
    #: The one of them whose element at the same row-major position it is, if only reshapes lie between.
    same: Tensor | None
    #: The longest chain of views.
    depth: int


class Reaches(dict[Tensor, Reach]):
    """Computes each `Reach` when it is first asked for. Ask for inputs before their users."""

    def __missing__(self, tensor: Tensor) -> Reach:
        if isinstance(tensor.op, VIEWS):
            same = self[tensor.inputs[0]].same if isinstance(tensor.op, Reshape) else None
            reach = Reach(self.sources(tensor.inputs), same, 1 + max(self[each].depth for each in tensor.inputs))
        else:
            in_memory = not is_literal(tensor) and not isinstance(tensor.op, Iota)
            reach = Reach(Counter([tensor] * in_memory), tensor, 0)
        self[tensor] = reach
        return reach

    def sources(self, tensors: Iterable[Tensor]) -> Counter[Tensor]:
        total: Counter[Tensor] = Counter()
        for tensor in tensors:
            total.update(self[tensor].sources)
        return total
