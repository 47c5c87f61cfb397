"""Where Tileweld's own decompositions are listed."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

DECOMPOSED: dict[OpOverload, Callable[..., Any]] = {}


def decomposes(*ops: Any, table: dict[OpOverload, Any] = DECOMPOSED) -> Callable[[Any], Any]:
    """A packet stands for its default overload."""

    def register(function: Any) -> Any:
        table.update({op if isinstance(op, OpOverload) else op.default: function for op in ops})
        return function

    return register
