"""PyTorch's symbolic sizes, as Dims."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv

from tileweld.frontends.torch.reader import is_number, value_of
from tileweld.graph.sizes import MAX_LENGTH, unknown


def dims_of(inputs: Sequence[fx.Node]) -> dict[str, Any]:
    """Each tensor's shape, and each symbolic integer's value."""
    integers = [node for node in inputs if isinstance(value_of(node), torch.SymInt)]
    tensors = [node for node in inputs if not is_number(node)]
    sizes = [*map(value_of, integers), *(size for node in tensors for size in value_of(node).shape)]
    given = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}

    def dim(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        # What doesn't follow from the other sizes is a Dim of its own.
        found = _polynomial(size.node.expr, given)
        return _dim(size.node.expr) if found is None else found

    dims = {node.name: dim(value_of(node)) for node in integers}
    return dims | {node.name: tuple(map(dim, value_of(node).shape)) for node in tensors}


def _dim(expression: Any) -> Any:
    return unknown(str(expression), 0, MAX_LENGTH)


def _polynomial(expression: Any, given: Collection[Any]) -> Any:
    """None if it is no polynomial in the given symbols, and in quotients of those by constants."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return _dim(expression) if expression in given else None
    parts = [_polynomial(part, given) for part in expression.args]
    if any(part is None for part in parts):
        return None
    if expression.is_Add or expression.is_Mul:
        return sum(parts) if expression.is_Add else math.prod(parts)
    if isinstance(expression, FloorDiv) and isinstance(parts[1], int):
        return parts[0] // parts[1]
    if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return math.prod([parts[0]] * parts[1])
    return None
